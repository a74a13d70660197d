"""Tiny seeded checkpoints, in the layout that transformers saves."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from shoal.checkpoint.model_config import read_spec
from shoal.models.families import FAMILIES
from shoal.models.parameters import Parameter, list_parameters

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
_FAMILY_SIZES = {
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gpt2": {"n_inner": 112, "tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS,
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


def make_checkpoint(
    folder: Path,
    family: str = "llama",
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    sharded: bool = False,
    **config_overrides: Any,
) -> Path:
    """Writes config.json and the weights, over any that are there. Returns the folder."""
    config = {
        "architectures": [FAMILIES[family].architecture],
        "model_type": family,
        "dtype": str(dtype).removeprefix("torch."),
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "sliding_window": None,
        "tie_word_embeddings": False,
        **_SIZES,
        **_FAMILY_SIZES.get(family, {}),
        **config_overrides,
    }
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
    gain = 1.0 if "mlp" in name else 1.5 if "attn" in name else 2.0
    return normal * gain / normal.shape[1] ** 0.5
