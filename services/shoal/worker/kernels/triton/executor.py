"""Runs steps without waiting for them: small ones by replaying a recording, and large ones call by call."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from shoal.checkpoint.tensors import Tensor
from shoal.worker.engine.step import Draw, Drawn, Sampling, Scoring, Step
from shoal.worker.kernels.backend import ForwardPass
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton import layout, rowwise, sampler
from shoal.worker.kernels.triton.devices import KernelDevice
from shoal.worker.kernels.triton.layout import StepShape
from shoal.worker.kernels.triton.operations import KernelState, TritonOperations

# The row counts that are recorded. Beyond the last, a step takes so long that launching it costs nothing.
PADDED_ROWS = (1, 2, 4, *range(8, 64, 8), *range(64, 512, 16), *range(512, 1025, 64))
# A larger step is usually prompts beside a full batch, so it has a second recording with fewer logits.
_USUAL_LOGITS = 512
# A recording has only narrow tiles. Those suffice for a run of this many rows, and for longer runs that
# have few pairs of a row and a key.
_SHORT_RUN = 64
_FEW_PAIRS = 1 << 18

TorchModel = ForwardPass[Linear, torch.Tensor]


class TritonExecutor:
    """Holds no reference to itself, so dropping it frees the weights, the cache and the graphs at once."""

    def __init__(self, device: KernelDevice, model: TorchModel, state: KernelState, most_rows: int) -> None:
        self._device, self._model, self._state = device, model, state
        self._cache_groups = len(state.spec.windows)
        self._short_run = max(_SHORT_RUN, 2 * state.spec.block_size)
        sizes = PADDED_ROWS[: bisect_left(PADDED_ROWS, most_rows) + 1]
        has_state = bool(state.spec.recurrent)
        self._shapes = [
            StepShape(self._cache_groups, rows, logit_rows, rows, 0, rows * has_state, splits_keys=True)
            for rows in sizes
            for logit_rows in sorted({min(rows, _USUAL_LOGITS), rows})
        ]
        # A recording reads and writes fixed addresses: these two.
        self._inbox = inbox = torch.zeros(
            len(layout.blank(self._shapes[-1])), dtype=torch.int32, device=device.place
        )
        self._outbox = outbox = inbox.new_zeros(
            sizes[-1], state.spec.vocab_size, dtype=state.cache.compute_dtype
        )
        self._logits, self._drawn = self._outbox[:0], self._inbox[:0]
        device.warm(partial(self._warm_up, most_rows))

        def run_padded(shape: StepShape) -> None:
            outbox[: shape.logit_rows].copy_(model.forward(TritonOperations(state, inbox, shape)))

        # Recording runs on an inbox of zeros, which in any shape is a step with no tiles and no runs.
        # It writes only slot 0 of the KV cache.
        works = [partial(run_padded, shape) for shape in self._shapes]
        self._replays = device.record(works[::-1])[::-1] if state.options.graphs else works

    @np.errstate(all="ignore")  # The interpreter computes with numpy, on padding too.
    def forward(self, step: Step) -> None:
        attention, block_size = self._state.attention, self._state.spec.block_size
        rows, runs = len(step.tokens), np.diff(step.starts)
        is_long, number = runs > self._short_run, bisect_left(self._shapes, (rows,))
        if number < len(self._shapes) and self._shapes[number].logit_rows < len(step.logit_rows):
            number += 1
        pairs = np.dot(runs * is_long, step.positions[step.starts[1:] - 1].astype(np.int64))
        replays = number < len(self._shapes) and pairs < _FEW_PAIRS
        table_starts = self._state.page_tables.update(step.page_tables)
        is_wide = is_long & (not replays)
        narrow = layout.cut_tiles(step, table_starts, ~is_wide, attention.narrow_rows, block_size)
        wide = layout.cut_tiles(step, table_starts, is_wide, attention.wide_rows, block_size)
        counts = (max(1, len(step.logit_rows)), len(narrow), len(wide), len(step.state_sources))
        exact = StepShape(self._cache_groups, rows, *counts)
        shape = self._shapes[number] if replays else exact
        packed = layout.pack(step, narrow, wide, shape)
        words = self._inbox if replays else self._inbox.new_empty(len(packed))
        self._device.upload(packed, words)
        if (lowest := int(step.tokens.min())) < 0:
            if -lowest > len(self._drawn):
                raise ValueError(f"token {lowest} names a draw that the last step did not make")
            rowwise.fill_drawn(words[:rows], self._drawn)
        self._logits = self._outbox[:0]  # This frees the last step's logits.
        if replays:
            self._replays[number]()
        self._logits = (self._outbox if replays else self._run(words, shape))[: len(step.logit_rows)]
        self._state.tick()

    @np.errstate(all="ignore")
    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        if len(draws) != len(self._logits):
            raise ValueError(f"{len(draws)} draws for {len(self._logits)} rows of logits")
        # Even with no draws this waits for the step, so the host is never more than one step ahead.
        self._drawn, wait = sampler.sample(self._device, self._logits, draws, self._state.tick)
        return wait

    def replace_drawn(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Changes what the next step's negative tokens stand for: the last draws' tokens, on the device."""
        self._drawn = change(self._drawn)

    def logits(self) -> Tensor:
        return self._logits.to("cpu", torch.float32, copy=True).numpy()

    def _run(self, words: torch.Tensor, shape: StepShape) -> torch.Tensor:
        return self._model.forward(TritonOperations(self._state, words, shape))

    def _warm_up(self, rows: int) -> None:
        """Launches the kernels that no recording has, on the largest step that may come."""
        shape = StepShape(self._cache_groups, rows, rows, 1, 1, 1 if self._state.spec.recurrent else 0)
        words = self._inbox.new_empty(len(blank := layout.blank(shape)))
        self._device.upload(blank, words)
        self._run(words, shape)
        draw = Draw(Sampling(), scoring=Scoring(), banned=(0,))
        drawn, _ = sampler.sample(self._device, self._outbox[:1], [draw], self._state.tick)
        rowwise.fill_drawn(words[:rows], drawn)
