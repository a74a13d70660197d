"""Names the machine that a figure comes from."""

import platform
import re
from pathlib import Path

from shoal.process.cores import usable_cores
from shoal.worker.kernels.cpu.native.host import CPU_NAME, VECTOR_UNIT


def describe_machine() -> str:
    """A virtual machine often hides its processor's model, so LLVM's name for the design is given too."""
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{usable_cores()} cores of {found[1] if found else platform.machine()} ({CPU_NAME}, {VECTOR_UNIT})"
    )
