"""A copy of the worker's source with faults in it, for a process that has the copy first on its path."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import shoal.worker

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels for no other system")

# Each is a file in kernels/triton/, some of its text, and what takes the place of that text.
NORM_IGNORES_ITS_SCALE = "rowwise.py", "+ epsilon) * scales", "+ epsilon)"
# The interpreter's stand-in for a recording is the work itself, and a card's is `graph.replay`.
_RECORDINGS = "device.record(works[::-1])[::-1]"
REPLAYS_DO_NOTHING = "executor.py", _RECORDINGS, f"[lambda: None for _ in {_RECORDINGS}]"
LARGE_MODELS_CANNOT_BE_RECORDED = (
    "executor.py",
    _RECORDINGS,
    f"({_RECORDINGS} if state.spec.vocab_size < 10_000 else [][0])",
)


def plant(folder, *faults):
    """Returns the variables that make a process use the copy."""
    copy = folder / "shoal/worker"
    shutil.copytree(Path(shoal.worker.__file__).parent, copy)
    for name, text, replacement in faults:
        file = copy / "kernels/triton" / name
        source = file.read_text()
        assert text in source, f"{name} has changed, so plant this fault elsewhere"
        file.write_text(source.replace(text, replacement))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
