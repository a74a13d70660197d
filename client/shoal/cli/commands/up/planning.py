"""Turns the one set of flags of `shoal up` into the settings of every process of a local cluster."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from itertools import count
from typing import Any, TypeVar

from shoal.cli.commands.up import ports
from shoal.cli.commands.up.local_cluster import LocalCluster, reachable
from shoal.cli.commands.up.placement import place
from shoal.cli.output.terminal import CommandError
from shoal.common.addresses import split_address
from shoal.common.settings import SchedulerSettings, Settings, TokenizerSettings, WorkerSettings
from shoal.process.cores import usable_cores

S = TypeVar("S", bound=Settings)

# Flags that describe one model. Applied to another, they would keep it from starting or change its answers.
_FOR_THE_FIRST_MODEL = (
    *("revision", "block_size", "mask_token_id", "context_length", "tensor_parallel"),
    *("draft_model", "draft_quantize"),
    *("diffusion_threshold", "diffusion_edit_threshold"),
    *("diffusion_max_edit_passes", "diffusion_synchronous"),
)


def plan(workers: int, given: Mapping[str, Any], reservations: ExitStack) -> LocalCluster:
    """The settings of every process. Their ports stay reserved until `reservations` is closed."""
    values = dict(given)
    if values.get("pool"):
        raise CommandError(
            "--pool is for `shoal worker`; here each --model has a pool, which --served-model-name can name"
        )
    values["scheduler_listen"] = values.get("scheduler_listen") or values.get("scheduler") or "127.0.0.1:0"
    if values.get("threads") is None:  # Each model gets all the cores, since an idle worker's threads sleep.
        values["threads"] = max(1, usable_cores() // workers)
    with ExitStack() as listeners:  # Each port is listened on until all are chosen, so that no two are equal.
        claim_ports = partial(ports.claim_ports, listeners=listeners, reservations=reservations)
        scheduler = claim_ports(ports.shift_metrics(_settings(SchedulerSettings, values), 1))
        values["scheduler"] = values.get("scheduler") or reachable(scheduler.scheduler_listen)
        tokenizer = claim_ports(_settings(TokenizerSettings, values))
        numbers = count(2)
        by_model = [
            [
                claim_ports(ports.shift_metrics(worker, next(numbers)), "metrics_listen")
                for _ in range(workers)
            ]
            for worker in _worker_for_each(tokenizer.model.split("\n"), values)
        ]
    first, total = by_model[0][0], workers * len(by_model)
    if total > 1 and (first.advertise or split_address(first.worker_listen)[1]):
        flag = "--advertise" if first.advertise else "--worker-listen"
        raise CommandError(f"{flag} names one port, which {total} workers cannot share")
    placed = place(by_model)
    if total > 1 and first.worker_id:
        placed = [replace(one, worker_id=f"{one.worker_id}-{n}") for n, one in enumerate(placed, 1)]
    return LocalCluster(tokenizer, scheduler, placed)


def _worker_for_each(models: Sequence[str], values: Mapping[str, Any]) -> list[WorkerSettings]:
    shared = {name: value for name, value in values.items() if name not in _FOR_THE_FIRST_MODEL}
    first = _settings(WorkerSettings, {**values, "model": models[0]})
    return [first, *(_settings(WorkerSettings, shared | {"model": model}) for model in models[1:])]


def _settings(kind: type[S], values: Mapping[str, Any]) -> S:
    return kind(
        **{each.name: values[each.name] for each in fields(kind) if values.get(each.name) is not None}
    )
