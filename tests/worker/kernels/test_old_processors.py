"""An x86 processor with no more than SSE 4.2, as a virtual machine with a generic model shows."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from shoal.worker.kernels.cpu.native.host import IS_X86
from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import all_logits, open_runner

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not IS_X86, reason="only x86 processors lack float16")]

WIDEN_EVERY_FLOAT16 = """
import numba, numpy as np
from shoal.worker.kernels.cpu.native.structs import address
from shoal.worker.kernels.cpu.packing import Format
from shoal.worker.kernels.cpu.tiles import widen_pair
from shoal.worker.kernels.cpu.native.vectors import floats

@numba.njit
def widen(target, source):
    for turn in range(2**16 // 32):
        widen_pair(floats(target) + 32 * turn, Format.FLOAT16.value, source, turn)

every, result = np.arange(2**16, dtype=np.uint16), np.zeros(2**16, np.float32)
widen(address(result), address(every))
"""


def on_an_old_processor(code):
    """Returns the code's `result`, an array of float32."""
    variables = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": "+sse4.2"}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", f"{code}\nimport sys; sys.stdout.buffer.write(result.tobytes())"]
    return np.frombuffer(subprocess.check_output(command, env=os.environ | variables), np.float32)


def test_every_float16_is_widened_exactly():
    got = on_an_old_processor(WIDEN_EVERY_FLOAT16)
    wanted = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    numbers = ~np.isnan(wanted)
    assert got[numbers].tobytes() == wanted[numbers].tobytes()
    assert np.isnan(got[~numbers]).all()


def test_a_float16_checkpoint_and_a_float16_cache_run(tmp_path):
    folder = make_checkpoint(tmp_path, dtype=torch.float16)
    got = on_an_old_processor(
        "from pathlib import Path\n"
        "from tests.worker.models.driving import all_logits, open_runner\n"
        f"runners = [open_runner(Path({str(folder)!r}), kv_cache_dtype=each) for each in (None, 'float16')]\n"
        "import numpy; result = numpy.stack([all_logits(each, range(50)) for each in runners])"
    ).reshape(2, -1)
    wanted = all_logits(open_runner(folder, "reference"), range(50))
    np.testing.assert_allclose(got[0], wanted.ravel(), rtol=0, atol=1e-4)
    np.testing.assert_allclose(got[1], wanted.ravel(), rtol=0, atol=0.01)
