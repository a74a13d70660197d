"""The control calls that are made while requests run, and what they do to the meaning of a model's name."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable
from contextlib import contextmanager
from pathlib import Path

from benchmarks.soak.mix import ALIAS, GUEST, TRAINED
from shoal.client import AsyncAdmin, ControlResult
from shoal.scheduler.control.operation_log import HISTORY
from tests.adapters import make_adapter

GRAMMARS_TO_FILL_A_CACHE = 48


class ControlFailed(Exception):
    pass


class Names:
    """What each name that changes stands for now. Two answers are compared only if that was the same."""

    def __init__(self) -> None:
        self._meanings: dict[str, str | None] = {}  # None: no model has the name
        self._changes: Counter[str] = Counter()  # odd while a change is under way

    def version(self, name: str) -> int:
        return self._changes[name]

    def held_still(self, name: str, since_version: int) -> bool:
        return self._changes[name] == since_version and since_version % 2 == 0

    def meaning(self, name: str) -> str | None:
        return self._meanings.get(name, name)

    @contextmanager
    def changing(self, name: str, meaning: str | None):
        self._changes[name] += 1
        yield
        self._meanings[name] = meaning
        self._changes[name] += 1


class Control:
    """Takes its actions in turn, one at a time. Each leaves the cluster serving."""

    def __init__(self, admin: AsyncAdmin, folder: Path) -> None:
        self.names, self.taken = Names(), Counter()
        self._admin, self._folder = admin, folder
        self._one_at_a_time = asyncio.Lock()
        self._actions = itertools.cycle(
            [
                self.replace_adapter,
                self.load_or_unload_guest,
                self.drain,
                self.update_weights,
                self.pause,
                self.move_name,
                self.flush_cache,
                self.configure,
                self.release_memory,
                self.look_around,
            ]
        )

    async def prepare(self) -> None:
        """Makes the names that change, and fills the grammar caches and the history of control calls.

        The mix would fill those so slowly that they would look like leaks.
        """
        for _ in range(HISTORY):
            await _succeeds(self._admin.flush_cache(model="hybrid"))
        for number in range(GRAMMARS_TO_FILL_A_CACHE):
            await _succeeds(self._admin.prepare_grammar(json_schema={"const": number}, model="chat"))
        for action in (self.replace_adapter, self.load_or_unload_guest, self.move_name):
            await action(0)

    async def act(self) -> None:
        async with self._one_at_a_time:
            action = next(self._actions)
            self.taken[action.__name__] += 1
            await action(self.taken[action.__name__])

    async def replace_adapter(self, turn: int) -> None:
        with self.names.changing(TRAINED, f"step {turn}"):
            await self._load(TRAINED, seed=1000 + turn)
        await self._load(f"trial-{turn}", seed=1000 + turn)
        await _succeeds(self._admin.unload_adapter(f"trial-{turn}"))

    async def load_or_unload_guest(self, turn: int) -> None:
        with self.names.changing(GUEST, None if turn % 2 else GUEST):
            await (_succeeds(self._admin.unload_adapter(GUEST)) if turn % 2 else self._load(GUEST, seed=999))

    async def drain(self, turn: int) -> None:
        for undo in (False, True):
            await _succeeds(self._admin.drain(f"chat-{1 + turn % 2}", undo=undo))

    async def update_weights(self, turn: int) -> None:
        source = self._folder / ("Q8_0.gguf" if turn % 2 else "Q4_0.gguf")
        with self.names.changing("gguf", source.name):
            await _succeeds(self._admin.update_weights(source, version=f"step-{turn}", model="gguf"))

    async def pause(self, turn: int) -> None:
        await _succeeds(self._admin.pause("requeue" if turn % 2 else "freeze"))
        await _succeeds(self._admin.resume())

    async def move_name(self, turn: int) -> None:
        pool = "hybrid" if turn % 2 else "chat"
        with self.names.changing(ALIAS, pool):
            await _succeeds(self._admin.move_name(ALIAS, model=pool))

    async def flush_cache(self, turn: int) -> None:
        """The pool `chat` is never flushed or released, which would hide a cache that has no bound."""
        await _succeeds(self._admin.flush_cache(model="hybrid" if turn % 2 else "diffusion"))
        await _succeeds(self._admin.prepare_grammar(regex=f"a{{{turn}}}", model="chat"))

    async def configure(self, turn: int) -> None:
        limits = {"max_running": 8, "max_step_tokens": 64} if turn % 2 else {"reset": True}
        await _succeeds(self._admin.configure(model="hybrid", **limits))

    async def release_memory(self, turn: int) -> None:
        pool = "embed" if turn % 2 else "diffusion"
        for call in (self._admin.pause, self._admin.release_memory, self._admin.resume):
            await _succeeds(call(model=pool))

    async def look_around(self, turn: int) -> None:
        for call in (self._admin.get_cluster, self._admin.list_requests, self._admin.list_operations):
            await call()

    async def _load(self, name: str, seed: int) -> None:
        source = make_adapter(self._folder / "adapter", self._folder / "chat", seed)
        await _succeeds(self._admin.load_adapter(source, name, model="chat"))


async def _succeeds(call: Awaitable[ControlResult]) -> None:
    if not (result := await call).success:
        raise ControlFailed(result.message)
