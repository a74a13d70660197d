"""What the cases of test_conformance.py are made of.

A case takes a Bench and rows x. It returns a function that runs operations on a back end's rows, and what
that function should give, in float64. No size divides a vector.
"""

import math
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.common.settings import WorkerSettings
from shoal.models.rope import Rope
from shoal.models.spec import Activation, Attention, Layer, Mlp, ModelSpec, Norm
from shoal.models.weights import MlpWeights, NormWeights
from shoal.worker.kernels.adapters import AdaptableMatrix, AdapterRoom, LowRank
from shoal.worker.runner.backends import open_backend

ROWS, WIDTH = 44, 70
POISON, *TOKENS = np.random.default_rng(1).permutation(WIDTH)[: 1 + ROWS].tolist()
LOGIT_ROWS = [0, 17, 18, 43]
PLAIN = Attention(heads=6, kv_heads=2, head_size=22, scale=0.3, rope=Rope(1000))
ACTIVATIONS = {
    Activation.SILU: lambda x: x * sigmoid(x),
    Activation.GELU_TANH: lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    Activation.SIGMOID: lambda x: sigmoid(x),
}
ENCODER_ACTIVATIONS = {
    Activation.GELU: lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    Activation.TANH: np.tanh,
}


class Bench:
    """Makes random weights. Each comes as the back end stores it, and as what it should do."""

    def __init__(self, store):
        self._store, self._chance = store, np.random.default_rng(0)
        self.adaptable, self.updates = [], [{}, {}]  # the room's matrices, and each slot's updates of them

    def values(self, *shape):
        return self._chance.standard_normal(shape).astype(np.float32)

    def table(self, rows, poisoned=False):
        values = self.values(rows, WIDTH)
        if poisoned:
            values[POISON] = np.nan
        return self._store.matrix([values.copy()], None, False), values.astype(np.float64)

    def linear(self, outputs, inputs, biased=False, gated=False, gain=1):
        weight = self.values(outputs, inputs) * gain / inputs**0.5
        bias = self.values(outputs) if biased else None
        return self._store.matrix([weight], bias, gated), lambda x: x @ weight.T + (bias if biased else 0)

    def adapted_linear(self, outputs, inputs, runs_by_slot, gated=False):
        """Each run is an update's first output, its end and its rank. The function takes each row's slot."""
        matrix, apply = self.linear(outputs, inputs, biased=True, gated=gated)
        changes = np.zeros((len(self.updates) + 1, outputs, inputs))  # The last is for NO_ADAPTER.
        for slot, runs in enumerate(runs_by_slot):
            for first, end, rank in runs:
                down, up = self.values(rank, inputs) / np.float32(inputs**0.5), self.values(end - first, rank)
                update = LowRank(first_output=first, down=down, up=up, scale=0.5 / rank)
                self.updates[slot].setdefault(len(self.adaptable), []).append(update)
                changes[slot, first:end] = update.scale * up.astype(np.float64) @ down
        self.adaptable.append(AdaptableMatrix(matrix=matrix, inputs=inputs, outputs=outputs, most_updates=3))
        return matrix, lambda x, slots: apply(x) + np.einsum("roi,ri->ro", changes[slots], x)

    def head_matrices(self, heads, outputs, inputs):
        weights = self.values(heads, outputs, inputs) / inputs**0.5

        def apply(x):
            return np.einsum("rhi,hoi->rho", x.reshape(len(x), heads, inputs), weights).reshape(len(x), -1)

        return self._store.head_matrices(list(weights)), apply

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
        clamps = spec.activation == Activation.CLAMPED_SILU  # Its sums must often be beyond its limit.
        up, apply_up = self.linear(
            spec.size * (1 + spec.gated), WIDTH, spec.bias, spec.gated, 5 if clamps else 1
        )
        down, apply_down = self.linear(WIDTH, spec.size, spec.bias, gain=0.05 if clamps else 1)

        def apply(x):
            first, second = np.split(apply_up(x), [spec.size], 1)
            if clamps:
                gates = np.minimum(first, 7)
                return apply_down(gates * sigmoid(1.702 * gates) * (second.clip(-7, 7) + 1))
            return apply_down(
                (ACTIVATIONS | ENCODER_ACTIVATIONS)[spec.activation](first) * (second if spec.gated else 1)
            )

        return MlpWeights(spec, up, down), apply


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def spec_of(*attentions, block_size=None, context_length=64):
    norm = Norm(epsilon=0.1)
    return ModelSpec(
        vocab_size=WIDTH,
        context_length=context_length,
        hidden_size=WIDTH,
        layers=tuple(Layer(mixer=each, feed_forward=Mlp(size=1), norm=norm) for each in attentions),
        final_norm=norm,
        tied_embeddings=True,
        blocks=DiffusionBlocks(block_size, 0) if block_size else None,
        dtype="float32",
    )


def device_for(backend_name):
    """`make test-gpu` runs the triton back end on a card."""
    return os.environ["TEST_DEVICE"] if backend_name == "triton" else "cpu"


def start_case(case, backend_name, tokens=TOKENS, threads=1, pages=4, dtype=None):
    """An executor whose logits are the case's result, and what they should be for one sequence of tokens."""
    options = case.keywords
    attentions = options.get("layers", [options.get("attention", PLAIN)])
    spec = spec_of(*attentions, block_size=options.get("block_size"), context_length=16 * pages)
    spec = replace(spec, **options.get("spec", {}))
    settings = WorkerSettings(
        backend=backend_name,
        device=device_for(backend_name),
        dtype=dtype,
        threads=threads,
        max_step_tokens=64,
        kv_cache_dtype=options.get("cache_type"),
    )
    backend = open_backend(spec, settings)
    bench = Bench(backend.store())
    table, values = bench.table(WIDTH, poisoned=backend_name == "cpu")
    run, expected = case(bench, values[tokens])
    model = SimpleNamespace(forward=lambda ops: run(ops, ops.embed(table, 1)))
    room = AdapterRoom(slots=2, most_rank=20, matrices=bench.adaptable) if bench.adaptable else None
    executor = backend.executor(model, [pages], 0, room)
    for slot, updates in enumerate(bench.updates if room else ()):
        executor.load_adapter(slot, updates)
    return executor, expected
