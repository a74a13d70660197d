"""The command, with a model that misbehaves when a prompt holds one of these tokens.

A checkpoint misbehaves too once `spoil` has marked it, in ways that no check can foresee.
"""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

from shoal.checkpoint import hub
from shoal.common.errors import SetupError

CRASH, HANG, HANG_HOLDING_THE_GIL, SLOW, HANG_OTHER_RANKS = range(40_001, 40_006)


class _SleepsWhenReceived:
    def __reduce__(self):
        return time.sleep, (600,)


def spoil(folder, fault, worker_id=""):
    """Its load "fails", "kills" or "hangs" once the old weights are gone, or its "mount stalls"."""
    (folder / "fault").write_text(f"{fault}:{worker_id}")
    return folder


def _fault_in(folder):
    if not (folder / "fault").exists():
        return ""
    fault, worker_id = (folder / "fault").read_text().split(":")
    return fault if worker_id in ("", os.environ["SHOAL_WORKER_ID"]) else ""


def _plant_in_loads(runner):
    load, fetch = runner.load, hub.fetch

    def faulty_load(self, folder, fingerprint):
        if (fault := _fault_in(folder)) in ("fails", "kills", "hangs"):
            self.release()
            if fault == "kills":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "hangs":
                threading.Event().wait()
            raise SetupError("out of memory")
        load(self, folder, fingerprint)

    def faulty_fetch(source, **options):
        if _fault_in(Path(source)) == "mount stalls":
            threading.Event().wait()
        return fetch(source, **options)

    runner.load, hub.fetch = faulty_load, faulty_fetch


def plant():
    from shoal.worker.runner.model_runner import ModelRunner

    _plant_in_loads(ModelRunner)
    forward = ModelRunner.forward

    def faulty(self, step):
        first = set(step.tokens[step.positions == 0].tolist())
        if CRASH in first:
            os._exit(3)
        if HANG in first:
            threading.Event().wait()
        if HANG_HOLDING_THE_GIL in first:
            ctypes.PyDLL(None).sleep(600)
        if HANG_OTHER_RANKS in first:
            self._device._ranks.steps.tell(print, _SleepsWhenReceived())
        until = time.monotonic() + 3.5 * (SLOW in first)
        while time.monotonic() < until:
            forward(self, step)
        forward(self, step)

    ModelRunner.forward = faulty


if __name__ == "__main__":
    from shoal.cli.main import main
    from shoal.worker import main as worker

    prepare = worker.prepare_process
    worker.prepare_process = lambda settings: (prepare(settings), plant())
    main()
