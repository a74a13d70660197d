"""Adapters under the engine. The fake model fails any step that reads what another adapter stored."""

import random

import pytest

from shoal.common.errors import Code, RequestError
from shoal.worker.engine.speculation.strategy import Speculation
from tests.worker.engine import test_diffusion as diffusion
from tests.worker.engine.fake_runner import PAGE, VOCABULARY, Bench, expected

PROMPT = random.Random(0).choices(range(VOCABULARY), k=10)


def turns(bench, count):
    for _ in range(count):
        bench.turn()
        bench.fill_slots()


def served(bench, *adapters):
    """Runs one request after another, and returns the adapters that are then in slots."""
    for adapter in adapters:
        bench.add(PROMPT, 2, adapter=adapter)
        bench.run()
    return {int(each) for each in bench.load.adapters.slotted}


@pytest.mark.parametrize("kind", ["plain", "speculation", "hybrid", "diffusion"])
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.usefixtures("few_are_a_large_batch")
def test_whatever_happens_around_it_a_sequence_runs_on_its_own_adapter(seed, kind):
    chance = random.Random(f"{kind} {seed}")
    limits = {"pages": chance.choice([14, 30, 200]), "max_running": chance.randint(1, 10)}
    limits |= {"overlaps": chance.random() < 0.5, "adapter_slots": chance.randint(1, 4)}
    if kind == "diffusion":
        bench, answer = diffusion.bench_of(**limits), diffusion.expected
    else:
        guesses = kind == "speculation" or (kind == "hybrid" and seed % 2)
        states = chance.choice([3, 8, 40]) if kind == "hybrid" else 0
        bench, answer = Bench(decoding=Speculation(5) if guesses else None, states=states, **limits), expected
    stem, wanted, cut_short = chance.choices(range(VOCABULARY), k=24), {}, set()
    for _ in range(200):
        match chance.choices(["add", "drop", "read", "fail", "reload", "turn"], [3, 0.5, 5, 0.3, 0.2, 14])[0]:
            case "add":
                prompt, count = stem[: chance.randint(1, 24)], chance.randint(1, 18)
                n, adapter = chance.choice([1, 1, 3]), chance.randrange(7)
                key = bench.add(prompt, count, n, adapter=adapter, priority=chance.choice([0, 0, 1, 2]))
                for each in range(n):
                    wanted[key, each] = adapter, answer(prompt, count, completion=each + adapter)
            case "drop" if wanted:
                cut_short.add(key := chance.choice(list(wanted))[0])
                bench.engine.drop(key)
            case "read":
                bench.fill_slots()
            case "fail" if bench.adapters.claimed:
                bad = chance.choice(list(bench.adapters.claimed))
                cut_short |= {key for (key, _), (adapter, _) in wanted.items() if adapter == int(bad)}
                bench.engine.fail_adapter(bad, RequestError(Code.UNAVAILABLE, "gone"))
            case "reload":
                bench.engine.finish_step()
                bench.planner.preempt_beyond(0)
                bench.cache.forget()
                bench.adapters.forget()
                bench.runner.adapters = {-1: 0}
            case "turn":
                bench.turn()
                bench.audit_pages()
    bench.run()
    for (key, completion), (_, tokens) in wanted.items():
        got = bench.tokens(key, completion)
        assert got == (tokens[: len(got)] if key in cut_short else tokens)
    assert not any((bench.adapters.waiting, bench.adapters.claimed, bench.adapters.pins))
    assert bench.load.adapters.in_use == bench.load.adapters.waiting_requests == 0


def test_different_adapters_and_the_base_model_share_their_steps():
    bench = Bench(adapter_slots=3, max_step_tokens=64)
    served(bench, 1, 2, 3)
    steps = bench.engine.steps
    keys = [bench.add(PROMPT, 20, adapter=adapter) for adapter in range(4)]
    bench.run()
    assert bench.engine.steps - steps == 20
    assert [bench.tokens(key) for key in keys] == [expected(PROMPT, 20, adapter) for adapter in range(4)]


def test_the_slot_that_was_unused_for_longest_is_taken():
    bench = Bench(adapter_slots=3)
    assert served(bench, 1, 2, 3, 1, 4) == {1, 3, 4}
    assert served(bench, 3, 5) == {3, 4, 5}
    assert bench.load.adapters.swaps == 5


def test_an_adapters_cached_pages_outlast_its_slot_and_serve_no_other():
    bench = Bench(adapter_slots=1)
    keys = []
    for adapter in (1, 2, 0, 1):
        keys.append(bench.add(PROMPT, 2, adapter=adapter))
        bench.run()
    assert [bench.cached(key) for key in keys] == [0, 0, 0, 2 * PAGE]


def test_a_sequence_that_waits_for_a_slot_holds_up_none_that_need_no_swap():
    bench = Bench(adapter_slots=1)
    first = bench.add(PROMPT, 40, adapter=1)
    turns(bench, 3)
    waiting, base, same = (bench.add(PROMPT, 2, adapter=adapter) for adapter in (2, 0, 1))
    turns(bench, 1)
    assert (bench.load.adapters.in_use, bench.load.adapters.waiting_requests) == (1, 1)
    bench.run()
    assert bench.finished == [base, same, first, waiting]
    assert bench.planner.preemptions == 0


def test_an_adapter_that_is_slow_to_read_holds_up_no_other_and_keeps_no_thread_busy():
    bench = Bench(adapter_slots=2)
    served(bench, 1)
    slow, other = bench.add(PROMPT, 2, adapter=2), bench.add(PROMPT, 2, adapter=1)
    while bench.turn():
        pass
    assert (bench.finished[-1], bench.tokens(slow), bench.claims) == (other, [], ["2"])


def test_a_stream_of_requests_for_the_slotted_adapter_does_not_starve_another():
    bench = Bench(adapter_slots=1)
    bench.add(PROMPT, 8, adapter=1)
    turns(bench, 3)
    other = bench.add(PROMPT, 2, adapter=2)
    for _ in range(12):  # Each of these starts before the one before it ends.
        bench.add(PROMPT, 8, adapter=1)
        turns(bench, 2)
    assert other in bench.finished


def test_a_higher_priority_takes_the_slot_of_the_lowest_and_an_equal_one_waits():
    bench = Bench(adapter_slots=2)
    low, middle = bench.add(PROMPT, 20, adapter=1, priority=-1), bench.add(PROMPT, 30, adapter=2)
    turns(bench, 4)
    equal = bench.add(PROMPT, 2, adapter=3, priority=-1)
    turns(bench, 4)
    assert bench.planner.preemptions == 0
    higher = bench.add(PROMPT, 2, adapter=4, priority=1)
    bench.run()
    assert bench.finished == [higher, low, equal, middle]
    assert sum(each.preemptions for each in bench.outputs[low, 0]) == bench.planner.preemptions == 1
    assert bench.tokens(low) == expected(PROMPT, 20, 1)


def test_an_adapter_that_cannot_be_read_fails_only_its_own_requests_and_is_tried_again():
    bench = Bench(adapter_slots=1)
    bad, good = bench.add(PROMPT, 4, n=2, adapter=1), bench.add(PROMPT, 4, adapter=2)
    bench.turn()
    bench.engine.fail_adapter(bench.claims.pop(), RequestError(Code.UNAVAILABLE, "gone"))
    again = bench.add(PROMPT, 4, adapter=1)
    bench.run()
    assert [str(bench.outputs[bad, each][-1].error) for each in range(2)] == ["gone", "gone"]
    assert bench.finished == [good, again]


def test_sequences_that_wait_for_slots_leave_room_for_others_up_to_a_bound():
    bench, rooms = Bench(adapter_slots=1, max_running=3), []
    for adapter in range(1, 6):
        bench.add(PROMPT, 100, adapter=adapter)
        turns(bench, 2)
        rooms.append(bench.load.free_slots)
    assert rooms == [2, 1, 1, 1, -2]
