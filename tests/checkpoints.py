"""Tiny seeded checkpoints, in the layout that transformers saves."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from shoal.checkpoint.model_config import read_spec
from shoal.models.declarations import list_parameters
from shoal.models.families import FAMILIES
from shoal.models.parameters import Parameter

_SIZES = {
    "vocab_size": 320,
    "max_position_embeddings": 512,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "norm_topk_prob": True}
_GEMMA3 = {"num_hidden_layers": 3, "sliding_window": 24, "sliding_window_pattern": 2}
_GEMMA3 |= {"query_pre_attn_scalar": 20, "rope_theta": 50_000.0, "rope_local_base_freq": 500.0}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "global_head_dim": 32,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
# Like E2B, with per-layer inputs and shared KV.
_GEMMA4_SMALL = _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_SMALL |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320}
# Like 26B-A4B, with experts, and with K as V in the full layers.
_GEMMA4_LARGE = _GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
_GEMMA4_LARGE |= {"num_global_key_value_heads": 1, "enable_moe_block": True}
_GEMMA4_LARGE |= {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40}
_GEMMA4_UNIFIED = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_QWEN3_5_MOE = _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 48}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_ROUTED |= {"num_hidden_layers": 3, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
_DEEPSEEK = _ROUTED | {
    "n_group": 4,
    "topk_group": 2,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_KIMI = _DEEPSEEK | {"n_group": 1, "topk_group": 1}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_MINISTRAL3 = _YARN | {"factor": 16.0, "original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.1}
_FAMILY_SIZES = {
    "deepseek_v3": _DEEPSEEK,
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4_LARGE,
    "gemma4_text": _GEMMA4_SMALL,
    "gemma4_unified": _GEMMA4_UNIFIED,
    "gemma4_unified_text": _GEMMA4_UNIFIED,
    "glm4v_moe": _ROUTED,
    "glm4_moe": _ROUTED | {"attention_bias": True, "use_qk_norm": True},
    "gpt2": {"n_inner": 112, "tie_word_embeddings": True},
    "gpt_oss": {
        "sliding_window": 24,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
        "rope_scaling": _YARN | {"truncate": False},
    },
    "kimi_k2": _KIMI,
    "kimi_k25": _KIMI,
    "lfm2": _LFM2 | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_dense_layers": 1},
    "lfm2_vl": _LFM2 | {"block_auto_adjust_ff_dim": False},
    "ministral3": {"rope_parameters": _MINISTRAL3},
    "mixtral": {"num_local_experts": 4},
    "phi3": {"pad_token_id": None, "eos_token_id": None},  # The defaults are outside the tiny vocabulary.
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": _EXPERTS,
    "qwen3_next": _QWEN3_5_MOE | {"num_hidden_layers": 3},  # Its last layer is recurrent.
    "qwen3_vl_moe": _EXPERTS,
    # The fourth layer is the first without rope. The default pad token is outside the tiny vocabulary.
    "smollm3": {"num_hidden_layers": 4, "pad_token_id": None},
    "sdar": {"mask_token_id": 7},
    "sdar_moe": {"mask_token_id": 7, **_EXPERTS},
    "llada2_moe": {
        "mask_token_id": 7,
        **_EXPERTS,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "partial_rotary_factor": 0.5,
        "n_group": 4,
        "topk_group": 2,
        "num_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "score_function": "sigmoid",
    },
}


def tiny_config(family: str, **overrides: Any) -> dict[str, Any]:
    """The fields of config.json. A multimodal family's are not nested, which Shoal reads alike."""
    return {
        "architectures": [FAMILIES[family].architecture],
        "model_type": family,
        "dtype": "float32",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "sliding_window": None,
        "tie_word_embeddings": False,
        **_SIZES,
        **_FAMILY_SIZES.get(family, {}),
        **overrides,
    }


def make_checkpoint(
    folder: Path,
    family: str = "llama",
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    sharded: bool = False,
    **config_overrides: Any,
) -> Path:
    """Writes config.json and the weights, over any that are there. Returns the folder."""
    config = tiny_config(family, dtype=str(dtype).removeprefix("torch.")) | config_overrides
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("model*.safetensors*"):
        stale.unlink()
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    generator = torch.Generator().manual_seed(seed)
    parameters = sorted(list_parameters(read_spec(folder)).values(), key=lambda each: "lm_head" in each.name)
    tensors = {
        each.name: _scaled(each, torch.randn(each.shape, generator=generator)).to(dtype)
        for each in parameters
    }
    if not sharded:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    places = {name: f"model-{number % 3 + 1:05}-of-00003.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        shard = {name: tensor for name, tensor in tensors.items() if places[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def rewrite(file: Path, changes: dict[str, torch.Tensor | None]) -> None:
    """Replaces or adds tensors in a safetensors file. None removes one."""
    tensors = load_file(file) | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, file, {"format": "pt"})


def spoil(folder: Path, name: str, value: float = float("nan"), at: int = -1) -> Path:
    """Overwrites one value of a tensor. Returns the folder."""
    tensor = load_file(folder / "model.safetensors")[name].clone()
    tensor.view(-1)[at] = value
    rewrite(folder / "model.safetensors", {name: tensor})
    return folder


def _scaled(parameter: Parameter, normal: torch.Tensor) -> torch.Tensor:
    """Layers outweigh the embedding and attention is sharp, so the next token depends on the context."""
    name = parameter.name
    if parameter.neutral is not None:
        return parameter.neutral + 0.2 * normal
    if name.endswith("bias"):
        return 0.2 * normal
    if name.endswith("A_log"):  # Some of DeltaNet's heads forget quickly, and others remember a whole prompt.
        return 2 * normal - 2
    if normal.ndim == 1:
        return normal
    gain = 1.0 if "mlp" in name else 1.5 if "attn" in name else 2.0
    return normal * gain / normal.shape[-1] ** 0.5
