"""Each operation on each back end, against its definition in float64.

A case takes rows x, and returns what the back end makes of them and what it should. No size divides a vector.
"""

import math
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.common.settings import WorkerSettings
from shoal.models.parameters import MixtureWeights, MlpWeights, NormWeights
from shoal.models.rope import Rope, YarnBands
from shoal.models.spec import Activation, Attention, Layer, Mixture, Mlp, ModelSpec, Norm
from shoal.worker.kernels.operations import Operations
from shoal.worker.runner.backends import open_backend
from tests.worker.models.driving import Feed, make_step

ROWS, WIDTH = 44, 70
LOGIT_ROWS = [0, 17, 18, 43]
PLAIN = Attention(heads=6, kv_heads=2, head_size=22, scale=0.3, rope=Rope(1000))
BACKENDS = ["reference", "cpu", *["triton"] * (sys.platform == "linux")]
NARROW_TYPES = ["float16", "bfloat16", "int8"]  # of the KV cache
ACTIVATIONS = {
    Activation.SILU: lambda x: x / (1 + np.exp(-x)),
    Activation.GELU_TANH: lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


class Bench:
    """Makes random weights. Each comes as the back end stores it, and as what it should do."""

    def __init__(self, store):
        self._store, self._chance = store, np.random.default_rng(0)

    def values(self, *shape):
        return self._chance.standard_normal(shape).astype(np.float32)

    def table(self, rows):
        values = self.values(rows, WIDTH)
        return self._store.matrix([values.copy()], None, False), values.astype(np.float64)

    def linear(self, outputs, inputs, biased=False, gated=False):
        weight, bias = self.values(outputs, inputs) / inputs**0.5, self.values(outputs) if biased else None
        return self._store.matrix([weight], bias, gated), lambda x: x @ weight.T + (bias if biased else 0)

    def selection(self, outputs):
        """A linear map with one input for each output, so that every back end computes the very same bits."""
        inputs, factors = self._chance.integers(WIDTH, size=outputs), self.values(outputs)
        weight = np.eye(WIDTH, dtype=np.float32)[inputs] * factors[:, None]
        return self._store.matrix([weight], None, False), lambda x: x.astype(np.float32)[:, inputs] * factors

    def vector(self, size):
        return self._store.vector(values := self.values(size)), values

    def norm(self, size, centered=False):
        (scale, scales), (bias, biases) = self.vector(size), self.vector(size) if centered else (None, 0)

        def apply(x):
            x = x - x.mean(-1, keepdims=True) if centered else x
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * scales + biases

        return NormWeights(Norm(epsilon=0.1, centered=centered), scale, bias), apply

    def mlp(self, spec):
        up, apply_up = self.linear(spec.size * (1 + spec.gated), WIDTH, spec.bias, spec.gated)
        down, apply_down = self.linear(WIDTH, spec.size)

        def apply(x):
            y = apply_up(x)
            return apply_down(
                ACTIVATIONS[spec.activation](y[:, : spec.size]) * (y[:, spec.size :] if spec.gated else 1)
            )

        return MlpWeights(spec, up, down), apply


def embed(bench, x):
    table, values = bench.table(WIDTH)
    return lambda ops, _: ops.embed(table, 2.5), 2.5 * values[TOKENS]


def embed_positions(bench, x):
    table, values = bench.table(ROWS)
    return lambda ops, rows: ops.embed_positions(table, rows), x + values


def norm(bench, x, centered):
    weights, apply = bench.norm(WIDTH, centered)
    return lambda ops, rows: ops.norm(rows, weights), apply(x)


def add(bench, x):
    matrix, apply = bench.linear(WIDTH, WIDTH)
    return lambda ops, rows: ops.add(ops.project(rows, matrix), rows), x + apply(x)


def project(bench, x, biased, adds):
    (first, apply_first), (second, apply) = bench.linear(37, WIDTH, biased), bench.linear(WIDTH, 37, biased)
    expected = apply(apply_first(x)) + x * adds
    return lambda ops, rows: ops.project(ops.project(rows, first), second, rows if adds else None), expected


def project_up(bench, x, **options):
    mlp, apply = bench.mlp(Mlp(size=37, **options))
    return lambda ops, rows: ops.project(ops.project_up(rows, mlp), mlp.down), apply(x)


def mix_experts(bench, x, adds, **options):
    spec = Mixture(count=6, chosen=2, mlp_size=21, **options)
    (router, route), experts = bench.linear(6, WIDTH), [bench.mlp(Mlp(size=21)) for _ in range(6)]
    bias, biases = bench.vector(6) if spec.biased else (None, 0)
    scores = 1 / (1 + np.exp(-route(x))) if spec.sigmoid else softmax(route(x))
    ranking = (scores + biases).reshape(ROWS, spec.groups, -1)
    strengths = np.sort(ranking)[..., -2:].sum(2)
    ranking[strengths < np.sort(strengths)[:, [-spec.chosen_groups]]] = -np.inf
    ranking = ranking.reshape(ROWS, -1)
    weights = scores * (ranking >= np.sort(ranking)[:, [-spec.chosen]])
    weights *= spec.scale / (weights.sum(1, keepdims=True) if spec.normalised else 1)
    expected = x * adds + sum(weights[:, [at]] * apply(x) for at, (_, apply) in enumerate(experts))
    mixture = MixtureWeights(spec, router, bias, [each for each, _ in experts])
    return lambda ops, rows: ops.mix_experts(rows, mixture, rows if adds else None), expected


def attend(bench, x, attention=PLAIN, block_size=1, narrows=False, cache_type=None):
    """With rotate_and_store and keep_logit_rows, whose effects only attention shows."""
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    # A narrow cache would turn a difference in K's last bit into a whole step, so there K must be exact.
    width = (heads + 2 * kv_heads) * size
    qkv, apply_qkv = bench.selection(width) if cache_type else bench.linear(width, WIDTH)
    output, apply = bench.linear(WIDTH, heads * size)
    q, k, v = np.split(apply_qkv(x).reshape(ROWS, -1, size), [heads, heads + kv_heads], 1)
    norms = None
    if attention.qk_norm:
        norms, (apply_q, apply_k) = zip(bench.norm(size), bench.norm(size), strict=True)
        q, k = apply_q(q), apply_k(k)
    at = np.arange(ROWS)
    if rope := attention.rope:
        turns = rope.magnitude * np.exp(1j * at[:, None, None] * rope.frequencies(size))
        pairs = turns.shape[-1]
        for each in (q, k):
            turned = (each[..., :pairs] + 1j * each[..., pairs : 2 * pairs]) * turns
            each[..., : 2 * pairs] = np.concatenate([turned.real, turned.imag], -1)
    if cache_type:
        k, v = rounded(k, cache_type), rounded(v, cache_type)
    k, v = (each.repeat(attention.group_size, 1) for each in (k, v))
    visible = (at // block_size <= at[:, None] // block_size) & (
        at > at[:, None] - (attention.window or ROWS)
    )
    weights = softmax(np.where(visible, np.einsum("qhd,khd->hqk", q, k) * attention.scale, -np.inf))
    expected = x + apply(np.einsum("hqk,khd->qhd", weights, v).reshape(ROWS, -1))

    def run(ops, rows):
        queries = ops.rotate_and_store(ops.project(rows, qkv), 0, norms)
        if narrows:
            rows, queries = ops.keep_logit_rows(rows, queries)
        return ops.project(ops.attend(queries, 0), output, rows)

    return run, expected[LOGIT_ROWS] if narrows else expected


def rounded(heads, cache_type):
    """What a cache of that type gives back for float32 heads."""
    if cache_type == "int8":
        scales = np.maximum(np.abs(heads).max(-1, keepdims=True) * np.float32(1 / 127), np.float32(2**-126))
        return (np.rint(heads / scales) * scales).astype(np.float64)
    if cache_type == "float16":
        return heads.clip(-65504, 65504).astype(np.float16).astype(np.float64)
    return torch.tensor(heads).bfloat16().double().numpy()


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


TOKENS = np.random.default_rng(1).permutation(WIDTH)[:ROWS].tolist()
GROUPED = {"sigmoid": True, "biased": True, "groups": 3, "chosen_groups": 2, "scale": 2.5}
CASES = {
    "embed": partial(embed),
    "embed_positions": partial(embed_positions),
    "RMSNorm": partial(norm, centered=False),
    "LayerNorm": partial(norm, centered=True),
    "add": partial(add),
    "project": partial(project, biased=False, adds=False),
    "project onto, biased": partial(project, biased=True, adds=True),
    **{
        f"project_up, {activation}{', gated' * gated}": partial(
            project_up, activation=activation, gated=gated, bias=not gated
        )
        for activation in Activation
        for gated in (True, False)
    },
    "experts, softmax": partial(mix_experts, adds=False, normalised=False),
    "experts, in groups": partial(mix_experts, adds=True, normalised=True, **GROUPED),
    "attend": partial(attend),
    "attend, no rope": partial(attend, attention=replace(PLAIN, rope=None)),
    "attend, norms, no rope": partial(attend, attention=replace(PLAIN, rope=None, qk_norm=Norm(epsilon=0.1))),
    "attend, partial YaRN": partial(
        attend, attention=replace(PLAIN, rope=Rope(1000, 4, YarnBands(16, 1, 32), 0.55, 1.2))
    ),
    "attend, window of 1": partial(attend, attention=replace(PLAIN, window=1)),
    "attend, window, logit rows": partial(attend, attention=replace(PLAIN, window=19), narrows=True),
    "attend, blocks": partial(attend, block_size=4),
    **{
        f"attend, {each} cache, {name}": partial(attend, cache_type=each, **options)
        for each in NARROW_TYPES
        for name, options in {
            "window": {"attention": replace(PLAIN, rope=None, window=19)},
            "blocks": {"attention": replace(PLAIN, rope=None), "block_size": 4},
        }.items()
    },
}


def one_layer_spec(attention, block_size=None):
    norm = Norm(epsilon=0.1)
    return ModelSpec(
        vocab_size=WIDTH,
        context_length=64,
        hidden_size=WIDTH,
        layers=(Layer(mixer=attention, feed_forward=Mlp(size=1), norm=norm),),
        final_norm=norm,
        tied_embeddings=True,
        blocks=DiffusionBlocks(block_size, 0) if block_size else None,
        dtype="float32",
    )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", BACKENDS)
def test_an_operation_does_what_its_definition_says(name, case):
    options = CASES[case].keywords
    spec = one_layer_spec(options.get("attention", PLAIN), options.get("block_size"))
    settings = WorkerSettings(
        backend=name, device="cpu", threads=1, max_step_tokens=64, kv_cache_dtype=options.get("cache_type")
    )
    backend = open_backend(spec, settings)
    bench = Bench(backend.store())
    table, values = bench.table(WIDTH)
    run, expected = CASES[case](bench, values[TOKENS])
    executor = backend.executor(SimpleNamespace(forward=lambda ops: run(ops, ops.embed(table, 1))), [4])
    executor.forward(make_step(Feed(TOKENS, 0, [3, 0, 2], LOGIT_ROWS if options.get("narrows") else None)))
    np.testing.assert_allclose(executor.logits(), expected, rtol=0, atol=2e-5)


def test_every_operation_has_a_case():
    ops = Mock(Operations, **{"keep_logit_rows.return_value": (None, None)})
    for case in CASES.values():
        case(Bench(Mock()), np.ones((ROWS, WIDTH)))[0](ops, None)
    unused = {name for name in vars(Operations) if name[0] != "_"} - {name for name, *_ in ops.method_calls}
    assert unused == {"all_reduce", "all_gather"}  # These take several processes: see parallel/test_ranks.py.
