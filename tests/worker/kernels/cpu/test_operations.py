"""What the cpu back end's operations must do beyond their definitions. It imports no torch."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from shoal.models.rope import Rope
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.cpu.buffers import BufferPlan
from shoal.worker.kernels.cpu.cache import page_bytes
from shoal.worker.kernels.cpu.operations.operation import RowSet
from shoal.worker.kernels.cpu.operations.residual import Copy
from shoal.worker.kernels.cpu.rounding import round_weights
from shoal.worker.kernels.cpu.weights import Packer
from shoal.worker.kernels.roundings import TO_INT8
from tests.worker.kernels.cases.attention import ATTENTION_CASES, attend, attend_to_latents, latent_attention
from tests.worker.kernels.cases.bench import PLAIN, POISON, ROWS, TOKENS, spec_of, start_case
from tests.worker.kernels.cases.rows import ROW_CASES, mix_experts
from tests.worker.models.driving import PAGE, Feed, make_step

MANY_EXPERTS = {"count": 512, "chosen": 10, "adds": False, "normalised": True}
CASES = {
    **{name: case for name, case in ROW_CASES.items() if "embed" not in name},
    **{
        name: case
        for name, case in ATTENTION_CASES.items()
        if not {"narrows", "block_size"} & {*case.keywords}
    },
    "512 experts": partial(mix_experts, **MANY_EXPERTS),
}
LONG_CASES = {
    "sinks": partial(attend, attention=replace(PLAIN, sinks=True)),
    "heads of 256": partial(attend, attention=replace(PLAIN, heads=4, head_size=256, scale=1 / 16)),
    "latent": partial(attend_to_latents, attention=latent_attention(64, 20, 4, Rope(1000))),
    "latent, int8": ATTENTION_CASES["latent, int8 cache"],
}


def check_chunks(case, tokens, edges, tolerance=2e-5):
    """Runs the tokens in one step, and then in chunks: on more threads, beside NaNs and over stale NaNs."""
    count = -(-len(tokens) // PAGE)
    executor, expected = start_case(case, "cpu", tokens, pages=count)
    executor.forward(make_step(Feed(tokens, 0, range(count))))
    whole = executor.logits()
    np.testing.assert_allclose(whole, expected, rtol=0, atol=tolerance)

    executor, _ = start_case(case, "cpu", tokens, threads=3, pages=count + 1)
    executor.forward(make_step(*(Feed([POISON] * PAGE, 0, [page]) for page in range(count + 1))))
    assert np.isnan(executor.logits()).all()
    for number, (start, stop) in enumerate(pairwise([0, *edges, len(tokens)])):
        others = [Feed([POISON] * 2, 0, [0])] * (number % 2)
        executor.forward(make_step(*others, Feed(tokens[start:stop], start, range(count, 0, -1))))
        assert executor.logits()[start - stop :].tobytes() == whole[start:stop].tobytes(), start


@pytest.mark.parametrize("case", CASES)
def test_no_bit_depends_on_the_batch_the_chunks_the_threads_or_stale_nans(case):
    check_chunks(CASES[case], TOKENS, [1, 2, 21, 24, ROWS - 1])


@pytest.mark.parametrize("case", LONG_CASES)
def test_nor_does_any_bit_when_threads_share_a_long_context(case):
    check_chunks(LONG_CASES[case], (TOKENS * 7)[:290], [120, 250, 270, 271, 272, 275])


@pytest.mark.parametrize("case", [name for name in CASES if "clamped" in name or "experts, GELU" in name])
@pytest.mark.slow  # The integer kernels take a second or two to compile.
def test_quantized_mlps_have_the_same_activations_and_biases(case, monkeypatch):
    pack = Packer.matrix

    def quantize_mlps(packer, parts, bias, gated):
        is_mlp = gated or parts[0].shape[1] in (21, 37)
        return pack(packer, [round_weights(parts[0], TO_INT8)] if is_mlp else parts, bias, gated)

    monkeypatch.setattr(Packer, "matrix", quantize_mlps)
    check_chunks(CASES[case], TOKENS, [1, 2, 21], tolerance=0.1)


def test_a_chain_of_operations_works_in_two_arrays_and_spares_a_result_that_is_read_later():
    plan = BufferPlan(rows=4)
    held, *chain = (plan.new(40) for _ in range(8))
    pairs = [*pairwise([held, *chain]), (plan.view(held, 8, 16), chain[-1])]
    plan.allocate([Copy(rows=RowSet(), source=source, target=target) for source, target in pairs], chain[-1])
    assert len({each.values.ctypes.data for each in chain}) == 2
    assert not any(np.shares_memory(held.values, each.values) for each in chain)


def test_the_cache_holds_one_key_for_a_latent_layer_and_nothing_for_a_layer_that_shares():
    latent = latent_attention(128, 512, 64, Rope(1000))
    assert page_bytes(spec_of(latent), CacheType.FLOAT16) == [PAGE * 576 * 2]
    shared = spec_of(PLAIN, replace(PLAIN, kv_from=0))
    assert page_bytes(shared, CacheType.INT8) == page_bytes(spec_of(PLAIN), CacheType.INT8)
