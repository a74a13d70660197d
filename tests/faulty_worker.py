"""The command, with a model that misbehaves when a prompt holds one of these tokens."""

import ctypes
import os
import threading
import time

CRASH, HANG, HANG_HOLDING_THE_GIL, SLOW, HANG_OTHER_RANKS = range(40_001, 40_006)


class _SleepsWhenReceived:
    def __reduce__(self):
        return time.sleep, (600,)


def plant():
    from shoal.worker.runner import ModelRunner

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
