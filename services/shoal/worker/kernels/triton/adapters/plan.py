"""Groups a step's rows by their adapter's slot, so that one program can multiply several rows by one adapter.

The rows that have an adapter are listed slot by slot, as `members`. A tile is some neighbours in that list
that share a slot. Rows without an adapter are in no tile, so no kernel of an adapter touches them.

No tiling here was measured on a card. Each fits every card's registers and shared memory.
"""

from typing import NamedTuple

import numpy as np
import torch

from shoal.worker.engine.step import NO_ADAPTER, Ints
from shoal.worker.kernels.triton.layout import ADAPTER_TILE_WORDS, RowGroups

SLOT, FIRST_MEMBER, MEMBERS = TILE_FIELDS = range(ADAPTER_TILE_WORDS)

MOST_SPLITS = 8
_MOST_DECODING_ROWS = 512


class LowRankTiling(NamedTuple):
    rows: int
    ranks: int  # for one program of the shrink
    depth: int  # the inputs of one turn of its loop
    splits: int  # the most programs that share those inputs. A low rank alone would leave the card idle.
    outputs: int  # for one program of the expand


_FOR_DECODING = LowRankTiling(rows=16, ranks=32, depth=256, splits=MOST_SPLITS, outputs=256)
_FOR_PROMPTS = LowRankTiling(rows=64, ranks=64, depth=128, splits=4, outputs=128)
# float32 uses no tensor cores, and so needs many more registers.
_FOR_FLOAT32 = LowRankTiling(rows=16, ranks=32, depth=32, splits=MOST_SPLITS, outputs=128)


def choose_tiling(rows: int, dtype: torch.dtype, deterministic: bool) -> LowRankTiling:
    """To be `deterministic`, every step takes the same tiling, and so runs the very same instructions."""
    if dtype == torch.float32:
        return _FOR_FLOAT32
    return _FOR_DECODING if deterministic or rows <= _MOST_DECODING_ROWS else _FOR_PROMPTS


def most_tiles(rows: int, slots: int, tiling: LowRankTiling) -> int:
    """In any step of so many rows that uses so many slots. Each slot may end in a tile that is not full."""
    used = min(rows, slots)
    return used + (rows - used) // tiling.rows


def group_rows(row_slots: Ints, tiling: LowRankTiling) -> RowGroups[Ints]:
    (members,) = (row_slots != NO_ADAPTER).nonzero()
    members = members[row_slots[members].argsort(kind="stable")]
    slots, places = row_slots[members], np.arange(len(members))
    (firsts,) = ((places - slots.searchsorted(slots)) % tiling.rows == 0).nonzero()
    tiles = np.empty((len(firsts), ADAPTER_TILE_WORDS), np.int32)
    tiles[:, SLOT], tiles[:, FIRST_MEMBER] = slots[firsts], firsts
    tiles[:, MEMBERS] = np.diff(firsts, append=len(members))
    return RowGroups(members.astype(np.int32), tiles, row_slots - NO_ADAPTER)
