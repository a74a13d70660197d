"""Dot products of bytes, in each processor's own instructions. All of them are exact.

Each adds, to every lane of 32 bits, the four products of that lane's weights and four activations. Levels of
weights are from -128 to 127, and those of activations from -127 to 127.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from llvmlite import ir

from shoal.worker.kernels.cpu.integer.form import PLANE_WIDTHS, QUAD_BYTES, Form
from shoal.worker.kernels.cpu.native.host import FEATURES
from shoal.worker.kernels.cpu.native.jit import call
from shoal.worker.kernels.cpu.native.vectors import I32, WORDS

I8, I16 = ir.IntType(8), ir.IntType(16)
BYTES, SHORTS = ir.VectorType(I8, QUAD_BYTES), ir.VectorType(I16, QUAD_BYTES // 2)
_INT16_MAX = 2**15 - 1

FirstValue = Callable[[], ir.Value]  # emits the load of what a sum starts from, in WORDS


class Sum(Protocol):
    """Emits one running sum. Quads and activations are vectors of BYTES."""

    def add(self, quad: ir.Value, x: ir.Value) -> None: ...

    def total(self) -> ir.Value: ...


@dataclass(frozen=True)
class DotUnit:
    name: str
    start_sum: Callable[[ir.IRBuilder, Form, FirstValue], Sum]
    widest_unsigned: int  # Codes up to this are multiplied as they are. Wider ones become signed levels.
    tile_rows: int  # With `tile_panels`, as many sums as fit in the registers.
    tile_panels: int = 1
    streams: int = 1  # of the forms that it multiplies
    has_amx: bool = False

    @property
    def is_avx2(self) -> bool:
        return self.start_sum is _Avx2Sum

    def gains_from_unpacking(self, form: Form) -> bool:
        """AVX2's tiles wait for the multiplier, and meanwhile decode a single plane of bits for nothing."""
        is_plain = len(PLANE_WIDTHS[form.bits]) == 1 and not form.table
        return form.bits < 8 and not (self.is_avx2 and is_plain)

    def takes_signed(self, form: Form) -> bool:
        return form.highest - form.lowest > self.widest_unsigned


def _lanes(first: int, count: int) -> ir.Value:
    return ir.VectorType(I32, count)(list(range(first, first + count)))


def _registers(builder: ir.IRBuilder, value: ir.Value, bits: int) -> list[ir.Value]:
    """A vector of a quad's size, in pieces of so many bits."""
    size = bits // value.type.element.width
    return [builder.shuffle_vector(value, value, _lanes(at, size)) for at in range(0, value.type.count, size)]


def _joined(builder: ir.IRBuilder, pieces: list[ir.Value]) -> ir.Value:
    while len(pieces) > 1:
        both = _lanes(0, 2 * pieces[0].type.count)
        pieces = [builder.shuffle_vector(*pieces[at : at + 2], both) for at in range(0, len(pieces), 2)]
    return pieces[0]


def _by_register(builder: ir.IRBuilder, name: str, bits: int, result: ir.Type, *values: ir.Value) -> ir.Value:
    """Calls an intrinsic on each register's worth of some vectors, and joins the results."""
    if bits == 8 * QUAD_BYTES:
        return call(builder, name, result, *values)
    kind = ir.VectorType(result.element, bits // result.element.width)
    operands = zip(*(_registers(builder, value, bits) for value in values), strict=True)
    return _joined(builder, [call(builder, name, kind, *each) for each in operands])


class _WordSum:
    def __init__(self, builder: ir.IRBuilder, form: Form, first: FirstValue) -> None:
        self.builder, self.words = builder, first()

    def total(self) -> ir.Value:
        return self.words


class _VnniSum(_WordSum):
    def add(self, quad: ir.Value, x: ir.Value) -> None:
        bits = 512 if "avx512vnni" in FEATURES else 256
        operands = (self.builder.bitcast(each, WORDS) for each in (quad, x))
        name = f"llvm.x86.avx512.vpdpbusd.{bits}"
        self.words = _by_register(self.builder, name, bits, WORDS, self.words, *operands)


class _SdotSum(_WordSum):
    def add(self, quad: ir.Value, x: ir.Value) -> None:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        self.words = _by_register(self.builder, name, 128, WORDS, self.words, quad, x)


class _PortableSum(_WordSum):
    def add(self, quad: ir.Value, x: ir.Value) -> None:
        builder = self.builder
        even, odd = map(builder.mul, self._halves(quad, SHORTS), self._halves(x, SHORTS))
        for half in self._halves(builder.add(even, odd), WORDS):  # Two products fit in 16 bits.
            self.words = builder.add(self.words, half)

    def _halves(self, value: ir.Value, kind: ir.Type) -> tuple[ir.Value, ir.Value]:
        """The low and the high half of each lane, each extended with its sign."""
        builder, shift = self.builder, kind(kind.element.width // 2)
        lanes = builder.bitcast(value, kind)
        return builder.ashr(builder.shl(lanes, shift), shift), builder.ashr(lanes, shift)


class _Avx2Sum:
    """vpmaddubsw adds pairs of products in 16 bits, and saturates. So sums are widened before they could.

    Each partial sum is pinned. LLVM would otherwise add in the shape of a tree, and run out of registers.
    """

    def __init__(self, builder: ir.IRBuilder, form: Form, first: FirstValue) -> None:
        self._builder, self._form, self._first = builder, form, first
        self._shorts: ir.Value | None = None
        self._words: ir.Value | None = None
        self._pending = 0
        # The first value makes up for codes that are not levels. Where they are, it is zero.
        self._lacks_first = form.lowest != 0 and not AVX2.takes_signed(form)

    def add(self, quad: ir.Value, x: ir.Value) -> None:
        builder = self._builder
        if AVX2.takes_signed(self._form):  # The weights must be unsigned, so their signs go to x.
            x = _by_register(builder, "llvm.x86.avx2.psign.b", 256, BYTES, x, quad)
            quad = call(builder, f"llvm.abs.v{QUAD_BYTES}i8", BYTES, quad, ir.IntType(1)(0))
        pairs = _by_register(builder, "llvm.x86.avx2.pmadd.ub.sw", 256, SHORTS, quad, x)
        self._shorts = pairs if self._shorts is None else builder.add(self._shorts, pairs)
        self._pending += 1
        if self._pending == _quads_in_16_bits(self._form) and self._pending < self._form.group_size // 4:
            self._words = _pinned(builder, self.total())
        else:
            self._shorts = _pinned(builder, self._shorts)

    def total(self) -> ir.Value:
        builder = self._builder
        if self._shorts is not None:
            wide = _by_register(builder, "llvm.x86.avx2.pmadd.wd", 256, WORDS, self._shorts, SHORTS(1))
            if self._lacks_first:
                self._words, self._lacks_first = self._first(), False
            self._words = wide if self._words is None else builder.add(self._words, wide)
            self._shorts, self._pending = None, 0
        return self._words


def _quads_in_16_bits(form: Form) -> int:
    largest = 128 if AVX2.takes_signed(form) else form.highest - form.lowest
    return _INT16_MAX // (2 * largest * 127)


def _pinned(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Has a vector computed at this point, in two of AVX2's registers, and before any later load."""
    halves = _registers(builder, value, 256)
    kind = ir.FunctionType(halves[0].type, [halves[0].type])
    return _joined(builder, [builder.asm(kind, "", "=x,0,~{memory}", [half], True) for half in halves])


def emit_look_up(builder: ir.IRBuilder, table: list[int], codes: ir.Value) -> ir.Value:
    """The table's byte for each 4-bit code."""
    repeated = BYTES([(each + 128) % 256 - 128 for each in table] * (QUAD_BYTES // len(table)))
    for feature, name, bits in (
        ("avx512bw", "llvm.x86.avx512.pshuf.b.512", 512),
        ("avx2", "llvm.x86.avx2.pshuf.b", 256),
        ("ssse3", "llvm.x86.ssse3.pshuf.b.128", 128),
        ("neon", "llvm.aarch64.neon.tbl1.v16i8", 128),
    ):
        if feature in FEATURES:
            return _by_register(builder, name, bits, BYTES, repeated, codes)
    found = BYTES(0)
    for code, byte in enumerate(table):
        found = builder.select(builder.icmp_unsigned("==", codes, BYTES(code)), BYTES(byte), found)
    return found


# An AMX tile takes as long for one row as for 16, so vectors are quicker for a few.
AMX = DotUnit("amx", _VnniSum, 255, tile_rows=6, tile_panels=2, has_amx=True)
AVX512_VNNI = DotUnit("avx512-vnni", _VnniSum, 255, tile_rows=8, tile_panels=2)
AVX_VNNI = DotUnit("avx-vnni", _VnniSum, 255, tile_rows=6)
AVX2 = DotUnit("avx2", _Avx2Sum, 127, tile_rows=4)
# A core of Zen 2 reads two streams a third faster than one.
AVX2_ZEN = DotUnit("avx2-zen", _Avx2Sum, 127, tile_rows=4, streams=2)
SDOT = DotUnit("sdot", _SdotSum, 0, tile_rows=4)
PORTABLE = DotUnit("portable", _PortableSum, 0, tile_rows=2)
