"""Translates a GGUF file's metadata to the fields of config.json, so that a family reads both alike."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal.models.config import ModelConfig
from shoal.models.rope import llama3_scaling, read_rope

Fields = dict[str, Any]

# These tensors say how much the rope slows each pair. They are part of the config, and no parameters.
ROPE_SLOWDOWNS = "rope_freqs.weight"
_LONGROPE_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
ROPE_TENSORS = (ROPE_SLOWDOWNS, *_LONGROPE_FACTORS.values())

# These keys change nothing that Shoal computes. The embedding's shape gives the size of the vocabulary.
_WITHOUT_EFFECT: tuple[str, ...] = ("vocab_size", "rope.scaling.finetuned", "pooling_type")
# These matter only for images. Google's Gemma 3 files describe an image encoder that they do not hold.
_WITHOUT_EFFECT += ("mm.", "vision.", "rope.dimension_sections", "n_deepstack_layers")
_MOST_EXPERTS = _MOST_LAYERS = 4096
_SIGMOID = 2  # as expert_gating_func numbers it
_YARN_OPTIONS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


class GgufMetadata:
    """The keys of the file's architecture, without their prefix: "block_count" is `llama.block_count`.

    It notes which keys are asked for, so that the others can be refused. A bad one raises a ValueError.
    """

    def __init__(
        self,
        metadata: Mapping[str, Any],
        shapes: Mapping[str, tuple[int, ...]],
        token_count: int | None,
        rope_tensors: Mapping[str, list[float]],
    ) -> None:
        self.shapes, self._token_count, self._rope_tensors = shapes, token_count, dict(rope_tensors)
        self._all, self._prefix = metadata, f"{metadata.get('general.architecture')}."
        ignored = tuple(self._prefix + key for key in _WITHOUT_EFFECT)
        self._unread = {
            key for key in metadata if key.startswith(self._prefix) and not key.startswith(ignored)
        }

    def has(self, key: str) -> bool:
        return self._prefix + key in self._all

    def has_tensor(self, *names: str) -> bool:
        """Whether any layer has one of these, such as "attn_q.bias"."""
        return any(name.split(".", 2)[-1] in names for name in self.shapes)

    def take_rope_tensor(self, name: str) -> list[float] | None:
        """The tensor's values, or None. `refuse_unread` refuses a rope tensor that was never taken."""
        return self._rope_tensors.pop(name, None)

    def get(self, key: str, default: Any = None) -> Any:
        """The value, unchecked. An array is a list."""
        self._unread.discard(self._prefix + key)
        value = self._all.get(self._prefix + key, default)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def count(self, key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        return self._alone(key).count(self._prefix + key, default, most)

    def number(self, key: str, default: float | None = None) -> float:
        return self._alone(key).number(self._prefix + key, default)

    def layer_count(self) -> int:
        """The number of layers, without the extra ones that some models have for multi-token prediction."""
        stored = self.count("block_count", most=_MOST_LAYERS)
        return stored - self.count("nextn_predict_layers", 0, most=stored - 1)

    def per_layer(self, key: str) -> list[int]:
        """A count or a truth value for each layer. The file may give one for all of them."""
        count = self.layer_count()
        if not isinstance(values := self.get(key), list):
            return [self.count(key)] * count
        if len(values) < count or not all(isinstance(each, int) and each >= 0 for each in values):
            raise ValueError(f"{self._prefix}{key} must have a whole number for each of the {count} layers")
        return values[:count]

    def require(self, key: str, only: object) -> None:
        """Raises unless the key is absent, or has the one value that Shoal implements."""
        if self.get(key, only) != only:
            raise ValueError(f"{self._prefix}{key} must be {only}: no other value is supported")

    def refuse_unread(self) -> None:
        """An option that is zero or false is off, and so changes no answer."""
        for key in sorted(self._unread):
            if not isinstance(value := self._all[key], int | float) or value:
                raise ValueError(f"{key} is not supported")
        if self._rope_tensors:
            raise ValueError(f"the tensor {min(self._rope_tensors)} is not supported with this model's rope")

    def sizes(self) -> Fields:
        """The fields that every family has."""
        return {
            # A file without weights still serves a tokenizer, or a worker with random weights.
            "vocab_size": self.shapes.get("token_embd.weight", [self._token_count])[0],
            "max_position_embeddings": self.count("context_length"),
            "num_hidden_layers": self.layer_count(),
            "hidden_size": self.count("embedding_length"),
            "num_attention_heads": self.count("attention.head_count"),
            "tie_word_embeddings": "output.weight" not in self.shapes,
            "is_causal": self._alone("attention.causal").get(f"{self._prefix}attention.causal"),
        }

    def llama_fields(
        self, usual_theta: float = 10_000, *, kv_heads: int = 0, mlp_size: int = 0, value_size: int = 0
    ) -> Fields:
        """The sizes, and the fields of a model that has rope, RMSNorm and a gated MLP.

        The caller gives a size itself where that differs between layers, or where V's differs from K's.
        """
        fields = self.sizes()
        heads = fields["num_attention_heads"]
        head_size = self.count("attention.key_length", fields["hidden_size"] // heads or None)
        self.require("attention.value_length", value_size or head_size)
        # The config of a model that has experts in every layer may give no other MLP's size.
        usual_mlp_size = self.count("expert_feed_forward_length", 0) if self.has("expert_count") else 0
        turning, theta = (
            self.count("rope.dimension_count", head_size),
            self.number("rope.freq_base", usual_theta),
        )
        return fields | {
            "intermediate_size": mlp_size or self.count("feed_forward_length", usual_mlp_size or None),
            "num_key_value_heads": kv_heads or self.count("attention.head_count_kv", heads),
            "head_dim": head_size,
            "rms_norm_eps": self.number("attention.layer_norm_rms_epsilon"),
            "rotary_dim": turning,
            "rope_theta": theta,
            "rope_scaling": self._rope_scaling(theta, turning),
            "attention_bias": self.has_tensor("attn_output.bias"),
            "mlp_bias": self.has_tensor("ffn_down.bias"),
            "sliding_window": None,
        }

    def expert_fields(self, usual_size: int | None = None) -> Fields:
        return {
            "num_experts": self.count("expert_count", most=_MOST_EXPERTS),
            "num_experts_per_tok": self.count("expert_used_count"),
            "moe_intermediate_size": self.count("expert_feed_forward_length", usual_size),
        }

    def sigmoid_expert_fields(self) -> Fields:
        """The fields of experts that are routed as DeepSeek V3's are. Some families rename them."""
        fields, shared = self.expert_fields(), self.count("expert_shared_count", 0)
        self.require("expert_gating_func", _SIGMOID)
        self.require("expert_shared_feed_forward_length", shared * fields["moe_intermediate_size"])
        return fields | {
            "num_shared_experts": shared,
            "first_k_dense_replace": self.count("leading_dense_block_count", 0),
            "n_group": self.count("expert_group_count", 1),
            "topk_group": self.count("expert_group_used_count", 1),
            "routed_scaling_factor": self.number("expert_weights_scale", 1),
            "norm_topk_prob": bool(self.get("expert_weights_norm")),
            "moe_router_enable_expert_bias": self.has_tensor("exp_probs_b.bias"),
        }

    def diffusion_fields(self) -> Fields:
        mask_id = self._all.get("tokenizer.ggml.mask_token_id")
        return {"mask_token_id": mask_id} if isinstance(mask_id, int) else {}

    def _rope_scaling(self, theta: float, turning: int) -> Fields | None:
        if all(name in self._rope_tensors for name in _LONGROPE_FACTORS.values()):
            return self._longrope()
        self.require("rope.scaling.attn_factor", 1)
        kind = self._alone("rope.scaling.type").choice(
            f"{self._prefix}rope.scaling.type", {each: each for each in ("none", "linear", "yarn")}, "linear"
        )
        factor = self.number("rope.scaling.factor") if self.get("rope.scaling.factor") else 1
        given = [key for key in _YARN_OPTIONS if self.get(f"rope.scaling.{key}")]
        if kind == "yarn":
            self.require("rope.scaling.yarn_ext_factor", 1)
            options: Fields = {_YARN_OPTIONS[key]: self.number(f"rope.scaling.{key}") for key in given}
            if self.has("rope.scaling.yarn_truncate"):
                options["truncate"] = bool(self.get("rope.scaling.yarn_truncate"))
            return {"rope_type": "yarn", "factor": factor, **options}
        if kind == "linear" and factor != 1:
            return {"rope_type": "linear", "factor": factor}
        if (slowdowns := self.take_rope_tensor(ROPE_SLOWDOWNS)) is None:
            return None
        if 2 * len(slowdowns) != turning or not (scaling := llama3_scaling(theta, slowdowns)):
            raise ValueError(
                "the tensor rope_freqs.weight is not Llama 3's rope scaling for this model's heads"
            )
        return scaling

    def _longrope(self) -> Fields:
        self.require("rope.scaling.type", "longrope")
        original_context = self.count("rope.scaling.original_context_length")
        scaling: Fields = {key: self.take_rope_tensor(name) for key, name in _LONGROPE_FACTORS.items()}
        scaling |= {"rope_type": "longrope", "original_max_position_embeddings": original_context}
        # The converter stores the usual magnitude as a float32. Leaving it out gives the folder's spec.
        usual = ModelConfig(
            {"rope_scaling": scaling, "max_position_embeddings": self.count("context_length")}
        )
        magnitude = self.number("rope.scaling.attn_factor", 1)
        is_usual = math.isclose(magnitude, read_rope(usual).magnitude, rel_tol=1e-6)
        return scaling if is_usual else scaling | {"attention_factor": magnitude}

    def _alone(self, key: str) -> ModelConfig:
        """A config of this one key, for the checks that configs have."""
        if not isinstance(value := self.get(key), int | float | str | None) or len(str(value)) > 100:
            raise ValueError(f"{self._prefix}{key} must be one short value, the same for every layer")
        return ModelConfig({self._prefix + key: value})
