"""LLaDA2: a block-diffusion model with fused Q, K and V, partial rope, and groups of experts."""

from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.families import qwen
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.spec import ModelSpec
from shoal.models.tensor_names import TensorNames

_NAMES = TensorNames(
    embedding="model.word_embeddings",
    qkv=("attention.query_key_value",),
    qk_norms=("attention.query_layernorm", "attention.key_layernorm"),
    attention_output="attention.dense",
)


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(use_qk_norm=True, norm_topk_prob=True, moe_router_enable_expert_bias=True)
    config.refuse("norm_head")
    attention = replace(
        parts.attention(config, partial_rope=True),
        qk_norm=parts.rms_norm(config) if config.flag("use_qk_norm") else None,
        qkv_bias=config.flag("use_qkv_bias"),
        output_bias=config.flag("use_bias"),
    )
    model = qwen.model(config, attention, parts.feed_forwards_with_experts(config, "sigmoid"))
    return replace(model, names=_NAMES, blocks=parts.diffusion_blocks(config, 32, 156_895))


def gguf_fields(metadata: GgufMetadata) -> Fields:
    """llama.cpp has no LLaDA2, but its bailingmoe2 is the same network with the same tensors."""
    fields = metadata.llama_fields() | metadata.sigmoid_expert_fields()
    return fields | {
        "use_qk_norm": metadata.has_tensor("attn_q_norm.weight"),
        "use_qkv_bias": metadata.has_tensor("attn_qkv.bias"),
        "use_bias": fields["attention_bias"],
    }
