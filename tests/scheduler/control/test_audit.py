"""The record of control, with no sockets: each worker answers when and as the test says."""

import asyncio
import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from shoal.client import replies
from shoal.common.release import THIS_RELEASE
from shoal.common.settings import SchedulerSettings
from shoal.rpc.calls import CallInterceptor
from shoal.scheduler.control.admin_service import AdminService
from shoal.scheduler.desired_state import Update, UpdateStage, WeightsRef
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.state_file import StateFile
from shoal.telemetry.tracing import Tracing
from shoal.v1 import admin_pb2 as pb
from shoal.v1.cluster_pb2 import CommandResult, JoinRequest
from tests.harness import until

NO_WAIT = {"no_wait": True}


class Refused(Exception):
    pass


class Scene:
    def __init__(self, folder):
        self.exporter, provider, settings = InMemorySpanExporter(), TracerProvider(), SchedulerSettings()
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        tracing, self.file = Tracing(provider), StateFile(folder)
        cluster = LiveCluster(settings, self.file, tracing, lambda: None)
        self.fleet = cluster.first.fleet
        self.admin = AdminService(cluster, CallInterceptor("admin", "hush-1\nhush-2", tracing))
        self.frozen, self.errors = set(), {}  # by worker id

    async def join(self, name, release=THIS_RELEASE):
        async def ask(command, timeout):
            if command.HasField("become"):
                await until(lambda: name not in self.frozen)
            error, found = self.errors.get(name), {"source": "/new", "fingerprint": "new"}
            if command.HasField("check_saved_weights"):
                found = {"fingerprint": "old"}
            held = {} if error else command.become.weights
            return CommandResult(success=not error, message=error or "done", found=found, held=held)

        sizes = {"context_length": 100, "kv_capacity_tokens": 100, "max_running": 64}
        identity = JoinRequest(worker_id=name, checkpoint="old", release=release, **sizes)
        worker = self.fleet.admit(identity, "", ask)
        await until(lambda: worker.in_sync)

    async def call(self, method, seconds=None, **fields):
        async def abort(code, message, trailers):
            raise Refused(f"{code.name}: {message}")

        context = SimpleNamespace(
            invocation_metadata=lambda: [("authorization", "Bearer hush-2"), ("user-agent", "trainer/1")],
            time_remaining=lambda: seconds,
            set_trailing_metadata=lambda _: None,
            peer=lambda: "ipv4:127.0.0.1:9",
            abort=abort,
        )
        return await getattr(self.admin, method)(getattr(pb, f"{method}Request")(**fields), context)

    async def listed(self):
        return replies.operations(await self.call("ListOperations"))

    async def when(self, condition):
        """Returns the operations once the condition holds of them."""
        async with asyncio.timeout(60):
            while not condition(operations := await self.listed()):
                await asyncio.sleep(0.01)
        return operations

    def span(self, name):
        return [each for each in self.exporter.get_finished_spans() if each.name == name][-1]


@pytest.fixture
async def scene(tmp_path, caplog):
    caplog.set_level(logging.INFO, "shoal")
    scene = Scene(tmp_path)
    for name in ("w1", "w2", "w3"):
        await scene.join(name)
    yield scene
    scene.file.close()
    assert not [each for each in caplog.get_records("call") if each.name.startswith("opentelemetry")]


def lines(caplog, message):
    return [vars(each) for each in caplog.records if each.getMessage() == message]


async def test_the_log_and_the_span_say_who_asked_for_what_and_how_each_worker_fared(scene, caplog):
    scene.errors["w2"] = "no such folder"
    response = await scene.call("UpdateWeights", source="/new", options={"timeout": {"seconds": 5}})
    asked = {"peer": "127.0.0.1:9", "user_agent": "trainer/1", "key_number": 2}
    asked |= {"argument.source": "/new", "argument.timeout": "5s"}
    [accepted], [failed] = lines(caplog, "UpdateWeights was accepted"), lines(caplog, "UpdateWeights failed")
    assert asked.items() <= accepted.items()
    assert (asked | {"operation_id": response.operation_id}).items() <= failed.items()
    [worker] = lines(caplog, "UpdateWeights failed on a worker")
    assert (worker["worker_id"], worker["result"]) == ("w2", "no such folder; nothing changed")

    span = scene.span("admin/UpdateWeights")
    assert span.status.status_code is StatusCode.ERROR
    traced = {name.removeprefix("shoal.operation."): value for name, value in span.attributes.items()}
    assert (asked | {"seconds": failed["seconds"], "state": "failed"}).items() <= traced.items()
    assert traced["results"][1] == "w2 failed: no such folder; nothing changed"


async def test_an_update_shows_its_progress_while_later_calls_wait_or_give_up(scene, caplog):
    scene.frozen.add("w2")
    await scene.call("UpdateWeights", source="/new", version="v2", options=NO_WAIT)
    leaving = asyncio.create_task(scene.call("Pause"))
    late = asyncio.create_task(scene.call("FlushCache", seconds=0))
    update, pause, _ = await scene.when(lambda each: each[0].stage == "loading v2 (new) on w2")
    assert (update.state, pause.state, update.pending_worker_ids) == ("running", "waiting", ("w2", "w3"))
    assert [each.worker_id for each in update.results] == ["w1"]

    leaving.cancel()
    scene.errors["w2"] = "out of memory"
    scene.frozen = {"w1"}
    await scene.when(lambda each: each[0].stage.startswith("going back"))
    scene.errors.clear()
    scene.frozen.clear()
    with pytest.raises(Refused, match="DEADLINE_EXCEEDED"):
        await late
    assert [each.state for each in await scene.listed()] == ["failed", "abandoned", "abandoned"]
    assert lines(caplog, "Pause was abandoned")
    # Under no_wait the call's span ended long before, so the outcome is on a child of it.
    call, own = scene.span("admin/UpdateWeights"), scene.span("UpdateWeights")
    assert (own.parent.span_id, own.status.status_code) == (call.context.span_id, StatusCode.ERROR)
    assert [each.name for each in own.events] == ["update stopped"]


async def test_an_update_that_the_scheduler_continues_is_recorded_too(scene, caplog):
    desired = scene.fleet.desired
    update = Update(UpdateStage.ROLLING, away_from=desired.weights)
    scene.fleet.save(replace(desired, weights=WeightsRef("/new", "new", "v2"), update=update))
    await scene.join("w4")
    [finished] = await scene.when(lambda each: each and each[0].state == "succeeded")
    assert (finished.method, finished.caller, len(finished.results)) == ("FinishUpdate", None, 4)
    assert lines(caplog, "FinishUpdate succeeded")[0]["argument.version"] == "v2"
    assert scene.span("finish update").attributes["shoal.operation.id"] == finished.operation_id


async def test_no_key_grammar_or_endless_text_is_recorded(scene, caplog):
    scene.errors["w1"] = "cannot parse hush+"
    response = await scene.call("PrepareGrammar", constraint={"regex": "hush+"})
    assert "hush" in response.message
    tag = '{"triggers": ["a", "hush"], "structures": [{"begin": "a", "schema": {}, "end": ""}]}'
    with pytest.raises(Refused, match="hush"):
        await scene.call("PrepareGrammar", constraint={"structural_tag": tag})
    with pytest.raises(Refused, match="NOT_FOUND"):
        await scene.call("Drain", worker_ids=["x" * 100_000] * 2)
    operations = await scene.listed()
    assert [each.state for each in operations] == ["failed", "refused", "refused"]
    assert (len(lines(caplog, "Drain was refused")), lines(caplog, "call")) == (1, [])  # It is logged once.
    assert operations[0].arguments == {"constraint": "regex of 7 bytes"}
    written = [*map(vars, caplog.records), *(each.to_json() for each in scene.exporter.get_finished_spans())]
    said = str([written, operations])
    assert ("hush" in said, "x" * 1_001 in said, "x" * 900 in said) == (False, False, True)


async def test_a_drain_says_when_it_leaves_no_worker_to_serve(scene, caplog):
    assert "no worker is left" not in (await scene.call("Drain", worker_ids=["w1", "w3"])).message
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
    response = await scene.call("Drain", worker_ids=["w2"])
    assert (response.success, "no worker is left to serve" in response.message) == (True, True)
    assert any(each.levelname == "WARNING" and "no worker is left" in each.message for each in caplog.records)


async def test_weights_are_not_updated_while_a_worker_is_of_the_first_release(scene):
    scene.frozen.add("w1")
    await scene.call("Resume", options=NO_WAIT)
    queued = asyncio.create_task(scene.call("UpdateWeights", source="/new"))
    await scene.when(lambda each: len(each) == 2)
    await scene.join("old", release=None)
    refusal = r"FAILED_PRECONDITION: old runs Shoal 0\.1\.0, .* finish the upgrade first"
    with pytest.raises(Refused, match=refusal):
        await scene.call("UpdateWeights", source="/new", options=NO_WAIT)
    scene.frozen.clear()
    with pytest.raises(Refused, match=refusal):
        await queued
    assert scene.fleet.desired.weights.fingerprint == "old"


async def test_a_token_in_the_url_of_weights_is_not_recorded(scene, caplog):
    source = "https://me:hush@store.example/step-200?signature=hush"
    scene.errors["w1"] = f"{source!r} is not a folder"
    assert source in (await scene.call("UpdateWeights", source=source)).message
    [operation] = await scene.listed()
    assert operation.arguments == {"source": "https://***@store.example/step-200?***"}
    assert operation.results[0].message.startswith(f"{operation.arguments['source']!r} is not a folder")
    written = [*map(vars, caplog.records), *(each.to_json() for each in scene.exporter.get_finished_spans())]
    assert "hush" not in str([written, operation])
