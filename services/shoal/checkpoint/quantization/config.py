"""Finds what a checkpoint says of its quantization: in config.json, or in its tool's own file."""

from pathlib import Path

from shoal.checkpoint.files import Json, read_json
from shoal.checkpoint.quantization.methods import read_schemes
from shoal.checkpoint.quantization.scheme import Scheme
from shoal.common.errors import SetupError
from shoal.models.config import ModelConfig

_MOST_SCHEMES = 64  # Each is tried on each matrix. Real checkpoints have a few.
_TOOL_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


def read_quantization(config: ModelConfig) -> tuple[Scheme, ...]:
    """The schemes of config.json's `quantization_config`. Raises ValueError for what is not supported."""
    if config.has("quantization"):
        raise ValueError("the checkpoint is quantized in MLX's format (quantization), which is not supported")
    if not (fields := config.nested("quantization_config")):
        return ()
    try:
        return distinct_schemes(fields)
    except ValueError as error:
        raise ValueError(f"in quantization_config, {error}") from None


def find_schemes(folder: Path) -> tuple[Scheme, ...]:
    """The schemes that a folder's config files describe. Empty if they describe no quantization."""
    fields = find_quantization(folder)
    return distinct_schemes(fields) if fields else ()


def find_quantization(folder: Path) -> Json:
    """The checked fields of its `quantization_config`. A tool's own file supplies those that it lacks."""
    path = folder / "config.json"
    try:
        config = ModelConfig(read_json(path)).text_model()
        # compression_config is the name that the first versions of compressed-tensors used.
        fields = config.nested("quantization_config") or config.nested("compression_config")
        for name, method in _TOOL_FILES.items():
            if fields.get("quant_method", method) == method and (own := read_json(folder / name, True)):
                path, fields = folder / name, {"quant_method": method, **own, **fields}
        if fields:
            distinct_schemes(fields)
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    return fields


def distinct_schemes(fields: Json) -> tuple[Scheme, ...]:
    config = ModelConfig(fields)
    if config.has("quant_algo"):  # Early versions of ModelOpt name no method.
        config = config.with_defaults(quant_method="modelopt")
    if not config.has("quant_method"):
        raise ValueError("quant_method is missing")
    schemes = tuple(dict.fromkeys(read_schemes(config)))
    if len(schemes) > _MOST_SCHEMES:
        raise ValueError(f"there are {len(schemes):,} different schemes, and the limit is {_MOST_SCHEMES}")
    return schemes
