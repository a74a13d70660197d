"""Inputs under the engine. The fake model's vector says which tokens it read, and from which row on."""

import random
from array import array

import numpy as np
import pytest

from shoal.common.errors import Code
from shoal.common.pooling import PoolingMode
from shoal.worker.engine.planner import Planner
from shoal.worker.engine.pooling import STEPS_OF_ROOM, PoolingEngine, choose_feeding
from shoal.worker.engine.sequence import Request, Sequence
from tests.worker.engine.fake_runner import PAGE, POISON, VOCABULARY, Bench, FakeRunner, state_of


class FakeEmbedder(FakeRunner):
    def forward(self, step):
        super().forward(step)
        self._vectors = []
        for row in step.logit_rows:
            number = np.searchsorted(step.starts, row, "right")
            first, end = step.starts[number - 1 : number + 1]
            tokens = self._read(step, end - 1, 0)
            second_text = np.flatnonzero(step.token_types[first:end])
            assert second_text.tolist() == [*range(end - first)][end - first - len(second_text) :]
            content = np.nan if POISON in tokens else state_of(tokens) % 2**20
            self._vectors.append([content, step.positions[row], step.positions[first], len(second_text)])

    def logits(self):
        return np.array(self._vectors, np.float32).reshape(-1, 4)

    def sample(self, draws):
        raise AssertionError("nothing is sampled from an embedder")


class Embedder(Bench):
    def __init__(self, mode=PoolingMode.MEAN, whole=True, max_running=8, max_step_tokens=32, **options):
        super().__init__(**options)
        self.runner = FakeEmbedder(self.cache.groups, False, 1, 1, self.cache.states.slot_count)
        feeding = choose_feeding(mode, whole)
        self.planner = Planner(self.cache, feeding, max_running, max_step_tokens)
        self.engine = PoolingEngine(self.runner, self.planner, feeding)

    def add(self, *inputs, **fields):
        self._keys += 1
        for index, tokens in enumerate(inputs):
            request = Request(self._keys, array("i", tokens), 0, arrival=self._keys, **fields)
            self.engine.add(Sequence(request, index))
        return self._keys

    def vector(self, key, index=0):
        (output,) = self.outputs[key, index]
        return np.frombuffer(output.vector, "<f4").tolist()


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_happens_around_it_an_input_gets_its_own_vector(seed):
    chance = random.Random(seed)
    mode = chance.choice([*PoolingMode, PoolingMode.LAST])
    whole = mode is not PoolingMode.LAST or chance.random() < 0.3
    options = {"pages": chance.choice([8, 20, 200]), "states": chance.choice([0, 0, 4, 16])}
    options["windows"] = chance.choice([[], [], [(5, 8)]])
    bench, stem, wanted, dropped = Embedder(mode, whole, **options), text(30, seed), {}, set()
    for _ in range(100):
        match chance.choices(["add", "drop", "limits", "turn"], [3, 0.5, 0.5, 8])[0]:
            case "add":
                inputs = [stem[: chance.randint(3, 30)] for _ in range(chance.randint(1, 6))]
                skipped, second = chance.choice([0, 2, 99]), chance.choice([0, 2]) * whole
                fields = {"skipped_tokens": skipped, "second_text_tokens": second}
                key = bench.add(*inputs, priority=chance.choice([0, 0, 1]), **fields)
                for index, tokens in enumerate(inputs):
                    row = len(tokens) - 1 if mode is PoolingMode.LAST else min(skipped, len(tokens) - 1)
                    wanted[key, index] = [state_of(tokens) % 2**20, row, second]
            case "drop" if wanted:
                dropped.add(key := chance.choice(list(wanted))[0])
                bench.engine.drop(key)
            case "limits":
                bench.planner.max_running = chance.randint(1, 8)
                bench.planner.max_step_tokens = chance.choice([1, 16, 64])
            case "turn":
                bench.turn()
                bench.audit_pages()
    bench.run()
    for (key, index), vector in wanted.items():
        if key not in dropped or (key, index) in bench.outputs:
            content, row, first_fed, second = bench.vector(key, index)
            assert [content, row, second] == vector
            assert first_fed == 0 or not whole


def test_the_inputs_of_many_jobs_fill_each_step_and_an_overlong_one_runs_alone():
    bench = Embedder(max_step_tokens=32)
    for lengths in ([10, 10], [12], [5, 20, 7, 50], [3]):
        bench.add(*map(text, lengths))
    bench.run()
    assert bench.runner.rows == [32, 32, 50, 3]
    assert (bench.load.used_tokens, bench.load.cached_tokens) == (0, 0)


def test_a_causal_model_that_pools_the_last_row_cuts_inputs_and_caches_their_prefixes():
    bench = Embedder(PoolingMode.LAST, whole=False, max_step_tokens=32)
    first, again = bench.add(text(50)), bench.add(text(50))
    bench.run()
    assert bench.runner.rows == [32, 18 + 50 % PAGE]
    assert (bench.cached(again), bench.vector(again)[:2]) == (50 - 50 % PAGE, bench.vector(first)[:2])


def test_a_higher_priority_goes_into_the_next_step():
    bench = Embedder(max_running=2)
    bulk = bench.add(*[text(5)] * 6)
    bench.turn()
    urgent = bench.add(text(5), priority=1)
    bench.run()
    assert bench.finished == [bulk, bulk, urgent, bulk, bulk, bulk, bulk]


def test_a_result_that_is_not_finite_fails_its_own_input_alone():
    bench = Embedder()
    before, bad, after = bench.add(text(5)), bench.add([1, POISON]), bench.add(text(5))
    bench.run()
    (output,) = bench.outputs[bad, 0]
    assert (output.error.code, output.error.reason, output.vector) == (Code.INTERNAL, "NOT_FINITE", b"")
    assert (bench.finished, len(bench.runner.rows)) == ([before, after], 1)


def test_a_worker_whose_step_is_full_still_has_room_for_the_next_few():
    bench = Embedder(max_running=4, max_step_tokens=32, pages=12)
    bench.add(*[text(8)] * 4)
    bench.turn()
    assert (bench.load.free_slots, bench.load.free_tokens) == (
        4 * (STEPS_OF_ROOM - 1),
        32 * (STEPS_OF_ROOM - 1),
    )
    bench.add(*[text(8)] * 4 * STEPS_OF_ROOM)
    bench.turn()
    assert (bench.load.free_slots, bench.load.free_tokens) == (0, 0)


def test_a_paused_engine_keeps_its_inputs():
    bench = Embedder()
    bench.engine.paused, key = True, bench.add(text(5), text(6))
    assert not bench.turn()
    assert bench.engine.request_progress()[key].waiting_sequences == 2
    bench.engine.paused = False
    bench.run()
    assert bench.finished == [key, key]
