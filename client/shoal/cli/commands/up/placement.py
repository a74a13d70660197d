"""Which GPUs the workers of `shoal up` take, and how much of each card's memory."""

import json
import math
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from shoal.cli.output.terminal import CommandError
from shoal.common.settings import WorkerSettings


class MemoryNeed(NamedTuple):
    """What one worker needs of each of its cards, in bytes."""

    least: int  # for its weights, its draft model's, its adapter slots and CUDA itself
    most_extra: int | None  # the most that it can use beyond `least`; None: a generator, which has no limit


class CardMemory(NamedTuple):
    free: int
    total: int


def place(by_model: Sequence[Sequence[WorkerSettings]]) -> list[WorkerSettings]:
    """Gives each worker its device and, where models share a card, its share of the card's memory."""
    workers = [worker for replicas in by_model for worker in replicas]
    if len(workers) == 1:
        return workers
    workers = [replace(one, device=device) for one, device in zip(workers, _devices(by_model), strict=True)]
    sharers: dict[int, list[int]] = defaultdict(list)  # by card: the places of its workers in `workers`
    for number, worker in enumerate(workers):
        for card in _cards(worker):
            sharers[card].append(number)
    shared = {card: numbers for card, numbers in sharers.items() if len(numbers) > 1}
    if not shared:
        return workers
    first = workers[0]
    if len(by_model) == 1 or first.memory_share or first.kv_cache_tokens:
        _require_room_to_share(by_model, max(map(len, shared.values())), len({w.device for w in workers}))
        return workers
    needs, cards = _measure([replicas[0] for replicas in by_model], sorted(shared))
    shares: dict[int, float] = {}
    for card, numbers in shared.items():
        sharing = [workers[number] for number in numbers]
        divided = _divide(card, cards[card], [(each.model, needs[each.model]) for each in sharing])
        for number, share in zip(numbers, divided, strict=True):
            shares[number] = min(share, shares.get(number, 1))  # All ranks of a worker have one share.
    return [replace(worker, memory_share=shares.get(number)) for number, worker in enumerate(workers)]


def _devices(by_model: Sequence[Sequence[WorkerSettings]]) -> list[str]:
    """The first model's workers take the GPUs in turn. The others take those that are left, or else all."""
    first, replicas = by_model[0][0], len(by_model[0])
    others, ranks = sum(map(len, by_model[1:])), first.tensor_parallel
    gpus = _count_gpus() if first.device in ("auto", "cuda") and first.backend != "cpu" else 0
    if not (places := gpus // ranks):
        return [first.device] * (replicas + others)
    cards = [number % places * ranks for number in range(replicas)]
    left = range(min(replicas, places) * ranks, gpus) or range(gpus)[::-1]
    cards += [left[number % len(left)] for number in range(others)]
    return [f"cuda:{card}" for card in cards]


def _cards(worker: WorkerSettings) -> range:
    """A worker's ranks take consecutive GPUs, from its device on."""
    kind, _, number = worker.device.partition(":")
    if kind != "cuda" or not number.isdecimal():
        return range(0)
    return range(int(number), int(number) + worker.tensor_parallel)


def _require_room_to_share(by_model: Sequence[Sequence[WorkerSettings]], sharing: int, places: int) -> None:
    worker = by_model[0][0]
    share = worker.memory_share
    if share * sharing <= 1 if share else worker.kv_cache_tokens:
        return
    each = f"--memory-share {share:g} of it" if share else "all its free memory"
    problem = (
        f"would share a GPU, and each would take {each}; set --memory-share {100 // sharing / 100:g} or less"
    )
    if len(by_model) > 1:
        raise CommandError(f"{sharing} workers {problem}, or leave it out to have the card divided")
    raise CommandError(
        f"--workers {len(by_model[0])}: {sharing} {problem}, or use --workers {places} or --device cpu"
    )


def _divide(card: int, memory: CardMemory, workers: Sequence[tuple[str, MemoryNeed]]) -> list[float]:
    """Each worker's share. All get what they must have, and the rest goes where a KV cache can use it."""
    needs = [need for _, need in workers]
    spare = memory.free - sum(need.least for need in needs)
    if spare <= 0:
        listed = ", ".join(f"{model} ({need.least / 1e6:,.0f} MB)" for model, need in workers)
        raise CommandError(
            f"cuda:{card} has {memory.free / 1e6:,.0f} MB free, which is too little for the weights and"
            f" CUDA's own memory in the workers of {listed}; use smaller models, --quantize, or more GPUs"
        )
    equal = spare // len(needs)
    generators = sum(need.most_extra is None for need in needs)
    bounded = [min(equal, need.most_extra or 0) if generators else equal for need in needs]
    for_generator = (spare - sum(bounded)) // max(1, generators)
    parts = [
        need.least + (for_generator if need.most_extra is None else extra)
        for need, extra in zip(needs, bounded, strict=True)
    ]
    return [max(0.01, math.floor(1000 * part / memory.total) / 1000) for part in parts]


def _measure(
    workers: Sequence[WorkerSettings], cards: Sequence[int]
) -> tuple[dict[str, MemoryNeed], dict[int, CardMemory]]:
    """Asks another process, which takes torch and its CUDA contexts with it when it ends."""
    question = json.dumps({"workers": [asdict(each) for each in workers], "cards": cards})
    command = [sys.executable, "-P", "-m", "shoal.cli.commands.up.measuring"]
    asked = subprocess.run(command, input=question, stdout=subprocess.PIPE, text=True)
    if asked.returncode:
        raise CommandError("cannot measure the models to divide a GPU among them; set --memory-share")
    answer = json.loads(asked.stdout.splitlines()[-1])
    if "error" in answer:
        raise CommandError(answer["error"])
    needs = {worker.model: MemoryNeed(*need) for worker, need in zip(workers, answer["needs"], strict=True)}
    return needs, {card: CardMemory(*memory) for card, memory in zip(cards, answer["cards"], strict=True)}


def gpu_warning(worker: WorkerSettings) -> str:
    """A line for the end of the banner, where the services' logs cannot bury it."""
    from shoal.worker.host.gpus import expects_gpu

    warning = expects_gpu(worker.device, worker.backend) and _ask_about_gpus(worker.device, worker.backend)
    return f"\nwarning: {warning}\n" if warning else ""


def _count_gpus() -> int:
    return int(_ask_about_gpus() or 0)


def _ask_about_gpus(*arguments: str) -> str:
    """Asks another process, as it may import torch. If that fails, so will a worker, which says why."""
    command = [sys.executable, "-P", "-m", "shoal.worker.host.gpus", *arguments]
    asked = subprocess.run(command, capture_output=True, text=True)
    return "" if asked.returncode else asked.stdout.splitlines()[-1]
