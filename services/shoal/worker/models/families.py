"""The architectures that the decoder runs, as the ways in which each differs from a plain Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    """An option is fixed by a bool, or names the config.json field that switches it on."""

    architecture: str
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool | str = False
    windowed: bool | str = False
    defaults: Mapping[str, int] = field(default_factory=dict)  # for fields that config.json leaves out


_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

# By model_type.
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
    "qwen3": Family(
        "Qwen3ForCausalLM",
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        qk_norm=True,
        windowed="use_sliding_window",
        defaults={**_QWEN_DEFAULTS, "head_dim": 128},
    ),
}
