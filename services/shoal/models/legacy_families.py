"""The architectures that the decoder runs, as the ways in which each differs from a plain Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple


class Names(NamedTuple):
    """The tensors that families name differently. All but the first are within a layer."""

    embedding: str = "model.embed_tokens"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, fused
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    output: str = "self_attn.o_proj"


@dataclass(frozen=True)
class Family:
    """An option is fixed by a bool, or names the config.json field that switches it on."""

    architecture: str
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool | str = False
    windowed: bool | str = False
    partial_rope: bool = False
    router: Literal["softmax", "sigmoid"] | None = None  # of its experts
    names: Names = field(default_factory=Names)
    defaults: Mapping[str, int] = field(default_factory=dict)  # for fields that config.json leaves out


_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN3 = Family(
    "Qwen3ForCausalLM",
    qkv_bias="attention_bias",
    output_bias="attention_bias",
    qk_norm=True,
    windowed="use_sliding_window",
    defaults={**_QWEN_DEFAULTS, "head_dim": 128},
)
_QWEN3_MOE = replace(
    _QWEN3,
    architecture="Qwen3MoeForCausalLM",
    router="softmax",
    defaults={"max_position_embeddings": 32768, "sliding_window": 4096},
)

# By model_type. runtime/model_card.py knows which of them are block-diffusion models.
FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        mlp_bias="mlp_bias",
        defaults={"max_position_embeddings": 2048},
    ),
    "mistral": Family(
        "MistralForCausalLM",
        windowed=True,
        defaults={"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        qkv_bias=True,
        windowed="use_sliding_window",
        defaults=_QWEN_DEFAULTS,
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "sdar": replace(_QWEN3, architecture="SDARForCausalLM"),
    "sdar_moe": replace(_QWEN3_MOE, architecture="SDARMoeForCausalLM"),
    "llada2_moe": Family(
        "LLaDA2MoeModelLM",
        qkv_bias="use_qkv_bias",
        output_bias="use_bias",
        qk_norm="use_qk_norm",
        windowed="use_sliding_window",
        partial_rope=True,
        router="sigmoid",
        names=Names(
            "model.word_embeddings",
            ("attention.query_key_value",),
            ("attention.query_layernorm", "attention.key_layernorm"),
            "attention.dense",
        ),
        defaults={"use_qk_norm": True, "norm_topk_prob": True, "moe_router_enable_expert_bias": True},
    ),
}
