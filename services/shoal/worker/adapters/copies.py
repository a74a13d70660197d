"""Keeps a private copy of each of the cluster's adapters.

A trainer overwrites an adapter's folder and loads it again, while streams still run on the old contents. So
a source is read once, and a slot is filled only from the copy.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from shoal.checkpoint import hub
from shoal.checkpoint.lora_factors import LoraAdapter
from shoal.checkpoint.peft.adapter import ADAPTER_FILES
from shoal.common.errors import SetupError
from shoal.common.fingerprints import short
from shoal.process.lifecycle import in_own_thread
from shoal.process.threads import start_thread
from shoal.v1.cluster_pb2 import Adapter
from shoal.worker.adapters.copy_folder import CopyFolder, remove

log = logging.getLogger(__name__)

CHECKED_SECONDS = 600.0  # how long a checked adapter's copy waits for the desired state that names it
_FIRST_FETCH_SECONDS = 1.0  # how long a desired state waits for the adapters that are new in it
_FETCHES_AT_ONCE = 2
_STALLED_FETCH_SECONDS = 10.0  # A longer fetch, as from a stalled mount, lets the next one start.
_MAX_CHECKS = 8  # A thread that hangs cannot be stopped, so checks that were given up on are counted.


class AdapterCopies:
    """Lives on the event loop, and reads files on other threads. An adapter is known by its fingerprint."""

    def __init__(self, open_adapter: Callable[[Path], LoraAdapter]) -> None:
        self.on_removal: Callable[[str], object] = lambda _: None
        self._open_adapter, self._folder = open_adapter, CopyFolder()
        self._desired: dict[str, Adapter] = {}
        self._copies: dict[str, Path] = {}
        self._kept_until: dict[str, float] = {}  # for checked adapters, on time.monotonic()
        self._failures: dict[str, str] = {}  # why the last fetch failed
        self._fetches: dict[str, asyncio.Task[None]] = {}
        self._checks: set[asyncio.Task[Adapter]] = set()
        self._fetch_limit = asyncio.Semaphore(_FETCHES_AT_ONCE)
        self._cleanup: asyncio.Task[None] | None = None

    @property
    def count(self) -> int:
        return len(self._copies)

    def problems(self) -> dict[str, str]:
        """Why each desired adapter that has no copy has none."""
        missing = (each for each in self._desired if each not in self._copies)
        return {each: self._failures.get(each, "it is still being fetched") for each in missing}

    def pending(self) -> set[str]:
        """The desired adapters that have no copy because their first fetch is still running."""
        return self._desired.keys() - self._copies.keys() - self._failures.keys()

    async def check(self, source: str) -> Adapter:
        """Copies what the source holds now. Gives its fingerprint, and the source pinned to that revision."""

        async def copy() -> Adapter:
            folder = await in_own_thread(partial(hub.fetch_adapter, source, newest=True))
            fingerprint, copy = await in_own_thread(partial(self._copy, folder))
            self._kept_until[fingerprint] = time.monotonic() + CHECKED_SECONDS
            self._keep(fingerprint, copy)
            return Adapter(source=hub.pinned(source, folder), fingerprint=fingerprint)

        if len(self._checks) >= _MAX_CHECKS:
            raise SetupError(f"{_MAX_CHECKS} earlier reads of adapters have not ended")
        self._checks.add(task := asyncio.create_task(copy()))
        task.add_done_callback(self._checks.discard)
        # If the caller has given up, asyncio would log the task's exception as never retrieved.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)

    async def desire(self, adapters: Iterable[Adapter]) -> None:
        """Starts to fetch those that have no copy, and waits briefly for the ones that it has never tried."""
        before, self._desired = self._desired, {each.fingerprint: each for each in adapters}
        self._failures = {each: why for each, why in self._failures.items() if each in self._desired}
        for fingerprint in self._desired.keys() & self._kept_until.keys():
            del self._kept_until[fingerprint]
        fetches = {each: self._fetch(each) for each in self.problems()}
        self._cleanup = self._cleanup or asyncio.create_task(
            self._remove_abandoned_after(list(fetches.values()))
        )
        if first_tries := [fetch for each, fetch in fetches.items() if each not in before]:
            await asyncio.wait(first_tries, timeout=_FIRST_FETCH_SECONDS)

    async def read(self, fingerprint: str) -> LoraAdapter:
        """A copy that is missing or damaged is made again, if the source still has the same contents."""
        if copy := self._copies.get(fingerprint):
            try:
                return await in_own_thread(partial(self._open_as, fingerprint, copy))
            except SetupError as error:
                log.warning("the copy of an adapter is of no use any more: %s", error)
                if self._copies.get(fingerprint) == copy:
                    start_thread(partial(remove, self._copies.pop(fingerprint)))
        if fingerprint in self._desired and fingerprint not in self._copies:
            await asyncio.shield(self._fetch(fingerprint))
        if fingerprint not in self._copies:
            raise SetupError(self._failures.get(fingerprint, "it is not loaded any more"))
        return await in_own_thread(partial(self._open_as, fingerprint, self._copies[fingerprint]))

    def name_of(self, fingerprint: str) -> str:
        return self._desired.get(fingerprint, Adapter()).name or short(fingerprint)

    def remove_unused(self, is_in_use: Callable[[str], object]) -> None:
        now, unused = time.monotonic(), []
        for fingerprint in self._copies.keys() - self._desired.keys():
            if self._kept_until.get(fingerprint, 0) <= now and not is_in_use(fingerprint):
                self._kept_until.pop(fingerprint, None)
                unused.append(self._copies.pop(fingerprint))
                self.on_removal(fingerprint)
        if unused:
            start_thread(lambda: list(map(remove, unused)))

    async def close(self) -> None:
        for task in (*self._fetches.values(), *self._checks):
            task.cancel()
        with suppress(TimeoutError):  # The next worker removes what is left.
            await asyncio.wait_for(in_own_thread(self._folder.close), _STALLED_FETCH_SECONDS)

    async def _remove_abandoned_after(self, fetches: list[asyncio.Task[None]]) -> None:
        """Removes the copies that killed workers left, but only after this worker's first fetches.

        They may be the only copies of an adapter whose source was overwritten. If this worker has nothing to
        fetch, it waits instead, so that another worker can still find them.
        """
        await (asyncio.wait(fetches) if fetches else asyncio.sleep(CHECKED_SECONDS))
        await in_own_thread(self._folder.remove_abandoned)

    def _fetch(self, fingerprint: str) -> asyncio.Task[None]:
        if fingerprint not in self._fetches:
            self._fetches[fingerprint] = task = asyncio.create_task(self._fetch_within_limit(fingerprint))
            task.add_done_callback(lambda _: self._fetches.pop(fingerprint))
        return self._fetches[fingerprint]

    async def _fetch_within_limit(self, fingerprint: str) -> None:
        async with self._fetch_limit:
            if (adapter := self._desired.get(fingerprint)) is None:
                return
            copying = asyncio.wrap_future(start_thread(partial(self._copy_saved, adapter)))
            await asyncio.wait([copying], timeout=_STALLED_FETCH_SECONDS)
        try:
            self._keep(fingerprint, await copying)
        except Exception as error:
            reason = str(error) if isinstance(error, SetupError) else f"internal error: {error!r}"
            if self._failures.get(fingerprint) != reason:
                log.error("cannot get the adapter %s: %s", self.name_of(fingerprint), reason)
            self._failures[fingerprint] = reason

    def _keep(self, fingerprint: str, copy: Path) -> None:
        """An earlier copy stays, since a swap may be reading it."""
        self._failures.pop(fingerprint, None)
        if self._copies.setdefault(fingerprint, copy) != copy:
            start_thread(partial(remove, copy))

    # The rest runs on other threads.

    def _copy_saved(self, adapter: Adapter) -> Path:
        try:
            return self._copy(hub.fetch_adapter(adapter.source), adapter.fingerprint)[1]
        except SetupError:
            for other in self._folder.copies_of(adapter.fingerprint):
                with suppress(SetupError):
                    return self._copy(other, adapter.fingerprint)[1]
            raise

    def _copy(self, folder: Path, expected: str | None = None) -> tuple[str, Path]:
        """The adapter is checked before it is copied, so a file that is refused never fills the disk."""
        stamps = _stamps(folder)
        fingerprint = self._open_as(expected, folder).fingerprint
        copy = self._folder.add(stamps, fingerprint)
        if _stamps(folder) != stamps:
            remove(copy)
            raise SetupError(f"{folder} changed while it was being read; load it once it is saved")
        return fingerprint, copy

    def _open_as(self, fingerprint: str | None, folder: Path) -> LoraAdapter:
        adapter = self._open_adapter(folder)
        if fingerprint not in (None, adapter.fingerprint):
            raise SetupError(
                f"{folder} has changed since it was loaded: its fingerprint is {adapter.fingerprint}, not"
                f" {fingerprint}. Load it again"
            )
        return adapter


def _stamps(folder: Path) -> dict[Path, tuple[int, int, int]]:
    """For each of the adapter's files that exists, what changes when it is written."""
    stamps = {}
    for name in ADAPTER_FILES:
        with suppress(OSError):
            status = (folder / name).stat()
            stamps[folder / name] = status.st_ino, status.st_size, status.st_mtime_ns
    return stamps
