"""Compiles constraints away from the event loop and the engine, and remembers the results.

There are two lanes, each a thread. Every grammar starts in the quick one, where it gets a few
milliseconds' worth of llguidance's fuel. One that needs more moves to the slow lane, which runs at
low priority and tries it in a separate process first.
"""

import asyncio
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shoal.runtime.constraints import field_of
from shoal.runtime.errors import Code, RequestError, invalid
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar.guides import Grammar
from shoal.worker.grammar.lane import Lane
from shoal.worker.grammar.lark import Lark
from shoal.worker.grammar.matchers import build, build_heavy, is_heavy
from shoal.worker.grammar.trial import NICENESS
from shoal.worker.grammar.vocabulary import Vocabulary

MAX_CACHED = 128
MAX_CACHED_HEAVY = 4  # each may hold tens of megabytes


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
        self._quick = Lane("grammar-quick", niceness=0)
        self._slow = Lane("grammar-slow", niceness=NICENESS)

    async def get(self, constraint: pb.Constraint) -> Grammar:
        """The constraint has passed `check_constraint`."""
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
                heavy = await self._slow.run(lambda: build_heavy(vocabulary, lark, abandoned))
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
        vocabulary = self._vocabulary = self._vocabulary or self._load()
        lark = Lark(constraint, vocabulary.nameable)
        return vocabulary, lark, None if is_heavy(vocabulary, lark) else build(vocabulary, lark)


def _key(constraint: pb.Constraint) -> bytes:
    bare = pb.Constraint()
    bare.CopyFrom(constraint)
    bare.ClearField("after_reasoning")
    return hashlib.sha256(bare.SerializeToString()).digest()
