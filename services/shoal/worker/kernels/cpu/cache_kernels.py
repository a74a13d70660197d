"""The machine code that depends on the KV cache's type. A worker compiles it only for its own type."""

from functools import cache, partial

from llvmlite import ir

from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.cpu.attention_tiles import HeadPages, emit_key_tile, emit_value_tile
from shoal.worker.kernels.cpu.cache_blocks import emit_keys_to_values, emit_store_key, emit_store_value
from shoal.worker.kernels.cpu.native.modules import NativeModule, define_function
from shoal.worker.kernels.cpu.native.structs import Address, Struct
from shoal.worker.kernels.cpu.native.vectors import F32, I32, I64
from shoal.worker.kernels.cpu.tiles import Tile

_BYTES, _FLOATS, _INTS = ir.IntType(8).as_pointer(), F32.as_pointer(), I32.as_pointer()
_TILE, _HEAD_PAGES = (_FLOATS, I64, _FLOATS, I64, I64, I64), (_BYTES, _INTS, I64, I64)


class CacheKernels(Struct):
    """For `call_native`. Each takes the arguments of the function that emits it, with tuples spread out."""

    key_tile: Address
    value_tile: Address
    store_key: Address
    store_value: Address
    keys_to_values: Address


@cache
def cache_kernels(cache_type: CacheType) -> CacheKernels:
    code = NativeModule(f"{cache_type.label} KV cache", partial(_emit_kernels, cache_type))
    return CacheKernels(**{name: code.address(name) for name in CacheKernels.numba_type.members})


def _emit_kernels(cache_type: CacheType, module: ir.Module) -> None:
    for name, emit, more in (
        ("key_tile", emit_key_tile, [I64]),
        ("value_tile", emit_value_tile, [I64, I64, I64, _BYTES, _INTS, I64, I64]),
    ):
        with define_function(module, name, *_TILE, *_HEAD_PAGES, *more) as builder:
            arguments = iter(builder.function.args)
            tile = Tile(*(next(arguments) for _ in _TILE))
            head = HeadPages(*(next(arguments) for _ in _HEAD_PAGES))
            emit(builder, cache_type, tile, head, *arguments)
    for name, emit_store in (("store_key", emit_store_key), ("store_value", emit_store_value)):
        with define_function(module, name, _BYTES, I64, _FLOATS, I64) as builder:
            emit_store(builder, cache_type, *builder.function.args)
    with define_function(module, "keys_to_values", _BYTES, _BYTES, I64) as builder:
        emit_keys_to_values(builder, cache_type, *builder.function.args)
