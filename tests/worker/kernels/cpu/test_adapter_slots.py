"""The cpu back end's own layouts of adapters: pieces, panels that two updates share, and float types."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from shoal.checkpoint.tensors import BFLOAT16, FLOAT16, FLOAT32, widen
from shoal.models.spec import Mlp
from shoal.models.weights import MlpWeights
from shoal.worker.engine.step import NO_ADAPTER
from shoal.worker.kernels.adapters import AdaptableMatrix, AdapterRoom, LowRank
from shoal.worker.kernels.cpu.backend import CpuBackend
from shoal.worker.kernels.cpu.rounding import round_weights
from shoal.worker.kernels.roundings import TO_INT4, TO_INT8
from tests.worker.kernels.cases.bench import PLAIN, TOKENS, WIDTH, Bench, sigmoid, spec_of
from tests.worker.models.driving import Feed, make_step

PARTS = (137, 5, 252)  # Three threads then divide the product between its two stages.
OUTPUTS = sum(PARTS)
FORMS = {"floats": (None, None, None), "three pieces": (TO_INT8, None, TO_INT4)}
# For each slot, its float type, and the first output, the outputs and the rank of each update.
ADAPTERS = [
    (FLOAT32, [(0, 137, 16), (137, 5, 3), (142, 252, 21)]),
    (BFLOAT16, [(142, 252, 8), (0, 137, 1)]),
    (FLOAT16, [(0, OUTPUTS, 5)]),
    (FLOAT32, [(137, 5, 2)]),
    (FLOAT32, []),
]


def stored_as(dtype, values):
    return (
        (values.view(np.uint32) >> 16).astype(np.uint16).view(dtype)
        if dtype == BFLOAT16
        else values.astype(dtype)
    )


class Product:
    """A model of one matrix. Its base weights are zero, so that rounding them hides nothing."""

    def __init__(self, roundings, gated=False, threads=1, slots=5, most_rank=21):
        backend = CpuBackend(spec_of(PLAIN), threads)
        store = backend.store()
        self.bench = Bench(store)
        table, self.embeddings = self.bench.table(WIDTH)
        sizes, self.bias, self.gated = [OUTPUTS] if gated else PARTS, self.bench.values(OUTPUTS), gated
        parts = [np.zeros((size, WIDTH), FLOAT32) for size in sizes]
        parts = [round_weights(p, to) if to else p for p, to in zip(parts, roundings, strict=False)]
        matrix = store.matrix(parts, self.bias, gated)
        mlp = MlpWeights(Mlp(size=OUTPUTS // 2), matrix, matrix)

        def forward(ops):
            x = ops.keep_logit_rows(ops.embed(table, 1))
            return ops.project_up(x, mlp) if gated else ops.project(x, matrix)

        adaptable = AdaptableMatrix(matrix=matrix, inputs=WIDTH, outputs=OUTPUTS, most_updates=3)
        room = AdapterRoom(slots=slots, most_rank=most_rank, matrices=[adaptable])
        self.executor = backend.executor(SimpleNamespace(forward=forward), [3], adapters=room)
        self.changes = {}

    def load(self, slot, dtype, shapes):
        updates, self.changes[slot] = [], np.zeros((OUTPUTS, WIDTH))
        for first, outputs, rank in shapes:
            down, up = (
                stored_as(dtype, self.bench.values(*shape)) for shape in ((rank, WIDTH), (outputs, rank))
            )
            updates.append(LowRank(first_output=first, down=down, up=up, scale=0.1 / rank))
            self.changes[slot][first : first + outputs] = 0.1 / rank * widen(up).astype(float) @ widen(down)
        self.executor.load_adapter(slot, {0: updates})

    def run(self, *sequences):
        """Each sequence is a slot and its tokens."""
        step = make_step(*(Feed(tokens, 0, range(3)) for _, tokens in sequences))
        self.executor.forward(replace(step, adapter_slots=np.int32([slot for slot, _ in sequences])))
        return self.executor.logits()

    def expected(self, slot, tokens):
        sums = self.embeddings[tokens] @ self.changes.get(slot, np.zeros((OUTPUTS, WIDTH))).T + self.bias
        gates, ups = np.split(sums, 2, 1)
        return gates * sigmoid(gates) * ups if self.gated else sums


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize("form", FORMS)
def test_each_row_gets_its_own_adapter_to_the_same_bits_alone_and_mixed(form, gated):
    product = Product(FORMS[form], gated, threads=3)
    for slot, adapter in enumerate(ADAPTERS):
        product.load(slot, *adapter)
    slots, lengths = [0, NO_ADAPTER, 1, 2, 3, 4, 0, 2, 1, 0], [44, 3, 9, 6, 1, 2, 1, 1, 1, 5]
    sequences = [(slot, TOKENS[:length]) for slot, length in zip(slots, lengths, strict=True)] * 3
    mixed = product.run(*sequences)
    expected = np.concatenate([product.expected(*each) for each in sequences])
    np.testing.assert_allclose(mixed, expected, rtol=1e-5, atol=1e-5)
    alone = [product.run((slot, [token])) for slot, tokens in sequences for token in tokens]
    assert np.concatenate(alone).tobytes() == mixed.tobytes()


def test_a_slot_keeps_nothing_of_the_adapter_that_it_held():
    product = Product(FORMS["floats"])
    for adapter in ADAPTERS:
        product.load(0, *adapter)
        np.testing.assert_allclose(product.run((0, TOKENS)), product.expected(0, TOKENS), atol=1e-5)


def test_slots_take_only_the_memory_of_what_they_hold():
    Product(FORMS["floats"])
    before = psutil.Process().memory_info().rss
    product = Product(FORMS["floats"], slots=1000, most_rank=4096)  # Filled to the limit, they take 5 GB.
    product.load(999, *ADAPTERS[0])
    product.run((999, TOKENS))
    assert psutil.Process().memory_info().rss - before < 50e6


def test_sizes_that_would_take_the_kernels_outside_their_memory_are_refused():
    product = Product(FORMS["floats"])
    with pytest.raises(ValueError, match="a rank of at most 21"):
        product.load(0, FLOAT32, [(0, 137, 22)])
    with pytest.raises(ValueError, match="no adapter slot 5"):
        product.load(5, *ADAPTERS[0])
    with pytest.raises(ValueError, match="an adapter slot that the executor lacks"):
        product.run((5, TOKENS))
