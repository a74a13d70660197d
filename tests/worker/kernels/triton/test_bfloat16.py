"""Each operation in bfloat16, the type that a card computes in, against its definition in float64."""

import numpy as np
import pytest
import torch

from shoal.common.errors import SetupError
from shoal.worker.engine.step import NO_STATE
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.triton.attention import cache_writes
from shoal.worker.kernels.triton.devices import Interpreter
from tests.worker.kernels import test_recurrent
from tests.worker.kernels.cases.attention import LATENT
from tests.worker.kernels.cases.bench import LOGIT_ROWS, PLAIN, TOKENS, spec_of, start_case
from tests.worker.kernels.test_conformance import CASES
from tests.worker.models.driving import Feed, make_step

SPACING = 2**-7  # between the values of bfloat16 from 1 to 2


@pytest.mark.parametrize("case", CASES)
def test_an_operation_is_off_by_a_few_roundings_that_lean_neither_way(case):
    executor, expected = start_case(CASES[case], "triton", dtype="bfloat16")
    wanted = LOGIT_ROWS if CASES[case].keywords.get("narrows") else None
    executor.forward(make_step(Feed(TOKENS, 0, [3, 0, 2], wanted)))
    errors = executor.logits() - expected
    row_errors = np.linalg.norm(errors, axis=1) / np.linalg.norm(expected, axis=1)
    if case.startswith("experts"):  # Rounding may turn a row's close choice of experts.
        kept = np.argsort(np.nan_to_num(row_errors, nan=-1))[:-2]
        errors, expected, row_errors = errors[kept], expected[kept], row_errors[kept]
    if CASES[case].keywords.get("cache_type"):  # A key that was rounded may move a whole step of the cache's.
        assert row_errors.max() < (8 if "fp8" in case else 3) * SPACING
        return
    assert_is_near_and_unbiased(errors, expected)


@pytest.mark.parametrize("mixer", test_recurrent.MIXERS)
def test_so_is_a_recurrent_operation(mixer):
    model = test_recurrent.Model("triton", test_recurrent.MIXERS[mixer], dtype="bfloat16")
    # The definition starts from the rows that the back end holds.
    model.table = torch.from_numpy(model.table).bfloat16().float().numpy()
    (found,), expected = (
        model.run((test_recurrent.TOKENS, NO_STATE, {})),
        model.definition(test_recurrent.TOKENS),
    )
    assert_is_near_and_unbiased(found - expected, expected)


@pytest.mark.parametrize("layer", [PLAIN, LATENT], ids=["heads", "latents"])
def test_rotated_heads_are_rounded_to_the_nearest(place, layer):
    """Attention's result hardly shows how its queries and keys were rounded, so this looks at them."""
    chance = torch.Generator().manual_seed(0)
    widths = [layer.qkv_size]
    if layer.latent:
        widths = [heads * size for heads in (layer.heads, 1) for size in (layer.value_size, layer.rope_size)]
    rows = [torch.randn(16, width, generator=chance).bfloat16() for width in widths]
    angles = torch.randn(16, 3, generator=chance).to(place)
    rotation, slots = (angles.cos(), angles.sin()), torch.arange(16, dtype=torch.int32, device=place)

    def written(dtype):
        cache_type = CacheType.named(str(dtype).removeprefix("torch."))
        cache = TorchCache(spec_of(layer), [1], cache_type, dtype, torch.device(place))
        parts = [each.to(place, dtype) for each in rows]
        if layer.latent:
            return cache_writes.store_latent(parts, rotation, slots, cache, 0), cache.layers[0][0]
        return cache_writes.rotate_and_store(*parts, None, rotation, slots, cache, 0), cache.layers[0][0]

    for found, exact in zip(written(torch.bfloat16), written(torch.float32), strict=True):
        torch.testing.assert_close(found.float(), exact, rtol=SPACING / 2, atol=1e-6)


def assert_is_near_and_unbiased(errors, expected):
    row_errors = np.linalg.norm(errors, axis=1) / np.linalg.norm(expected, axis=1)
    assert row_errors.max() < 1.5 * SPACING, "the errors are large"
    # One truncation in place of a rounding shrinks the results by 0.35 of the spacing.
    assert abs(np.sum(errors * expected) / np.sum(expected**2)) < 0.2 * SPACING, "the errors lean one way"


def test_an_interpreter_that_has_not_been_mended_is_refused_bfloat16(monkeypatch, place):
    if place != "cpu":
        pytest.skip("a card has bfloat16")
    monkeypatch.setattr(Interpreter, "has_bfloat16", False)
    with pytest.raises(SetupError, match="--dtype bfloat16: Triton's interpreter computes it wrongly"):
        start_case(CASES["embed"], "triton", dtype="bfloat16")
