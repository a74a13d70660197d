"""Reads a config's `quantization_config`."""

from shoal.models.config import ModelConfig


def read_quantization(config: ModelConfig) -> None:
    if config.has("quantization_config") or config.has("quantization"):
        method = config.nested("quantization_config").get("quant_method", "unknown method")
        raise ValueError(f"the checkpoint is quantized ({method}); use one in bfloat16, float16 or float32")
