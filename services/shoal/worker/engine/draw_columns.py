"""Draws as a numpy array, so that a back end can pack hundreds of them without a loop in Python."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from shoal.worker.engine.step import Draw, Sampling, Scoring

# All of a draw except its edits to the logits, which are its bias, penalties, bans and mask.
DRAW_COLUMNS = np.dtype(
    [
        *((name, "<i8") for name in ("seed", "completion")),
        *((name, "<i4") for name in ("position", "block_pass", "given", "top_k", "top")),
        *((name, "<i4") for name in ("as_sampled", "wants_confidence")),
        *((name, "<f8") for name in ("temperature", "top_p", "min_p")),
    ]
)
NO_SCORE = -1  # in the column `top`

DrawColumns = NDArray[np.void]


def draw_row(draw: Draw) -> tuple[float, ...]:
    sampling = draw.sampling
    return (
        *(sampling.seed, draw.completion, draw.position, draw.block_pass, draw.given, sampling.top_k),
        *(draw.scoring or (NO_SCORE, False)),
        *(draw.wants_confidence, sampling.temperature, sampling.top_p, sampling.min_p),
    )


def _as_draw(row: tuple[Any, ...]) -> Draw:
    seed, completion, position, block_pass, given, top_k, top, as_sampled, confident, temperature, *cuts = row
    sampling = Sampling(temperature, top_k, *cuts, seed=seed)  # type: ignore[misc]
    scoring = None if top == NO_SCORE else Scoring(top, bool(as_sampled))
    return Draw(
        sampling,
        completion,
        position,
        scoring,
        given,
        block_pass=block_pass,
        wants_confidence=bool(confident),
    )


class Draws(Sequence[Draw]):
    """Any draws, followed by unedited ones that are columns already. It reads as a list of them all."""

    def __init__(self, listed: Sequence[Draw], unedited: DrawColumns | None = None) -> None:
        self.listed, self._unedited = listed, np.zeros(0, DRAW_COLUMNS) if unedited is None else unedited

    def columns(self) -> DrawColumns:
        columns = np.empty(len(self), DRAW_COLUMNS)
        columns[: len(self.listed)] = list(map(draw_row, self.listed))
        columns[len(self.listed) :] = self._unedited
        return columns

    def __len__(self) -> int:
        return len(self.listed) + len(self._unedited)

    def __iter__(self) -> Iterator[Draw]:
        yield from self.listed
        yield from map(_as_draw, self._unedited.tolist())

    @overload
    def __getitem__(self, at: int) -> Draw: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[Draw]: ...
    def __getitem__(self, at: int | slice) -> Draw | Sequence[Draw]:
        return list(self)[at]
