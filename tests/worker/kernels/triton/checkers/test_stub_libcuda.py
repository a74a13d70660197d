"""Triton's real launcher over the stub refuses what it would refuse over a driver."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import json
from tests.worker.kernels.triton.checkers.stub_libcuda import CARDS, StubLibcuda
libcuda = StubLibcuda()
libcuda.become(CARDS[90]._replace(shared_bytes=1 << 10))
import pytest, torch, triton, triton.language as tl
from tests.worker.kernels.triton.checkers.simulated_card import SimulatedCard
SimulatedCard("meta", on_pin=libcuda.pin).install(pytest.MonkeyPatch())

@triton.jit
def square(x, SIZE: tl.constexpr):
    at = x + tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)))

def outcome(grid, x, size=16, **options):
    before = libcuda.launches
    try:
        square[grid](x.half(), size, **options)
    except Exception as error:
        return str(error)
    return libcuda.launches - before

x = torch.empty(64, 64, device="meta")
print(json.dumps({
    "sound": outcome((1, 65535), x),
    "pinned": outcome((1,), torch.empty(16, 16, dtype=torch.float16, pin_memory=True)),
    "on the host": outcome((1,), torch.empty(16, 16)),
    "grid": outcome((1, 65536), x),
    "shared memory": outcome((1,), x, 64),
    "option": outcome((1,), x, num_wraps=4),
}))
"""


@pytest.mark.slow
def test_a_launch_that_a_card_would_refuse_is_refused(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)  # Triton reads a kernel's source from its file.
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({str(program)!r})"]
    outcomes = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[5]))
    assert (outcomes["sound"], outcomes["pinned"]) == (1, 1)
    assert "cannot be accessed from Triton" in outcomes["on the host"]
    assert "the grid is too large" in outcomes["grid"]
    assert "out of resource: shared memory" in outcomes["shared memory"]
    assert "num_wraps" in outcomes["option"]
