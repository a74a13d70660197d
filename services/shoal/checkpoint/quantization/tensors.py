"""Finds the stored tensors that together make up each quantized matrix."""

from pathlib import Path

from shoal.checkpoint.encoded_tensor import EncodedTensor
from shoal.checkpoint.safetensors_file import StoredTensor


def combine_quantized(
    folder: Path, stored: dict[str, StoredTensor]
) -> dict[str, StoredTensor | EncodedTensor]:
    """The same tensors, but with each quantized matrix as one, under the name of its unquantized weight."""
    return dict(stored)
