"""The host's vector unit, and the tile shapes that fit its registers."""

import ctypes
import platform
import sys

import numba
from llvmlite import binding
from numba.core.codegen import get_host_cpu_features

LANES = 16  # floats in a vector; LLVM maps one to as many registers as it takes
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def _arm_features() -> list[str]:
    """LLVM's list for an ARM host leaves out the dot products. Macs have them, and Linux can say."""
    hardware_capabilities, dot_products = 16, 1 << 20
    has_dots = sys.platform == "darwin" or ctypes.CDLL(None).getauxval(hardware_capabilities) & dot_products
    return ["+neon", "+dotprod"] if has_dots else ["+neon"]


# What Numba compiles for: the host, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES says otherwise.
CPU_NAME: str = numba.config.CPU_NAME or binding.get_host_cpu_name()
CPU_FEATURES: str = numba.config.CPU_FEATURES
if CPU_FEATURES is None:
    CPU_FEATURES = get_host_cpu_features()
if platform.machine().lower() in ("aarch64", "arm64"):
    CPU_FEATURES = ",".join(filter(None, [CPU_FEATURES, *_arm_features()]))
TARGET = f"{CPU_NAME} {CPU_FEATURES}"
FEATURES = {each[1:] for each in CPU_FEATURES.split(",") if each.startswith("+")}
IS_ZEN = CPU_NAME.startswith("znver")

_X86_UNIT = next((unit for unit in ("avx512f", "avx2", "avx") if unit in FEATURES), "sse")
VECTOR_UNIT = _X86_UNIT.removesuffix("f") if IS_X86 else platform.machine()
IS_AVX2 = VECTOR_UNIT == "avx2"

# An x86 processor converts float16 with F16C, which is encoded as AVX is. Without it, LLVM would call a
# library function for each number, which Numba does not provide.
CONVERTS_FLOAT16 = not IS_X86 or (VECTOR_UNIT != "sse" and "f16c" in FEATURES)

# The panels of LANES columns in a tile, by its rows. Beside the operands, AVX-512 has registers for 16
# vectors of sums. AVX2 and NEON have them for six.
TILE_PANELS = {"avx512": (0, 2, 2, 2, 2, 2, 2, 2, 2), "avx2": (0, 2, 2, 2, 1, 1, 1)}.get(
    VECTOR_UNIT, (0, 2, 2, 1, 1, 1, 1)
)
TILE_ROWS = len(TILE_PANELS) - 1
WIDEST_TILE = max(TILE_PANELS)

# The places in memory that one panel's weights come from in turn. A Xeon's core needs several to reach its
# bandwidth: a quarter more with eight at once than with two. Zen 5 reads two a third faster than eight.
STREAMS = 4 if VECTOR_UNIT == "avx512" and not IS_ZEN else 1

# For a few rows, Zen 3 reads weights a tenth faster and Zen 2 a third, if they are fetched just in time and
# pass the outer caches by.
LATE_FETCH_ROWS = 3 if IS_AVX2 and IS_ZEN else 0


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
