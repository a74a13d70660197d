"""The attention kernels on a filled cache: tiles that are split, and the bits of deterministic mode."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shoal.models.rope import Rope
from shoal.models.spec import Attention
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.triton import layout
from shoal.worker.kernels.triton.attention import paged
from shoal.worker.kernels.triton.attention.page_tables import DevicePageTables
from shoal.worker.kernels.triton.attention.plan import PARTIALS
from shoal.worker.kernels.triton.devices import Cuda, Interpreter
from shoal.worker.kernels.triton.options import KernelOptions
from tests.worker.kernels.cases.attention import latent_attention
from tests.worker.models.driving import PAGE, Feed, make_step

pytestmark = pytest.mark.usefixtures("poisoned_memory")

LENGTH = 30 * PAGE
GROUPED = Attention(heads=2, kv_heads=1, head_size=24, scale=0.3, rope=None)
LAYERS = {
    "grouped": GROUPED,
    "window and sinks": replace(GROUPED, window=230, sinks=True),
    "latent": latent_attention(3, 20, 4, Rope(1000)),
}
TUNED, PLAIN = KernelOptions(), KernelOptions(tuned=False)
DETERMINISTIC, BOTH = KernelOptions(deterministic=True), KernelOptions(tuned=False, deterministic=True)


class Sequence:
    """One layer's queries, keys and values. Each run of a step is a range of this sequence's positions."""

    def __init__(self, place, layer, options, dtype=torch.float32):
        self.layer, self.options, self.chance = layer, options, torch.Generator().manual_seed(0)
        self.device = Interpreter(1) if place == "cpu" else Cuda("cuda:0")
        spec = SimpleNamespace(attentions={0: layer}, recurrent={}, windows=(layer.window,), block_size=1)
        spec.cache_group, spec.bidirectional = lambda _: 0, False
        cache_type = CacheType.named(str(dtype).removeprefix("torch."))
        self.cache = TorchCache(spec, [LENGTH // PAGE], cache_type, dtype, self.device.place)
        self.queries = self._random(LENGTH, layer.heads, layer.head_size).to(dtype)
        self.heads = self._random(LENGTH, 1 if layer.latent else 2, 1, layer.head_size).to(dtype)
        self.sinks = self._random(layer.heads) + 3 if layer.sinks else None
        self.pages = np.random.default_rng(0).permutation(LENGTH // PAGE).tolist()

    def _random(self, *shape):
        return torch.randn(shape, generator=self.chance).to(self.device.place)

    @np.errstate(all="ignore")
    def attend(self, *runs, programs, padding=0):
        """Keeps the step's plan as `plan`. Keys that no row may see are NaN, as a freed page's might be."""
        step = make_step(*(Feed([0] * len(run), run.start, self.pages) for run in runs))
        lowest = max(0, min(run.start for run in runs) + 1 - (self.layer.window or LENGTH))
        seen = torch.arange(lowest, max(run.stop for run in runs), device=self.device.place)
        self.cache.layers[0].fill_(torch.nan)
        self.cache.write(0, seen.new_tensor(self.pages)[seen // PAGE], seen % PAGE, self.heads[seen].float())
        tables = DevicePageTables(self.device, 1)
        attention = paged.PagedAttention(self.cache, tables, self.device.generation, programs, self.options)
        (planner,), rows = attention.planners, len(step.tokens) + padding
        tiles = planner.cut(step, tables.update(step.page_tables))
        room = planner.shape(rows, len(tiles.narrow) + padding, len(tiles.wide))
        self.plan, shape = planner.plan(tiles), layout.StepShape(1, rows, rows, 0, (room,))
        words = torch.from_numpy(layout.pack(step, [self.plan], shape)).to(self.device.place)
        packed = layout.unpack(words, shape)
        out = attention(self.queries[packed.positions.long()].flatten(1), 0, self.sinks, packed)
        return out[: len(step.tokens)].float().cpu().numpy()

    def expected(self, *runs):
        at, keys = torch.tensor([each for run in runs for each in run])[:, None, None], torch.arange(LENGTH)
        heads = self.heads[:, :, 0].cpu().double()
        scores = self.queries.cpu()[at.flatten()].double() @ heads[:, 0].T * self.layer.scale
        scores.masked_fill_((keys > at) | (keys <= at - (self.layer.window or LENGTH)), -torch.inf)
        if self.layer.sinks:
            scores = torch.cat([scores, self.sinks.cpu()[:, None].expand(len(at), -1, 1)], 2)
        return (scores.softmax(2)[..., :LENGTH] @ heads[:, -1, : self.layer.value_size]).flatten(1).numpy()


@pytest.mark.parametrize(
    ("layer", "options"),
    [*((layer, TUNED) for layer in LAYERS), ("window and sinks", PLAIN)],
    ids=[*LAYERS, "plain tiles"],
)
def test_split_and_whole_tiles_attend_to_all_their_keys(place, layer, options):
    sequence, runs = Sequence(place, LAYERS[layer], options), (range(470, 473), range(5, 6), range(401, 402))
    found = sequence.attend(*runs, programs=16, padding=2)
    np.testing.assert_allclose(found, sequence.expected(*runs), rtol=0, atol=1e-5)
    assert set(sequence.plan.merges[:, 0]) == {0, 1, 2, 4}
    alone = sequence.attend(runs[0], programs=16)
    np.testing.assert_allclose(alone, sequence.expected(runs[0]), rtol=0, atol=1e-5)


def test_an_encoders_tiles_see_their_whole_input_even_when_they_are_split(place):
    sequence, run = Sequence(place, replace(GROUPED, heads=1), PLAIN), range(140)
    sequence.cache.spec.bidirectional = True
    found = sequence.attend(run, programs=32, padding=2)
    keys, values = sequence.heads[run, :, 0].unbind(1)
    expected = (sequence.queries[run, 0] @ keys.T * sequence.layer.scale).softmax(1) @ values
    np.testing.assert_allclose(found, expected.cpu(), rtol=0, atol=1e-5)
    assert len(sequence.plan.merges) == len(run)


@pytest.mark.slow
def test_wide_tiles_are_split_beside_narrow_ones(place):
    layer = replace(GROUPED, heads=1, head_size=200, scale=0.1)  # Its wide tiles have only 32 queries.
    sequence, runs = Sequence(place, layer, TUNED), (range(300, 301), range(440, 475))
    found = sequence.attend(*runs, programs=16)
    np.testing.assert_allclose(found, sequence.expected(*runs), rtol=0, atol=1e-5)
    assert sequence.plan.wide[:, PARTIALS].min() > 1 < sequence.plan.narrow[:, PARTIALS].min()


@pytest.mark.parametrize(
    ("layer", "options", "dtype"),
    [
        pytest.param("grouped", DETERMINISTIC, torch.bfloat16, marks=pytest.mark.gpu),
        ("window and sinks", DETERMINISTIC, torch.float32),
        pytest.param("latent", BOTH, torch.float32, marks=pytest.mark.gpu),
        ("grouped", DETERMINISTIC, torch.float16),
    ],
    ids=["bfloat16", "window and sinks", "latent in plain tiles", "float16"],
)
@pytest.mark.slow
def test_a_row_has_the_same_bits_in_any_step(place, monkeypatch, layer, options, dtype):
    monkeypatch.setattr(paged, "_SEGMENT_KEYS", 128)
    sequence, prompt = Sequence(place, LAYERS[layer], options, dtype), range(350, 392)
    whole = sequence.attend(prompt, programs=2)
    assert not len(sequence.plan.merges)
    tolerance = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[dtype]
    np.testing.assert_allclose(whole, sequence.expected(prompt), rtol=0, atol=tolerance)
    # The window leaves a segment behind at row 357, and a new segment starts at row 384.
    decoded, guesses, chunk = (
        [range(at, at + 1) for at in (356, 357, 383, 384)],
        range(381, 387),
        range(353, 388),
    )
    parts_of_row_384 = set()
    for runs, programs, padding in [
        (decoded, 2, 0),
        (decoded, 32, 4),
        ([range(384, 385)], 2, 0),
        ([guesses, range(350, 351)], 16, 1),
        ([chunk], 32, 0),
    ]:
        rows = [at - prompt.start for run in runs for at in run]
        found = sequence.attend(*runs, programs=programs, padding=padding)
        np.testing.assert_array_equal(found.view(np.int32), whole[rows].view(np.int32))
        first, count = sequence.plan.narrow[:, :2].T
        row = rows.index(384 - prompt.start)
        parts_of_row_384.add(int(((first <= row) & (row < first + count)).sum()))
    assert min(parts_of_row_384) == 1 < max(parts_of_row_384)
