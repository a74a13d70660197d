"""The faulty worker, whose step also waits at an input that begins with GATE, for as long as a test wants."""

import os
import time
from contextlib import contextmanager
from pathlib import Path

from tests import faulty_worker

GATE = 40_000


@contextmanager
def closed_gate(model):
    """Yields a function that says whether a worker of that model is waiting at the gate."""
    (gate := model / "gate").write_text("")
    try:
        yield gate.read_text
    finally:
        gate.unlink()


def plant():
    from shoal.worker.runner.model_runner import ModelRunner

    faulty_worker.plant()
    forward, gate = ModelRunner.forward, Path(os.environ["SHOAL_MODEL"], "gate")

    def gated(self, step):
        if GATE in step.tokens[step.positions == 0] and gate.exists():
            gate.write_text("reached")
            while gate.exists():
                time.sleep(0.01)
        forward(self, step)

    ModelRunner.forward = gated


if __name__ == "__main__":
    from shoal.cli.main import main
    from shoal.worker import main as worker

    prepare = worker.prepare_process
    worker.prepare_process = lambda settings: (prepare(settings), plant())
    main()
