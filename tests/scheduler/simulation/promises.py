"""What must hold in every history. It judges by what workers and callers see, not by the scheduler's word."""

from collections import Counter

from shoal.scheduler.desired_state import UpdateStage

GRACE_SECONDS = 2.0  # for a worker to join and confirm


class Promises:
    def __init__(self, world):
        self.broken, self.seen = [], Counter()
        self._world, self._bad_so_far = world, set()
        self.spare_workers = 1  # how many more may give up working weights for a checkpoint that is bad

    def _require(self, condition, promise):
        if not condition:
            self.broken.append(f"at {self._world.loop.now:.2f}: {promise}")

    def _could_serve(self, worker):
        """It has had working weights for a while, and nobody has asked it to stop or to swap them."""
        now, desired = self._world.loop.now, worker.desired
        return (
            worker.alive
            and worker.held.fingerprint == desired.weights.fingerprint != ""
            and now > max(worker.held_since, worker.cut_off_until) + GRACE_SECONDS
            and not (desired.drained or (worker.handle and (worker.handle.leaving or worker.handle.drained)))
        )

    # No stream breaks.

    def token_arrives(self, request, offset):
        self._require(offset == len(request.tokens), "a token was lost or repeated")

    def request_moves(self, reason):
        if reason in ("waiting", "faster"):
            self.seen[f"a move for the reason {reason}"] += 1

    def request_fails(self, request, failure):
        self.seen[failure.reason] += 1
        if failure.reason == "QUEUE_FULL":
            self._require(not request.tokens and failure.retry_after_seconds, "a stream lost its place")
        else:
            able = any(map(self._could_serve, self._world.workers.values()))
            self._require(failure.reason == "NO_WORKER" and not able, f"a request failed: {failure.message}")

    # One request, one answer.

    def job_arrives(self, worker, job):
        asked = worker.desired.weights.fingerprint
        self._require(worker.in_memory == asked, f"{worker.name} got a request without its weights")
        if job.weights_fingerprint not in ("", asked):
            self.seen["a stream changed weights"] += 1
            for other in filter(self._could_serve, self._world.workers.values()):
                swapping = other.handle and other.handle.target_weights.fingerprint != other.held.fingerprint
                kept = other.held.fingerprint == job.weights_fingerprint and not swapping
                self._require(not kept, f"a stream changed weights, though {other.name} had its own")

    def step_runs(self, worker):
        self._require(worker.held.fingerprint, f"{worker.name} kept requests while it had no weights")

    # A bad update harms no other.

    def load_begins(self, worker, checkpoint, bad):
        if not worker.swapping:
            return
        if bad and checkpoint not in self._bad_so_far:  # The weights to return to may be bad as well.
            self._bad_so_far.add(checkpoint)
            self.spare_workers = max(self.spare_workers, 1)
        self.spare_workers -= bad
        self._require(self.spare_workers >= 0, f"{checkpoint} took one worker after another")
        if self._world.scheduler.fleet.desired.update:
            others = [each for each in self._world.workers.values() if each.swapping and each.handle]
            unawaited = [each.name for each in others if each is not worker and not each.cut_off_until]
            self._require(not unawaited, f"{worker.name} gave up its weights while {unawaited} had none")

    def update_ends(self, response, label, fingerprint, before, undisturbed):
        """`undisturbed` means that no other fault or change came between its start and its end."""
        self.spare_workers = max(self.spare_workers, 1)
        workers = [each for each in self._world.workers.values() if each.handle]
        desired = self._world.scheduler.fleet.desired
        stuck = "cannot return" in response.message
        failure = "stuck" if stuck else "returned" if "could not load" in response.message else "failed"
        self.seen[f"an update {'succeeded' if response.success else failure}"] += 1
        if desired.released or not undisturbed:
            return
        labels = {each.name: each.held.version for each in workers}
        if response.success:
            self._require(set(labels.values()) == {label}, f"a successful update left {labels}")
        elif stuck:
            if (
                label in labels.values()
                and self._world.files[before.source].fingerprint != before.fingerprint
            ):
                self._require(desired.weights.version == label, "newcomers are sent to files that are gone")
            for result in response.results:
                has = labels.get(result.worker_id)
                self._require(
                    not has or f"has the weights {has}" in result.message, "wrong weights are named"
                )
        elif "if it comes back" not in response.message and "change is kept" not in response.message:
            self._require(desired.weights == before, "a failed update changed the cluster's weights")
            new = [each.name for each in workers if each.held.fingerprint == fingerprint]
            self._require(not new, f"a failed update left {new} with its weights")

    # Every wait has a deadline, and idle means empty.

    def left_alone(self, calls):
        """Long after the last fault."""
        world, desired = self._world, self._world.scheduler.fleet.desired
        self._require(all(call.done() for call in calls), "an admin call never ended")
        if desired.paused:
            return
        self._require(not world.tokenizer.open, "a request waits for ever")
        if not desired.update:
            held = {each.held.fingerprint for each in world.workers.values() if self._could_serve(each)}
            self._require(held <= {desired.weights.fingerprint}, "workers serve weights that nobody wants")
        elif desired.update.stage is UpdateStage.ROLLING or any(
            map(self._could_serve, world.workers.values())
        ):
            self._require(desired.update.stage is UpdateStage.STOPPED, "an update never ended")

    def rescued(self, response, checkpoint):
        """After a good update."""
        world, scheduler = self._world, self._world.scheduler
        self._require(response.success, f"a good update failed: {response.message}")
        held = {each.held.fingerprint for each in world.workers.values()}
        self._require(held == {checkpoint.fingerprint}, f"a good update left {held}")
        self._require(scheduler.read() == scheduler.cluster.state, "the state was not saved")
        self._require(not scheduler.read().pools[0].desired.update, "a finished update is still in the state")
        channels = [handle.channel for handle in scheduler.fleet.workers.values()]
        left = [
            *(world.tokenizer.open, scheduler.dispatcher.jobs, scheduler.dispatcher.queue.tokens),
            *(
                channel.jobs or channel.sequences_by_priority or channel.free_tokens - 1_000
                for channel in channels
            ),
            *(each.jobs for each in world.workers.values()),
        ]
        self._require(not any(left), f"an idle cluster holds {left}")
        # A batcher for each worker, and the tokenizer's stream.
        self._require(len(world.loop.tasks_of(scheduler)) == len(channels) + 1, "a task outlived its work")
