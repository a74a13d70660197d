import asyncio
import os
import sys
import threading

import psutil
import pytest

from shoal.runtime.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar import compiler, trial
from shoal.worker.grammar.compiler import Grammars
from tests.worker.grammar.walking import STOP, WIDTH, schema, smol_folder

WORD = pb.Constraint(regex="[a-z]+")
HEAVY = pb.Constraint(choices=pb.Choices(texts=[f"option {number}" for number in range(2_000)]))


class Gate:
    """Holds up the slow lane until it is opened."""

    def __init__(self, build):
        self._build = build
        self._loop = asyncio.get_running_loop()
        self.entered = asyncio.Event()
        self.opened = threading.Event()
        self.niceness = []

    def __call__(self, *arguments):
        self.niceness.append(os.nice(0))
        self._loop.call_soon_threadsafe(self.entered.set)
        self.opened.wait()
        return self._build(*arguments)


@pytest.fixture
def grammars(smol):
    smol.grammars.clear()
    return smol.grammars


@pytest.fixture
async def gate(monkeypatch):
    gate = Gate(compiler.build_heavy)
    monkeypatch.setattr(compiler, "build_heavy", gate)
    yield gate
    gate.opened.set()


async def test_a_grammar_is_cached_whatever_after_reasoning_is(grammars):
    first = await grammars.get(WORD)
    assert await grammars.get(pb.Constraint(regex=WORD.regex, after_reasoning=True)) is first
    assert await grammars.get(pb.Constraint(choices=pb.Choices(texts=[WORD.regex]))) is not first
    assert grammars.clear() == 2
    assert await grammars.get(WORD) is not first


async def test_the_cache_forgets_what_was_used_longest_ago(grammars, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_CACHED", 2)
    kept, dropped = await grammars.get(WORD), await grammars.get(schema({}))
    await grammars.get(WORD)
    await grammars.get(pb.Constraint(regex="b"))
    assert await grammars.get(WORD) is kept
    assert await grammars.get(schema({})) is not dropped
    assert grammars.clear() == 2


async def test_a_refusal_is_cached_with_its_reason(grammars):
    for _ in range(2):
        with pytest.raises(RequestError, match="unclosed group"):
            await grammars.get(pb.Constraint(regex="(a"))
    assert grammars.clear() == 1


async def test_callers_share_a_compile_and_one_may_leave(grammars, gate):
    leaver, *stayers = [asyncio.create_task(grammars.get(HEAVY)) for _ in range(3)]
    await gate.entered.wait()
    leaver.cancel()
    await asyncio.wait([leaver])
    gate.opened.set()
    first, second = await asyncio.gather(*stayers)
    assert first is second
    assert gate.niceness == [min(19, os.nice(0) + trial.NICENESS) if sys.platform == "linux" else os.nice(0)]


async def test_an_ordinary_grammar_does_not_wait_for_a_slow_one(grammars, gate):
    slow = asyncio.create_task(grammars.get(pb.Constraint(regex="(a{100}){100}")))
    await gate.entered.wait()
    await grammars.get(WORD)
    assert not slow.done()
    slow.cancel()


async def test_a_timeout_is_not_cached(grammars, gate, monkeypatch):
    with monkeypatch.context() as hurried:
        hurried.setattr(grammars, "_timeout", 0.05)
        with pytest.raises(RequestError, match=r"constraint.choices took more than 0.05 s") as failure:
            await grammars.get(HEAVY)
    assert failure.value.code == Code.DEADLINE_EXCEEDED
    gate.opened.set()
    assert (await grammars.get(HEAVY)).guide().allowed([]).any()


@pytest.mark.parametrize(
    "grammar",
    [
        "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(25_000)) + 'r25000: "b"',
        pytest.param(
            "start: /" + "a?" * 50_000 + "/",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory"),
        ),
    ],
    ids=["stack", "memory"],
)
async def test_a_grammar_that_would_kill_the_process_is_refused(grammars, grammar):
    with pytest.raises(RequestError, match="too large") as refusal:
        await grammars.get(pb.Constraint(ebnf=grammar))
    assert refusal.value.code == Code.INVALID_ARGUMENT


def test_an_abandoned_trial_is_killed():
    abandoned = threading.Event()
    abandoned.set()
    before = set(psutil.Process().children())
    slow = "start: %json " + schema({"oneOf": [{"const": n * 0.5} for n in range(15_000)]}).json_schema
    assert not trial.survives(slow, abandoned)
    assert set(psutil.Process().children()) <= before


async def test_a_model_that_cannot_be_constrained_says_why(tmp_path):
    with pytest.raises(RequestError, match=r"tokenizer\.json cannot be read"):
        await Grammars(tmp_path, WIDTH, [STOP], timeout=60).get(WORD)
    with pytest.raises(RequestError, match="no stop token"):
        await Grammars(smol_folder(), WIDTH, [], timeout=60).get(WORD)
