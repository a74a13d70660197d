"""A sequence whose mask is late sits steps out, under every way of decoding."""

import random
from array import array

import pytest

from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.worker.engine import guide
from shoal.worker.engine.decoding import NextToken
from shoal.worker.engine.diffusion import Diffusion, Filling, SynchronousDiffusion
from shoal.worker.engine.sequence import Request, Sequence
from shoal.worker.engine.speculation.strategy import Speculation
from shoal.worker.engine.step import Scoring
from tests.worker.engine.fake_draft import any_draft
from tests.worker.engine.fake_guides import Counting, NoRepeats
from tests.worker.engine.fake_runner import PAGE, VOCABULARY, Bench

PROMPT = [1, 2, 3, 4, 5]
BLOCKS, FILLING = DiffusionBlocks(PAGE, VOCABULARY), Filling(threshold=0.3)
DECODINGS = {
    "plain": lambda: {"decoding": NextToken()},
    "overlapped": lambda: {"decoding": NextToken(), "overlaps": True},
    "speculation": lambda: {"decoding": Speculation(5)},
    "a draft model": lambda: {"decoding": Speculation(5, any_draft(0))},
    "overlapped speculation": lambda: {"decoding": Speculation(5), "overlaps": True},
    "diffusion": lambda: {"decoding": Diffusion(BLOCKS, FILLING), "block_size": PAGE},
    "synchronous": lambda: {"decoding": SynchronousDiffusion(BLOCKS, FILLING), "block_size": PAGE},
}
every_decoding = pytest.mark.parametrize("decoding", DECODINGS)


@pytest.fixture(autouse=True)
def no_patience(monkeypatch):
    """An answer that these guides hold back never comes while a step waits."""
    monkeypatch.setattr(guide, "PATIENCE_SECONDS", 0)


def results(bench):
    return {
        key: (bench.tokens(*key), [score for each in outputs for score in each.prompt_scores])
        for key, outputs in bench.outputs.items()
    }


@every_decoding
@pytest.mark.parametrize("answers_first", range(4))
def test_others_finish_while_an_answer_is_late_and_it_wakes_the_engine(decoding, answers_first):
    bench, late = Bench(**DECODINGS[decoding]()), NoRepeats()
    late.holds = iter([False] * answers_first + [True] + [False] * 999).__next__
    stuck = bench.add(PROMPT, 20, sequence={"guide": late})
    others = [bench.add(PROMPT, 20), bench.add(PROMPT, 20, sequence={"guide": NoRepeats()})]
    while bench.turn():
        pass
    assert sorted(bench.finished) == others
    wakes = bench.wakes
    late.release()
    assert bench.wakes == wakes + 1
    bench.run()
    assert bench.tokens(stuck) == bench.tokens(others[1])


@every_decoding
@pytest.mark.parametrize("seed", range(4))
def test_late_masks_and_preemption_change_no_answer(decoding, seed):
    def run(lateness, pages):
        bench, chance, guides = Bench(pages, **DECODINGS[decoding]()), random.Random(seed), []
        scoring = None if "block_size" in DECODINGS[decoding]() else Scoring()
        for key in range(4):
            request = Request(key, array("i", PROMPT + [key] * key), 22, priority=key % 2)
            for completion in range(3):
                guides.append(each := Counting(forces=15) if key == 1 else NoRepeats())
                each.holds, each.costly = lambda: chance.random() < lateness, key == 3
                bench.engine.add(Sequence(request, completion, guide=each, prompt_scoring=scoring))
        for _ in range(5_000):
            bench.turn()
            chance.choice(guides).release()
            if len(bench.finished) == len(guides):
                break
        bench.run()
        return results(bench)

    assert run(lateness=[0.3, 1][seed % 2], pages=24) == run(lateness=0, pages=200)


def test_a_step_waits_for_a_guide_unless_it_is_known_to_be_slow(monkeypatch):
    waited_for = []
    monkeypatch.setattr(guide.futures, "wait", lambda futures, _: waited_for.extend(futures))
    bench, prompt, slow = Bench(), Counting(), Counting()
    prompt.holds = slow.holds = lambda: True
    slow.slow = True
    for each in (prompt, slow):
        bench.add(PROMPT, 5, sequence={"guide": each})
    bench.turn()
    assert waited_for == [future for _, future in prompt.held]
    assert len(prompt.held) == len(slow.held) == 1


def test_a_costly_request_with_many_completions_leaves_room_for_others():
    bench, costly = Bench(pages=400, max_running=16), Counting()
    costly.holds, costly.costly = lambda: True, True
    key = bench.add(PROMPT, 3, n=100, sequence={"guide": costly})
    while bench.turn():
        pass
    assert bench.load.free_slots >= 8
    plain = bench.add(PROMPT, 3)
    while bench.turn():
        pass
    assert bench.finished == [plain]

    costly.holds = lambda: False
    costly.release()
    bench.run()
    assert [bench.tokens(key, each) for each in range(100)] == [[0, 1, 2]] * 100


@every_decoding
def test_a_sequence_that_is_dropped_while_it_sits_out_leaves_nothing(decoding):
    bench, late = Bench(**DECODINGS[decoding]()), NoRepeats()
    late.holds = lambda: True
    key = bench.add(PROMPT, 20, sequence={"guide": late})
    bench.turn()
    bench.engine.drop(key)
    late.release()
    bench.run()
    assert bench.tokens(key) == []


def test_reserved_room_is_reported_as_taken_until_its_request_is_added_or_dropped():
    bench = Bench(pages=64, max_running=32)

    def room():
        bench.turn()
        return bench.load.free_slots, bench.load.free_tokens

    bench.engine.reserve(1, slots=2, tokens=100)
    bench.engine.reserve(7, slots=3, tokens=50)
    assert room() == (27, 64 * PAGE - 150)
    bench.engine.drop(7)
    assert room() == (30, 64 * PAGE - 100)
    assert bench.add(PROMPT, 4, n=2) == 1
    assert room()[0] == 30
    bench.run()
    assert room() == (32, 64 * PAGE)
    bench.engine.reserve(9, slots=256, tokens=1)
    assert 0 < room()[0] < 32
