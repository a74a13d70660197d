"""The shrink and the expand by themselves, against their definition in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from shoal.models.spec import Activation
from shoal.worker.engine.step import NO_ADAPTER
from shoal.worker.kernels.adapters import AdaptableMatrix, AdapterRoom, LowRank
from shoal.worker.kernels.triton.adapters.low_rank import shrink
from shoal.worker.kernels.triton.adapters.matrix_slots import DeviceMatrixSlots, slot_bytes
from shoal.worker.kernels.triton.adapters.plan import MEMBERS, SLOT, choose_tiling, group_rows, most_tiles
from shoal.worker.kernels.triton.devices import Cuda, Interpreter
from shoal.worker.kernels.triton.layout import RowGroups
from shoal.worker.kernels.triton.products.parts import list_parts
from shoal.worker.kernels.triton.products.product import Product
from shoal.worker.kernels.triton.products.tiles import DECODE_FOR_CUBLAS, Tiles
from shoal.worker.kernels.triton.weights import DeviceStore
from tests.worker.kernels.cases.bench import ACTIVATIONS
from tests.worker.kernels.triton.test_bfloat16 import assert_is_near_and_unbiased
from tests.worker.kernels.triton.test_products import TOLERANCES, exactly, random_rows, times, weights_of

pytestmark = pytest.mark.usefixtures("poisoned_memory")

INPUTS, OUTPUTS, MOST_RANK = 531, 600, 37
# For each slot, each update's first output, its outputs and its rank. No edge is that of a tile.
ADAPTERS = [
    [(0, 270, MOST_RANK), (270, 30, 1), (300, 300, MOST_RANK)],
    [(530, 70, 8), (3, 100, 20)],  # out of order, and with a whole tile of outputs between them
    [],  # It changes only other matrices.
]
ROW_SLOTS = [1, NO_ADAPTER, 0, 2, 1, 0, *[NO_ADAPTER] * 2]
TILINGS = {
    "decoding": (1, torch.bfloat16),
    "prompts": (4096, torch.float16),
    "float32": (1, torch.float32),
}


def random_updates(sizes, inputs, seed):
    chance = np.random.default_rng(seed)
    return [
        LowRank(
            first_output=first,
            down=chance.standard_normal((rank, inputs), np.float32) / inputs**0.5,
            up=chance.standard_normal((outputs, rank), np.float32) / rank**0.5,
            scale=0.3 + 0.2 * number,
        )
        for number, (first, outputs, rank) in enumerate(sizes)
    ]


class Slots:
    """Of one matrix, with ADAPTERS in them."""

    def __init__(self, place, tiling, inputs=INPUTS):
        self.place, self.dtype, self.tiling = (
            place,
            TILINGS[tiling][1],
            choose_tiling(*TILINGS[tiling], False),
        )
        matrix = AdaptableMatrix(matrix=object(), inputs=inputs, outputs=OUTPUTS, most_updates=3)
        self.room = AdapterRoom(slots=4, most_rank=MOST_RANK, matrices=[matrix])
        self._slots = DeviceMatrixSlots(
            self.room, Interpreter(1) if place == "cpu" else Cuda("cuda:0"), self.dtype
        )
        self.held, self._updates = self._slots.of(matrix.matrix), {}
        for slot, sizes in enumerate(ADAPTERS):
            self.load(slot, random_updates(sizes, inputs, slot))

    def load(self, slot, updates):
        self._updates[slot] = updates
        self._slots.load(slot, {0: updates} if updates else {})

    def shrink(self, x, row_slots):
        """With a tile of padding, as in a recorded step."""
        groups = group_rows(np.int32(row_slots), self.tiling)
        parts = groups.members, np.pad(groups.tiles, ((0, 1), (0, 0))).ravel(), groups.row_slots
        groups = RowGroups(*(torch.from_numpy(each).to(self.place) for each in parts))
        return shrink(x, self.held, groups, self.tiling)

    def updates(self, x, row_slots):
        return self.shrink(x, row_slots).expand_onto(x.new_zeros(len(x), OUTPUTS))

    def expected(self, x, row_slots):
        out = np.zeros((len(x), OUTPUTS))
        for row, values, slot in zip(out, exactly(x), row_slots, strict=True):
            for each in self._updates.get(slot, ()):
                row[each.first_output :][: len(each.up)] = each.scale * each.up @ (each.down @ values)
        return out


@pytest.mark.parametrize("tiling", TILINGS)
def test_each_row_gets_its_own_adapters_updates_and_all_else_keeps_its_bits(place, tiling):
    slots = Slots(place, tiling)
    row_slots = ROW_SLOTS + [1] * slots.tiling.rows  # This slot has a second tile.
    # Both are some columns of wider rows.
    x = random_rows(len(row_slots), INPUTS + 9, slots.dtype, place)[:, 4 : 4 + INPUTS]
    out = random_rows(len(row_slots), OUTPUTS + 3, slots.dtype, place, 2)[:, :OUTPUTS]
    before, updates = exactly(out), slots.expected(x, row_slots)
    found = exactly(slots.shrink(x, row_slots).expand_onto(out))
    np.testing.assert_allclose(found, before + updates, rtol=0, atol=TOLERANCES[slots.dtype])
    np.testing.assert_array_equal(found[updates == 0], before[updates == 0])


def test_updates_in_bfloat16_are_off_by_a_few_roundings_that_lean_neither_way(place):
    slots, x = Slots(place, "decoding"), random_rows(16, INPUTS, torch.bfloat16, place)
    expected = slots.expected(x, [0] * 16)
    assert_is_near_and_unbiased(exactly(slots.updates(x, [0] * 16)) - expected, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_rows_bits_depend_on_neither_its_neighbours_nor_its_slot_nor_what_the_slot_held(place):
    slots, x = Slots(place, "float32", inputs=70), random_rows(5, 70, torch.float32, place)
    alone = slots.updates(x[3:4], [1])
    slots.load(3, [replace(each, down=each.down * np.nan) for each in random_updates(ADAPTERS[0], 70, 0)])
    x[0] = torch.nan
    assert torch.equal(slots.updates(x, [1, 3, 1, 1, 0])[3:4], alone)
    slots.load(3, random_updates(ADAPTERS[1], 70, 1))
    assert torch.equal(slots.updates(x[3:4], [3]), alone)
    slots.load(3, [])
    assert not slots.updates(x[3:4], [3]).any()


@pytest.mark.parametrize(
    ("form", "tiles"),
    [
        ("floats", Tiles(16, 64, 128, 4, 3)),
        ("Q4_0", Tiles(64, 128, 128, 8, 3)),
        ("Q4_0", DECODE_FOR_CUBLAS),
        ("FP8 by block", Tiles(16, 64, 128, 4, 3)),
    ],
    ids=["floats", "4 bits", "decoded for cuBLAS", "FP8"],
)
def test_a_product_that_gates_adds_the_updates_first(place, form, tiles):
    slots, half = Slots(place, "prompts", inputs=128), OUTPUTS // 2
    parts, x = [weights_of(form, half, 128, seed) for seed in (0, 1)], random_rows(8, 128, slots.dtype, place)
    matrix = DeviceStore(torch.device(place), slots.dtype).matrix(parts, None, True)
    ((spec, tensors),) = list_parts(matrix, slots.dtype, "silu")
    product, plain, adapted = Product(spec, slots.dtype, tensors, None), *x.new_empty(2, 8, half)
    product.run(tiles, x, plain)
    product.run(tiles, x, adapted, shrunk=slots.shrink(x, ROW_SLOTS))
    sums = np.hstack([times(x, each) for each in parts]) + slots.expected(x, ROW_SLOTS)
    expected = ACTIVATIONS[Activation.SILU](sums[:, :half]) * sums[:, half:]
    np.testing.assert_allclose(exactly(adapted), expected, rtol=0, atol=4 * TOLERANCES[slots.dtype])
    unchanged = [row for row, slot in enumerate(ROW_SLOTS) if slot in (NO_ADAPTER, 2)]
    assert torch.equal(adapted[unchanged], plain[unchanged])


def test_an_adapter_reads_only_its_own_ranks_and_writes_only_tiles_that_it_changes(place, monkeypatch):
    if place != "cpu":
        pytest.skip("only the interpreter's accesses can be counted")
    slots, x, accesses = Slots(place, "prompts"), random_rows(1, INPUTS, torch.float16, place), []
    monkeypatch.setattr("tests.worker.kernels.triton.checkers.watching.check_races", accesses.extend)

    def count(name, verb):
        found = [each for each in accesses if (each.extent.name, each.verb, each.size) == (name, verb, 2)]
        return sum(len(each.addresses) for each in found)

    slots.load(0, random_updates([(300, 80, 8)], INPUTS, 0))
    slots.updates(x, [0])
    assert (count("`slots`", "reads"), count("`out`", "stores")) == (8 * (INPUTS + 80), slots.tiling.outputs)
    accesses.clear()
    slots.updates(x, [2])
    assert count("`slots`", "reads") == count("`x`", "reads") == count("`out`", "stores") == 0


def test_the_slots_take_the_bytes_that_were_planned(place):
    slots = Slots(place, "decoding")
    assert slots.held.words.untyped_storage().nbytes() == slot_bytes(slots.room, 2)


@pytest.mark.parametrize("sizes", [[(0, 9, 121)], [(at, 1, 1) for at in range(4)]], ids=["rank", "count"])
def test_updates_that_would_overrun_their_slot_are_refused(place, sizes):
    with pytest.raises(ValueError, match="do not fit a slot"):
        Slots(place, "decoding").load(0, random_updates(sizes, INPUTS, 0))


def test_any_rows_fit_the_tiles_that_a_recording_has_room_for():
    chance, tiling = np.random.default_rng(0), choose_tiling(1, torch.bfloat16, False)
    worst = np.repeat(np.arange(5, dtype=np.int32), tiling.rows + 1)
    assert len(group_rows(worst, tiling).tiles) == most_tiles(len(worst), 5, tiling)
    for rows, slots in zip(chance.integers(0, 200, 100), chance.integers(1, 40, 100), strict=True):
        row_slots = chance.integers(NO_ADAPTER, slots, rows, np.int32)
        groups = group_rows(row_slots, tiling)
        assert len(groups.tiles) <= most_tiles(rows, slots, tiling)
        assert groups.tiles[:, MEMBERS].max(initial=0) <= tiling.rows
        found = np.full(rows, NO_ADAPTER)
        found[groups.members] = groups.tiles[:, SLOT].repeat(groups.tiles[:, MEMBERS])
        assert found.tolist() == row_slots.tolist()
