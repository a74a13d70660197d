"""OpenAI's HTTP API, over the same front door as gRPC."""
