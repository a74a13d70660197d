"""Runs in a process of its own, whose ranks serve one model after another. Starting them costs seconds."""

import os
import sys
from functools import cache

from shoal.common.settings import WorkerSettings
from shoal.worker.parallel.leader import Leader
from shoal.worker.parallel.placement import place_ranks
from shoal.worker.parallel.ranks import Ranks
from shoal.worker.runner.model_runner import ModelRunner


@cache
def _ranks(settings):
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # The other ranks unpickle the tests' own weights.
    return Ranks(place_ranks(settings))


def run(count, backend, folder, work):
    """Returns work(runner)."""
    settings = WorkerSettings(
        device="cpu", backend=backend, threads=1, kv_cache_tokens=1024, stall_timeout=3, tensor_parallel=count
    )
    return work(ModelRunner(folder, settings, lambda config, _: Leader(config, _ranks(settings))))
