"""The shapes of step that are recorded as graphs. A step is padded to the smallest one that holds it."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

# Steps of decoding and guesses are the most frequent, so they get little padding. Their recordings launch
# nothing for wide tiles.
_DECODING_ROWS = (1, 2, 4, *range(8, 64, 8), *range(64, 513, 16))
# A step with a prompt takes far longer, and the products round its rows up to whole tiles anyway. Beyond the
# last of these, a step takes so long that launching it costs nothing.
_MIXED_ROWS = (*range(64, 1024, 64), *range(1024, 1537, 128))
# A large step is usually prompts beside a full batch. Up to _MOST_LOGITS rows, a second recording has logits
# for every row, as guesses and diffusion blocks need.
_USUAL_LOGITS, _MOST_LOGITS = 576, 1024


class Recording(NamedTuple):
    rows: int
    logit_rows: int
    has_wide_tiles: bool
    has_adapters: bool = False


def list_recordings(most_rows: int, has_wide_tiles: bool = True, has_slots: bool = False) -> list[Recording]:
    """Smallest first. `has_wide_tiles` is whether the model's attention has any.

    With slots for adapters, each size is recorded twice. So a step without adapters launches none of their
    kernels, and a step with some is padded just as it would be without them.
    """
    recordings = {Recording(rows, rows, False) for rows in _as_far_as(_DECODING_ROWS, most_rows)}
    for rows in _as_far_as(_MIXED_ROWS, most_rows):
        recordings.add(Recording(rows, min(rows, _USUAL_LOGITS), has_wide_tiles))
        if rows <= _MOST_LOGITS:
            recordings.add(Recording(rows, rows, has_wide_tiles))
    if has_slots:
        recordings |= {each._replace(has_adapters=True) for each in recordings}
    return sorted(recordings)


def choose_recording(recordings: Sequence[Recording], needed: Recording) -> int | None:
    """The number of the first that has all that is needed."""
    for number in range(bisect_left(recordings, (needed.rows,)), len(recordings)):
        each = recordings[number]
        has_room = each.logit_rows >= needed.logit_rows and each.has_wide_tiles >= needed.has_wide_tiles
        if has_room and each.has_adapters == needed.has_adapters:
            return number
    return None


def _as_far_as(sizes: Sequence[int], most_rows: int) -> list[int]:
    return [min(rows, most_rows) for rows in sizes[: bisect_left(sizes, most_rows) + 1]]
