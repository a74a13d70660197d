"""transformers' classes under a block mask, as oracles for the block-diffusion families."""

import json
from functools import partial

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.denoising import denoise

_ORACLES = {"sdar": "qwen3", "sdar_moe": "qwen3_moe", "llada2_moe": "glm4_moe"}
_LLADA_NAMES = {
    "word_embeddings": "embed_tokens",
    "attention.dense": "self_attn.o_proj",
    "attention.query_layernorm": "self_attn.q_norm",
    "attention.key_layernorm": "self_attn.k_norm",
    "expert_bias": "e_score_correction_bias",
}


class Oracle:
    def __init__(self, folder, size):
        torch.set_num_threads(1)  # More would spin against every other busy process.
        config, tensors = (
            json.loads((folder / "config.json").read_text()),
            load_file(folder / "model.safetensors"),
        )
        self.size, self.mask_id = size, config["mask_token_id"]
        family = config.pop("model_type")
        if family == "llada2_moe":
            config |= {
                "n_routed_experts": config["num_experts"],
                "n_shared_experts": config["num_shared_experts"],
            }
            config |= {"use_qk_norm": True}
            tensors = dict(_as_glm(tensors, config))
        config = AutoConfig.for_model(_ORACLES[family], **config)
        self._model, report = AutoModelForCausalLM._model_mapping[type(config)].from_pretrained(
            None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        self.denoise = partial(denoise, self._propose, size=size, mask_id=self.mask_id)

    @torch.no_grad()
    def logits(self, tokens):
        blocks = torch.arange(len(tokens)) // self.size
        sees = (blocks <= blocks[:, None])[None, None]
        return self._model(torch.tensor([tokens]), attention_mask=sees, use_cache=False).logits[0]

    def _propose(self, tokens, _):
        probabilities = self.logits(tokens)[-self.size :].double().softmax(1)
        probabilities[:, self.mask_id] = -1
        confidences, proposed = probabilities.max(1)
        return list(zip(proposed.tolist(), confidences.tolist(), strict=True))


def _as_glm(tensors, config):
    rows = [
        config["head_dim"] * config[f"num_{each}_heads"] for each in ("attention", "key_value", "key_value")
    ]
    for name, tensor in tensors.items():
        for old, new in _LLADA_NAMES.items():
            name = name.replace(old, new)
        if "query_key_value" in name:
            for part, piece in zip("qkv", tensor.split(rows), strict=True):
                yield name.replace("attention.query_key_value", f"self_attn.{part}_proj"), piece
        else:
            yield name, tensor
