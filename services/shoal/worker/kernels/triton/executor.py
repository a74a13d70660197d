"""Runs steps without waiting for them: small ones by replaying a recording, and large ones call by call."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from shoal.checkpoint.tensors import Tensor
from shoal.worker.engine.step import Draw, Drawn, Sampling, Scoring, Step
from shoal.worker.kernels.backend import ForwardPass
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton import layout, rowwise, sampler
from shoal.worker.kernels.triton.attention_plan import Tiles
from shoal.worker.kernels.triton.devices import KernelDevice
from shoal.worker.kernels.triton.layout import StepShape
from shoal.worker.kernels.triton.operations import KernelState, TritonOperations
from shoal.worker.kernels.triton.recordings import Recording, choose_recording, list_recordings

TorchModel = ForwardPass[Linear, torch.Tensor]


class TritonExecutor:
    """Holds no reference to itself, so dropping it frees the weights, the cache and the graphs at once."""

    def __init__(self, device: KernelDevice, model: TorchModel, state: KernelState, most_rows: int) -> None:
        self._device, self._model, self._state = device, model, state
        self.replayed_steps = self.launched_steps = 0  # Each step counts as one or the other.
        self._planners = state.attention.planners
        has_wide_tiles = any(each.most_wide_tiles(most_rows) for each in self._planners)
        recordings = list_recordings(most_rows, has_wide_tiles)
        self._shapes = [self._padded_shape(each) for each in recordings]
        self._recordings = recordings if state.options.graphs else []
        # A recording reads and writes fixed addresses: these two.
        words = max(len(layout.blank(shape)) for shape in self._shapes)
        self._inbox = inbox = torch.zeros(words, dtype=torch.int32, device=device.place)
        logit_rows = max((each.logit_rows for each in self._recordings), default=1)
        self._outbox = outbox = inbox.new_zeros(
            logit_rows, state.spec.vocab_size, dtype=state.cache.compute_dtype
        )
        self._logits, self._drawn = self._outbox[:0], self._inbox[:0]
        device.warm(partial(self._warm_up, most_rows))
        device.warm(partial(state.tiles.settle, most_rows, state.tick))

        def run_padded(shape: StepShape) -> None:
            outbox[: shape.logit_rows].copy_(model.forward(TritonOperations(state, inbox, shape)))

        # Recording runs on an inbox of zeros, which in any shape is a step with no work items and no runs.
        # It writes only slot 0 of the KV cache.
        works = [partial(run_padded, shape) for shape in self._shapes]
        self._replays = device.record(works[::-1])[::-1] if state.options.graphs else []

    @np.errstate(all="ignore")  # The interpreter computes with numpy, on padding too.
    def forward(self, step: Step) -> None:
        rows, logit_rows = len(step.tokens), len(step.logit_rows)
        self._logits = self._outbox[:0]  # This frees the last step's logits, before anything is allocated.
        table_starts = self._state.page_tables.update(step.page_tables)
        tiles = [planner.cut(step, table_starts) for planner in self._planners]
        needed = Recording(rows, logit_rows, any(len(each.wide) for each in tiles))
        number = choose_recording(self._recordings, needed)
        shape = self._exact_shape(step, tiles) if number is None else self._shapes[number]
        plans = [planner.plan(each) for planner, each in zip(self._planners, tiles, strict=True)]
        packed = layout.pack(step, plans, shape)
        words = self._inbox.new_empty(len(packed)) if number is None else self._inbox
        self._device.upload(packed, words)
        if (lowest := int(step.tokens.min())) < 0:
            if -lowest > len(self._drawn):
                raise ValueError(f"token {lowest} names a draw that the last step did not make")
            rowwise.fill_drawn(words[:rows], self._drawn)
        if number is None:
            self._logits = self._run(words, shape)[:logit_rows]
            self.launched_steps += 1
        else:
            self._replays[number]()
            self._logits = self._outbox[:logit_rows]
            self.replayed_steps += 1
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

    def _padded_shape(self, recording: Recording) -> StepShape:
        rows, logit_rows, has_wide_tiles = recording
        plans = [
            each.shape(rows, rows, each.most_wide_tiles(rows) * has_wide_tiles) for each in self._planners
        ]
        return StepShape(
            len(plans), rows, logit_rows, rows if self._state.spec.recurrent else 0, tuple(plans)
        )

    def _exact_shape(self, step: Step, tiles: Sequence[Tiles]) -> StepShape:
        rows = len(step.tokens)
        plans = [
            planner.shape(rows, len(each.narrow), len(each.wide))
            for planner, each in zip(self._planners, tiles, strict=True)
        ]
        return StepShape(
            len(plans), rows, max(1, len(step.logit_rows)), len(step.state_sources), tuple(plans)
        )

    def _warm_up(self, most_rows: int) -> None:
        """Launches the kernels that no recording will, and the largest step that may come."""
        largest = self._padded_shape(Recording(most_rows, most_rows, True))
        # Products choose their kernels by the number of rows.
        for shape in [largest] if self._recordings else [largest, *self._shapes[::-1]]:
            words = self._inbox.new_empty(len(blank := layout.blank(shape)))
            self._device.upload(blank, words)
            self._run(words, shape)
        draw = Draw(Sampling(), scoring=Scoring(), banned=(0,))
        drawn, _ = sampler.sample(self._device, self._outbox[:1], [draw], self._state.tick)
        rowwise.fill_drawn(words[:1], drawn)
