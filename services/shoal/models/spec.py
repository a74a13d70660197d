"""Reads config.json, in the spellings of transformers 4 and 5, and refuses what the decoder cannot run."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from shoal.checkpoint.files import Json, read_json
from shoal.checkpoint.model_card import read_blocks
from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.common.errors import SetupError
from shoal.common.settings import ModelSettings
from shoal.models.experts import Experts
from shoal.models.legacy_families import FAMILIES, Family
from shoal.models.rope import Llama3Bands, Rope


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str
    vocab_size: int
    context_length: int
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope: Rope
    sliding_window: int | None
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    experts: Experts | None
    blocks: DiffusionBlocks | None
    # Only random weights take this type. Real ones keep their own, so it is no part of the model's identity.
    dtype: str = field(compare=False, repr=False)

    @property
    def block_size(self) -> int:
        """A query sees a key when key // block_size <= query // block_size."""
        return self.blocks.size if self.blocks else 1


def read_config(folder: Path, settings: ModelSettings | None = None) -> ModelConfig:
    path = folder / "config.json"
    written = read_json(path)
    try:
        return _parse(written, settings)
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None


def _parse(written: Json, settings: ModelSettings | None) -> ModelConfig:
    name, family = _family(written)
    # A null is not a missing field: Mistral's window is 4,096 when left out, and absent when null.
    given = {key: value for key, value in {**family.defaults, **written}.items() if value is not None}
    if "quantization_config" in given or "quantization" in given:
        method = _object(given, "quantization_config").get("quant_method", "unknown method")
        raise ValueError(f"the checkpoint is quantized ({method}); use one in bfloat16, float16 or float32")
    if (activation := given.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ValueError(f"the activation {activation!r} is not supported; only silu is")
    if given.get("norm_head"):
        raise ValueError("norm_head is not supported")

    hidden_size, heads = _count(given, "hidden_size"), _count(given, "num_attention_heads")
    kv_heads = _count(given, "num_key_value_heads", heads)
    head_size = _count(given, "head_dim", hidden_size // heads)
    layers = _count(given, "num_hidden_layers")
    if heads % kv_heads:
        raise ValueError(f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})")
    if head_size % 2:
        raise ValueError(f"head_dim ({head_size}) must be even")

    def option(rule: bool | str) -> bool:
        return bool(given.get(rule)) if isinstance(rule, str) else rule

    return ModelConfig(
        family=name,
        vocab_size=_count(given, "vocab_size"),
        context_length=_count(given, "max_position_embeddings"),
        layers=layers,
        hidden_size=hidden_size,
        mlp_size=_count(given, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=_number(given, "rms_norm_eps", 1e-6),
        rope=replace(_rope(given), share=_rope_share(given, family, head_size)),
        sliding_window=_window(given, layers) if option(family.windowed) else None,
        tied_embeddings=option("tie_word_embeddings"),
        qkv_bias=option(family.qkv_bias),
        output_bias=option(family.output_bias),
        mlp_bias=option(family.mlp_bias),
        qk_norm=option(family.qk_norm),
        experts=_experts(given, family, layers),
        blocks=read_blocks(given, settings),
        dtype=str(given.get("dtype") or given.get("torch_dtype") or "bfloat16"),
    )


def _family(written: Json) -> tuple[str, Family]:
    model_type, named = written.get("model_type"), written.get("architectures") or []
    architectures = named if isinstance(named, list) else [named]
    for name, family in FAMILIES.items():
        if family.architecture in architectures and model_type in (name, None):
            return name, family
        if not architectures and model_type == name:
            return name, family
    found = ", ".join(map(str, architectures)) or "unnamed"
    supported = ", ".join(family.architecture for family in FAMILIES.values())
    raise ValueError(
        f"the architecture {found} (model_type {model_type!r}) is not supported; these are: {supported}"
    )


def _rope(given: Json) -> Rope:
    written = _object(given, "rope_scaling") or _object(given, "rope_parameters")
    rope = given | {key: value for key, value in written.items() if value is not None}
    theta = _number(rope, "rope_theta", _object(given, "rope_parameters").get("rope_theta", 10_000))
    match written.get("rope_type") or written.get("type") or "default":
        case "default":
            return Rope(theta)
        case "linear":
            return Rope(theta, _number(rope, "factor"))
        case "llama3":
            trained = _number(rope, "original_max_position_embeddings", given.get("max_position_embeddings"))
            bands = Llama3Bands(trained, _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor"))
            if bands.high_turns <= bands.low_turns:
                raise ValueError("high_freq_factor must be greater than low_freq_factor")
            return Rope(theta, _number(rope, "factor"), bands)
        case kind:
            raise ValueError(f"the rope type {kind!r} is not supported; these are: default, linear, llama3")


def _rope_share(given: Json, family: Family, head_size: int) -> float:
    written = _object(given, "rope_scaling") | _object(given, "rope_parameters")
    usual = given.get("partial_rotary_factor", _count(given, "rotary_dim", head_size) / head_size)
    share = _number(written, "partial_rotary_factor", usual)
    if share != 1 and not family.partial_rope:
        raise ValueError(f"a partial_rotary_factor other than 1 is not supported for {family.architecture}")
    if int(head_size * share) not in range(2, head_size + 1, 2):
        raise ValueError(
            f"partial_rotary_factor ({share:g}) must turn an even part of head_dim ({head_size})"
        )
    return share


def _experts(given: Json, family: Family, layers: int) -> Experts | None:
    if family.router is None:
        return None
    if (function := given.get("score_function", family.router)) != family.router:
        raise ValueError(f"the score_function {function!r} is not supported; only {family.router} is")
    if not isinstance(dense := given.get("mlp_only_layers", []), list):
        raise ValueError(f"mlp_only_layers must be a list, not {dense!r}")
    first, step = _count_or_0(given, "first_k_dense_replace"), _count(given, "decoder_sparse_step", 1)
    return Experts(
        layers=tuple(at for at in range(first, layers) if (at + 1) % step == 0 and at not in dense),
        count=_count(given, "num_experts", given.get("num_local_experts")),
        chosen=_count(given, "num_experts_per_tok"),
        mlp_size=_count(given, "moe_intermediate_size"),
        normalised=bool(given.get("norm_topk_prob")),
        sigmoid=family.router == "sigmoid",
        biased=bool(given.get("moe_router_enable_expert_bias")),
        scale=_number(given, "routed_scaling_factor", 1),
        groups=_count(given, "n_group", 1),
        chosen_groups=_count(given, "topk_group", 1),
        shared=_count_or_0(given, "num_shared_experts"),
    )


def _window(given: Json, layers: int) -> int | None:
    """The sliding window, if any layer uses it."""
    if isinstance(kinds := given.get("layer_types"), list):
        used = any(kind != "full_attention" for kind in kinds)
    else:
        used = not given.get("max_window_layers") or _count(given, "max_window_layers") < layers
    return _count(given, "sliding_window") if used and "sliding_window" in given else None


def _object(given: Json, key: str) -> Json:
    if not isinstance(value := given.get(key, {}), dict):
        raise ValueError(f"{key} must be an object, not {value!r}")
    return value


def _number(given: Json, key: str, default: float | None = None) -> float:
    if (value := given.get(key, default)) is None:
        raise ValueError(f"{key} is missing")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
        raise ValueError(f"{key} must be a positive number, not {value!r}")
    return float(value)


def _count(given: Json, key: str, default: int | None = None) -> int:
    value = _number(given, key, default)
    if value != math.floor(value) or value >= 2**31:
        raise ValueError(f"{key} must be a whole number below 2**31, not {value:g}")
    return int(value)


def _count_or_0(given: Json, key: str) -> int:
    return _count(given, key) if given.get(key, 0) != 0 else 0
