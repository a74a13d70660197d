"""What each service holds of the machine, and the rule by which that is flat."""

import statistics
from contextlib import suppress
from typing import NamedTuple

import psutil

from tests.harness import Cluster, Service

WARM_UP_TENTHS = 3


class Held(NamedTuple):
    """A worker's children are its grammar processes. They share pages, so each counts its share (PSS)."""

    megabytes: float  # resident
    megabytes_of_children: float
    descriptors: int  # without the one that leads to each child
    threads: int


# How far the straight line that fits the samples after the warm-up may rise. Between samples, the tokenizer's
# heap varies by up to 6 MB, and a worker's children by a few grammar processes of 5 MB each.
ALLOWED_RISE = Held(megabytes=8, megabytes_of_children=32, descriptors=4, threads=4)


def name_of(service: Service) -> str:
    return service.settings.get("worker_id", service.kind)


def sample(cluster: Cluster) -> dict[str, Held]:
    return {name_of(each): _held_by(psutil.Process(each.process.pid)) for each in cluster.services}


def _held_by(process: psutil.Process) -> Held:
    children = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            children.append(child.memory_full_info().pss)
    own = process.memory_info().rss
    return Held(own / 1e6, sum(children) / 1e6, process.num_fds() - len(children), process.num_threads())


def cpu_seconds(cluster: Cluster) -> dict[str, float]:
    """Each service's, with that of its children, alive or not."""
    seconds = {}
    for service in cluster.services:
        process, seconds[name_of(service)] = psutil.Process(service.process.pid), 0.0
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                seconds[name_of(service)] += sum(each.cpu_times()[:4])
    return seconds


def rise(tenths: list[float]) -> float:
    """From the end of the warm-up to the end of the run. `tenths` has the value after each tenth."""
    values = tenths[WARM_UP_TENTHS - 1 :]
    return statistics.linear_regression(range(len(values)), values).slope * (len(values) - 1)


def series(samples: list[dict[str, Held]], quantity: str) -> dict[str, list[float]]:
    """By service."""
    return {service: [getattr(each[service], quantity) for each in samples] for service in samples[0]}


def growth(samples: list[dict[str, Held]]) -> list[str]:
    """A sentence for each quantity that is not flat."""
    return [
        f"{service}: {quantity.replace('_', ' ')} rose by {rise(tenths):.1f}, and {allowed} is allowed"
        for quantity, allowed in ALLOWED_RISE._asdict().items()
        for service, tenths in series(samples, quantity).items()
        if rise(tenths) > allowed
    ]
