"""A real dispatcher and fleet with no sockets: its workers are reports that the test writes."""

import asyncio
from array import array

from opentelemetry.sdk.trace import TracerProvider

from shoal.common.settings import SchedulerSettings
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.state_file import StateFile
from shoal.telemetry.tracing import Tracing
from shoal.v1.cluster_pb2 import Close, CommandResult, Job, JoinRequest, Report, Room


class Scene:
    def __init__(self, folder, **settings):
        settings, tracing = SchedulerSettings(**settings), Tracing(TracerProvider())
        self.file = StateFile(folder)
        self.fleet = LiveCluster(settings, self.file, tracing, lambda: None).first.fleet
        self.dispatcher = self.fleet.dispatcher
        self.tokenizer, self.count = self.dispatcher.tokenizers.connect("words", follows_catalog=True), 0

    async def join(self, *names, slots=64, vocabulary="words", context=4096, checkpoint="c", cache=10**6):
        async def ask(command, timeout):
            return CommandResult(success=True)

        for name in names:
            sizes = {"context_length": context, "kv_capacity_tokens": cache, "max_running": slots}
            self.fleet.admit(
                JoinRequest(worker_id=name, checkpoint=checkpoint, vocabulary=vocabulary, **sizes), "", ask
            )
            self.report(name, slots)
        await asyncio.sleep(0)

    def report(self, name, slots, started=0, gained=(), lost=()):
        room = Room(sequences=slots, tokens=10**6, batches_started=started)
        pages = {"pages_gained": array("Q", gained).tobytes(), "pages_lost": array("Q", lost).tobytes()}
        self.dispatcher.report(self.fleet.workers[name], Report(room=room, **pages))

    def submit(self, pages=(), **fields):
        """Returns the scheduler's job, or None if the request was refused."""
        self.count += 1
        fields = {
            "id": self.count,
            "request_id": str(self.count),
            "prompt_tokens": 10,
            "sequences": 1,
        } | fields
        self.dispatcher.submit(Job(pages=array("Q", pages).tobytes(), **fields), self.tokenizer)
        self.dispatcher.dispatch()
        return self.dispatcher.jobs.get(fields["id"])

    def finish(self, job):
        worker_id = job.worker_id
        self.dispatcher.close(Close(id=job.id))
        self.dispatcher.dispatch()
        return worker_id

    async def failures(self):
        return [each.failure for each in await self.tokenizer.notices.take() if each.HasField("failure")]
