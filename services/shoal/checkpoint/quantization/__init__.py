"""Quantized safetensors: what a config says of them, and how their tensors become quantized matrices."""
