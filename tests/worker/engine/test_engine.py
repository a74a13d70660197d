import random
from types import SimpleNamespace

import pytest

from shoal.common.errors import Code, RequestError, invalid
from shoal.worker.engine import loop
from shoal.worker.engine.pacing import STEP_SECONDS
from shoal.worker.engine.sequence import Finish
from shoal.worker.engine.speculation.strategy import Speculation
from shoal.worker.engine.step import Scoring
from tests.worker.engine.fake_draft import any_draft
from tests.worker.engine.fake_guides import Counting
from tests.worker.engine.fake_runner import PAGE, POISON, VOCABULARY, Bench, expected, state_of

both_loops = pytest.mark.parametrize("overlaps", [False, True])


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


@both_loops
@pytest.mark.parametrize("guesses", ["none", "ngram", "draft"])
@pytest.mark.parametrize(("seed", "windowed"), [(seed, seed >= 60) for seed in range(100)])
@pytest.mark.usefixtures("few_are_a_large_batch")
def test_whatever_happens_around_it_a_sequence_gets_its_own_tokens_and_scores(
    seed, windowed, guesses, overlaps
):
    chance, draft = random.Random(seed), any_draft(seed) if guesses == "draft" else None
    decoding = None if guesses == "none" else Speculation(5, draft)
    limits = chance.randint(12, 40), chance.randint(1, 8), chance.choice([1, 3, 16, 64])
    sizes = chance.sample([1, 2, 4, 5, 11, 30], chance.randint(1, 2)) if windowed else []
    windows = [(size, (size + 2) // PAGE + chance.choice([1, 2, 6, 30])) for size in sizes]
    options = {"cheap_rows": chance.choice([4, 64]), "stream_delay": seed % 2, "windows": windows}
    bench = Bench(*limits, overlaps, decoding, **options)
    stems = [prompt_of(24, seed * 3 + number) for number in range(3)]
    wanted, wanted_scores, dropped = {}, {}, set()
    for _ in range(120):
        match chance.choices(["add", "drop", "flush", "limits", "turn"], [5, 1, 0.3, 0.5, 12])[0]:
            case "add":
                prompt = chance.choice(stems)[: chance.randint(1, 24)] + prompt_of(chance.randint(0, 6), seed)
                count, n, stop_ids = chance.randint(0, 18), chance.choice([1, 1, 3]), (chance.randrange(40),)
                start = chance.randint(1, len(prompt)) if n == 1 and chance.random() < 0.3 else None
                scoring = {"prompt_scoring": Scoring(), "score_from": start} if start else None
                priority, salt = chance.choice([0, 0, 1, 2]), chance.choice([b"", b"", b"salt"])
                key = bench.add(
                    prompt, count, n, (), scoring, priority=priority, salt=salt, stop_ids=stop_ids
                )
                wanted |= {(key, each): expected(prompt, count, each, stop_ids) for each in range(n)}
                wanted_scores[key] = [state_of(prompt[:end]) for end in range(start or 99, len(prompt))]
            case "drop" if wanted:
                dropped.add(key := chance.choice(list(wanted))[0])
                bench.engine.drop(key)
            case "flush":
                bench.planner.forget_prefixes()
            case "limits":
                bench.planner.max_running = chance.randint(1, 8)
                bench.planner.max_step_tokens = chance.choice([1, 3, 16, 64])
            case "turn":
                steps = len(bench.runner.rows)
                bench.turn()
                assert sum(bench.runner.rows[steps:]) <= bench.planner.max_step_tokens
                assert len(bench.planner.running) <= bench.planner.max_running
                bench.audit_pages()
    bench.run()
    for (key, completion), tokens in wanted.items():
        got, outputs = bench.tokens(key, completion), bench.outputs.get((key, completion), [])
        assert got == (tokens[: len(got)] if key in dropped else tokens)
        assert [each.offset + at for each in outputs for at in range(len(each.tokens))] == [*range(len(got))]
        if key not in dropped:
            assert [bool(output.finish) for output in outputs] == [False] * (len(outputs) - 1) + [True]
            assert [score.logprob for each in outputs for score in each.prompt_scores] == wanted_scores[key]


@both_loops
def test_eight_long_requests_finish_in_a_cache_that_fits_three(overlaps):
    bench = Bench(pages=3 * 60 // PAGE, overlaps=overlaps)
    keys = [bench.add(prompt_of(10, seed), 50) for seed in range(8)]
    bench.run()
    assert [bench.tokens(key) for key in keys] == [expected(prompt_of(10, seed), 50) for seed in range(8)]
    assert bench.planner.preemptions > 0
    assert sum(output.preemptions for output in bench.outputs[keys[0], 0]) == 0


def test_a_prefix_that_many_bring_at_once_is_computed_once():
    bench, stem = Bench(pages=200, max_step_tokens=30), prompt_of(80)
    for number in range(8):
        bench.add([*stem, number], 1)
    bench.run()
    assert sum(bench.runner.rows) == 80 + 8


def test_a_prefix_is_shared_only_under_the_same_salt_and_until_a_flush():
    bench, prompt = Bench(), prompt_of(17)
    cached = []
    for salt in (b"a", b"a", b"b", b"", None):
        if salt is None:
            bench.cache.forget()
        key = bench.add(prompt, 1, salt=salt or b"")
        bench.run()
        cached.append(bench.cached(key))
    assert cached == [0, 16, 0, 0, 0]


def test_the_longest_unused_prefix_is_evicted_from_its_end():
    bench, keys = Bench(pages=10), []
    for seed in (1, 2, 1, 3, 1, 2):
        keys.append(bench.add(prompt_of(17, seed), 1))
        bench.run()
    assert [bench.cached(key) for key in keys] == [0, 0, 16, 0, 16, 4]


def test_a_long_prompt_is_cut_into_chunks_beside_running_sequences():
    bench = Bench(pages=100, max_step_tokens=16)
    short = bench.add(prompt_of(2), 30)
    bench.turn()
    long = bench.add(prompt_of(150, 1), 1, arrival=-1)
    while not bench.tokens(long):
        bench.turn()
    assert len(bench.tokens(short)) == 1 + 150 // 15


@pytest.mark.parametrize("rows_per_second", [200, 700])
def test_steps_are_kept_short_only_while_a_stream_waits_on_them(monkeypatch, rows_per_second):
    budget, paced = 400, STEP_SECONDS * rows_per_second
    bench = Bench(pages=1000, max_step_tokens=budget, cheap_rows=4)
    clock = SimpleNamespace(monotonic=lambda: sum(bench.runner.rows) / rows_per_second)
    monkeypatch.setattr(loop, "time", clock)
    stream = bench.add(prompt_of(600), 6)
    bench.add(prompt_of(3000, 1), 1)
    bench.run()
    steps_to_first_token = -(-600 // budget)
    before, rest = bench.runner.rows[:steps_to_first_token], bench.runner.rows[steps_to_first_token:]
    beside, after = rest[: len(bench.tokens(stream)) - 1], rest[len(bench.tokens(stream)) - 1 : -1]
    assert all(0.9 * paced <= rows <= paced for rows in beside)
    assert len(beside) == 5
    assert set(before) == set(after) == {budget}


@pytest.mark.parametrize(("delay", "frames"), [(0, [1] * 9), (0.01, [1] * 9), (0.04, [1, 3, 3, 2])])
def test_tokens_travel_together_for_the_stream_delay_but_the_first_and_last_never_wait(
    monkeypatch, delay, frames
):
    bench = Bench(stream_delay=delay)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: len(bench.runner.rows) / 64))
    key = bench.add(prompt_of(3), 9)
    bench.run()
    assert [len(each.tokens) for each in bench.outputs[key, 0]] == frames
    assert [each.passes for each in bench.outputs[key, 0]] == [[1] * size for size in frames]


@pytest.mark.parametrize("limit", [{"max_running": 1}, {"pages": 10}, {"max_step_tokens": 1}])
def test_a_higher_priority_preempts_and_an_equal_one_waits(limit):
    bench = Bench(**limit)
    first = bench.add(prompt_of(20), 16)
    while not bench.tokens(first):
        bench.turn()
    equal, higher = bench.add(prompt_of(20, 1), 2), bench.add(prompt_of(20, 2), 2, priority=1)
    bench.run()
    assert bench.finished == [higher, first, equal]
    assert bench.tokens(first) == expected(prompt_of(20), 16)
    assert bench.planner.preemptions == 1


def test_a_step_scores_few_prompt_tokens_however_large_its_budget():
    bench = Bench(pages=200, max_step_tokens=4096)
    key = bench.add(prompt_of(601), 0, sequence={"prompt_scoring": Scoring()})
    bench.run()
    assert [len(each.prompt_scores) for each in bench.outputs[key, 0]] == [256, 256, 88]


def test_a_resumed_sequence_goes_on_from_its_offset():
    bench, whole = Bench(), expected(prompt_of(5), 9)
    resumed, done = bench.add(prompt_of(5), 9, output=whole[:4]), bench.add(prompt_of(5), 9, output=whole)
    bench.run()
    assert (bench.outputs[resumed, 0][0].offset, bench.tokens(resumed)) == (4, whole[4:])
    assert [(each.offset, each.finish) for each in bench.outputs[done, 0]] == [(9, Finish.LENGTH)]


@both_loops
def test_bad_logits_or_a_broken_guide_fail_their_own_sequence_alone(overlaps):
    bench = Bench(overlaps=overlaps, stream_delay=1)
    plain, poisoned = bench.add(prompt_of(5), 8), bench.add([1, POISON], 8)
    guided, refused, crashed = (
        bench.add(prompt_of(5), 8, sequence={"guide": guide})
        for guide in (
            Counting(),
            Counting(3, invalid("no")),
            Counting(0, RequestError(Code.INTERNAL, "broken")),
        )
    )
    bench.run()
    assert bench.tokens(plain) == expected(prompt_of(5), 8)
    assert (bench.tokens(guided), bench.tokens(refused)) == (list(range(8)), [0, 1, 2])
    codes = [bench.outputs[key, 0][-1].error.code for key in (poisoned, refused, crashed)]
    assert codes == [Code.INTERNAL, Code.INVALID_ARGUMENT, Code.INTERNAL]


@both_loops
def test_a_paused_engine_keeps_its_sequences_and_runs_no_step(overlaps):
    bench = Bench(overlaps=overlaps)
    key = bench.add(prompt_of(5), 8)
    bench.turn()
    bench.engine.paused = True
    while bench.turn():
        pass
    assert (len(bench.runner.rows), len(bench.tokens(key)), bench.load.used_tokens) == (1, 1, 8)
    bench.engine.paused = False
    bench.run()
    assert bench.tokens(key) == expected(prompt_of(5), 8)
