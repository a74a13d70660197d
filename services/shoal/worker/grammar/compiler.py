"""Compiles constraints away from the event loop and the engine, and remembers the results.

There are two lanes, each a thread. Every grammar starts in the quick one, where it gets a few
milliseconds' worth of llguidance's fuel. One that needs more moves to the slow lane, which runs at
the lowest priority and tries it in a separate process first.
"""

import asyncio
import hashlib
import json
import os
import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from llguidance import LLMatcher, LLParserLimits

from shoal.runtime.constraints import check_constraint, field_of
from shoal.runtime.errors import Code, RequestError, invalid
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar import trial
from shoal.worker.grammar.guides import Grammar, reason_of
from shoal.worker.grammar.lark import Lark
from shoal.worker.grammar.vocabulary import Vocabulary

T = TypeVar("T")

MAX_CACHED = 128
MAX_CACHED_HEAVY = 4  # each may hold tens of megabytes

_QUICK_CHARACTERS = 16_000
_QUICK_LIMITS = LLParserLimits(
    initial_lexer_fuel=50_000, max_grammar_size=20_000, max_lexer_states=5_000, verbose_errors=False
)
_LIMITS = LLParserLimits(max_lexer_states=100_000, verbose_errors=False)
_OVER_A_LIMIT = re.compile(r"fuel|too (big|many|complex|expensive)|limit", re.IGNORECASE)
_REWORDINGS = {
    r"oneOf constraints are not supported.*": "oneOf has alternatives that may overlap; try anyOf",
    r"Resource ('.*') is not present in a registry.*": r"$ref leads outside the schema, to \1",
    r"(Pointer '.*' does not exist)": r"$ref: \1",
    r"Unable to determine if regex is empty": "pattern is too complex to combine with other keywords",
    r"lexer precomputation failed.*": "its regular expressions are too large",
}


@dataclass(frozen=True, slots=True)
class _Compiled:
    result: Grammar | str  # or the reason that it was refused
    heavy: bool = False


@dataclass(slots=True)
class _Compile:
    task: asyncio.Task[_Compiled]
    callers: int = 0


class Grammars:
    """Used from one event loop. Nothing is loaded or started until the first constraint comes."""

    def __init__(self, folder: Path, vocab_size: int, stop_ids: Sequence[int], timeout: float) -> None:
        self._load = partial(Vocabulary, folder, vocab_size, stop_ids)
        self._vocabulary: Vocabulary | None = None
        self._timeout = timeout
        self._cache: OrderedDict[bytes, _Compiled] = OrderedDict()  # least recently used first
        self._running: dict[bytes, _Compile] = {}
        self._quick = _Lane("grammar-quick", niceness=0)
        self._slow = _Lane("grammar-slow", niceness=19)

    async def get(self, constraint: pb.Constraint) -> Grammar:
        key = _key(constraint)
        if key in self._cache:
            self._cache.move_to_end(key)
            compiled = self._cache[key]
        else:
            compiled = await self._share(key, constraint)
        if isinstance(compiled.result, str):
            raise invalid(compiled.result)
        return compiled.result

    def clear(self) -> int:
        """Forgets what is cached, and returns how many that was. Guides already made go on working."""
        count = len(self._cache)
        self._cache.clear()
        return count

    async def _share(self, key: bytes, constraint: pb.Constraint) -> _Compiled:
        """One compile serves all its callers, and is dropped when the last has gone."""
        if key not in self._running:
            self._running[key] = _Compile(asyncio.create_task(self._compile(key, constraint)))
        running = self._running[key]
        running.callers += 1
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.shield(running.task)
        except TimeoutError:
            message = f"{field_of(constraint)} took more than {self._timeout:g} s to compile; simplify it"
            raise RequestError(Code.DEADLINE_EXCEEDED, message, reason="GRAMMAR_TIMEOUT") from None
        finally:
            running.callers -= 1
            if not running.callers:
                running.task.cancel()
                del self._running[key]

    async def _compile(self, key: bytes, constraint: pb.Constraint) -> _Compiled:
        abandoned = threading.Event()
        try:
            vocabulary, lark, grammar = await self._quick.run(lambda: self._try_quickly(constraint))
            if grammar is not None:
                compiled = _Compiled(grammar)
            else:
                heavy = await self._slow.run(lambda: self._try_slowly(vocabulary, lark, abandoned))
                compiled = _Compiled(heavy, heavy=True)
        except ValueError as error:
            compiled = _Compiled(f"{field_of(constraint)} cannot be enforced: {error}")
        except RequestError as error:
            compiled = _Compiled(str(error))
        finally:
            abandoned.set()

        self._cache[key] = compiled
        heavy_keys = [other for other, entry in self._cache.items() if entry.heavy]
        if len(heavy_keys) > MAX_CACHED_HEAVY:
            del self._cache[heavy_keys[0]]
        if len(self._cache) > MAX_CACHED:
            self._cache.popitem(last=False)
        return compiled

    def _try_quickly(self, constraint: pb.Constraint) -> tuple[Vocabulary, Lark, Grammar | None]:
        check_constraint(constraint)
        vocabulary = self._vocabulary = self._vocabulary or self._load()
        lark = Lark(constraint, vocabulary.nameable)
        if len(lark.text) > _QUICK_CHARACTERS:
            return vocabulary, lark, None
        # A matcher keeps its limits for life, so the one that is kept is built anew.
        probe = _matcher(vocabulary, lark, _QUICK_LIMITS)
        if probe.is_error() and _OVER_A_LIMIT.search(reason_of(probe).partition("\n")[0]):
            return vocabulary, lark, None
        return vocabulary, lark, _grammar(vocabulary, lark)

    def _try_slowly(self, vocabulary: Vocabulary, lark: Lark, abandoned: threading.Event) -> Grammar:
        if not trial.survives(_source(lark.portable_text), self._timeout, abandoned):
            raise ValueError(
                f"it is too large: compiling it overflows the stack or {trial.MAX_MEMORY >> 20} MiB of memory"
            )
        return _grammar(vocabulary, lark)


def _key(constraint: pb.Constraint) -> bytes:
    bare = pb.Constraint()
    bare.CopyFrom(constraint)
    bare.ClearField("after_reasoning")
    return hashlib.sha256(bare.SerializeToString()).digest()


def _source(lark: str) -> str:
    # Given bare, a grammar that starts with a brace would be read as llguidance's own JSON format.
    return json.dumps({"grammars": [{"lark_grammar": lark}]}, ensure_ascii=False)


def _matcher(vocabulary: Vocabulary, lark: Lark, limits: LLParserLimits) -> LLMatcher:
    matcher = LLMatcher(vocabulary.llguidance, _source(lark.text), log_level=0, limits=limits)
    matcher.compute_bitmask()  # finds faults that show only now, and does the work for every copy
    return matcher


def _grammar(vocabulary: Vocabulary, lark: Lark) -> Grammar:
    matcher = _matcher(vocabulary, lark, _LIMITS)
    if matcher.is_error():
        raise ValueError(_explain(reason_of(matcher), lark))
    if warnings := matcher.get_grammar_warnings():
        raise ValueError(warnings[0])
    return Grammar(matcher, vocabulary, lark.names_tokens)


def _explain(reason: str, lark: Lark) -> str:
    """llguidance's reason, without its excerpt of the grammar and in the schema's own terms."""
    reason = re.split(r"\n +\d+ \| ", reason)[0]
    for theirs, ours in _REWORDINGS.items():
        reason = re.sub(theirs, ours, reason)
    place = re.match(r"(?:at )?(\d+)\(\d+\): (?:failed to compile JSON schema: )?", reason)
    reason = reason[place.end() :] if place else reason
    reason = reason if len(reason) < 600 else f"{reason[:300]} … {reason[-300:]}"
    if place is None or not lark.has_lines:
        return reason
    line = "".join(lark.text.split("\n")[int(place[1]) - 1 : int(place[1])])
    return f"{reason}, in: {line.partition('%json')[0].strip()[:200]}"


class _Lane:
    """A thread that runs jobs in turn. Unlike an executor's, it does not hold up the process's exit."""

    def __init__(self, name: str, niceness: int) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=(niceness,), name=name, daemon=True)

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        if self._thread.ident is None:
            self._thread.start()
        future: Future[T] = Future()
        self._jobs.put((future, job))
        return asyncio.wrap_future(future)

    def _work(self, niceness: int) -> None:
        if sys.platform == "linux":  # elsewhere this would lower the whole process
            os.nice(niceness)
        while True:
            self._run(*self._jobs.get())

    @staticmethod
    def _run(future: Future[T], job: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
