"""The text that stands for a model's config in the fingerprint of its weights.

Fingerprints are stored in users' state.json, so this text is a stored format: for a config that a release
accepted, it never changes. It looks like a repr, but follows no class. A new option that changes the model's
answers is appended to it only where that option is in use.
"""

from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.models.experts import Experts
from shoal.models.rope import Llama3Bands, Rope
from shoal.models.spec import ModelConfig


def identity_text(config: ModelConfig) -> str:
    return _record(
        "ModelConfig",
        family=f"'{config.family}'",
        vocab_size=config.vocab_size,
        context_length=config.context_length,
        layers=config.layers,
        hidden_size=config.hidden_size,
        mlp_size=config.mlp_size,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_size=config.head_size,
        norm_epsilon=config.norm_epsilon,
        rope=_rope(config.rope),
        sliding_window=config.sliding_window,
        tied_embeddings=config.tied_embeddings,
        qkv_bias=config.qkv_bias,
        output_bias=config.output_bias,
        mlp_bias=config.mlp_bias,
        qk_norm=config.qk_norm,
        experts=config.experts and _experts(config.experts),
        blocks=config.blocks and _blocks(config.blocks),
    )


def _rope(rope: Rope) -> str:
    bands = rope.bands and _bands(rope.bands)
    return _record("Rope", theta=rope.theta, slowdown=rope.slowdown, bands=bands, share=rope.share)


def _bands(bands: Llama3Bands) -> str:
    return _record(
        "Llama3Bands",
        original_context=bands.original_context,
        low_turns=bands.low_turns,
        high_turns=bands.high_turns,
    )


def _experts(experts: Experts) -> str:
    return _record(
        "Experts",
        layers=experts.layers,
        count=experts.count,
        chosen=experts.chosen,
        mlp_size=experts.mlp_size,
        normalised=experts.normalised,
        sigmoid=experts.sigmoid,
        biased=experts.biased,
        scale=experts.scale,
        groups=experts.groups,
        chosen_groups=experts.chosen_groups,
        shared=experts.shared,
    )


def _blocks(blocks: DiffusionBlocks) -> str:
    return _record("Blocks", size=blocks.size, mask_id=blocks.mask_id)


def _record(name: str, **values: object) -> str:
    return f"{name}({', '.join(f'{key}={value}' for key, value in values.items())})"
