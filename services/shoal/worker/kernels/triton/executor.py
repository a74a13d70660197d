"""Runs steps without waiting for them: small ones by replaying a recording, and large ones call by call."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from shoal.checkpoint.tensors import Tensor
from shoal.worker.engine.step import Draw, Drawn, Sampling, Scoring, Step
from shoal.worker.kernels.interface import Model
from shoal.worker.kernels.reference.layers import Linear
from shoal.worker.kernels.triton import layout, rowwise, sampler
from shoal.worker.kernels.triton.devices import Device
from shoal.worker.kernels.triton.layers import Equipment, TritonKernels
from shoal.worker.kernels.triton.layout import Shape

# The row counts that are recorded. Beyond the last, a step takes so long that launching it costs nothing.
PADDED_ROWS = (1, 2, 4, *range(8, 64, 8), *range(64, 512, 16), *range(512, 1025, 64))
# A larger step is usually prompts beside a full batch, so it has a second recording with fewer logits.
_USUAL_LOGITS = 512
# A recording has only narrow tiles. They do for a run of this many rows, and for longer runs that have few
# pairs of a row and a key.
_SHORT_RUN = 64
_FEW_PAIRS = 1 << 18
_INBOX_WORDS = 1 << 22

Decoder = Model[Linear, torch.Tensor]


class TritonExecutor:
    """Holds no reference to itself, so dropping it frees the weights, the cache and the graphs at once."""

    def __init__(self, device: Device, model: Decoder, equipment: Equipment, most_rows: int) -> None:
        self._device, self._equipment = device, equipment
        self._run = run = partial(_run, model, equipment)
        self._short_run = max(_SHORT_RUN, 2 * equipment.config.block_size)
        sizes = PADDED_ROWS[: bisect_left(PADDED_ROWS, most_rows) + 1]
        splits = partial(equipment.attention.splits, programs=device.programs)
        self._shapes = [
            Shape(rows, logit_rows, rows, 0, splits(rows))
            for rows in sizes
            for logit_rows in sorted({min(rows, _USUAL_LOGITS), rows})
        ]
        # A recording reads and writes fixed addresses: these two.
        self._inbox = torch.zeros(_INBOX_WORDS, dtype=torch.int32, device=device.place)
        self._outbox = equipment.caches[0].new_zeros(sizes[-1], equipment.config.vocab_size)
        self._logits, self._drawn = self._outbox[:0], self._inbox[:0]
        device.warm(partial(self._rehearse, most_rows))
        # They first run on an inbox of zeros, which in any shape is a step with no tiles that writes slot 0.
        works = [partial(_run_padded, run, self._inbox, self._outbox, shape) for shape in self._shapes]
        self._replays = device.record(works[::-1])[::-1]

    @np.errstate(all="ignore")  # The interpreter computes with numpy, on padding too.
    def forward(self, step: Step) -> None:
        attention, block_size = self._equipment.attention, self._equipment.config.block_size
        rows, runs = len(step.tokens), np.diff(step.starts)
        is_long, number = runs > self._short_run, bisect_left(self._shapes, (rows,))
        if number < len(self._shapes) and self._shapes[number].logit_rows < len(step.logit_rows):
            number += 1
        pairs = np.dot(runs * is_long, step.positions[step.starts[1:] - 1].astype(np.int64))
        replays = (
            number < len(self._shapes) and pairs < _FEW_PAIRS and step.page_table.size < _INBOX_WORDS // 2
        )
        is_wide = is_long & (not replays)
        narrow = layout.cut_tiles(step, ~is_wide, attention.narrow.rows, block_size)
        wide = layout.cut_tiles(step, is_wide, attention.wide.rows, block_size)
        exact = Shape(rows, max(1, len(step.logit_rows)), len(narrow), len(wide))
        shape = self._shapes[number] if replays else exact
        packed = layout.pack(step, narrow, wide, shape)
        words = self._inbox if replays else self._inbox.new_empty(len(packed))
        self._device.upload(packed, words)
        if (lowest := int(step.tokens.min())) < 0:
            if -lowest > len(self._drawn):
                raise ValueError(f"token {lowest} names a draw that the last step did not make")
            rowwise.fill_drawn(words[:rows], self._drawn)
        self._logits = self._outbox[:0]  # The last step's make room for these.
        if replays:
            self._replays[number]()
        self._logits = (self._outbox if replays else self._run(words, shape))[: len(step.logit_rows)]
        self._equipment.tick()

    @np.errstate(all="ignore")
    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        if len(draws) != len(self._logits):
            raise ValueError(f"{len(draws)} draws for {len(self._logits)} rows of logits")
        # Even with no draws this waits for the step, so the host is never more than one step ahead.
        self._drawn, wait = sampler.sample(self._device, self._logits, draws, self._equipment.tick)
        return wait

    def logits(self) -> Tensor:
        return self._logits.to("cpu", torch.float32, copy=True).numpy()

    def _rehearse(self, rows: int) -> None:
        """Launches the kernels that no recording has, on the largest step that may come."""
        shape = Shape(rows, rows, 1, 1)
        words = self._inbox.new_empty(len(blank := layout.blank(shape)))
        self._device.upload(blank, words)
        self._run(words, shape)
        draw = Draw(Sampling(), scoring=Scoring(), banned=(0,))
        drawn, _ = sampler.sample(self._device, self._outbox[:1], [draw], self._equipment.tick)
        rowwise.fill_drawn(words[:rows], drawn)


def _run(model: Decoder, equipment: Equipment, words: torch.Tensor, shape: Shape) -> torch.Tensor:
    return model.forward(TritonKernels(equipment, words, shape))


def _run_padded(
    run: Callable[[torch.Tensor, Shape], torch.Tensor],
    inbox: torch.Tensor,
    outbox: torch.Tensor,
    shape: Shape,
) -> None:
    outbox[: shape.logit_rows].copy_(run(inbox, shape))
