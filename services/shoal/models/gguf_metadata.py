"""Translates a GGUF file's metadata to the fields of config.json, so that a family reads both alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.models.config import ModelConfig
from shoal.models.rope import llama3_scaling

Fields = dict[str, Any]

# These keys change nothing that Shoal computes. The embedding's shape gives the size of the vocabulary.
# The last two start the keys of an image encoder, which Google's Gemma 3 files describe and do not hold.
_WITHOUT_EFFECT = ("vocab_size", "rope.scaling.finetuned", "pooling_type", "mm.", "vision.")
_MOST_EXPERTS = 4096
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
        rope_slowdowns: list[float] | None,
    ) -> None:
        self.shapes, self._token_count, self._rope_slowdowns = shapes, token_count, rope_slowdowns
        self._all, self._prefix = metadata, f"{metadata.get('general.architecture')}."
        ignored = tuple(self._prefix + key for key in _WITHOUT_EFFECT)
        self._unread = {
            key for key in metadata if key.startswith(self._prefix) and not key.startswith(ignored)
        }

    def has(self, key: str) -> bool:
        return self._prefix + key in self._all

    def get(self, key: str, default: Any = None) -> Any:
        """The value, unchecked. An array is a list."""
        self._unread.discard(self._prefix + key)
        value = self._all.get(self._prefix + key, default)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def count(self, key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        return self._alone(key).count(self._prefix + key, default, most)

    def number(self, key: str, default: float | None = None) -> float:
        return self._alone(key).number(self._prefix + key, default)

    def require(self, key: str, only: object) -> None:
        """For a key that may be absent, and of which Shoal implements one value."""
        if self.get(key, only) != only:
            raise ValueError(f"{self._prefix}{key} must be {only}: no other value is supported")

    def refuse_unread(self) -> None:
        """An option that is zero or false is off, and so changes no answer."""
        for key in sorted(self._unread):
            if not isinstance(value := self._all[key], int | float) or value:
                raise ValueError(f"{key} is not supported")
        if self._rope_slowdowns is not None:
            raise ValueError("the tensor rope_freqs.weight is not supported with this model's rope")

    def sizes(self) -> Fields:
        """The fields that every family has."""
        return {
            # A file without weights still serves a tokenizer, or a worker with random weights.
            "vocab_size": self.shapes.get("token_embd.weight", [self._token_count])[0],
            "max_position_embeddings": self.count("context_length"),
            "num_hidden_layers": self.count("block_count"),
            "hidden_size": self.count("embedding_length"),
            "num_attention_heads": self.count("attention.head_count"),
            "tie_word_embeddings": "output.weight" not in self.shapes,
            "is_causal": self._alone("attention.causal").get(f"{self._prefix}attention.causal"),
        }

    def llama_fields(self, usual_theta: float = 10_000) -> Fields:
        """The sizes, and the fields of a model that has rope, RMSNorm and a gated MLP."""
        fields = self.sizes()
        heads = fields["num_attention_heads"]
        head_size = self.count("attention.key_length", fields["hidden_size"] // heads or None)
        self.require("attention.value_length", head_size)
        turning, theta = (
            self.count("rope.dimension_count", head_size),
            self.number("rope.freq_base", usual_theta),
        )
        return fields | {
            "intermediate_size": self.count("feed_forward_length"),
            "num_key_value_heads": self.count("attention.head_count_kv", heads),
            "head_dim": head_size,
            "rms_norm_eps": self.number("attention.layer_norm_rms_epsilon"),
            "rotary_dim": turning,
            "rope_theta": theta,
            "rope_scaling": self._rope_scaling(theta, turning),
            "attention_bias": "blk.0.attn_output.bias" in self.shapes,
            "mlp_bias": "blk.0.ffn_down.bias" in self.shapes,
            "sliding_window": None,
        }

    def expert_fields(self) -> Fields:
        return {
            "num_experts": self.count("expert_count", most=_MOST_EXPERTS),
            "num_experts_per_tok": self.count("expert_used_count"),
            "moe_intermediate_size": self.count("expert_feed_forward_length"),
        }

    def diffusion_fields(self) -> Fields:
        mask_id = self._all.get("tokenizer.ggml.mask_token_id")
        return {"mask_token_id": mask_id} if isinstance(mask_id, int) else {}

    def _rope_scaling(self, theta: float, turning: int) -> Fields | None:
        self.require("rope.scaling.attn_factor", 1)
        kind = self._alone("rope.scaling.type").choice(
            f"{self._prefix}rope.scaling.type", {each: each for each in ("none", "linear", "yarn")}, "linear"
        )
        factor = self.number("rope.scaling.factor") if self.get("rope.scaling.factor") else 1
        given = [key for key in _YARN_OPTIONS if self.get(f"rope.scaling.{key}")]
        if kind == "yarn":
            self.require("rope.scaling.yarn_ext_factor", 1)
            options = {_YARN_OPTIONS[key]: self.number(f"rope.scaling.{key}") for key in given}
            return {"rope_type": "yarn", "factor": factor, **options}
        if kind == "linear" and factor != 1:
            return {"rope_type": "linear", "factor": factor}
        slowdowns, self._rope_slowdowns = self._rope_slowdowns, None
        if slowdowns is None:
            return None
        if 2 * len(slowdowns) != turning or not (scaling := llama3_scaling(theta, slowdowns)):
            raise ValueError(
                "the tensor rope_freqs.weight is not Llama 3's rope scaling for this model's heads"
            )
        return scaling

    def _alone(self, key: str) -> ModelConfig:
        """A config of this one key, for the checks that configs have."""
        if not isinstance(value := self.get(key), int | float | str | None) or len(str(value)) > 100:
            raise ValueError(f"{self._prefix}{key} must be one short value, the same for every layer")
        return ModelConfig({self._prefix + key: value})


@dataclass(frozen=True)
class GgufArchitecture:
    """One value of `general.architecture`. GGUF does not mark a block-diffusion model as such."""

    model_type: str | None  # None if Shoal runs only the block-diffusion model of this architecture
    read_fields: Callable[[GgufMetadata], Fields]
    interleaved_rope: bool = False  # whether llama.cpp's converter reorders the rows of Q and K
    diffusion_model_type: str | None = None  # what the file is taken for when a block size is given

    def config(self, metadata: GgufMetadata, diffusion: bool) -> Fields:
        fields: Fields = {"model_type": self.model_type}
        if diffusion and self.diffusion_model_type:
            fields = {"model_type": self.diffusion_model_type, **metadata.diffusion_fields()}
        elif not self.model_type:
            raise ValueError(
                f"its architecture is supported only as {self.diffusion_model_type}, a block-diffusion model;"
                " if it is one, give --block-size"
            )
        fields |= self.read_fields(metadata)
        metadata.refuse_unread()
        return fields
