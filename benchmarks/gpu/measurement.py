"""What every kind of measurement is given, what it gives back, and the process that it runs in."""

import multiprocessing
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import psutil

from benchmarks.gpu.models import Model
from benchmarks.gpu.traffic import Traffic


@dataclass(frozen=True)
class Setup:
    model: Model
    folder: Path  # that the model has been written to
    device: str
    worker: dict[str, object]  # a worker's settings
    traffic: list[Traffic]

    def prompts(self, traffic: Traffic, seed: int = 0) -> list[list[int]]:
        return traffic.prompts(self.model.config["vocab_size"], seed)


class Speed(NamedTuple):
    tokens_per_second: float  # of output, or for an embedder, of input
    token_seconds: float | None = None  # between one stream's tokens, as a median of the streams


Speeds: TypeAlias = Iterator[Speed]  # one for each of a setup's kinds of traffic, as it is measured


def in_own_process(function, *arguments):
    """Only the end of a process gives all of its memory back to the card."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent) as process:
        return process.submit(function, *arguments).result()


def _end_with_parent() -> None:
    """A run that is killed must not leave a cluster behind, holding the card."""

    def watch() -> None:
        multiprocessing.parent_process().join()
        for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    threading.Thread(target=watch, daemon=True).start()


def measure_alone(measure: Callable[[Setup], Speeds], setup: Setup) -> tuple[list[Speed], bool]:
    """Also says whether all went well. A failure is printed, and loses none of the speeds before it."""
    try:
        return in_own_process(_collect, measure, setup)
    except BrokenProcessPool:
        print("  its process crashed, or was killed")
        return [], False


def _collect(measure: Callable[[Setup], Speeds], setup: Setup) -> tuple[list[Speed], bool]:
    speeds: list[Speed] = []
    try:
        for speed in measure(setup):
            speeds.append(speed)
    except Exception:
        traceback.print_exc()
        return speeds, False
    return speeds, True
