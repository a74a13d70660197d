import random

import pytest

from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.common.errors import Code, SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.engine.diffusion import Diffusion, Filling, SynchronousDiffusion
from shoal.worker.engine.sequence import Finish
from shoal.worker.engine.step import Scoring
from shoal.worker.engine.strategies import choose_decoding
from tests.denoising import denoise
from tests.worker.engine.fake_guides import NoRepeats
from tests.worker.engine.fake_runner import PAGE, POISON, VOCABULARY, Bench, proposal, state_of

MASK = VOCABULARY  # It is never proposed, but a prompt may hold it.
EASY, HARD = {"threshold": 0}, {"threshold": 1}
FILLINGS = [
    *({"threshold": threshold} for threshold in (0, 0.6, 1)),
    *({"threshold": 0.5, "edit_threshold": 0.8, "max_edit_passes": passes} for passes in (0, 1, 16)),
]


def bench_of(size=PAGE, kind=Diffusion, **limits):
    return Bench(decoding=kind(DiffusionBlocks(size, MASK), Filling()), block_size=size, **limits)


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(MASK + 1), k=length)


def expected(prompt, count, size=PAGE, completion=0, stop_ids=(), **filling):
    def propose(tokens, number):
        return [proposal(state_of(tokens), completion, at, number) for at in range(len(tokens))[-size:]]

    tokens = denoise(propose, prompt, count, size, MASK, **filling)
    return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in stop_ids), count)]


@pytest.mark.parametrize("kind", [Diffusion, SynchronousDiffusion])
@pytest.mark.parametrize("seed", range(40))
def test_whatever_happens_around_it_a_sequence_gets_the_tokens_of_a_cacheless_loop(seed, kind):
    chance, size = random.Random(seed), (2, 4)[seed % 2]
    bench = bench_of(size, kind, pages=chance.randint(12, 40), overlaps=chance.random() < 0.5)
    stems = [prompt_of(24, seed * 3 + number) for number in range(3)]
    wanted, dropped = {}, set()
    for _ in range(150):
        match chance.choices(["add", "drop", "flush", "limits", "turn"], [3, 0.5, 0.3, 0.5, 12])[0]:
            case "add":
                prompt = chance.choice(stems)[: chance.randint(1, 24)] + prompt_of(chance.randint(0, 6), seed)
                count, n, stop_ids = chance.randint(0, 18), chance.choice([1, 1, 3]), (chance.randrange(40),)
                filling, priority = chance.choice(FILLINGS), chance.choice([0, 0, 1, 2])
                wholes = [expected(prompt, count, size, each, stop_ids, **filling) for each in range(n)]
                made = chance.randrange(len(wholes[0])) if n == 1 and count and chance.random() < 0.4 else 0
                fields = {"priority": priority, "stop_ids": stop_ids, "filling": filling}
                key = bench.add(prompt, count, n, wholes[0][:made], **fields)
                wanted |= {(key, each): (made, wholes[each][made:]) for each in range(n)}
            case "drop" if wanted:
                dropped.add(key := chance.choice(list(wanted))[0])
                bench.engine.drop(key)
            case "flush":
                bench.cache.forget()
            case "limits":
                bench.planner.max_running = chance.randint(1, 8)
                bench.planner.max_step_tokens = chance.choice([1, 9, 19, 64])
            case "turn":
                steps = len(bench.runner.rows)
                bench.turn()
                assert sum(bench.runner.rows[steps:]) <= max(bench.planner.max_step_tokens, 2 * size)
                assert len(bench.planner.running) <= bench.planner.max_running
                bench.audit_pages()
    bench.run()
    for (key, completion), (offset, tokens) in wanted.items():
        got, outputs = bench.tokens(key, completion), bench.outputs.get((key, completion), [])
        assert got == (tokens[: len(got)] if key in dropped else tokens)
        for output in outputs:
            assert output.offset == offset
            offset += len(output.tokens)
        if key not in dropped:
            assert [bool(output.finish) for output in outputs] == [False] * (len(outputs) - 1) + [True]


@pytest.mark.parametrize(("filling", "passes"), [(EASY, 1), (HARD, PAGE)])
def test_a_commit_rides_in_the_next_blocks_first_pass_and_the_last_block_has_none(filling, passes):
    bench = bench_of()
    key = bench.add(prompt_of(PAGE), 5 * PAGE, filling=filling)
    bench.run()
    assert bench.runner.rows == [2 * PAGE, *[PAGE] * (passes - 1)] * 5
    assert [(len(each.tokens), sum(each.passes)) for each in bench.outputs[key, 0]] == [(PAGE, passes)] * 5


def test_a_pass_that_edits_nothing_is_its_blocks_commit():
    bench = bench_of()
    bench.add(prompt_of(PAGE), 2 * PAGE, filling=EASY | {"edit_threshold": 0.9999})
    bench.run()
    assert bench.runner.rows == [2 * PAGE, PAGE, PAGE, PAGE]


@pytest.mark.parametrize(("kind", "steps"), [(Diffusion, [3, 4]), (SynchronousDiffusion, [9, 9])])
def test_a_finished_block_waits_for_the_others_only_in_synchronous_mode(kind, steps):
    bench, done = bench_of(kind=kind), {}
    bench.add(prompt_of(PAGE), 9 * PAGE, filling=HARD)
    early = bench.add(prompt_of(PAGE, 1), 3 * PAGE, filling=EASY)
    bench.turn()
    bench.turn()
    late = bench.add(prompt_of(PAGE, 2), 2 * PAGE, filling=EASY)
    while bench.turn():
        done |= {key: bench.engine.steps - 1 for key in bench.finished if key not in done}
    assert [done[early], done[late]] == steps
    assert sum(bench.runner.rows) == (9 * (PAGE + 1) + 3 * 2 + 2 * 2) * PAGE, "no finished block is computed"


@pytest.mark.parametrize("passes", range(1, PAGE + 1))
def test_only_committed_blocks_are_cached(passes):
    bench, prompt = bench_of(), prompt_of(PAGE + 1)
    key = bench.add(prompt, 3 * PAGE, filling=HARD)
    for _ in range(PAGE - 1 + passes):
        bench.turn()
    bench.engine.drop(key)
    bench.run()
    assert bench.cache.pools[0].cached == 2


@pytest.mark.parametrize("passes", range(1, 2 * PAGE))
@pytest.mark.parametrize("limit", [{"max_running": 1}, {"pages": 5}, {"max_step_tokens": 2 * PAGE}])
def test_a_higher_priority_preempts_at_any_point_in_a_block_and_an_equal_one_waits(limit, passes):
    bench = bench_of(**limit)
    first = bench.add(prompt_of(8), 12, filling=HARD)
    for _ in range(passes):
        bench.turn()
    equal, higher = bench.add(prompt_of(12, 1), 2), bench.add(prompt_of(12, 2), 2, priority=1)
    bench.run()
    assert (bench.finished, bench.planner.preemptions) == ([higher, first, equal], 1)
    assert bench.tokens(first) == expected(prompt_of(8), 12, **HARD)


def test_a_2000_token_prompt_fills_many_blocks_a_step_while_others_keep_decoding():
    bench = bench_of(pages=600, max_step_tokens=256)
    short = bench.add(prompt_of(PAGE), 100, filling=EASY)
    bench.turn()
    long = bench.add(prompt_of(2000, 1), 1, arrival=-1, filling=EASY)
    while not bench.tokens(long):
        bench.turn()
    assert len(bench.tokens(short)) == (1 + 9) * PAGE


def test_a_prefix_that_the_model_did_not_write_stays_as_it_is():
    bench, prompt = bench_of(), prompt_of(5)
    key = bench.add(prompt, 9, output=[MASK, 3], scoring=Scoring())
    bench.run()
    assert bench.tokens(key) == expected([*prompt, MASK, 3], 7)
    assert sum(len(each.scores) for each in bench.outputs[key, 0]) == 7


def test_a_guide_holds_within_a_pass_and_a_broken_one_or_bad_logits_fail_their_own_sequence_alone():
    bench, edits = bench_of(), EASY | {"edit_threshold": 0}
    guided, broken = (
        bench.add(prompt_of(4), 40, sequence={"guide": NoRepeats(at)}, filling=edits) for at in (None, 1)
    )
    poisoned = bench.add([1, POISON], 8)
    bench.run()
    tokens, outputs = bench.tokens(guided), bench.outputs[guided, 0]
    assert all(token not in tokens[max(0, at - 8) : at] for at, token in enumerate(tokens))
    assert (len(tokens), outputs[-1].finish) == (40, Finish.LENGTH)
    assert 10 < sum(sum(each.passes) for each in outputs) < 30
    assert [bench.outputs[key, 0][-1].error.code for key in (broken, poisoned)] == [Code.INTERNAL] * 2


def test_a_request_overrides_the_workers_defaults_field_by_field():
    settings = WorkerSettings(
        diffusion_threshold=0, diffusion_edit_threshold=0.3, diffusion_max_edit_passes=2
    )
    bench = Bench(decoding=choose_decoding(DiffusionBlocks(PAGE, MASK), settings), block_size=PAGE)
    keys = [bench.add(prompt_of(5), 20, filling=filling) for filling in ({}, HARD, {"edit_threshold": 1})]
    bench.run()
    edits = {"edit_threshold": 0.3, "max_edit_passes": 2}
    wanted = [expected(prompt_of(5), 20, **filling) for filling in (EASY | edits, HARD | edits, EASY)]
    assert [bench.tokens(key) for key in keys] == wanted


@pytest.mark.parametrize("setting", [{"diffusion_threshold": 0}, {"diffusion_synchronous": True}])
def test_an_autoregressive_model_refuses_the_flags(setting):
    with pytest.raises(SetupError, match=f"--{next(iter(setting)).replace('_', '-')} is for block-diffusion"):
        choose_decoding(None, WorkerSettings(**setting))
