"""Qwen3-VL's text model, which is a Qwen3.

Its rope has three positions for each token, of which each pair of dimensions uses one. They differ only
within an image, so for text it is the usual rope.
"""

from dataclasses import replace

from shoal.models.config import ModelConfig
from shoal.models.families import qwen
from shoal.models.spec import ModelSpec
from shoal.models.tensor_names import MULTIMODAL_PREFIXES, TensorNames

_DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 500_000}
_NAMES = TensorNames(aliases=MULTIMODAL_PREFIXES)


def read(config: ModelConfig) -> ModelSpec:
    config.refuse("use_sliding_window")
    return replace(qwen.read_qwen3(config.with_defaults(**_DEFAULTS, num_key_value_heads=32)), names=_NAMES)


def read_moe(config: ModelConfig) -> ModelSpec:
    config.refuse("use_sliding_window")
    config.require(norm_topk_prob=True)
    config = config.with_defaults(**_DEFAULTS, num_key_value_heads=16).with_values(norm_topk_prob=True)
    return replace(qwen.read_qwen3_moe(config), names=_NAMES)
