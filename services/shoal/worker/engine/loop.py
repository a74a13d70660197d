"""The engine: continuous batching over one model. One thread owns it, and calls `run_once` in a loop."""

import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from shoal.common.errors import RequestError
from shoal.worker.engine.batch import Batch
from shoal.worker.engine.decoding import Decoding, DrawResult, Feed
from shoal.worker.engine.draw_columns import Draws
from shoal.worker.engine.guide import Guidance, MaskRequest, wait_briefly
from shoal.worker.engine.load import (
    EngineLoad,
    RequestProgress,
    Room,
    describe_load,
    describe_progress,
    free_room,
)
from shoal.worker.engine.pacing import StepPacer
from shoal.worker.engine.plain_decodes import PlainRows
from shoal.worker.engine.planner import Planner
from shoal.worker.engine.rates import Rates
from shoal.worker.engine.sequence import Finish, Output, Prefill, Sequence
from shoal.worker.engine.step import Drawn, Ints, Runner


class _InFlight(NamedTuple):
    batch: Batch
    wait: Callable[[], Drawn]
    late: set[Sequence]  # Sequences whose masks came too late. Their draws are thrown away.


class _Unchecked(NamedTuple):
    """A step's results for one sequence, which wait for its guide."""

    feed: Feed
    results: list[DrawResult]
    # If the sequence has another state by then, it was preempted, and the results are stale.
    decoding_state: object


class Engine:
    def __init__(self, runner: Runner, planner: Planner, decoding: Decoding, stream_delay: float = 0) -> None:
        self.planner = planner
        self.paused = False
        self.steps = 0
        self.rates = Rates(runner.cheap_rows, decoding.min_rows)
        self.wake: Callable[[], object] = lambda: None  # Any thread calls this when there is work again.
        self._runner = runner
        self._decoding = decoding
        self._pacer = StepPacer(runner.cheap_rows, stream_delay)
        self._by_request: dict[int, list[Sequence]] = {}
        # Requests with costly guides, which would hold their slots for long.
        self._throttled: set[int] = set()
        self._reserved: dict[int, Room] = {}  # by request
        self._in_flight: _InFlight | None = None
        self._outputs: dict[Sequence, Output] = {}
        self._held_since = math.inf  # of the oldest output; -inf if there is news that cannot wait
        self._busy_since = 0.0  # when the device began the step in flight
        self._drafting_seconds = 0.0  # what the last plan took, if a draft model may have run in it
        self._generated = self._generated_when_timed = 0
        self._awaiting_masks: dict[Sequence, _Unchecked | None] = {}  # until their guides have answered

    def reserve(self, key: int, slots: int, tokens: int) -> None:
        """Counts a request against the room that is reported, until it is added or dropped.

        A reservation takes only the slots of a throttled request, so that one request cannot idle a worker.
        """
        self._reserved[key] = Room(min(slots, self.planner.throttled_slots), tokens)
        self._held_since = -math.inf

    def add(self, sequence: Sequence) -> None:
        self._reserved.pop(sequence.request.key, None)
        self._held_since = -math.inf
        if self._decoding.pending_rows(sequence) <= 0:
            key, completion = sequence.request.key, sequence.completion
            self._outputs[sequence] = Output(key, completion, sequence.made, finish=Finish.LENGTH)
            return
        self._by_request.setdefault(sequence.request.key, []).append(sequence)
        self.planner.add(sequence)

    def drop(self, key: int, completion: int | None = None) -> None:
        if completion is None and key in self._reserved:
            del self._reserved[key]
            self._held_since = -math.inf
        for sequence in list(self._by_request.get(key, ())):
            if completion in (None, sequence.completion):
                self._end(sequence)

    def fail_adapter(self, adapter: str, error: RequestError) -> None:
        """Ends the sequences of an adapter that could not be put into the slot that was claimed for it."""
        for sequences in list(self._by_request.values()):
            for sequence in [each for each in sequences if each.request.adapter == adapter]:
                self._fail(sequence, error)
        self.planner.adapters.free(adapter)

    def run_once(self, publish: Callable[[list[Output], EngineLoad], None]) -> bool:
        """Plans a step, publishes the outputs that cannot wait, and launches the step. False when idle."""
        self._resume_answered()
        for key in self._throttled:
            self.planner.throttle(self._by_request[key])
        # A draft model runs while the step is planned, and tokens must not wait for it.
        is_early = bool(self._decoding.draft and self._outputs) and not self._may_hold(len(self._outputs))
        if is_early:
            publish(self.take_outputs(), self.load(stepping=True))
        began = time.monotonic()
        batch = None if self.paused else self.planner.plan(self._runner, self._pacer, self._awaiting_masks)
        self._drafting_seconds = time.monotonic() - began if self._decoding.draft else 0.0
        busy = bool(batch or self._in_flight)
        if not (batch and (is_early or self._may_hold(batch.rows))):
            publish(self.take_outputs(), self.load(busy))
        if batch:
            self._launch(batch)
        if not (batch and self._runner.overlaps and self._decoding.plans_ahead(batch.feeds)):
            self.finish_step()
        return busy

    def finish_step(self) -> None:
        """Waits for the step in flight, if any, and takes in its tokens."""
        if self._in_flight is None:
            return
        (batch, wait, late), self._in_flight = self._in_flight, None
        drawn, first = wait(), 0
        began, self._busy_since = self._busy_since, time.monotonic()
        seconds = self._busy_since - began
        checking = []
        for feed in batch.feeds:
            own = _results(drawn, range(first, first := first + len(feed.scored) + len(feed.drawn)))
            if feed.sequence in late:
                feed, own = feed._replace(drawn=range(0)), own[: len(feed.scored)]
            if not own or feed.sequence.ended:
                continue
            guidance = feed.sequence.guidance
            if guidance and feed.drawn and (question := self._decoding.check(feed, own)):
                guidance.ask(question)
                checking.append(guidance)
                self._await_mask(feed.sequence, _Unchecked(feed, own, feed.sequence.decoding_state))
            else:
                self._accept(feed, own)
        if batch.plain:
            self._accept_plain(batch.plain, drawn)
        if checking:
            wait_briefly(checking)
            self._resume_answered()
        self._record_time(batch, seconds)

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs, self._held_since = self._outputs, {}, math.inf
        return list(outputs.values())

    def load(self, stepping: bool) -> EngineLoad:
        return describe_load(self.planner, len(self._by_request), self._room(), self._generated, stepping)

    def request_progress(self) -> dict[int, RequestProgress]:
        """By each request's key."""
        decode_rows = self._decoding.min_rows
        return {key: describe_progress(own, decode_rows) for key, own in self._by_request.items()}

    def _room(self) -> Room:
        return free_room(self.planner, self._reserved.values())

    def _may_hold(self, rows: int) -> bool:
        """Whether the outputs can wait for a step of so many rows."""
        return self._pacer.may_hold(max(0, time.monotonic() - self._held_since), rows)

    def _record_time(self, batch: Batch, seconds: float) -> None:
        tokens, self._generated_when_timed = self._generated - self._generated_when_timed, self._generated
        decode_rows = self._decoding.min_rows
        prefills = any(len(feed.tokens) - len(feed.drawn) > decode_rows for feed in batch.feeds)
        if draft := self._decoding.draft:
            draft.record_served_step(seconds, None if prefills else self._runner.step_times.at(batch.rows))
            seconds += self._drafting_seconds
        self._pacer.record(batch.rows, seconds)
        if prefills:
            self.rates.record_prefill(seconds, batch.rows)
        else:
            self.rates.record_decode(seconds, batch.sequence_count, tokens)

    def _launch(self, batch: Batch) -> None:
        """Masks are made during the forward pass: beside a runner that blocks, or after one that returns."""
        feeds = batch.feeds
        if not self._in_flight:
            (questions, asked), self._busy_since = self._ask_for_masks(feeds), time.monotonic()
        self._runner.forward(self.planner.step(batch))
        self.steps += 1
        if self._in_flight:
            self.finish_step()
            questions, asked = self._ask_for_masks(feeds)
        wait_briefly(asked)
        draws, late = [], set()
        for feed in feeds:
            question = questions.get(feed.sequence)
            masks = self._masks(feed.sequence, question) if question else []
            draws += self._decoding.draws(feed, masks or [])
            if masks is None:
                self._decoding.undo_draws(feed)
                self._await_mask(feed.sequence)
                late.add(feed.sequence)
        self._in_flight = _InFlight(
            batch, self._runner.sample(Draws(draws, batch.plain.draws) if batch.plain else draws), late
        )

    def _ask_for_masks(self, feeds: list[Feed]) -> tuple[dict[Sequence, MaskRequest], list[Guidance]]:
        """Returns each guided feed's question, and the guides that were newly asked."""
        questions, asked = {}, []
        for feed in feeds:
            if (guidance := feed.sequence.guidance) and feed.drawn and not feed.sequence.ended:
                questions[feed.sequence] = question = self._decoding.question(feed)
                if guidance.ask(question):
                    asked.append(guidance)
        return questions, asked

    def _masks(self, sequence: Sequence, question: MaskRequest) -> list[Ints] | None:
        """None if the masks are late."""
        assert sequence.guidance
        try:
            answer = sequence.guidance.answer(question)
        except RequestError as error:
            self._fail(sequence, error)
            return []
        return answer.masks if answer else None

    def _await_mask(self, sequence: Sequence, unchecked: _Unchecked | None = None) -> None:
        assert sequence.guidance
        self._awaiting_masks[sequence] = unchecked
        if sequence.guidance.guide.costly:
            self._throttled.add(sequence.request.key)
        sequence.guidance.future.add_done_callback(lambda _: self.wake())

    def _resume_answered(self) -> None:
        """Lets the sequences whose guides have answered take part in steps again."""
        for sequence, unchecked in list(self._awaiting_masks.items()):
            if sequence.guidance and not sequence.guidance.waiting:
                del self._awaiting_masks[sequence]
                if unchecked and unchecked.decoding_state is sequence.decoding_state:
                    self._accept(unchecked.feed, unchecked.results)

    def _accept(self, feed: Feed, results: list[DrawResult]) -> None:
        feed.sequence.unreported_passes += bool(feed.drawn)
        try:
            if output := self._decoding.accept(feed, results):
                self._emit(feed.sequence, output)
        except RequestError as error:
            self._fail(feed.sequence, error)

    def _accept_plain(self, plain: PlainRows, drawn: Drawn) -> None:
        others = plain.accept(drawn, self._outputs)
        if accepted := len(plain.sequences) - len(others):
            self._generated += accepted
            self._held_since = min(self._held_since, time.monotonic())
        for row in others:
            if not plain.sequences[row].ended:
                self._accept(plain.feed(row), _results(drawn, [plain.first_draw + row]))

    def _fail(self, sequence: Sequence, error: RequestError) -> None:
        self._emit(sequence, Output(sequence.request.key, sequence.completion, 0, error=error))

    def _emit(self, sequence: Sequence, output: Output) -> None:
        output.preemptions, sequence.unreported_preemptions = sequence.unreported_preemptions, 0
        if output.tokens:
            output.passes = [sequence.unreported_passes] + [0] * (len(output.tokens) - 1)
            sequence.unreported_passes = 0
        if (output.tokens or output.finish) and not sequence.prefill_reported:
            assert sequence.admitted_at is not None
            output.prefill = Prefill(sequence.admitted_at, time.monotonic(), sequence.cached_tokens)
            sequence.prefill_reported = True
        if output.finish or output.error:
            self._end(sequence)
        self._generated += len(output.tokens)
        self._held_since = min(self._held_since, -math.inf if output.prefill else time.monotonic())
        if held := self._outputs.get(sequence):
            held.extend(output)
        else:
            self._outputs[sequence] = output

    def _end(self, sequence: Sequence) -> None:
        sequence.ended, self._held_since = True, -math.inf
        self.planner.remove(sequence)
        self._awaiting_masks.pop(sequence, None)
        siblings = self._by_request[sequence.request.key]
        siblings.remove(sequence)
        if not siblings:
            del self._by_request[sequence.request.key]
            self._throttled.discard(sequence.request.key)


def _results(drawn: Drawn, draws: Iterable[int]) -> list[DrawResult]:
    tokens, scores, confidences = drawn
    return [DrawResult(tokens[at], scores.get(at), confidences[at] if confidences else 0.0) for at in draws]
