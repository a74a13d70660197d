"""The small computations that are compared: single operations, and tiny whole models.

Together they call every operation in kernels/operations.py, as a test checks. They share their sizes, so
that a card has few kernels to compile. No whole model has experts: after a few layers in 16 bits, a healthy
card may choose another expert for a row than `reference` does.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from shoal.checkpoint.quantized_matrix import DOUBLED_FP4, FP8, INT4, INT8, Coding
from shoal.checkpoint.tensors import BFLOAT16, FLOAT16, FLOAT32
from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.common.pooling import PoolingMode
from shoal.models.rope import Rope
from shoal.models.spec import (
    Activation,
    Attention,
    DeltaNet,
    Latent,
    Layer,
    Mixer,
    Mixture,
    Mlp,
    ModelSpec,
    Norm,
    Pooling,
    QueryGrowth,
    ShortConvolution,
)
from shoal.models.tensor_names import TensorNames
from shoal.models.weights import ModelWeights
from shoal.worker.doctor.trial_weights import QuantizedForm
from shoal.worker.doctor.workload import MOST_ROWS
from shoal.worker.kernels.operations import Operations
from shoal.worker.runner.mixers import Mixing

Ops = Operations[Any, Any, Any]
Weights = ModelWeights[Any, Any]
Probe = Callable[[Ops, Any, Weights], Any]  # from the embedded tokens to rows of the same width

WIDTH = 256  # of the hidden state, and of the vocabulary too, so that any rows can leave a step as its logits
CONTEXT = 1024

NORM = Norm(epsilon=1e-5)
ATTENTION = Attention(heads=4, kv_heads=2, head_size=128, scale=128**-0.5, rope=Rope(10_000))
MLP = Mlp(size=384)
_ONE_UP_NAME = TensorNames(gate_up=("gate_up_proj",))  # It serves with gates and without.
_WINDOWED = Attention(
    heads=4,
    kv_heads=1,
    head_size=64,
    scale=64**-0.5,
    rope=Rope(10_000, share=0.5),
    window=24,
    qk_norm=NORM,
    value_norm=NORM,
    sinks=True,
    output_gate=True,
    query_growth=QueryGrowth(rate=0.1, interval=16),
)
_LATENT = replace(
    ATTENTION,
    kv_heads=1,
    head_size=160,
    latent=Latent(rank=128, rope_size=32, key_size=64, value_size=64, query_rank=WIDTH, norm=NORM),
)
# With a small epsilon, its norm would magnify the rounding errors of a head whose output is near zero.
_DELTA_NET = DeltaNet(
    key_heads=1, value_heads=2, key_size=32, value_size=32, convolution_width=4, norm=Norm(epsilon=1e-3)
)
_CONVOLUTION = ShortConvolution(channels=WIDTH, convolution_width=3, bias=True)
_EXPERTS = Mixture(count=4, chosen=2, mlp_size=128, normalised=True)
_GROUPED_EXPERTS = replace(
    _EXPERTS,
    count=8,
    groups=4,
    chosen_groups=2,
    sigmoid=True,
    biased=True,
    scale=2.5,
    linear_biases=True,
    expert_scales=True,
)

# Each stands for the formats that reach the kernels in the same form.
FORMS = {
    "8-bit": QuantizedForm(INT8, 32, FLOAT16),
    "4-bit": QuantizedForm(INT4, 128, BFLOAT16),
    "4-bit K-quant": QuantizedForm(Coding(4), 32, range(64), range(64)),
    "6-bit K-quant": QuantizedForm(Coding(6, zero=32), 16, range(-128, 128)),
    "MXFP4": QuantizedForm(DOUBLED_FP4, 32, BFLOAT16),
    "FP8": QuantizedForm(FP8, None, FLOAT32),
    "block FP8": QuantizedForm(FP8, 128, BFLOAT16),
}


@dataclass(frozen=True)
class Trial:
    spec: ModelSpec
    probe: Probe | None = None  # Without one, the decoder runs the whole model.
    form: QuantizedForm | None = None  # of its matrices, if they are quantized
    # How many of a single operation's rounding errors its results may be off by; see tolerances.py.
    depth: float = 1
    adapted: bool = False  # whether a whole model's sequences run with adapters, of which one has none


def tiny_spec(*mixers: Mixer, feed_forward: Mlp | Mixture = MLP, **fields: Any) -> ModelSpec:
    """A layer for each mixer."""
    layers = tuple(Layer(mixer=each, feed_forward=feed_forward, norm=NORM) for each in mixers or [ATTENTION])
    sizes = {"vocab_size": WIDTH, "hidden_size": WIDTH, "context_length": CONTEXT}
    return ModelSpec(**{**sizes, "layers": layers, "final_norm": NORM, "tied_embeddings": False, **fields})


def _positions(ops: Ops, x: Any, weights: Weights) -> Any:
    return ops.embed_positions(weights.positions, x)


def _norm(ops: Ops, x: Any, weights: Weights) -> Any:
    return ops.norm(x, weights.final_norm)


def _elementwise(ops: Ops, x: Any, weights: Weights) -> Any:
    other = ops.embed(weights.head, 16)
    gated = ops.scale(ops.gate(x, other, Activation.GELU_TANH), weights.layers[0].scale)
    return ops.cap(ops.add(gated, other), 2)


def _product(ops: Ops, x: Any, weights: Weights) -> Any:
    return ops.project(x, weights.head)


def _mlp(ops: Ops, x: Any, weights: Weights) -> Any:
    mlp = weights.layers[0].feed_forward.mlp
    assert mlp
    return ops.project(ops.project_up(x, mlp), mlp.down, ops.embed(weights.head, 4))


def _experts(ops: Ops, x: Any, weights: Weights) -> Any:
    mixture = weights.layers[0].feed_forward.mixture
    assert mixture
    if mixture.spec.groups == 1:
        return ops.mix_experts(x, mixture, None)
    return ops.mix_experts(x, mixture, ops.embed(weights.head, 4), routed_by=ops.embed(weights.head, 16))


def _mixer(ops: Ops, x: Any, weights: Weights) -> Any:
    mixer = weights.layers[0].mixer
    return ops.project(Mixing(ops, 0, narrows=False).run(x, mixer), mixer.output)


def _mlp_trial(embedding_scale: float = 1, **fields: Any) -> Trial:
    spec = tiny_spec(feed_forward=replace(MLP, **fields), embedding_scale=embedding_scale, names=_ONE_UP_NAME)
    return Trial(spec, _mlp)


_SCALED_LAYER = Layer(mixer=ATTENTION, feed_forward=MLP, norm=NORM, scaled=True)
_ENCODER_LAYER = Layer(
    mixer=Attention(heads=4, kv_heads=4, head_size=64, scale=64**-0.5, rope=None, qkv_bias=True),
    feed_forward=replace(MLP, activation=Activation.GELU, gated=False, bias=True),
    norm=replace(NORM, centered=True),
    norms_after=True,
)


def _encoder_trial(mode: PoolingMode) -> Trial:
    spec = tiny_spec(
        layers=(_ENCODER_LAYER,),
        final_norm=_ENCODER_LAYER.norm,
        tied_embeddings=True,
        context_length=MOST_ROWS,
        learned_positions=MOST_ROWS,
        token_types=2,
        bidirectional=True,
        pooling=Pooling(mode=mode),
        names=_ONE_UP_NAME,
    )
    return Trial(spec, depth=2)


OPERATIONS = {
    "embeddings": Trial(tiny_spec(learned_positions=CONTEXT, embedding_scale=1.5), _positions),
    "RMSNorm": Trial(tiny_spec(embedding_scale=2), _norm),
    "LayerNorm": Trial(tiny_spec(embedding_scale=2, final_norm=replace(NORM, centered=True)), _norm),
    "gate, scale, add and cap": Trial(tiny_spec(layers=(_SCALED_LAYER,)), _elementwise),
    "dense product": Trial(tiny_spec(), _product),
    "MLP with SiLU": _mlp_trial(),
    "MLP with GELU": _mlp_trial(activation=Activation.GELU_TANH),
    "MLP with clamped SiLU": _mlp_trial(4, activation=Activation.CLAMPED_SILU, bias=True),
    "MLP without gates": _mlp_trial(activation=Activation.GELU_TANH, gated=False, bias=True),
    "MLP with tanh": _mlp_trial(activation=Activation.TANH, gated=False, bias=True),
    "experts": Trial(tiny_spec(feed_forward=_EXPERTS), _experts),
    "experts in groups": Trial(tiny_spec(feed_forward=_GROUPED_EXPERTS), _experts),
    "attention": Trial(tiny_spec(), _mixer, depth=2),
    "attention with a window and sinks": Trial(tiny_spec(_WINDOWED), _mixer, depth=2),
    "attention in diffusion blocks": Trial(tiny_spec(blocks=DiffusionBlocks(4, 0)), _mixer, depth=2),
    "latent attention": Trial(tiny_spec(_LATENT), _mixer, depth=2),
    # A model must have an attention layer, which these two leave unused.
    "short convolution": Trial(tiny_spec(_CONVOLUTION, ATTENTION), _mixer, depth=2),
    "Gated DeltaNet": Trial(tiny_spec(_DELTA_NET, ATTENTION), _mixer, depth=4),
}
QUANTIZED = {f"{name} MLP": Trial(tiny_spec(), _mlp, form, depth=2) for name, form in FORMS.items()} | {
    f"{name} experts": Trial(tiny_spec(feed_forward=_EXPERTS), _experts, FORMS[name], depth=2)
    for name in ("8-bit", "4-bit", "MXFP4", "FP8", "block FP8")
}
MODELS = {
    "tiny model": Trial(tiny_spec(), depth=2),
    "tiny hybrid model": Trial(tiny_spec(_WINDOWED, _LATENT, _CONVOLUTION, _DELTA_NET), depth=4),
}
# The names of the tiny encoders. Pooling the last row takes the same kernels as the first.
ENCODERS = {mode: f"{mode} pooling" for mode in (PoolingMode.FIRST, PoolingMode.MEAN, PoolingMode.MAX)}
MODELS |= {name: _encoder_trial(mode) for mode, name in ENCODERS.items()}
ADAPTED = {
    "adapters": Trial(tiny_spec(), depth=3, adapted=True),
    "adapters on 4 bits": Trial(tiny_spec(), form=FORMS["4-bit"], depth=3, adapted=True),
    # Every row takes every expert, since rounding could flip a close choice.
    "adapters on experts": Trial(
        tiny_spec(_LATENT, feed_forward=replace(_EXPERTS, count=2)), depth=4, adapted=True
    ),
}
TRIALS = OPERATIONS | QUANTIZED | MODELS | ADAPTED
