"""Runs steps without waiting for them: small ones by replaying a recording, and large ones call by call."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from shoal.checkpoint.tensors import Tensor
from shoal.worker.engine.step import NO_ADAPTER, Draw, Drawn, Ints, Sampling, Scoring, Step
from shoal.worker.kernels.adapters import AdapterUpdates, StackUpdates
from shoal.worker.kernels.backend import ForwardPass
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton import layout, rowwise
from shoal.worker.kernels.triton.adapters.plan import group_rows, most_tiles
from shoal.worker.kernels.triton.attention.plan import AttentionTiles
from shoal.worker.kernels.triton.devices import KernelDevice
from shoal.worker.kernels.triton.layout import PlanShape, RowGroups, StepShape
from shoal.worker.kernels.triton.operations import KernelState, TritonOperations
from shoal.worker.kernels.triton.products.tiles import STEP_SIZES
from shoal.worker.kernels.triton.recordings import Recording, choose_recording, list_recordings
from shoal.worker.kernels.triton.sampling import sampler

TorchModel = ForwardPass[Linear, torch.Tensor]


class TritonExecutor:
    """Holds no reference to itself, so dropping it frees the weights, the cache and the graphs at once."""

    def __init__(self, device: KernelDevice, model: TorchModel, state: KernelState, most_rows: int) -> None:
        self._device, self._model, self._state = device, model, state
        self.replayed_steps = self.launched_steps = 0  # Each step counts as one or the other.
        self._planners = state.attention.planners
        self._slot_count = state.adapters.count if state.adapters else 0
        has_wide_tiles = any(each.most_wide_tiles(most_rows) for each in self._planners)
        recordings = list_recordings(most_rows, has_wide_tiles, self._slot_count > 0)
        self._shapes = [self._padded_shape(each) for each in recordings]
        self._recordings = recordings if state.options.graphs else []
        # A CUDA graph reads and writes fixed addresses, so all graphs share one input and one output.
        words = max(len(layout.blank(shape)) for shape in self._shapes)
        self._graph_input = graph_input = torch.zeros(words, dtype=torch.int32, device=device.place)
        logit_rows = max((each.logit_rows for each in self._recordings), default=1)
        self._graph_output = graph_output = graph_input.new_zeros(
            logit_rows, state.spec.output_size, dtype=state.cache.compute_dtype
        )
        self._logits, self._drawn = self._graph_output[:0], self._graph_input[:0]
        device.warm(partial(self._warm_up, most_rows))
        device.warm(partial(state.tiles.settle, most_rows, state.tick))
        if self._slot_count:
            device.warm(partial(self._warm_up_adapters, most_rows))

        def run_padded(shape: StepShape) -> None:
            graph_output[: shape.logit_rows].copy_(model.forward(TritonOperations(state, graph_input, shape)))

        # Graphs are recorded on an input of zeros, which in any shape is a step with no work items and no
        # runs. That step writes only slot 0 of the KV cache.
        works = [partial(run_padded, shape) for shape in self._shapes]
        self._replays = device.record(works[::-1])[::-1] if state.options.graphs else []

    @np.errstate(all="ignore")  # The interpreter computes with numpy, on padding too.
    def forward(self, step: Step) -> None:
        rows, logit_rows = len(step.tokens), len(step.logit_rows)
        self._logits = self._graph_output[
            :0
        ]  # This frees the last step's logits, before anything is allocated.
        table_starts = self._state.page_tables.update(step.page_tables)
        tiles = [planner.cut(step, table_starts) for planner in self._planners]
        used_slots = self._count_used_slots(step)
        needed = Recording(rows, logit_rows, any(len(each.wide) for each in tiles), used_slots > 0)
        number = choose_recording(self._recordings, needed)
        shape = self._exact_shape(step, tiles, used_slots) if number is None else self._shapes[number]
        plans = [planner.plan(each) for planner, each in zip(self._planners, tiles, strict=True)]
        packed = layout.pack(step, plans, shape, self._group_rows(step, shape) if used_slots else ())
        words = self._graph_input.new_empty(len(packed)) if number is None else self._graph_input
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
            self._logits = self._graph_output[:logit_rows]
            self.replayed_steps += 1
        self._state.tick()

    @np.errstate(all="ignore")
    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        if len(draws) != len(self._logits):
            raise ValueError(f"{len(draws)} draws for {len(self._logits)} rows of logits")
        # Even with no draws, `wait` waits for the step, so the host is never more than one step ahead.
        self._drawn, wait = sampler.sample(self._device, self._logits, draws, self._state.tick)
        return wait

    def replace_drawn(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Changes what the next step's negative tokens stand for: the last draws' tokens, on the device."""
        self._drawn = change(self._drawn)

    def logits(self) -> Tensor:
        return self._logits.to("cpu", torch.float32, copy=True).numpy()

    def load_adapter(self, slot: int, updates: AdapterUpdates, stacked: StackUpdates = ()) -> None:
        self._require_slot(slot)
        assert self._state.adapters
        assert self._state.stacks
        self._state.adapters.load(slot, updates)
        self._state.stacks.load(slot, stacked)
        self._state.tick()

    def _require_slot(self, slot: int) -> None:
        """Kernels do not check a slot's number, and would read or write whatever lies beside the slots."""
        if not 0 <= slot < self._slot_count:
            raise ValueError(f"there is no adapter slot {slot} among {self._slot_count}")

    def _count_used_slots(self, step: Step) -> int:
        slots = set(step.adapter_slots.tolist()) - {NO_ADAPTER}
        for slot in slots:
            self._require_slot(slot)
        return len(slots)

    def _group_rows(self, step: Step, shape: StepShape) -> list[RowGroups[Ints]]:
        row_slots, tiling = step.adapter_slots.repeat(np.diff(step.starts)), self._state.low_rank_tiling
        return [
            group_rows(row_slots, tiling(shape.rows)),
            group_rows(row_slots[step.logit_rows], tiling(shape.logit_rows)),
        ]

    def _run(self, words: torch.Tensor, shape: StepShape) -> torch.Tensor:
        return self._model.forward(TritonOperations(self._state, words, shape))

    def _padded_shape(self, recording: Recording) -> StepShape:
        rows, logit_rows, has_wide_tiles, has_adapters = recording
        plans = [
            each.shape(rows, rows, each.most_wide_tiles(rows) * has_wide_tiles) for each in self._planners
        ]
        runs = rows if self._state.spec.recurrent else 0
        return self._step_shape(rows, logit_rows, runs, plans, self._slot_count * has_adapters)

    def _exact_shape(self, step: Step, tiles: Sequence[AttentionTiles], used_slots: int) -> StepShape:
        rows = len(step.tokens)
        plans = [
            planner.shape(rows, len(each.narrow), len(each.wide))
            for planner, each in zip(self._planners, tiles, strict=True)
        ]
        return self._step_shape(
            rows, max(1, len(step.logit_rows)), len(step.state_sources), plans, used_slots
        )

    def _step_shape(
        self, rows: int, logit_rows: int, runs: int, plans: list[PlanShape], slots: int
    ) -> StepShape:
        """For a step that uses no more than so many `slots`."""
        spec, tiling = self._state.spec, self._state.low_rank_tiling
        return StepShape(
            len(plans),
            rows,
            logit_rows,
            runs,
            tuple(plans),
            has_token_types=spec.token_types > 0,
            has_pooled_ends=spec.pooling is not None and spec.pooling.mode.reads_every_row,
            adapter_tiles=most_tiles(rows, slots, tiling(rows)) if slots else 0,
            logit_adapter_tiles=most_tiles(logit_rows, slots, tiling(logit_rows)) if slots else 0,
        )

    def _warm_up(self, most_rows: int) -> None:
        """Launches the kernels that no recording will, and the largest step that may come."""
        largest = self._padded_shape(Recording(most_rows, most_rows, True))
        # Products choose their kernels by the number of rows.
        for shape in [largest] if self._recordings else [largest, *self._shapes[::-1]]:
            words = self._run_blank(shape)
        if self._state.spec.pooling:  # Such a model never samples.
            return
        draw = Draw(Sampling(), scoring=Scoring(), banned=(0,))
        drawn, _ = sampler.sample(self._device, self._graph_output[:1], [draw], self._state.tick)
        rowwise.fill_drawn(words[:1], drawn)

    def _warm_up_adapters(self, most_rows: int) -> None:
        """Comes after tuning: a product that takes updates is compiled for the tiles of each size of step."""
        for rows in sorted({min(size, most_rows) for size in STEP_SIZES}, reverse=True):
            self._run_blank(self._padded_shape(Recording(rows, rows, True, has_adapters=True)))

    def _run_blank(self, shape: StepShape) -> torch.Tensor:
        """Runs a step that is all padding, and gives its words."""
        words = self._graph_input.new_empty(len(blank := layout.blank(shape)))
        self._device.upload(blank, words)
        self._run(words, shape)
        return words
