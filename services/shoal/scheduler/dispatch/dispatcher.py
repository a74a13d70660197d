"""Takes each of a pool's requests from its queue, through routing, to a worker's channel."""

import asyncio
import time
from collections import Counter

from shoal.common.errors import Code, RequestError
from shoal.common.moves import MOVE_REASON, Move
from shoal.common.settings import SchedulerSettings
from shoal.rpc.failures import failure_of
from shoal.scheduler.dispatch import recalls, routing
from shoal.scheduler.dispatch.adapter_use import AdapterUse
from shoal.scheduler.dispatch.admission import QueueBounds, RequestIds
from shoal.scheduler.dispatch.capacity import PoolCapacity, counted_workers
from shoal.scheduler.dispatch.queue import JobQueue
from shoal.scheduler.dispatch.rebalancing import plan_moves
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob
from shoal.scheduler.dispatch.tokenizer_streams import TokenizerStream, TokenizerStreams
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.scheduler.dispatch.worker_wait import WorkerWait, no_worker_error
from shoal.telemetry.tracing import Tracing
from shoal.v1.cluster_pb2 import Close, Job, Notice, Order, Report


class Dispatcher:
    def __init__(self, settings: SchedulerSettings, tracer: Tracing, request_ids: RequestIds) -> None:
        self.pool_name = ""  # for traces and messages
        self.workers: dict[str, WorkerHandle] = {}
        self.jobs: dict[int, ScheduledJob] = {}  # by id: queued, at a worker, or recalled
        self.request_ids = request_ids
        self.queue = JobQueue()
        self.adapters = AdapterUse()
        self.paused = False
        self.displaced = 0  # requests that a full queue has dropped for ones of higher priority
        self.moves: Counter[Move] = Counter()  # requests that were sent again, by the reason
        self._settings, self._tracing = settings, tracer
        self.tokenizers = TokenizerStreams()
        self._bounds = QueueBounds(self.queue, settings)
        self._capacity = PoolCapacity()
        self._worker_wait = WorkerWait(self.queue, settings.worker_wait, self._give_up)
        self._rebalanced: set[ScheduledJob] = set()  # recalled by rebalancing, and not yet sent again
        self._rejoin_timer: asyncio.TimerHandle | None = None

    def disconnect(self, tokenizer: TokenizerStream) -> None:
        del self.tokenizers.by_number[tokenizer.number]
        for job in [job for job in self.jobs.values() if job.tokenizer is tokenizer]:
            self._remove(job, Code.CANCELLED)
        self.dispatch()

    def submit(self, proto: Job, tokenizer: TokenizerStream) -> None:
        if self._settings.routing == "load":
            proto.ClearField("pages")
        job = ScheduledJob(proto, tokenizer, self._settings.ageing, self._tracing)
        job.span.set_attribute("shoal.pool", self.pool_name)
        if earlier := self.jobs.get(proto.id):
            if self._replace_in_place(earlier, job):
                return
            self._remove(earlier, None)
        if error := self._why_it_can_never_run(job) or self._why_it_cannot_queue(job):
            tokenizer.notices.put(Notice(failure=failure_of(proto.id, error)))
            job.end(error.code)
            return
        if earlier or (proto.resumed and proto.output_tokens):
            self._record_move(job, earlier)
        self._register(job)
        self._enqueue(job)
        job.enter_stage("queue")
        tokenizer.notices.put(Notice(accepted=proto.id))

    def close(self, close: Close) -> None:
        if (job := self.jobs.get(close.id)) is None:
            return
        if not close.HasField("completion"):
            self._remove(job, Code(close.code) if close.code else None)
        elif job.sent and job.worker_id:
            self.workers[job.worker_id].channel.orders.put(Order(close=close))

    def end_isolation(self, job_id: int) -> None:
        """The job made a token without killing its worker, so other jobs may share that worker again."""
        if job := self.jobs.get(job_id):
            job.isolated = False

    def abort(self, jobs: list[ScheduledJob]) -> None:
        for job in jobs:
            job.tokenizer.notices.put(Notice(aborted=job.id))
            self._remove(job, Code.CANCELLED)
        self.dispatch()

    def report(self, worker: WorkerHandle, report: Report) -> None:
        for delivery in report.deliveries:
            if tokenizer := self.tokenizers.by_number.get(delivery.origin):
                tokenizer.notices.put(Notice(outputs=delivery.outputs))
        worker.channel.report(report)
        if report.lost_adapters:
            worker.lose_adapters(dict(report.lost_adapters))
            recalls.recall_for_lost_adapters(worker, self.workers.values(), report.lost_adapters)
            self.workers_changed()
        if self.queue.jobs and any(self._eligible_workers(job, [worker]) for job in self.queue.heads()):
            self.dispatch()
        if report.leaving and not worker.leaving:
            worker.leaving = True
            self.workers_changed()
        if report.HasField("census"):
            self._rebalance(worker)

    def report_stall(self, worker: WorkerHandle, stalled: bool) -> None:
        """Requests wait for a worker that loads slowly, but a stalled one counts as unavailable."""
        if worker.stalled != (stalled and not worker.in_sync):
            worker.stalled = not worker.stalled
            self.workers_changed()

    def expect_workers(self, seconds: float) -> None:
        """For `seconds`, a resumed stream waits for a worker with its weights instead of taking another."""

        def stop_expecting() -> None:
            self._rejoin_timer = None
            self.dispatch()

        if self._rejoin_timer:
            self._rejoin_timer.cancel()
        self._rejoin_timer = asyncio.get_running_loop().call_later(seconds, stop_expecting)

    def workers_changed(self) -> None:
        """Recomputes the cluster's capacity, and checks the queued jobs against it."""
        before, self._capacity = self._capacity, PoolCapacity.of(self.workers.values())
        resized = self._capacity != before
        adapters = self.adapters.changed(self.workers.values())
        for job in [job for job in self.queue.jobs if resized or job.adapter in adapters]:
            if error := self._why_it_can_never_run(job):
                self._fail(job, error)
            else:
                self._enqueue(job)
        if any(worker.in_sync for worker in counted_workers(self.workers.values())):
            self.tokenizers.announce(Notice(capacity=self._capacity.largest))
        for worker in self.workers.values():
            if worker.leaving:
                recalls.recall_from_leaving(worker, self.workers.values(), self._capacity, self.paused)
        self.dispatch()

    def dispatch(self) -> None:
        """Gives queued jobs to workers. Call this after anything that adds work or makes room."""
        self.tokenizers.announce(Notice(can_serve=self._capacity.largest is not None and not self.paused))
        if self.paused:
            self._worker_wait.pause()
            return
        queue, workers = self.queue, list(self.workers.values())
        while (job := queue.restricted.first()) and self._try_to_place(job, workers):
            pass
        if job and (reserved := routing.emptiest_worker(job, workers)):
            workers.remove(reserved)  # Otherwise other jobs would take all room as it came free.
        while (job := queue.by_rank.first()) and self._try_to_place(job, workers):
            pass
        # A job that has aged to the front must not keep a higher priority behind it from preempting.
        while (job := queue.by_priority.first()) and self._try_to_place(
            job, [worker for worker in workers if not worker.channel.has_room(job)]
        ):
            pass
        self._worker_wait.run()

    def _rebalance(self, source: WorkerHandle) -> None:
        """Plans no round while moves are under way, since a target's load shows them only on arrival."""
        if self._settings.rebalance and not (self.paused or self._rebalanced):
            workers = list(self.workers.values())
            restricted = self.queue.restricted.first()
            reserved = restricted and routing.emptiest_worker(restricted, workers)  # as in `dispatch`
            for job, target, reason in plan_moves(source, [each for each in workers if each is not reserved]):
                job.destination, job.avoided_workers = target.id, (*job.avoided_workers, source.id)
                self._rebalanced.add(job)
                recalls.recall(source, reason, [job])

    def _replace_in_place(self, earlier: ScheduledJob, job: ScheduledJob) -> bool:
        """Handles a running request that is sent again to start or drop a grammar for its tool calls.

        The request keeps its worker, which has its tokens cached, and neither queues nor counts as a move.
        Returns False if the job has no worker that it can keep.
        """
        worker = self.workers[earlier.worker_id] if earlier.worker_id else None
        if worker is None or earlier.tokenizer is not job.tokenizer or job.length > worker.capacity:
            return False
        worker.channel.replace(earlier, job)
        self._remove(earlier, None)
        self._register(job)
        return True

    def _register(self, job: ScheduledJob) -> None:
        self.jobs[job.id] = job
        self.request_ids.add(job)
        self.adapters.add(job)

    def _record_move(self, job: ScheduledJob, earlier: ScheduledJob | None) -> None:
        """A job that was not recalled came back because its tokenizer reconnected, or it outgrew a worker."""
        reason = Move.SCHEDULER_LOST
        if earlier and earlier.tokenizer is job.tokenizer:
            reason, job.avoided_workers = earlier.recalled_for or Move.OUTGROWN, earlier.avoided_workers
            job.destination = earlier.destination
        self.moves[reason] += 1
        job.span.set_attribute(MOVE_REASON, reason.value)

    def _enqueue(self, job: ScheduledJob) -> None:
        fits, restricted = self._capacity.holds(job), job.length > self._capacity.smallest
        job.has_fitted |= fits and self._capacity.is_exact
        if fits and job.adapter:
            able = [each.can_hold(job) for each in self.workers.values() if each.available]
            fits, restricted = any(able), not all(able)
        self.queue.put(job, restricted=restricted, unplaceable=not fits)

    def _try_to_place(self, job: ScheduledJob, workers: list[WorkerHandle]) -> bool:
        """Returns whether the job left the queue, for a worker or because its deadline passed."""
        if job.deadline is not None and job.deadline <= time.monotonic():
            self._fail(job, RequestError(Code.DEADLINE_EXCEEDED, "the deadline passed in the queue"))
            return True
        if job.isolated and (cleared := routing.emptiest_worker(job, workers)):
            recalls.recall(cleared, Move.ISOLATION)  # Isolation lasts only until the job's first token.
        if not (eligible := self._eligible_workers(job, workers)):
            return False
        self.queue.discard(job)
        chosen = job.destination and next((each for each in eligible if each.id == job.destination), None)
        if job.destination and not chosen:  # Otherwise rebalancing would repeat the failed move for ever.
            job.avoided_workers += (job.destination,)
        job.destination = None
        (chosen or routing.choose_worker(job, eligible)).channel.add(job)
        return True

    def _eligible_workers(self, job: ScheduledJob, candidates: list[WorkerHandle]) -> list[WorkerHandle]:
        """A stream keeps its weights while any worker has them, unless it is suspected of killing workers."""
        if job.weights_fingerprint and not job.isolated:
            same = routing.workers_with_same_weights(job, everyone := self.workers.values())
            if not same and self._rejoin_timer:
                return []
            if same and any(each.updating or (each.serving and each not in same) for each in everyone):
                return routing.eligible_during_update(job, [each for each in same if each in candidates])
        return routing.eligible_workers(job, candidates)

    def _give_up(self, job: ScheduledJob) -> None:
        error = no_worker_error(job, self._capacity, self.workers.values(), self._settings.worker_wait)
        self._fail(job, error)

    def _why_it_can_never_run(self, job: ScheduledJob) -> RequestError | None:
        return self.adapters.why_it_cannot_run(job, self.workers.values()) or self._capacity.refusal(job)

    def _why_it_cannot_queue(self, job: ScheduledJob) -> RequestError | None:
        if job.proto.resumed:  # It was accepted once, so the queue's bounds do not apply again.
            return None
        if self.request_ids.is_taken(job):
            return RequestError(Code.ALREADY_EXISTS, f"request_id {job.request_id!r} is still running")
        if self._bounds.is_full(job):
            self.dispatch()  # Earlier jobs of the same frame are queued but may not need to wait.
        if self._bounds.is_full(job):
            if not (victims := self._bounds.victims_for(job)):
                return self._bounds.error()
            error = self._bounds.error(", and a request of higher priority took this one's place")
            self.displaced += len(victims)
            for victim in victims:
                victim.span.add_event("displaced")
                self._fail(victim, error)
        return None

    def _fail(self, job: ScheduledJob, error: RequestError) -> None:
        job.tokenizer.notices.put(Notice(failure=failure_of(job.id, error)))
        self._remove(job, error.code)

    def _remove(self, job: ScheduledJob, failure: Code | None) -> None:
        del self.jobs[job.id]
        self._rebalanced.discard(job)
        self.request_ids.remove(job)
        self.adapters.remove(job)
        self.queue.discard(job)
        if job.worker_id:
            self.workers[job.worker_id].channel.remove(job, failure)
        job.end(failure)
