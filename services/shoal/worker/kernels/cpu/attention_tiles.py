"""The tiles of attention's two products, which read K and V in the cache's own type and widen them exactly.

Memory stays busy through both: scoring a page prefetches its values, and mixing prefetches the next keys.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba import types
from numba.core import cgutils

from shoal.common.page_hashes import PAGE_SIZE
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.cpu.cache_blocks import (
    BYTE_POINTER,
    each_cache_type,
    emit_scale_address,
    emit_vector_address,
    emit_widened,
)
from shoal.worker.kernels.cpu.native.host import LANES, TILE_PANELS, TILE_ROWS
from shoal.worker.kernels.cpu.native.jit import call, instruction
from shoal.worker.kernels.cpu.native.vectors import (
    CACHE_LINE,
    I64,
    emit_load,
    emit_prefetch,
    emit_splat,
    int_pointer,
)
from shoal.worker.kernels.cpu.tiles import emit_tiles, tile_fields

# The most panels in a tile, by its rows. A lone row needs four, or each multiply-add would wait for the last.
MOST_PANELS = (0, 4, *TILE_PANELS[2:])
_SHAPES = [(rows, panels) for rows in range(1, TILE_ROWS + 1) for panels in range(1, MOST_PANELS[rows] + 1)]

_layout = types.UniTuple(types.int64, 3)  # the cache's type, and the bytes of a page and of a block
_pages_ahead = types.Tuple([types.int64, int_pointer, types.int64])  # keys, pages, the last page's index


@instruction(types.void, tile_fields, _layout, types.int64, int_pointer, types.int64)
def key_tile(
    builder: ir.IRBuilder,
    tile: ir.Value,
    layout: ir.Value,
    keys: ir.Value,
    pages: ir.Value,
    head_size: ir.Value,
) -> None:
    """Queries times keys, where a panel is a page. `keys` is the head's block of K in page 0."""
    cache_type, page_bytes, block_bytes = cgutils.unpack_tuple(builder, layout)

    def sweep(_rows: int, panels: int) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
        blocks = [_block(builder, keys, pages, I64(panel), page_bytes) for panel in range(panels)]
        for block in blocks:
            emit_prefetch(
                builder, builder.gep(block, [block_bytes])
            )  # In int8, these are the values' scales.
        for each in each_cache_type(builder, cache_type):
            scales = [emit_load(builder, block) if each == CacheType.INT8 else None for block in blocks]
            with cgutils.for_range(builder, head_size) as dimension:
                vectors = [emit_vector_address(builder, each, block, dimension.index) for block in blocks]
                for vector in vectors:
                    emit_prefetch(builder, builder.gep(vector, [block_bytes]))
                pairs = zip(vectors, scales, strict=True)
                yield dimension.index, [emit_widened(builder, each, *pair) for pair in pairs]

    emit_tiles(builder, tile, _SHAPES, sweep, resumes=False)


@instruction(types.void, tile_fields, _layout, types.int64, int_pointer, *[types.int64] * 3, _pages_ahead)
def value_tile(
    builder: ir.IRBuilder,
    tile: ir.Value,
    layout: ir.Value,
    keys: ir.Value,
    pages: ir.Value,
    first_panel: ir.Value,
    first: ir.Value,
    end: ir.Value,
    ahead: ir.Value,
) -> None:
    """Adds weights times the values from `first` to `end`, where a panel is LANES of a head's dimensions."""
    cache_type, page_bytes, block_bytes = cgutils.unpack_tuple(builder, layout)
    coming_keys, coming_pages, last_coming = cgutils.unpack_tuple(builder, ahead)
    values, size = builder.add(keys, block_bytes), I64(PAGE_SIZE)
    first_vector = builder.mul(first_panel, size)

    def sweep(_rows: int, panels: int) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
        page_end = builder.udiv(builder.add(end, I64(PAGE_SIZE - 1)), size)
        with cgutils.for_range(builder, page_end, start=builder.udiv(first, size)) as page:
            here = _block(builder, values, pages, page.index, page_bytes)
            index = call(builder, "llvm.smin.i64", I64, page.index, last_coming)
            coming = _block(builder, coming_keys, coming_pages, index, page_bytes)
            emit_prefetch(builder, coming)  # In int8, these are the keys' scales.
            base = builder.mul(page.index, size)
            low = call(builder, "llvm.smax.i64", I64, builder.sub(first, base), I64(0))
            high = call(builder, "llvm.smin.i64", I64, builder.sub(end, base), size)
            for each in each_cache_type(builder, cache_type):
                panel, later = (emit_vector_address(builder, each, at, first_vector) for at in (here, coming))
                vector_bytes = LANES * each.itemsize
                with cgutils.for_range(builder, high, start=low) as slot:
                    # Each turn prefetches as many bytes as it reads.
                    share = builder.gep(later, [builder.mul(slot.index, I64(panels * vector_bytes))])
                    for line in range(0, panels * vector_bytes, CACHE_LINE):
                        emit_prefetch(builder, builder.gep(share, [I64(line)]))
                    scale = None
                    if each == CacheType.INT8:
                        scale = emit_splat(
                            builder, builder.load(emit_scale_address(builder, here, slot.index))
                        )
                    own = builder.gep(panel, [builder.mul(slot.index, I64(vector_bytes))])
                    vectors = [builder.gep(own, [I64(at * PAGE_SIZE * vector_bytes)]) for at in range(panels)]
                    widened = [emit_widened(builder, each, vector, scale) for vector in vectors]
                    yield builder.add(base, slot.index), widened

    emit_tiles(builder, tile, _SHAPES, sweep, resumes=True)


def _block(
    builder: ir.IRBuilder, in_page_0: ir.Value, pages: ir.Value, index: ir.Value, page_bytes: ir.Value
) -> ir.Value:
    page = builder.sext(builder.load(builder.gep(pages, [index])), I64)
    return builder.inttoptr(builder.add(in_page_0, builder.mul(page, page_bytes)), BYTE_POINTER)
