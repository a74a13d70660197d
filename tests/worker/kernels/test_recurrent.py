"""The recurrent operations on each back end, against their definitions in float64.

This file imports no torch, because `make test-arm` runs it in an emulator that has none.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from shoal.common.settings import WorkerSettings
from shoal.models.spec import Attention, DeltaNet, Layer, Mlp, ModelSpec, Norm, ShortConvolution
from shoal.models.weights import ConvolutionWeights, DecayWeights
from shoal.worker.engine.step import NO_STATE
from shoal.worker.runner.backends import open_backend
from tests.worker.kernels.cases.bench import device_for
from tests.worker.kernels.test_conformance import BACKENDS
from tests.worker.models.driving import step_of

NORM, VOCABULARY, SLOTS = Norm(epsilon=0.1), 50, 6
TOKENS = np.random.default_rng(1).integers(VOCABULARY, size=21).tolist()
OTHER_TOKENS = TOKENS[::-1]


def delta_net(key_heads, value_heads, key_size, value_size):
    sizes = {
        "key_heads": key_heads,
        "value_heads": value_heads,
        "key_size": key_size,
        "value_size": value_size,
    }
    return DeltaNet(**sizes, convolution_width=4, norm=NORM)


MIXERS = {
    "convolution": ShortConvolution(channels=531, convolution_width=3, bias=True),
    "convolution without history": replace(delta_net(1, 1, 5, 10), convolution_width=1),
    "delta rule, odd sizes": delta_net(2, 6, 11, 37),
    "delta rule, whole vectors": delta_net(1, 1, 32, 64),
}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Model:
    """An embedding and one recurrent mixer's operations. The result stands in for the logits."""

    def __init__(self, name, mixer, threads=1, dtype=None):
        self.mixer, self.is_delta = mixer, isinstance(mixer, DeltaNet)
        self.width = mixer.channels + (2 * mixer.value_heads if self.is_delta else 0)
        attention = Attention(heads=1, kv_heads=1, head_size=16, scale=1, rope=None)
        layers = [
            Layer(mixer=each, feed_forward=Mlp(size=1), norm=NORM) for each in (attention, mixer, mixer)
        ]
        spec = ModelSpec(
            vocab_size=mixer.value_heads * mixer.value_size if self.is_delta else mixer.channels,
            context_length=64,
            hidden_size=self.width,
            layers=tuple(layers),
            final_norm=NORM,
            tied_embeddings=True,
            dtype="float32",
        )
        self.vocabulary = min(VOCABULARY, spec.vocab_size)
        chance = np.random.default_rng(0)
        self.table, self.taps, self.bias, rates, self.decay_bias = (
            chance.standard_normal(shape).astype(np.float32)
            for shape in [
                (spec.vocab_size, self.width),
                (mixer.convolution_width, mixer.channels),
                mixer.channels,
                *[getattr(mixer, "value_heads", 1)] * 2,
            ]
        )
        self.rates = -np.exp(2 * rates - 1)
        backend = open_backend(
            spec,
            WorkerSettings(
                backend=name, device=device_for(name), threads=threads, max_step_tokens=64, dtype=dtype
            ),
        )
        store = backend.store()
        table = store.matrix([self.table.copy()], None, False)
        bias = store.vector(self.bias) if getattr(mixer, "bias", False) else None
        convolution = ConvolutionWeights(store.vector(self.taps), bias, self.is_delta)
        decay = DecayWeights(store.vector(self.rates), store.vector(self.decay_bias))

        def layer(ops, x, number):
            convolved = ops.convolve(ops.columns(x, 0, mixer.channels), number, convolution)
            if not self.is_delta:
                return convolved
            return ops.delta_rule(convolved, ops.columns(x, mixer.channels, self.width), number, decay)

        def forward(ops):
            layer(ops, ops.embed(table, -2), 1)  # Its state must not reach the next layer's.
            return ops.keep_logit_rows(layer(ops, ops.embed(table, 1), 2))

        self.executor = backend.executor(SimpleNamespace(forward=forward), [4], SLOTS)

    def run(self, *feeds):
        """A feed is its tokens, the slot that it starts from, and the slots to write, by row."""
        starts = np.cumsum([0, *(len(tokens) for tokens, _, _ in feeds)])
        positions = [at for tokens, _, _ in feeds for at in range(len(tokens))]
        columns = (
            [token % self.vocabulary for tokens, _, _ in feeds for token in tokens],
            positions,
            [positions],
            starts,
            [[[0, 1]] * len(feeds)],
            range(starts[-1]),
            [source for _, source, _ in feeds],
            [targets.get(at, NO_STATE) for tokens, _, targets in feeds for at in range(len(tokens))],
        )
        self.last_step = step_of(*columns)
        self.executor.forward(self.last_step)
        return np.split(self.executor.logits().copy(), starts[1:-1])

    def definition(self, tokens):
        mixer, rows = self.mixer, self.table[np.array(tokens) % self.vocabulary].astype(np.float64)
        padded = np.pad(rows[:, : mixer.channels], ((mixer.convolution_width - 1, 0), (0, 0)))
        x = sum(tap * padded[at : at + len(rows)] for at, tap in enumerate(self.taps))
        if not self.is_delta:
            return x + self.bias * mixer.bias
        q, k, v = np.split(x * sigmoid(x), np.array([1, 2]) * mixer.key_heads * mixer.key_size, 1)
        q, k = (each.reshape(len(rows), mixer.key_heads, -1) for each in (q, k))
        q, k = (each / np.sqrt((each * each).sum(2, keepdims=True) + 1e-6) for each in (q, k))
        v = v.reshape(len(rows), mixer.value_heads, -1)
        strengths, decays = np.split(rows[:, mixer.channels :], 2, 1)
        decays = np.exp(self.rates * np.logaddexp(0, decays + self.decay_bias))
        read = np.zeros_like(v)
        for head in range(mixer.value_heads):
            memory, key_head = np.zeros((mixer.key_size, mixer.value_size)), head // mixer.group_size
            for row in range(len(rows)):
                memory, key = memory * decays[row, head], k[row, key_head]
                memory += np.outer(key, v[row, head] - key @ memory) * sigmoid(strengths[row, head])
                read[row, head] = q[row, key_head] @ memory / mixer.key_size**0.5
        return read.reshape(len(rows), -1)


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("name", BACKENDS)
def test_a_sequence_goes_on_from_any_state_that_was_kept(name, mixer):
    model = Model(name, MIXERS[mixer])
    (whole,) = model.run((TOKENS, NO_STATE, {0: 5, 9: 2, 10: 3}))
    np.testing.assert_allclose(whole, model.definition(TOKENS), rtol=0, atol=2e-5)

    # Two sequences start from one slot, a third writes the slot that it reads, and a fourth starts afresh.
    branch = TOKENS[:10] + OTHER_TOKENS[:2]
    found = model.run(
        (TOKENS[10:], 2, {}),
        (branch[10:], 2, {1: 0}),
        (TOKENS[1:3], 5, {0: 1, 1: 5}),
        (TOKENS[:1], NO_STATE, {}),
    )
    np.testing.assert_allclose(found[1], model.definition(branch)[10:], rtol=0, atol=2e-5)
    found += model.run((TOKENS[3:4], 5, {0: 5}), (TOKENS[11:], 3, {9: 3}), (TOKENS[2:7], 1, {}))
    found += model.run((TOKENS[4:], 5, {}))
    # torch's own activations round differently at the end of an array than within it.
    tolerance = 1e-6 if name == "reference" else 0
    for rows, start in zip([found[0], *found[2:]], [10, 1, 0, 3, 11, 2, 4], strict=True):
        np.testing.assert_allclose(rows, whole[start : start + len(rows)], rtol=0, atol=tolerance)


@pytest.mark.parametrize("mixer", MIXERS)
def test_threads_change_no_bit(mixer):
    feeds = (TOKENS, NO_STATE, {}), (OTHER_TOKENS, NO_STATE, {})
    one, three = (Model("cpu", MIXERS[mixer], threads).run(*feeds) for threads in (1, 3))
    np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize(("source", "targets"), [(SLOTS, {}), (-2, {}), (0, {1: SLOTS})])
def test_the_cpu_kernels_never_get_a_slot_outside_the_cache(source, targets):
    with pytest.raises(ValueError, match="a state slot outside the cache"):
        Model("cpu", MIXERS["convolution"]).run((TOKENS[:2], source, targets))


def test_the_cpu_kernels_never_get_a_step_without_its_slots():
    model = Model("cpu", MIXERS["convolution"])
    model.run((TOKENS, NO_STATE, {}))
    with pytest.raises(ValueError, match="disagree about its size"):
        model.executor.forward(replace(model.last_step, state_targets=np.empty(0, np.int32)))
