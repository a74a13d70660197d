"""Continuous batching over a paged KV cache, free of torch and gRPC."""
