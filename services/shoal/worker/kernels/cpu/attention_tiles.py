"""The tiles of attention's two products, which read K and V in the cache's own type and widen them exactly.

Memory stays busy through both: scoring a page prefetches its values, and mixing prefetches the next keys.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from shoal.common.page_hashes import PAGE_SIZE
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.cpu.cache_blocks import emit_scale_address, emit_vector_address, emit_widened
from shoal.worker.kernels.cpu.native.host import LANES, TILE_PANELS, TILE_ROWS
from shoal.worker.kernels.cpu.native.jit import call
from shoal.worker.kernels.cpu.native.vectors import CACHE_LINE, I64, emit_load, emit_prefetch, emit_splat
from shoal.worker.kernels.cpu.tiles import Tile, emit_tiles

# The most panels in a tile, by its rows. A lone row needs four, or each multiply-add would wait for the last.
MOST_PANELS = (0, 4, *TILE_PANELS[2:])
_SHAPES = [(rows, panels) for rows in range(1, TILE_ROWS + 1) for panels in range(1, MOST_PANELS[rows] + 1)]


class HeadPages(NamedTuple):
    """Where one KV head's blocks are, for a run of a sequence's pages."""

    keys: ir.Value  # the head's block of K in page 0
    pages: ir.Value
    page_bytes: ir.Value
    values_offset: ir.Value  # from a block of K to its block of V

    def emit_keys(self, builder: ir.IRBuilder, index: ir.Value) -> ir.Value:
        """The block of K in the run's page of that index."""
        page = builder.sext(builder.load(builder.gep(self.pages, [index])), I64)
        return builder.gep(self.keys, [builder.mul(page, self.page_bytes)])


def emit_key_tile(
    builder: ir.IRBuilder, cache_type: CacheType, tile: Tile, head: HeadPages, head_size: ir.Value
) -> None:
    """Queries times keys, where a panel is a page."""

    def sweep(_rows: int, panels: int) -> Iterator[tuple[ir.Value, Iterable[ir.Value]]]:
        blocks = [head.emit_keys(builder, I64(panel)) for panel in range(panels)]
        scales = [None] * panels
        if cache_type.has_scales:
            scales = [emit_load(builder, block) for block in blocks]
            for block in blocks:
                emit_prefetch(builder, builder.gep(block, [head.values_offset]))  # the values' scales
        with cgutils.for_range(builder, head_size) as dimension:
            vectors = [emit_vector_address(builder, cache_type, block, dimension.index) for block in blocks]
            for vector in vectors:
                emit_prefetch(builder, builder.gep(vector, [head.values_offset]))
            pairs = zip(vectors, scales, strict=True)
            yield dimension.index, (emit_widened(builder, cache_type, *pair) for pair in pairs)

    emit_tiles(builder, tile, _SHAPES, sweep, resumes=False)


def emit_value_tile(
    builder: ir.IRBuilder,
    cache_type: CacheType,
    tile: Tile,
    head: HeadPages,
    first_panel: ir.Value,
    first: ir.Value,
    end: ir.Value,
    ahead_keys: ir.Value,
    ahead_pages: ir.Value,
    ahead_last_index: ir.Value,
    ahead_page_bytes: ir.Value,
) -> None:
    """Adds weights times the values from `first` to `end`, where a panel is LANES of a head's dimensions."""
    ahead = head._replace(keys=ahead_keys, pages=ahead_pages, page_bytes=ahead_page_bytes)
    size = I64(PAGE_SIZE)
    first_vector, vector_bytes = builder.mul(first_panel, size), LANES * cache_type.itemsize
    first_page, end_page = builder.udiv(first, size), builder.udiv(builder.add(end, I64(PAGE_SIZE - 1)), size)

    def sweep(_rows: int, panels: int) -> Iterator[tuple[ir.Value, Iterable[ir.Value]]]:
        with cgutils.for_range(builder, end_page, start=first_page) as page:
            block = builder.gep(head.emit_keys(builder, page.index), [head.values_offset])
            coming = ahead.emit_keys(
                builder, call(builder, "llvm.smin.i64", I64, page.index, ahead_last_index)
            )
            if cache_type.has_scales:
                emit_prefetch(builder, coming)  # the keys' scales
            here, later = (
                emit_vector_address(builder, cache_type, at, first_vector) for at in (block, coming)
            )
            base = builder.mul(page.index, size)
            low = call(builder, "llvm.smax.i64", I64, builder.sub(first, base), I64(0))
            high = call(builder, "llvm.smin.i64", I64, builder.sub(end, base), size)
            with cgutils.for_range(builder, high, start=low) as slot:
                # Each turn prefetches as many bytes as it reads.
                share = builder.gep(later, [builder.mul(slot.index, I64(panels * vector_bytes))])
                for line in range(0, panels * vector_bytes, CACHE_LINE):
                    emit_prefetch(builder, builder.gep(share, [I64(line)]))
                scale = None
                if cache_type.has_scales:
                    scale = emit_splat(builder, builder.load(emit_scale_address(builder, block, slot.index)))
                own = builder.gep(here, [builder.mul(slot.index, I64(vector_bytes))])
                vectors = [builder.gep(own, [I64(at * PAGE_SIZE * vector_bytes)]) for at in range(panels)]
                widened = (emit_widened(builder, cache_type, vector, scale) for vector in vectors)
                yield builder.add(base, slot.index), widened

    emit_tiles(builder, tile, _SHAPES, sweep, resumes=True)
