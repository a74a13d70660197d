"""Tiny random checkpoints that transformers builds and saves, so that Shoal has no say in their layout."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import tiny_config

_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
_QWEN_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_VISION |= {"head_dim": 8, "patch_size": 2}
# For each multimodal family, the model_type of its text model, and a tiny vision tower.
_MULTIMODAL = {
    "gemma4": ("gemma4_text", _VISION | {"num_key_value_heads": 2, "position_embedding_size": 4}),
    "gemma4_unified": ("gemma4_unified_text", {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}),
    "glm4v_moe": ("glm4v_moe_text", _QWEN_VISION | {"image_size": 4}),
    "lfm2_vl": ("lfm2", _VISION | {"model_type": "siglip2_vision_model", "num_patches": 4}),
    "kimi_k25": ("kimi_k2", _VISION | {"pos_emb_height": 2, "pos_emb_width": 2}),
    "mistral3": ("mistral", _VISION | {"model_type": "pixtral", "image_size": 4}),
    "qwen3_5": ("qwen3_5_text", _QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_VISION),
    "qwen3_vl": ("qwen3_vl_text", _QWEN_VISION),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _QWEN_VISION),
}
# transformers' names, where the publisher's are those of the code in its repository.
_IN_TRANSFORMERS = {
    "kimi_k2": "deepseek_v3",
    "KimiK25ForConditionalGeneration": "Kimi_K25ForConditionalGeneration",
}
LEFT_OUT = object()  # as a field's value, removes the field


def published_config(family: str, **overrides: Any) -> dict[str, Any]:
    """The overrides are the text model's. Its `model_type` may be one of them."""
    fields = {key: each for key, each in tiny_config(family, **overrides).items() if each is not LEFT_OUT}
    if family not in _MULTIMODAL:
        return fields
    text_type, vision = _MULTIMODAL[family]
    outer = {key: fields.pop(key) for key in ("architectures", "tie_word_embeddings") if key in fields}
    fields["model_type"] = overrides.get("model_type", text_type)
    return {**outer, "model_type": family, "text_config": fields, "vision_config": vision}


def transformers_config(fields: dict[str, Any]) -> Any:
    fields = copy.deepcopy(fields)
    model_type = fields.pop("model_type")
    return transformers.AutoConfig.for_model(_IN_TRANSFORMERS.get(model_type, model_type), **fields)


def build_model(fields: dict[str, Any]) -> Any:
    """No parameter or stored buffer keeps its initial value, which is often one that hides its use."""
    torch.set_num_threads(1)  # More would spin against every other busy process.
    model_class = getattr(transformers, _IN_TRANSFORMERS.get(name := fields["architectures"][0], name))
    model = model_class._from_config(transformers_config(fields), experts_implementation="eager").eval()
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        normal = torch.randn(tensor.shape, generator=generator)
        if name.endswith("gate_up_proj_bias"):  # so that gpt-oss's activation is clamped in some places
            tensor.copy_(4 * normal)
        elif tensor.ndim > 1:
            tensor.copy_(normal * 1.5 / tensor.shape[-1] ** 0.5)
        elif name.endswith(
            "A_log"
        ):  # so that some heads forget quickly, and others remember the whole prompt
            tensor.copy_(2 * normal - 2)
        else:
            tensor.copy_(bool((tensor == 1).all()) + 0.2 * normal)
    return model


def publish(folder: Path, fields: dict[str, Any], stacked: bool = False) -> Any:
    """Saves a model, with config.json as it is given. Returns the model.

    transformers keeps experts `stacked`, and for most families unstacks them as it saves, unless told not to.
    """
    model = build_model(fields)
    model.save_pretrained(folder, save_original_format=not stacked)
    (folder / "config.json").write_text(json.dumps(fields))
    if fields["model_type"] == "kimi_k25":  # transformers gives its layers the name of the vision tower's.
        tensors = load_file(folder / "model.safetensors")
        renamed = {name.replace("model.blocks.", "model.layers."): each for name, each in tensors.items()}
        save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    return model


@torch.no_grad()
def logits_of(model: Any, tokens: list[int]) -> np.ndarray:
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
