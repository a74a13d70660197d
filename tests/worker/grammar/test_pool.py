"""Grammars in their real processes, without an engine."""

import asyncio
import json
import os
import signal
import sys
from array import array
from contextlib import ExitStack, closing

import psutil
import pytest
import pytest_asyncio

from shoal.common.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb
from shoal.worker.engine.guide import MaskRequest
from shoal.worker.grammar import budgets
from shoal.worker.grammar.forks import Forks
from shoal.worker.grammar.guides import Grammar
from shoal.worker.grammar.messages import Preamble
from shoal.worker.grammar.pool import ProcessPool
from tests.harness import until
from tests.hostile.grammars import AMBIGUOUS, forced_text
from tests.real_model import fetch_real_model
from tests.worker.grammar.walking import (
    OTHER_STOP,
    STOP,
    WIDTH,
    as_tools,
    position_after,
    schema,
)

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority for each thread")

WORD = pb.Constraint(regex="[a-z]+")
# It takes seconds to show that no two of these overlap.
SLOW = pb.Constraint(json_schema=json.dumps({"oneOf": [{"const": str(number)} for number in range(22_000)]}))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def module_pool():
    pool = ProcessPool(Forks(fetch_real_model(), WIDTH, [STOP, OTHER_STOP]), compile_seconds=120)
    yield pool
    if server := pool._forks._server:
        server.close()


@pytest_asyncio.fixture(loop_scope="module")
async def pool(module_pool):
    yield module_pool
    module_pool.clear()
    await until(lambda: not module_pool.count)
    assert not forks()


def fork_servers():
    return [each for each in psutil.Process().children() if "fork_server" in " ".join(each.cmdline())]


def forks():
    return [fork for server in fork_servers() for fork in server.children()]


async def prepare(pool, constraint):
    """Returns the process that holds it."""
    with closing(Grammar(pool, constraint)) as grammar:
        await grammar.compiled()
        return grammar.process()


async def ask(guide, tokens, **fields):
    return await asyncio.wrap_future(guide.ask(MaskRequest(array("i", tokens), **fields)))


async def failure_of(awaitable):
    with pytest.raises(RequestError) as failure:
        await awaitable
    return failure.value


async def test_a_grammar_is_cached_whatever_after_reasoning_is(pool):
    first = await prepare(pool, WORD)
    assert await prepare(pool, pb.Constraint(regex=WORD.regex, after_reasoning=True)) is first
    assert await prepare(pool, pb.Constraint(choices=pb.Choices(texts=[WORD.regex]))) is not first
    assert pool.clear() == 2
    assert await prepare(pool, WORD) is not first


async def test_the_cache_forgets_what_was_used_longest_ago_once_its_memory_is_full(pool, monkeypatch):
    kept, dropped = await prepare(pool, WORD), await prepare(pool, schema({}))
    await until(lambda: kept.memory and dropped.memory)
    for process in (kept, dropped):
        process.measure()  # A figure taken during the compile can be higher than the one that lasts.
    monkeypatch.setattr(budgets, "CACHE_MEMORY", pool.memory - 1)
    await prepare(pool, WORD)
    await until(lambda: dropped.ended)
    assert await prepare(pool, WORD) is kept


async def test_a_refusal_is_cached_with_its_reason(pool):
    for _ in range(2):
        assert "unclosed group" in str(await failure_of(prepare(pool, pb.Constraint(regex="(a"))))
    assert pool.clear() == 1


async def test_callers_share_a_compile_which_ends_with_the_last_of_them(pool):
    first, second = Grammar(pool, SLOW), Grammar(pool, SLOW)
    await until(lambda: first.process().slow_to_start)
    (fork,) = forks()
    first.close()
    await prepare(pool, WORD)  # An ordinary grammar does not wait for the slow one.
    assert fork.is_running()
    assert not second.process().compiled
    second.close()
    await until(lambda: not fork.is_running())


@on_linux
async def test_a_long_compile_has_a_low_priority_and_its_masks_will_not(pool):
    with closing(Grammar(pool, SLOW)) as grammar:
        await until(lambda: grammar.process().slow_to_start)
        serving, compiling = (os.getpriority(os.PRIO_PROCESS, each.id) for each in forks()[0].threads())
    assert (serving, compiling) == (os.nice(0), min(19, os.nice(0) + budgets.NICENESS))


async def test_a_compile_is_limited_by_its_cpu_time_and_not_by_the_clock(pool, monkeypatch):
    monkeypatch.setattr(pool, "_compile_seconds", 0.3)
    with closing(Grammar(pool, SLOW)) as grammar:
        await until(lambda: grammar.process().slow_to_start)
        (fork,) = forks()
        fork.suspend()
        await until(lambda: grammar.process().silent_seconds > 0.6)
        fork.resume()
        error = await failure_of(grammar.compiled())
    assert (error.code, error.reason) == (Code.DEADLINE_EXCEEDED, "GRAMMAR_TIMEOUT")
    assert "constraint.json_schema took more than 0.3 s" in str(error)


async def test_a_process_that_gets_no_turn_is_given_up_and_that_is_not_cached(pool, monkeypatch):
    with closing(Grammar(pool, WORD)) as grammar, monkeypatch.context() as impatient:
        await grammar.compiled()
        forks()[0].suspend()
        impatient.setattr(budgets, "MAX_WAIT_SECONDS", 0.1)
        impatient.setattr(pool, "_compile_seconds", 0)
        error = await failure_of(ask(grammar.guide(), []))
    assert (error.reason, error.retry_after > 0) == ("GRAMMARS_BUSY", True)
    await prepare(pool, WORD)


@pytest.mark.parametrize(
    "grammar",
    [
        "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(25_000)) + 'r25000: "b"',
        "start: /" + "a?" * 50_000 + "/",
    ],
    ids=["stack", "memory"],
)
async def test_a_grammar_that_would_kill_the_worker_is_refused(pool, grammar):
    error = await failure_of(prepare(pool, pb.Constraint(ebnf=grammar)))
    assert (error.code, error.reason) == (Code.INVALID_ARGUMENT, "GRAMMAR_TOO_COSTLY")
    assert "too large" in str(error)


def large(number):
    """It takes over 10 MB."""
    return pb.Constraint(choices=pb.Choices(texts=[f"{number}{each:040}"[::-1] for each in range(10_000)]))


async def test_a_large_grammar_waits_while_memory_is_short_and_then_goes_on(pool, monkeypatch):
    with closing(Grammar(pool, large(0))) as grammar, closing(Grammar(pool, WORD)) as small:
        guide, first = grammar.guide(), grammar.process()
        before = await ask(guide, [])
        monkeypatch.setattr(budgets, "EXCESS_MEMORY", 0)
        await until(lambda: first.preempted_at)

        answer = asyncio.ensure_future(ask(guide, []))
        await until(lambda: grammar.process().silent_seconds > 0.3)
        await ask(small.guide(), [])
        assert not answer.done()
        await until(lambda: len(forks()) == 1)
        monkeypatch.undo()
        assert (await answer).masks[0].tolist() == before.masks[0].tolist()


async def test_large_grammars_that_do_not_fit_together_take_turns(pool, monkeypatch):
    for budget in ("EXCESS_MEMORY", "PROCESS_MEMORY"):
        monkeypatch.setattr(budgets, budget, 36 << 20)
    opened = [Grammar(pool, large(number)) for number in range(8)]
    firsts = [each.process() for each in opened]
    await until(lambda: any(each.preempted_at for each in firsts))

    async def use(grammar):
        with closing(grammar):
            return (await ask(grammar.guide(), [])).masks[0].any()

    assert await asyncio.gather(*map(use, opened)) == [True] * 8


async def test_answers_are_those_of_the_grammar_however_the_output_changes(pool, smol):
    constraint = pb.Constraint(regex="[ab] is the answer [0-9]")
    local = await smol.grammars.get(constraint)
    with closing(Grammar(pool, constraint)) as grammar:
        guide = grammar.guide(Preamble("</think>"))
        for text in ("so", "so</think>a", "so</think>a is the answer ", "no</think>b"):
            position = position_after(local, smol.encode(text), "</think>")
            forced = position.forced()
            answer = await ask(guide, smol.encode(text), guesses=tuple(forced[:2]))
            masks = [position.allowed(), *position.allowed_ahead(forced[:2])]
            assert [mask.tolist() for mask in answer.masks] == [mask.tolist() for mask in masks]
            assert answer.forced == forced


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        (schema({"type": "array"}), "[" + '{"a": [1, "b"]}, ' * 3500),
        (schema({"type": "string", "maxLength": 200_000}), '"' + "some more words " * 10_000),
        (pb.Constraint(ebnf='root ::= [a-z] ("," root)?'), "a," * 900),
    ],
    ids=["array", "counted string", "right recursion"],
)
async def test_a_long_answer_to_an_ordinary_grammar_is_replayed(pool, smol, constraint, text):
    with closing(Grammar(pool, constraint)) as grammar:
        assert (await ask(grammar.guide(), smol.encode(text))).masks[0].any()


async def test_an_ambiguous_grammar_fails_at_one_place_whether_or_not_it_was_moved(pool, smol):
    constraint, token = pb.Constraint(ebnf=AMBIGUOUS), smol.encode("aaaa")
    with closing(Grammar(pool, constraint)) as steady, closing(Grammar(pool, constraint)) as bystander:
        guide, output = steady.guide(), []
        with pytest.raises(RequestError, match="too many ways to read it") as failure:  # noqa: PT012
            while True:
                await ask(guide, output)
                output += token
        assert (await ask(bystander.guide(), token)).masks[0].any()
        assert not bystander.costly
    assert (failure.value.code, failure.value.reason) == (Code.INVALID_ARGUMENT, "GRAMMAR_TOO_COSTLY")

    with closing(Grammar(pool, constraint)) as moved:
        guide = moved.guide()
        await ask(guide, output[: -len(token)])
        assert str(await failure_of(ask(guide, output))) == str(failure.value)


async def test_work_that_nothing_counts_is_limited_by_cpu_time(pool, smol, monkeypatch):
    monkeypatch.setattr(budgets, "TOKEN_SECONDS", 0.001)
    monkeypatch.setattr(budgets, "MAX_DEBT_SECONDS", budgets.RESTART_SECONDS + 0.5)
    with closing(Grammar(pool, pb.Constraint(ebnf='start: s\ns: b s s b | "a"\nb: "b"?'))) as grammar:
        error = await failure_of(ask(grammar.guide(), smol.encode("a") * 1900))
    assert error.reason == "GRAMMAR_TOO_COSTLY"
    assert "of CPU for each token" in str(error)


async def test_endless_forced_text_ends_its_own_request_and_not_those_asked_with_it(pool, smol):
    constraint = pb.Constraint(ebnf=forced_text(None)["ebnf"])
    with ExitStack() as stack:
        before, hostile, after = (stack.enter_context(closing(Grammar(pool, constraint))) for _ in range(3))
        await ask(before.guide(), [])
        questions = (before, []), (hostile, smol.encode("b")), (after, [])
        asked = [ask(grammar.guide(), tokens) for grammar, tokens in questions]
        first, error, last = await asyncio.gather(*asked, return_exceptions=True)
        assert (before.costly, after.costly) == (False, False)
    assert error.reason == "GRAMMAR_TOO_COSTLY"
    assert first.masks[0].tolist() == last.masks[0].tolist()


async def test_a_request_that_exhausts_a_lexer_breaks_it_for_no_other(pool, smol):
    constraint = pb.Constraint(regex="ok[0-9]+|x(?s:.*)[a-m](?s:.{200})!")
    with closing(Grammar(pool, constraint)) as hostile, closing(Grammar(pool, constraint)) as bystander:
        guide, shared = bystander.guide(), hostile.process()
        await ask(guide, smol.encode("ok"))
        await asyncio.gather(ask(hostile.guide(), smol.encode("x" + "an" * 90)), return_exceptions=True)
        assert shared.ended
        assert (await ask(guide, smol.encode("ok1"))).masks[0].any()
        assert not bystander.costly


@pytest.mark.parametrize("victims", [forks, fork_servers])
async def test_a_sequence_goes_on_when_a_process_is_killed(pool, smol, victims):
    with closing(Grammar(pool, WORD)) as grammar:
        guide = grammar.guide()
        before = await ask(guide, smol.encode("a"))
        (fork,) = forks()
        victims()[0].send_signal(signal.SIGKILL)
        assert (await ask(guide, smol.encode("a") * 2)).masks[0].tolist() == before.masks[0].tolist()
        await prepare(pool, schema({}))
        assert (await ask(guide, smol.encode("a") * 3)).masks[0].tolist() == before.masks[0].tolist()
        await until(lambda: not fork.is_running() or fork.status() == psutil.STATUS_ZOMBIE)


async def test_a_model_that_cannot_be_constrained_says_why(tmp_path):
    for folder, stops, reason in (tmp_path, [STOP], "json cannot be read"), (tmp_path, [], "no stop token"):
        pool = ProcessPool(Forks(folder, WIDTH, stops), compile_seconds=60)
        assert reason in str(await failure_of(prepare(pool, WORD)))


async def test_a_lenient_tool_that_kills_its_compile_costs_no_other_its_enforcement(pool, smol):
    number = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
    huge = {"properties": {"q": {"pattern": "^" + "a?" * 50_000}}}
    tools = as_tools(count=number, huge=huge, slow=json.loads(SLOW.json_schema), tags={"uniqueItems": True})
    for _ in ("compiled", "cached"):
        with closing(Grammar(pool, tools)) as grammar:
            assert await grammar.compiled() == (
                'tool "huge": the whole schema at #',
                'tool "slow": the whole schema at #',
                'tool "tags": uniqueItems at #',
            )
            await ask(grammar.guide(), smol.encode('huge({"q": 1})count({"n": 1})'))
            error = await failure_of(ask(grammar.guide(), smol.encode('count({"n": "1"})')))
            assert "breaks the constraint" in str(error)


async def test_a_mismatch_is_final_at_once_and_harms_no_other_request(pool, smol):
    unique = schema({"uniqueItems": True})
    with closing(Grammar(pool, unique)) as bad, closing(Grammar(pool, unique)) as good:
        shared = good.process()
        error = await failure_of(ask(bad.guide(), smol.encode("[1, 1]")))
        assert (error.code, error.reason) == (Code.FAILED_PRECONDITION, "SCHEMA_MISMATCH")
        assert (await ask(good.guide(), smol.encode("[1, 2]"))).masks[0].any()
        assert (good.process(), pool.count) == (shared, 1)


async def test_a_check_that_would_never_end_runs_out_of_time(pool, smol, monkeypatch):
    monkeypatch.setattr(budgets, "MAX_DEBT_SECONDS", 1.5)
    with closing(Grammar(pool, schema({"not": {"pattern": "^(a+)+$"}}))) as grammar:
        error = await failure_of(ask(grammar.guide(), smol.encode('"' + "a" * 60 + '!"')))
    assert (error.code, error.reason) == (Code.INVALID_ARGUMENT, "GRAMMAR_TOO_COSTLY")
