"""Builds and loads stub_libcuda.c. Do so before importing torch, which could load the real driver first."""

import ctypes
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    processors: int
    shared_bytes: int  # the most for one program


CARDS = {
    80: Card("A100", 108, 163 << 10),
    89: Card("L40S", 142, 99 << 10),
    90: Card("H100", 132, 227 << 10),
    100: Card("B200", 148, 227 << 10),
    120: Card("RTX 5090", 170, 99 << 10),
}


class StubLibcuda:
    def __init__(self):
        self._folder, self._pinned = tempfile.TemporaryDirectory(), []
        headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
        library = Path(self._folder.name, "libcuda.so.1")
        options = ["-shared", "-fPIC", "-Wall", f"-Wl,-soname,{library.name}", f"-I{headers}"]
        subprocess.run(["cc", Path(__file__).with_suffix(".c"), *options, "-o", library], check=True)
        # The loader looks for no file of a name that is loaded, so this also hides any real driver.
        self._library = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        os.environ.update(TRITON_LIBCUDA_PATH=self._folder.name, TRITON_INTERPRET="0")

    def become(self, card):
        ctypes.c_int.in_dll(self._library, "stub_shared_bytes").value = card.shared_bytes

    @property
    def launches(self):
        return ctypes.c_int.in_dll(self._library, "stub_launches").value

    def pin(self, tensor):
        """Lets kernels be given this tensor of the host's."""
        self._pinned.append(tensor)  # Its address must never go to a tensor that is not pinned.
        self._library.stub_pin(ctypes.c_uint64(tensor.data_ptr()))
