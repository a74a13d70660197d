"""Mixtral: a Mistral with a mixture of experts in every layer."""

from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.families import mistral
from shoal.models.spec import ModelSpec
from shoal.models.tensor_names import TensorNames

_NAMES = TensorNames(
    router="block_sparse_moe.gate", experts="block_sparse_moe.experts", gate_up=("w1", "w3"), down="w2"
)


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(
        sliding_window=None, rms_norm_eps=1e-5, rope_theta=1e6, num_experts_per_tok=2
    )
    config = config.with_values(moe_intermediate_size=config.count("intermediate_size"), norm_topk_prob=True)
    model, mixture = mistral.read(config), parts.mixture(config)
    layers = tuple(replace(layer, feed_forward=mixture) for layer in model.layers)
    return replace(model, layers=layers, names=_NAMES)
