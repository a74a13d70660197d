"""Compiles the kernels for one form of weights, with the best dot product that the processor has."""

from functools import cache

from llvmlite import ir

from shoal.worker.kernels.cpu.integer import dots
from shoal.worker.kernels.cpu.integer.amx import emit_amx_tile, may_use_amx
from shoal.worker.kernels.cpu.integer.dots import I8, DotUnit
from shoal.worker.kernels.cpu.integer.form import Form
from shoal.worker.kernels.cpu.integer.records import emit_unpack
from shoal.worker.kernels.cpu.integer.tiles import TILE_POINTERS, IntegerTile, emit_tile, prefetch_parts
from shoal.worker.kernels.cpu.integer.transposition import PACK_POINTERS, PackArguments, emit_pack
from shoal.worker.kernels.cpu.native.host import FEATURES, IS_ZEN
from shoal.worker.kernels.cpu.native.modules import NativeModule, define_function
from shoal.worker.kernels.cpu.native.structs import Address, Struct
from shoal.worker.kernels.cpu.native.vectors import I64


class FormKernels(Struct):
    """What the operations need to know of a form. An address is a function's, or 0 if there is none."""

    pack: Address
    unpack: Address
    tile: Address
    unpacked_tile: Address
    amx_tile: Address
    tile_rows: int
    group_size: int
    record_inputs: int
    prefetch_parts: int  # 0 if the kernels prefetch for themselves, and not the next run
    has_offsets: bool
    unpacked_record_bytes: int
    code_of_zero: int  # in the bytes that the vector tiles multiply, and that `unpack` writes


def dot_units() -> list[DotUnit]:
    """Those that this processor has, the fastest first."""
    has = {
        dots.AMX: may_use_amx(),
        dots.AVX512_VNNI: "avx512vnni" in FEATURES,
        dots.AVX_VNNI: "avxvnni" in FEATURES,
        dots.AVX2_ZEN: "avx2" in FEATURES and IS_ZEN,
        dots.AVX2: "avx2" in FEATURES,
        dots.SDOT: "dotprod" in FEATURES,
        dots.PORTABLE: True,
    }
    return [unit for unit, is_present in has.items() if is_present]


@cache
def form_kernels(form: Form, unit: DotUnit) -> FormKernels:
    unpacked = form.unpacked(unit.takes_signed(form))
    code = NativeModule(f"{form} {unit.name}", lambda module: _emit_kernels(module, form, unpacked, unit))
    return FormKernels(
        **{name: code.address(name) for name in ("pack", "unpack", "tile", "unpacked_tile", "amx_tile")},
        tile_rows=unit.tile_rows,
        group_size=form.group_size,
        record_inputs=form.record_inputs,
        prefetch_parts=prefetch_parts(form),
        has_offsets=form.offsets is not None,
        unpacked_record_bytes=unpacked.record.itemsize,
        code_of_zero=0 if unpacked.signed else -form.lowest,
    )


def _emit_kernels(module: ir.Module, form: Form, unpacked: Form, unit: DotUnit) -> None:
    tile_parameters = _parameters(TILE_POINTERS, len(IntegerTile._fields))
    with define_function(module, "pack", *_parameters(PACK_POINTERS, len(PackArguments._fields))) as builder:
        emit_pack(builder, form, PackArguments(*builder.function.args))
    with define_function(module, "unpack", *_parameters(2, 4)) as builder:
        emit_unpack(builder, form, unpacked)
    with define_function(module, "tile", *tile_parameters) as builder:
        _emit_every_height(builder, unit, form, prefetch_parts(form))
    if unit.has_amx:
        with define_function(module, "amx_tile", *tile_parameters) as builder:
            emit_amx_tile(builder, form, IntegerTile(*builder.function.args))
    elif unit.gains_from_unpacking(form):
        with define_function(module, "unpacked_tile", *tile_parameters) as builder:
            _emit_every_height(builder, unit, unpacked, prefetch_parts(form))


def _emit_every_height(builder: ir.IRBuilder, unit: DotUnit, form: Form, parts: int) -> None:
    tile = IntegerTile(*builder.function.args)
    for rows in range(1, unit.tile_rows + 1):
        with builder.if_then(builder.icmp_signed("==", tile.rows, I64(rows))):
            emit_tile(builder, unit, form, parts, tile, rows)
            builder.ret_void()


def _parameters(pointers: int, count: int) -> list[ir.Type]:
    """First the pointers, and then integers."""
    return [I8.as_pointer()] * pointers + [I64] * (count - pointers)
