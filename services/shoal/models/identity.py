"""The text that stands for a model's config in the fingerprint of its weights.

Fingerprints are stored in users' state.json, so this text is a stored format: for a config that a release
accepted, it never changes. That is why it leaves out each field of a spec that has its default. A field can
then be added without changing the text of any model that does not use it.
"""

from dataclasses import fields, is_dataclass

from shoal.models.config import ModelConfig
from shoal.models.rope import Rope, YarnBands
from shoal.models.spec import Activation, Mixture, Mlp, ModelSpec

# Release 0.1.0 served these, and described them in a flat form that their fingerprints keep.
_FIRST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "sdar", "sdar_moe", "llada2_moe")


def identity_text(spec: ModelSpec, config: ModelConfig) -> str:
    if spec.family not in _FIRST_FAMILIES or spec.pooling:
        return _describe(spec)
    rope, feed_forward = spec.attentions[0].rope, spec.layers[0].feed_forward
    # The flat form has no place for YaRN or for another activation, both of which that release refused.
    has_silu = isinstance(feed_forward, Mixture) or feed_forward.activation == Activation.SILU
    if rope and has_silu and not isinstance(rope.bands, YarnBands):
        return _first_release_text(spec, rope, config.count("intermediate_size"))
    return _describe(spec)


def _describe(value: object) -> str:
    if is_dataclass(value):
        given = [each for each in fields(value) if each.compare and getattr(value, each.name) != each.default]
        return _record("", **{each.name: _describe(getattr(value, each.name)) for each in given})
    if isinstance(value, tuple):
        return f"[{', '.join(map(_describe, value))}]"
    return str(value)


def _first_release_text(spec: ModelSpec, rope: Rope, mlp_size: int) -> str:
    """The names here are those of that release's classes. Its text does not say which layers are windowed."""
    attention, feed_forwards = spec.attentions[0], [layer.feed_forward for layer in spec.layers]
    mixtures = {at: each for at, each in enumerate(feed_forwards) if isinstance(each, Mixture)}
    experts = None
    if mixtures:
        names = "count chosen mlp_size normalised sigmoid biased scale groups chosen_groups shared"
        experts = _record("Experts", layers=tuple(mixtures), **_pick(mixtures[min(mixtures)], names))
    bands = rope.bands and _record(
        "Llama3Bands", **_pick(rope.bands, "original_context low_turns high_turns")
    )
    return _record(
        "ModelConfig",
        family=f"'{spec.family}'",
        **_pick(spec, "vocab_size context_length"),
        layers=len(spec.layers),
        hidden_size=spec.hidden_size,
        mlp_size=mlp_size,
        **_pick(attention, "heads kv_heads head_size"),
        norm_epsilon=spec.final_norm.epsilon,
        rope=_record("Rope", theta=rope.theta, slowdown=rope.slowdown, bands=bands, share=rope.share),
        sliding_window=spec.windows[-1],
        tied_embeddings=spec.tied_embeddings,
        **_pick(attention, "qkv_bias output_bias"),
        mlp_bias=any(isinstance(each, Mlp) and each.bias for each in feed_forwards),
        qk_norm=attention.qk_norm is not None,
        experts=experts,
        blocks=spec.blocks and _record("Blocks", **_pick(spec.blocks, "size mask_id")),
    )


def _pick(value: object, names: str) -> dict[str, object]:
    return {name: getattr(value, name) for name in names.split()}


def _record(name: str, **values: object) -> str:
    return f"{name}({', '.join(f'{key}={value}' for key, value in values.items())})"
