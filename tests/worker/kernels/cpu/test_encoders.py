"""The cpu back end's own ways with an encoder: attention without the cache, and the fitted GELU."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from shoal.models.spec import Activation, Attention
from shoal.worker.kernels.cpu.backend import CpuBackend
from shoal.worker.kernels.cpu.operations.whole_attention import SPAN_ROWS, attends_in_place
from tests.worker.kernels.cases.bench import PLAIN, POISON, TOKENS, WIDTH, Bench, spec_of
from tests.worker.models.driving import PAGE, Feed, make_step

PAGES = 20
LENGTHS = [SPAN_ROWS + 37, 1, 16, 65, 7]


def encoder(attention):
    return replace(spec_of(attention, context_length=PAGES * PAGE), bidirectional=True)


def start_attention(head_size, threads):
    """Gives a function from texts to their rows, and another from a text to what its rows should be."""
    attention = Attention(heads=3, kv_heads=3, head_size=head_size, scale=0.7, rope=None)
    assert attends_in_place(encoder(attention))
    backend = CpuBackend(encoder(attention), threads)
    bench = Bench(backend.store())
    (table, embeddings), (qkv, project) = (
        bench.table(WIDTH, poisoned=True),
        bench.linear(9 * head_size, WIDTH),
    )

    def forward(ops):
        queries = ops.rotate_and_store(ops.project(ops.embed(table, 1), qkv), 0, None)
        return ops.attend(queries, 0, logit_rows_only=True)

    executor = backend.executor(SimpleNamespace(forward=forward), [PAGES])

    def run(*texts):
        executor.forward(make_step(*(Feed(text, 0, range(PAGES)) for text in texts)))
        return executor.logits()

    def expected(text):
        q, k, v = project(embeddings[text]).reshape(len(text), 3, 3, head_size).transpose(1, 2, 0, 3)
        weights = np.exp(0.7 * q @ k.swapaxes(1, 2))
        return (weights @ v / weights.sum(2, keepdims=True)).swapaxes(0, 1).reshape(len(text), -1)

    return run, expected


@pytest.mark.parametrize("head_size", [22, 32])
def test_an_input_has_the_same_bits_alone_and_among_nans_on_more_threads(head_size):
    texts = [np.random.default_rng(length).choice(TOKENS, length).tolist() for length in LENGTHS]
    (run_alone, expected), (run_mixed, _) = start_attention(head_size, 1), start_attention(head_size, 3)
    alone = np.concatenate([run_alone(text) for text in texts])
    np.testing.assert_allclose(alone, np.concatenate([expected(text) for text in texts]), rtol=0, atol=3e-5)

    with_nans = [each for text in texts for each in ([POISON, *TOKENS[:4]], text)]
    mixed, is_poisoned = run_mixed(*with_nans), np.concatenate([[POISON in t] * len(t) for t in with_nans])
    assert np.isnan(mixed[is_poisoned]).all()
    assert mixed[~is_poisoned].tobytes() == alone.tobytes()


def test_an_encoder_whose_keys_are_turned_or_shared_uses_the_cache():
    assert not attends_in_place(encoder(replace(PLAIN, kv_heads=PLAIN.heads)))
    assert not attends_in_place(encoder(replace(PLAIN, rope=None)))


def test_gelu_is_as_exact_as_float32_allows_over_the_whole_range():
    x = np.float32([*np.linspace(-12, 12, 20001), -1e30, 1e30, np.nan])
    backend = CpuBackend(spec_of(PLAIN), 1)
    table = backend.store().matrix([np.stack([np.ones_like(x), x]).reshape(1, -1)], None, False)

    def forward(ops):
        row = ops.embed(table, 1)
        return ops.gate(ops.columns(row, 0, len(x)), ops.columns(row, len(x), 2 * len(x)), Activation.GELU)

    executor = backend.executor(SimpleNamespace(forward=forward), [1])
    executor.forward(make_step(Feed([0], 0, [0])))
    wanted = [each * math.erfc(-each / math.sqrt(2)) / 2 for each in x.tolist()]
    np.testing.assert_allclose(executor.logits()[0], wanted, rtol=1.2e-7, atol=2e-7)
