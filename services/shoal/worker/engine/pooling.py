"""An embedder's or a reranker's engine. Each input is a sequence, which ends with a vector and no token."""

import time
from dataclasses import replace

import numpy as np

from shoal.common.errors import Code, RequestError
from shoal.common.pooling import PoolingMode
from shoal.worker.engine.batch import Batch
from shoal.worker.engine.decoding import Feed, NextToken
from shoal.worker.engine.load import Room
from shoal.worker.engine.loop import Engine
from shoal.worker.engine.planner import Planner
from shoal.worker.engine.sequence import Finish, Output, Sequence
from shoal.worker.engine.step import Ints, PoolingRunner

# How many steps of inputs a worker asks for. A step ends all its inputs at once, so the next must be here by
# then. Any more should wait in the scheduler, where another worker can take them.
STEPS_OF_ROOM = 4

_NO_ROWS = range(0)


class CausalInputs(NextToken):
    """Only the last row is pooled, so an input is cut into chunks and cached as a prompt is."""

    def pending_rows(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - sequence.computed

    def feed(self, sequence: Sequence, rows: int, first_draw: int) -> Feed:
        start, end = sequence.computed, sequence.computed + rows
        sequence.computed = end
        pooled = range(end - 1, end) if end == len(sequence.tokens) else _NO_ROWS
        return Feed(sequence, start, sequence.tokens[start:end], _NO_ROWS, pooled)

    def plain_lengths(self, sequence: Sequence) -> range:
        return _NO_ROWS


class WholeInputs(CausalInputs):
    """Attention or the pooling reads every row, so an input runs in one step, and shares no page."""

    def __init__(self, mode: PoolingMode) -> None:
        self._mode = mode

    def rows_to_feed(self, sequence: Sequence, budget: int) -> int:
        return len(sequence.tokens)

    def cacheable_tokens(self, sequence: Sequence) -> int:
        return 0

    def feed(self, sequence: Sequence, rows: int, first_draw: int) -> Feed:
        sequence.computed = rows
        row = rows - 1 if self._mode is PoolingMode.LAST else min(sequence.request.skipped_tokens, rows - 1)
        return Feed(sequence, 0, sequence.tokens, _NO_ROWS, range(row, row + 1))

    def final_tokens(self, feed: Feed) -> int:
        return 0


def choose_feeding(mode: PoolingMode, feeds_whole_sequences: bool) -> CausalInputs:
    return CausalInputs() if mode is PoolingMode.LAST and not feeds_whole_sequences else WholeInputs(mode)


class PoolingEngine(Engine):
    """It reads each step's vectors at once, so no step is ever in flight."""

    def __init__(self, runner: PoolingRunner, planner: Planner, feeding: CausalInputs) -> None:
        super().__init__(runner, planner, feeding)
        self._read_vectors = runner.logits

    def _room(self) -> Room:
        """An input holds its pages only while it runs, so the steps limit the room, and not the cache."""
        planner = self.planner
        rows = sum([len(each.tokens) for each in planner.sequences])
        return Room(
            STEPS_OF_ROOM * planner.slots - len(planner.sequences),
            STEPS_OF_ROOM * planner.max_step_tokens - rows,
        )

    def _launch(self, batch: Batch) -> None:
        began, step = time.monotonic(), self.planner.step(batch)
        if any(feed.sequence.request.second_text_tokens for feed in batch.feeds):
            step = replace(step, token_types=_token_types(batch))
        self._runner.forward(step)
        vectors = np.asarray(self._read_vectors(), "<f4")
        self.steps += 1
        self.rates.record_prefill(time.monotonic() - began, batch.rows)
        ended = [feed.sequence for feed in batch.feeds if feed.drawn]
        are_finite = np.isfinite(vectors).all(axis=1).tolist()
        for sequence, vector, is_finite in zip(ended, vectors, are_finite, strict=True):
            key, index = sequence.request.key, sequence.completion
            if is_finite:
                self._emit(sequence, Output(key, index, 0, finish=Finish.STOP, vector=vector.tobytes()))
            else:
                cause = f"the model's result for input {index} is not a finite number"
                self._fail(sequence, RequestError(Code.INTERNAL, cause, reason="NOT_FINITE"))


def _token_types(batch: Batch) -> Ints:
    types, first_row = np.zeros(batch.rows, np.int32), 0
    for sequence, start, tokens, _, _ in batch.feeds:
        second_text = max(0, len(sequence.tokens) - sequence.request.second_text_tokens - start)
        types[first_row + second_text : first_row + len(tokens)] = 1
        first_row += len(tokens)
    return types
