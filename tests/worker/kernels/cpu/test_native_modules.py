import subprocess
import sys

# Leaves one free page far from all other free memory, so that a module's first mapping would take it.
LOAD_IN_SCATTERED_MEMORY = """
import ctypes
import mmap

from llvmlite import ir

from shoal.worker.kernels.cpu.native.modules import NativeModule, define_function


def emit(module):
    with define_function(module, "scale", ir.FloatType().as_pointer()) as builder:
        [place] = builder.function.args
        builder.store(builder.fmul(builder.load(place), ir.FloatType()(1.5)), place)


def reserve(size):
    return mmap.mmap(-1, size, prot=0, flags=mmap.MAP_PRIVATE)


value = ctypes.c_float(64)
kept = [reserve(1 << bits) for bits in range(28, 11, -1) for _ in range(200)]
for _ in range(6):
    hole = reserve(mmap.PAGESIZE)
    kept += [reserve(5 << 30), *(reserve(mmap.PAGESIZE) for _ in range(1000))]
    hole.close()
    scale = NativeModule("a test's product with a constant", emit).address("scale")
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(scale)(ctypes.byref(value))
print(value.value)
"""


def test_a_module_reaches_its_constants_however_scattered_the_free_memory_is():
    printed = subprocess.check_output([sys.executable, "-c", LOAD_IN_SCATTERED_MEMORY], text=True)
    assert float(printed) == 64 * 1.5**6
