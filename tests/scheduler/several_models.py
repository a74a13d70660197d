"""A real cluster and admin service on a virtual clock, with workers and tokenizers that the test steers."""

import asyncio
import functools
import itertools
import json
import time
from types import SimpleNamespace

import pytest

from shoal.common.errors import SetupError
from shoal.common.release import THIS_RELEASE
from shoal.common.settings import SchedulerSettings
from shoal.rpc.calls import CallInterceptor
from shoal.scheduler.control.admin_service import AdminService
from shoal.scheduler.desired_state import ClusterState
from shoal.scheduler.pools import arrivals
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.state_file import from_json, to_json
from shoal.v1 import admin_pb2
from shoal.v1 import cluster_pb2 as pb
from shoal.v1.inference_pb2 import MODEL_KIND_GENERATOR
from tests.scheduler.simulation.clock import VirtualLoop
from tests.scheduler.simulation.scheduler import TRACING


class Refused(Exception):
    """An admin call ended with a status. The text is `CODE: message`."""


def on_a_site(test):
    """Runs an async test on a virtual clock. Its first argument is a Site, and the others are pytest's."""

    def run(**arguments):
        loop = VirtualLoop()

        async def scenario():
            async with asyncio.timeout(100_000):
                await test(Site(loop), **arguments)

        with pytest.MonkeyPatch.context() as patch, asyncio.Runner(loop_factory=lambda: loop) as runner:
            patch.setattr(time, "monotonic", loop.time)
            runner.run(scenario())
        assert not loop.errors

    run.__name__, run.__wrapped__ = test.__name__, functools.partial(test, None)
    return run


async def settle():
    """Long enough for every worker and tokenizer to ask again."""
    await asyncio.sleep(2)


class Site:
    """`saved` is the disk. `adapters` has the fingerprint at each source that workers can read."""

    def __init__(self, loop):
        self.saved, self.disk_is_full, self.adapters, self.settings = None, False, {}, {}
        self._loop, self._ids, self._process = loop, itertools.count(1), None
        self.restart()

    def restart(self):
        """Kills the scheduler and starts another. Workers and tokenizers come back within a second."""
        if self._process:
            self.cluster.close()
            self._loop.kill(self._process)
        self._process = object()
        self.in_scheduler(self._start)

    def in_scheduler(self, function, *arguments):
        return self._loop.as_process(self._process, function, *arguments)

    def _start(self):
        process = self._process

        def write(state):
            if self._process is process:  # A killed scheduler's tasks still run their `finally` blocks.
                self.write(state)

        file = SimpleNamespace(path="state.json", read=self.read, write=write)
        self.cluster = LiveCluster(SchedulerSettings(**self.settings), file, TRACING, lambda: 1 / 0)
        self._admin = AdminService(self.cluster, CallInterceptor("admin", None, TRACING))

    def read(self):
        return from_json(self.saved) if self.saved else ClusterState()

    def write(self, state):
        if self.disk_is_full:
            raise SetupError("the disk is full")
        self.saved = json.loads(json.dumps(to_json(state)))

    async def worker(self, model, name=None, **identity):
        worker = Worker(self, name or f"w{next(self._ids)}", model, identity)
        await settle()
        return worker

    async def tokenizer(self, *models, **served_names):
        """`tokenizer("a", b="chat")` lists a and b, and serves b as chat."""
        tokenizer = Tokenizer(self, {model: model for model in models} | served_names)
        await settle()
        return tokenizer

    def start(self, method, model="", timeout=None, seconds=None, **fields):
        """Returns the task of an admin call whose deadline is `seconds` away."""

        async def abort(code, message, trailers):
            raise Refused(f"{code.name}: {message}")

        context = SimpleNamespace(
            invocation_metadata=tuple,
            time_remaining=lambda: seconds,
            set_trailing_metadata=lambda _: None,
            peer=lambda: "operator",
            abort=abort,
        )
        request = getattr(admin_pb2, f"{method}Request")(**fields)
        if model:
            getattr(request, "options", request).model = model
        if timeout:
            request.options.timeout.seconds = timeout
        return self.in_scheduler(asyncio.ensure_future, getattr(self._admin, method)(request, context))

    async def call(self, method, model="", **fields):
        return await self.start(method, model, **fields)

    async def ok(self, method, model="", **fields):
        response = await self.call(method, model, **fields)
        assert response.success, response.message
        return response

    async def pools(self):
        return {each.name: each for each in (await self.call("GetCluster")).pools}

    def next_id(self):
        return next(self._ids)


class Worker:
    """Its checkpoint is named as its --model unless it says otherwise. It makes no tokens."""

    def __init__(self, site, name, model, identity):
        self.name, self._site = name, site
        defaults = {
            "checkpoint": model,
            "vocabulary": "words",
            "kind": MODEL_KIND_GENERATOR,
            "adapter_slots": 2,
        }
        sizes = {"context_length": 100, "kv_capacity_tokens": 10**6, "max_running": 64}
        flags = {"model_flag": model, "source": {"model": f"/models/{model}"}, "release": THIS_RELEASE}
        self._identity = pb.JoinRequest(worker_id=name, **defaults | sizes | flags | identity)
        self.pool = self.handle = self.refusal = None
        self.desired = pb.Desired()
        self.stuck_on = set()  # the kinds of command that it does not answer for now
        self.adapters = site.adapters  # what this worker finds at each source
        self.problems, self.fetching = {}, set()  # by fingerprint
        self._lease = asyncio.create_task(self._hold_lease())

    async def stop(self):
        self._lease.cancel()
        if self.pool and self.pool.workers.get(self.name) is self.handle:
            self._site.in_scheduler(self._site.cluster.remove, self.pool, self.handle)
        await settle()

    def report(self, **fields):
        room = pb.Room(sequences=64, tokens=10**6)
        self.pool.dispatcher.report(self.handle, pb.Report(room=room, **fields))

    async def _hold_lease(self):
        site = self._site
        while True:
            await asyncio.sleep(0.5)
            cluster, identity = site.cluster, pb.JoinRequest.FromString(self._identity.SerializeToString())
            identity.cluster_checkpoint = self.desired.checkpoint
            try:
                self.pool, self.handle = site.in_scheduler(
                    arrivals.admit_worker, cluster, identity, "", self._ask
                )
            except SetupError as error:
                self.pool, self.handle, self.refusal = None, None, str(error)
                continue
            self.refusal = None
            self.report()
            while site.cluster is cluster and not self.handle.dismissed.is_set():
                await asyncio.sleep(0.5)
            if site.cluster is cluster:
                site.in_scheduler(cluster.remove, self.pool, self.handle)

    async def _ask(self, command, timeout):
        kind, result = command.WhichOneof("kind"), pb.CommandResult(success=True, message=f"{self.name} did")
        await asyncio.sleep(0.01)
        while kind in self.stuck_on:
            await asyncio.sleep(1)
        if kind == "become":
            self.desired = command.become
            for fingerprint in (each.fingerprint for each in self.desired.adapters):
                if fingerprint in self.fetching:
                    result.pending_adapters.append(fingerprint)
                if problem := self.problems.get(fingerprint, "fetching" * (fingerprint in self.fetching)):
                    result.adapter_problems[fingerprint] = problem
        elif kind == "check_weights":
            result.found.source = result.found.fingerprint = command.check_weights
        elif kind == "check_adapter":
            if not (fingerprint := self.adapters.get(command.check_adapter)):
                return pb.CommandResult(message=f"{self.name} finds no adapter there")
            result.found_adapter.source, result.found_adapter.fingerprint = command.check_adapter, fingerprint
        result.held.CopyFrom(self.desired.weights)
        return result


class Tokenizer:
    """Follows its catalog twice a second, and keeps a stream to each pool in it or with a request."""

    def __init__(self, site, listed):
        self._site, self.catalog, self._streams, self._open = site, pb.Catalog(), {}, {}
        self._listed = [pb.ListedModel(pool=pool, served_name=name) for pool, name in listed.items()]
        self.frozen, self.slow_pools, self.problems = False, set(), {}
        self._following = asyncio.create_task(self._follow())

    @property
    def names(self):
        return {each.name: each.pool for each in self.catalog.names}

    @property
    def adapters(self):
        return {
            each.name: each.fingerprint for pool in self.catalog.pools for each in pool.adapters if each.name
        }

    async def stop(self):
        self._following.cancel()
        for pool, stream in self._streams.values():
            pool.dispatcher.disconnect(stream)
        arrivals.disconnect_tokenizer(self._site.cluster, self._watcher)
        await settle()

    def submit(self, pool_name, adapter="", **fields):
        """Returns the scheduler's job, or None if it was refused."""
        number = self._site.next_id()
        defaults = {"id": number, "request_id": str(number), "prompt_tokens": 10, "sequences": 1}
        job = pb.Job(adapter_fingerprint=adapter, adapter_name=adapter.upper(), **defaults | fields)
        if scheduled := self._send(pool_name, job):
            self._open[job.id] = pool_name, job
        return scheduled

    def finish(self, job):
        dispatcher, worker_id = self._streams[self._open.pop(job.id)[0]][0].dispatcher, job.worker_id
        dispatcher.close(pb.Close(id=job.id))
        dispatcher.dispatch()
        return worker_id

    async def notices(self, pool_name, kind):
        notices = self._streams[pool_name][1].notices
        notices.put(pb.Notice())
        return [getattr(each, kind) for each in await notices.take() if each.HasField(kind)]

    def _send(self, pool_name, job):
        pool, stream = self._streams[pool_name]
        self._site.in_scheduler(pool.dispatcher.submit, job, stream)
        self._site.in_scheduler(pool.dispatcher.dispatch)
        return pool.dispatcher.jobs.get(job.id)

    async def _follow(self):
        site = self._site
        while True:
            await asyncio.sleep(0.5)
            cluster, self._streams = site.cluster, {}
            self._watcher = site.in_scheduler(
                arrivals.connect_tokenizer, cluster, "tokenizer", pb.CatalogReport(listed=self._listed)
            )
            while site.cluster is cluster:
                if not self.frozen:
                    self._take_catalog(cluster)
                await asyncio.sleep(0.5)

    def _take_catalog(self, cluster):
        self.catalog = self._watcher.catalog
        opened = {each.name for each in self.catalog.pools} - self.slow_pools - self.problems.keys()
        wanted = opened | {pool_name for pool_name, _ in self._open.values()}
        for name, (pool, stream) in list(self._streams.items()):
            if name not in wanted or not cluster.still_means(name, pool):
                pool.dispatcher.disconnect(stream)
                del self._streams[name]
        for name in wanted - self._streams.keys():
            pool = cluster.pool_for_exchange(name)
            self._streams[name] = pool, pool.dispatcher.tokenizers.connect("words", follows_catalog=True)
            for pool_name, job in self._open.values():
                if pool_name == name:
                    job.resumed = True
                    self._send(name, job)
        report = {"serial": self.catalog.serial, "open_pools": opened, "problems": self.problems}
        cluster.report(self._watcher, pb.CatalogReport(listed=self._listed, **report))
