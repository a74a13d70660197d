"""A hybrid model under the engine. The fake model fails any step that starts from the wrong state."""

import random
from array import array

import pytest

from shoal.worker.engine import guide
from shoal.worker.engine.sequence import Request, Sequence
from shoal.worker.engine.speculation.strategy import Speculation
from shoal.worker.engine.step import Scoring
from tests.worker.engine.fake_draft import any_draft
from tests.worker.engine.fake_guides import Counting, NoRepeats
from tests.worker.engine.fake_runner import PAGE, VOCABULARY, Bench, expected, state_of

both_loops = pytest.mark.parametrize("overlaps", [False, True])


@pytest.fixture(autouse=True)
def no_patience(monkeypatch):
    monkeypatch.setattr(guide, "PATIENCE_SECONDS", 0)


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def hybrid(states=32, **options):
    return Bench(**{"pages": 400, "states": states, **options})


def cached_alone(bench, prompt, max_tokens=1, **fields):
    """Runs one request to its end, and returns how many of its tokens came from the cache."""
    key = bench.add(prompt, max_tokens, **fields)
    bench.run()
    return bench.cached(key)


def without_repeats(count):
    """What the fake model writes under `NoRepeats`."""
    tokens = []
    while len(tokens) < count:
        tokens.append(NoRepeats().allowed(tokens).bit_length() - 1)
    return tokens


@pytest.mark.parametrize("seed", range(32))
@pytest.mark.usefixtures("few_are_a_large_batch")
def test_whatever_happens_around_it_a_sequence_starts_from_its_own_state(seed):
    chance = random.Random(seed)
    limits = chance.choice([14, 24, 80]), chance.randint(1, 8), chance.choice([1, 3, 16, 64])
    windows = [(5, chance.choice([3, 8, 30]))] if seed % 8 == 0 else []
    decoding, states = (
        chance.choice([None, Speculation(5, any_draft(seed) if seed % 2 else None)]),
        chance.choice([1, 2, 3, 4, 8, 16, 40]),
    )
    options = {"cheap_rows": chance.choice([4, 64]), "windows": windows, "states": states}
    bench = Bench(*limits, chance.random() < 0.5, decoding, **options)
    stems, lateness = [text(30, seed * 2 + number) for number in range(2)], chance.choice([0, 0.3, 1])
    wanted, wanted_scores, dropped, guides = {}, {}, set(), []

    def add(key):
        prompt = chance.choice(stems)[: chance.randint(1, 30)] + text(chance.randint(0, 6), seed)
        count, kind = chance.randint(0, 18), chance.choice([None, None, None, Counting, NoRepeats])
        answer = {Counting: list(range(count)), NoRepeats: without_repeats(count)}.get(kind)
        start = chance.randint(1, len(prompt)) if chance.random() < 0.2 else len(prompt)
        request = Request(key, array("i", prompt), count, priority=chance.choice([0, 0, 1]), arrival=key)
        for completion in range(chance.choice([1, 1, 3])):
            whole = answer if kind else expected(prompt, count, completion)
            begun = whole[: chance.choice([0, 0, chance.randint(0, count)])]
            own = kind and (Counting(forces=15) if kind is Counting else NoRepeats())
            if own:
                own.holds, own.costly = lambda: chance.random() < lateness, key % 3 == 0
                guides.append(own)
            scoring = {} if completion else {"prompt_scoring": Scoring(), "score_from": start}
            bench.engine.add(Sequence(request, completion, begun, guide=own, **scoring))
            wanted[key, completion] = whole[len(begun) :]
        wanted_scores[key, 0] = [state_of(prompt[:end]) for end in range(start, len(prompt))]
        stems.append((prompt + whole)[:30])  # Later prompts go on from this answer.

    for number in range(100):
        match chance.choices(["add", "drop", "flush", "limit", "answer", "turn"], [3, 0.5, 0.2, 0.4, 3, 14])[
            0
        ]:
            case "add":
                add(number)
            case "drop" if wanted:
                dropped.add(key := chance.choice(list(wanted))[0])
                bench.engine.drop(key)
            case "flush":
                bench.cache.forget()
            case "limit":
                bench.planner.max_running = chance.randint(1, 8)
            case "answer" if guides:
                chance.choice(guides).release()
            case "turn":
                steps = len(bench.runner.rows)
                bench.turn()
                assert sum(bench.runner.rows[steps:]) <= bench.planner.max_step_tokens
                bench.audit_pages()
    while any(each.held for each in guides) or bench.turn():
        for each in guides:
            each.release()
        bench.turn()
        assert len(bench.runner.rows) < 20_000, "the engine never finishes"
    bench.run()
    for (key, completion), tokens in wanted.items():
        got, outputs = bench.tokens(key, completion), bench.outputs.get((key, completion), [])
        assert got == (tokens[: len(got)] if key in dropped else tokens)
        if key not in dropped:
            scores = [score.logprob for each in outputs for score in each.prompt_scores]
            assert scores == wanted_scores.get((key, completion), [])
    assert bench.load.used_states == 0
    policy = bench.planner.recurrence._policy
    assert not policy._waiting
    assert not policy._waiting_with


@both_loops
def test_plain_decoding_updates_its_slot_in_place_and_writes_nothing_else(overlaps):
    bench = hybrid(overlaps=overlaps)
    bench.add(text(1), 10 * PAGE + 1)
    bench.run()
    steps = len(bench.runner.rows)
    assert bench.runner.rows == [1] * steps
    assert bench.runner.state_writes == steps
    assert bench.runner.moves == 10  # At each edge, the old slot stays behind as the snapshot.
    assert bench.load.snapshots == 2


@pytest.mark.parametrize("length", range(40, 40 + PAGE))
@pytest.mark.parametrize("states", [4, 32])
def test_a_next_turn_hits_though_its_history_drops_the_prompts_end_and_the_answer(length, states):
    bench, prompt = hybrid(states), text(length)
    cached_alone(bench, prompt, 30)
    assert cached_alone(bench, prompt[:-PAGE] + text(20, 1)) > length - 2 * PAGE


@both_loops
@pytest.mark.parametrize("guesses", [0, 3])
@pytest.mark.parametrize("unwanted", [0, PAGE])
def test_a_next_turn_or_a_second_attempt_goes_on_from_near_the_answers_end(overlaps, guesses, unwanted):
    bench = hybrid(overlaps=overlaps, decoding=Speculation(guesses) if guesses else None)
    cached_alone(bench, prompt := text(21), 42)
    kept = prompt + expected(prompt, 42 - unwanted)
    assert cached_alone(bench, kept + text(9, 1)) > len(kept) - PAGE


def test_a_guided_answer_leaves_snapshots_too():
    bench, prompt = hybrid(), text(9)
    cached_alone(bench, prompt, 22, sequence={"guide": Counting()})
    assert cached_alone(bench, [*prompt, *range(22), 1]) == 28


def test_a_repeated_prompt_hits_under_the_same_salt_and_until_a_flush():
    bench, prompt = hybrid(), text(42)
    assert [cached_alone(bench, prompt, salt=salt) for salt in (b"", b"", b"other")] == [0, 40, 0]
    bench.cache.forget()
    bench.turn()
    assert (bench.load.snapshots, cached_alone(bench, prompt)) == (0, 0)


@pytest.mark.parametrize("question", [2, 9, 21, 50])
def test_a_system_prompt_is_mostly_cached_for_the_second_request_and_wholly_for_the_third(question):
    bench, system = hybrid(), text(200)
    first, second, third = (cached_alone(bench, [*system, seed, *text(question)]) for seed in range(3))
    assert (first, third) == (0, 200)
    assert second >= 200 - question - PAGE


@both_loops
@pytest.mark.parametrize("max_step_tokens", [30, 500])
def test_a_prefix_that_many_bring_at_once_is_computed_once(overlaps, max_step_tokens):
    bench, system = hybrid(overlaps=overlaps, max_step_tokens=max_step_tokens), text(80)
    for number in range(12):
        bench.add([*system, number, *text(45)], 1)
    bench.run()
    assert sum(bench.runner.rows) == 80 + 12 * 46


@both_loops
def test_siblings_wait_one_step_for_the_prompt_and_hold_up_nobody(overlaps):
    bench = hybrid(overlaps=overlaps, max_step_tokens=500)
    key = bench.add(text(81), 2, n=6)
    bench.add(text(10, 1), 1)
    bench.run()
    assert bench.runner.rows == [81 + 10, 1 + 5, 5]
    assert [bench.tokens(key, each) for each in range(6)] == [
        expected(text(81), 2, each) for each in range(6)
    ]


def test_later_requests_do_not_take_the_place_of_siblings_that_wait():
    bench = hybrid(max_running=3, max_step_tokens=500)
    siblings, later = bench.add(text(41), 5, n=3), bench.add(text(10, 1), 1)
    bench.run()
    assert bench.finished == [siblings] * 3 + [later]


@pytest.mark.parametrize("at_once", [1, 20])
@pytest.mark.parametrize("question", [2, 13])
def test_one_off_prompts_do_not_push_out_a_shared_system_prompt(at_once, question):
    bench, system = hybrid(8, pages=1000, max_step_tokens=500), text(40)
    for seed in range(3):
        cached_alone(bench, [*system, seed, *text(question)])
    for seed in range(20):
        bench.add(text(30, seed + 1), 9)
        if (seed + 1) % at_once == 0:
            bench.run()
    assert cached_alone(bench, [*system, 9, *text(13)]) == 40


def test_old_shared_prompts_do_not_keep_a_new_chat_out():
    bench = hybrid(8)
    for seed in [*range(12), *range(12)]:
        cached_alone(bench, text(20, seed + 1))
        cached_alone(bench, text(20, seed + 1))
    cached_alone(bench, prompt := text(40), 20)
    assert cached_alone(bench, prompt[:-2] + text(9, 1)) == 36


def test_pages_that_were_computed_again_stay_cached_as_long_as_those_after_them():
    bench, system = hybrid(2, pages=30), text(40)
    cached_alone(bench, [*system, 0, *text(20)])
    assert cached_alone(bench, second := [*system, 1, *text(20)]) == 0
    cached_alone(bench, text(20 * PAGE - 1, 1))  # It needs all but 10 pages.
    assert bench.cache.longest_hit(Sequence(Request(0, array("i", second), 1)).page_hashes(60, PAGE)) == 10


def test_a_preempted_sequence_goes_on_from_its_last_page():
    bench = hybrid(max_running=1)
    first = bench.add(text(20), 40)
    while len(bench.tokens(first)) < 30:
        bench.turn()
    bench.add(text(3, 1), 1, priority=1)
    bench.run()
    assert (bench.planner.preemptions, bench.tokens(first)) == (1, expected(text(20), 40))
    assert sum(bench.runner.rows) <= 20 + 39 + 3 + PAGE


def test_right_guesses_within_a_page_are_not_computed_again_while_a_slot_is_spare():
    def rows(states):
        bench = hybrid(states, decoding=Speculation(2))
        key = bench.add(text(PAGE + 2), 4, sequence={"guide": Counting(forces=2)})
        bench.run()
        assert bench.tokens(key) == [0, 1, 2, 3]
        return bench.runner.rows

    assert rows(states=8) == [PAGE + 2 + 2, 1]
    assert rows(states=1) == [PAGE + 2 + 2, 3 + 1]


def test_guesses_evict_no_snapshot():
    def snapshots(decoding):
        bench = hybrid(8, decoding=decoding)
        for seed in range(10):
            cached_alone(bench, text(20, seed))
        before = set(bench.cache.states._snapshots)
        for _ in range(2):
            bench.add([1], 3, sequence={"guide": Counting(forces=3)})
        bench.run()
        return before & set(bench.cache.states._snapshots), len(bench.runner.rows)

    (kept, steps), (kept_plain, steps_plain) = snapshots(Speculation(2)), snapshots(None)
    assert (kept, steps) == (kept_plain, steps_plain - 2)


def test_the_slots_bound_the_running_sequences_and_the_room_that_is_reported():
    bench = hybrid(8, max_running=64)
    bench.turn()
    assert bench.load.free_slots == 6
    for seed in range(9):
        bench.add(text(3, seed), 5)
    bench.turn()
    bench.turn()
    assert (bench.load.running_requests, bench.load.used_states, bench.load.free_slots) == (6, 6, -3)
    bench.run()
    assert (bench.load.used_states, bench.load.free_slots) == (0, 6)
