"""LoadAdapter and UnloadAdapter in one pool, and the removal of adapters that no longer have a name.

A new adapter is first saved and sent without its name. It gets the name, and with that its requests, only
when every worker has it. So a load that fails, or that a restart cuts off, changes nothing that callers see.
"""

import asyncio
import logging
from dataclasses import replace

from shoal.common.errors import Code, RequestError, SetupError
from shoal.common.fingerprints import short
from shoal.scheduler.control.actions import KEPT_FOR_NEW_WORKERS, ControlActions, all_agree
from shoal.scheduler.control.fanout import SEPARATOR, Results, merge
from shoal.scheduler.control.serial_queue import SerialQueue
from shoal.scheduler.control.targets import adapter_owner
from shoal.scheduler.control.waiting import poll_until, wait_for_tokenizers
from shoal.scheduler.desired_state import AdapterRef
from shoal.scheduler.dispatch.worker_handle import NO_SLOTS
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.pools.pool import LivePool
from shoal.v1.admin_pb2 import ControlResponse
from shoal.v1.cluster_pb2 import Command, CommandResult

log = logging.getLogger(__name__)

MAX_NAMED_ADAPTERS = 1_000
MAX_ADAPTERS = 2_000
# An adapter without a name outlives its last request by more than the default --scheduler-wait. So a stream
# whose tokenizer was cut off, or whose client resumes it elsewhere, still finds the adapter that it began on.
UNNAMED_SECONDS = 180.0
EXPIRY_ROUNDING_SECONDS = 5.0  # Adapters that expire at about the same time go in one change.


class PoolAdapters:
    def __init__(self, cluster: LiveCluster, pool: LivePool, changes: SerialQueue) -> None:
        self._cluster, self._pool, self._fleet, self._changes = cluster, pool, pool.fleet, changes
        self._use = pool.dispatcher.adapters
        self._expiring: asyncio.Task[None] | None = None
        self._expire_later()

    def _check_name(self, name: str) -> None:
        cluster = self._cluster
        if self._pool.retiring:
            raise RequestError(Code.FAILED_PRECONDITION, f"{self._pool.name} is being retired")
        if name in cluster.names() or cluster.pool_for_exchange(name) or name in cluster.state.moved_names:
            raise RequestError(Code.ALREADY_EXISTS, f"name: {name!r} is a model's; choose another")
        if (owner := adapter_owner(cluster, name)) and owner is not self._pool:
            message = f"name: {name!r} is an adapter of {owner.name}; unload it there, or choose another"
            raise RequestError(Code.ALREADY_EXISTS, message)
        if owner is None and len(self._fleet.desired.named_adapters) >= MAX_NAMED_ADAPTERS:
            raise RequestError(
                Code.RESOURCE_EXHAUSTED, f"the pool has {MAX_NAMED_ADAPTERS:,} adapters; unload one first"
            )

    async def load(self, actions: ControlActions, source: str, name: str) -> ControlResponse:
        await self._cluster.wait_for_rejoins()
        self._check_name(name)
        if len(self._fleet.desired.adapters) >= MAX_ADAPTERS:
            message = f"the pool has {MAX_ADAPTERS:,} adapters, with those lately replaced or unloaded"
            raise RequestError(Code.RESOURCE_EXHAUSTED, message, retry_after=EXPIRY_ROUNDING_SECONDS)
        checks = await self._check(actions, source)
        fingerprints = {each.found_adapter.fingerprint for each in checks.values() if each.success}
        if not all_agree(checks, fingerprints, source):
            return merge(checks, " to check the adapter; nothing changed")
        found = checks[min(checks)].found_adapter
        adapter = AdapterRef(name, found.source, found.fingerprint)

        others = [
            each
            for each in self._fleet.desired.adapters
            if each.name or each.fingerprint != found.fingerprint
        ]
        self._save([*others, replace(adapter, name="")])
        results = await actions.send_adapters("giving the adapter to the workers")
        await self._wait_for_fetches(actions, results, adapter)
        if not all_agree(results, fingerprints, source) or not results:
            return merge(results, " any more; nothing changed")

        self._check_name(name)  # Another pool's call, or a tokenizer, may have taken it meanwhile.
        earlier = self._fleet.desired.named_adapters.get(name)
        self._save(_without_name(self._fleet.desired.adapters, name, adapter))
        replaced = ""
        if earlier and earlier.fingerprint != adapter.fingerprint:
            self._use.touch(earlier.fingerprint)
            replaced = f", in place of {short(earlier.fingerprint)}"
        for result in results.values():
            result.message = f"has the adapter {name} ({short(adapter.fingerprint)}){replaced}"
        return await self._await_tokenizers(actions, merge(results))

    async def unload(self, actions: ControlActions, name: str) -> ControlResponse:
        if (adapter := self._fleet.desired.named_adapters.get(name)) is None:
            raise RequestError(
                Code.NOT_FOUND, f"name: {self._pool.name or 'the pool'} has no adapter {name!r}"
            )
        self._save(_without_name(self._fleet.desired.adapters, name))
        self._use.touch(adapter.fingerprint)
        results = await actions.send_adapters("telling the workers")
        for result in results.values():
            if result.success:
                result.message = f"takes no new request for the adapter {name} ({short(adapter.fingerprint)})"
        return await self._await_tokenizers(actions, merge(results, KEPT_FOR_NEW_WORKERS))

    async def _check(self, actions: ControlActions, source: str) -> Results:
        """A worker without slots may be of release 0.1.0, which does not know the command."""
        workers = list(self._fleet.workers.values())
        with_slots = [each for each in workers if each.identity.adapter_slots]
        checks = await actions.ask(Command(check_adapter=source), with_slots, "checking the adapter")
        for worker in workers:
            checks.setdefault(
                worker.id,
                CommandResult(message=f"{worker.id}, of Shoal {worker.release.version}: {NO_SLOTS}"),
            )
        return checks

    async def _wait_for_fetches(self, actions: ControlActions, results: Results, adapter: AdapterRef) -> None:
        """Waits while workers fetch the adapter, and fails the result of each that then lacks it."""
        workers, fingerprint = self._fleet.workers, adapter.fingerprint

        def lacking() -> list[str]:
            confirmed = [
                workers[each] for each, result in results.items() if result.success and each in workers
            ]
            return [worker.id for worker in confirmed if fingerprint not in worker.adapters]

        def has_outcome() -> bool:
            return not lacking() or any(workers[each].adapter_problem(fingerprint) for each in lacking())

        await poll_until(has_outcome, actions.timeout)
        for worker_id in lacking():
            why = workers[worker_id].adapter_problem(fingerprint) or "it is still fetching the adapter"
            results[worker_id] = CommandResult(message=f"{worker_id}: {why}")
        for result in results.values():
            if result.success:
                result.message = f"checked {short(fingerprint)}"

    async def _await_tokenizers(self, actions: ControlActions, response: ControlResponse) -> ControlResponse:
        actions.progress.stage = "waiting for the tokenizers"
        if problem := await wait_for_tokenizers(self._cluster, actions.timeout):
            response.success = False
            response.message += SEPARATOR + problem
        return response

    def _save(self, adapters: list[AdapterRef]) -> None:
        self._fleet.save(replace(self._fleet.desired, adapters=tuple(adapters)))
        self._cluster.publish()
        self._expire_later()

    def _expire_later(self) -> None:
        if self._expiring is None and self._unused_seconds():
            self._expiring = asyncio.create_task(self._expire())

    def _unused_seconds(self) -> dict[AdapterRef, float]:
        """How long each adapter without a name has been unused."""
        adapters = self._fleet.desired.adapters
        return {each: self._use.unused_seconds(each.fingerprint) for each in adapters if not each.name}

    async def _expire(self) -> None:
        while (unused := self._unused_seconds()) and self._cluster.pools.get(self._pool.name) is self._pool:
            await asyncio.sleep(max(0, UNNAMED_SECONDS - max(unused.values())) + EXPIRY_ROUNDING_SECONDS)
            # Take a turn, so as not to overwrite a desired state that another call is sending to the workers.
            async with self._changes.turn:
                self._drop(
                    {each for each, seconds in self._unused_seconds().items() if seconds >= UNNAMED_SECONDS}
                )
        self._expiring = None

    def _drop(self, expired: set[AdapterRef]) -> None:
        if not expired:
            return
        try:
            self._save([each for each in self._fleet.desired.adapters if each not in expired])
        except SetupError as error:
            log.error("%s; the workers keep %d unused adapter(s) for now", error, len(expired))
            return
        for worker in self._fleet.workers.values():
            self._fleet.send_desired(worker)


def _without_name(adapters: tuple[AdapterRef, ...], name: str, *added: AdapterRef) -> list[AdapterRef]:
    """Takes the name from its adapter, which then stays only if no named one has the same contents."""
    entries = [*(replace(each, name="") if each.name == name else each for each in adapters), *added]
    named = {each.fingerprint for each in entries if each.name}
    return [each for each in dict.fromkeys(entries) if each.name or each.fingerprint not in named]
