"""`shoal up`: turns one set of flags into the settings of every process of a local cluster."""

import inspect
import os
import shlex
import socket
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

from shoal.cli import services
from shoal.cli.flags import DEFAULT_ADDRESS, with_parameters
from shoal.cli.terminal import CommandError
from shoal.runtime.addresses import is_wildcard, split_address
from shoal.runtime.cores import usable_cores
from shoal.runtime.settings import SchedulerSettings, Settings, TokenizerSettings, WorkerSettings, flag_name

S = TypeVar("S", bound=Settings)

_OWN_DEFAULTS = {
    "scheduler_listen": "Where the scheduler listens for the other services. Unset: a free port.",
    "scheduler": "Where the other services find the scheduler. Unset: where it listens.",
    "state_dir": "Where weights, pause and limits are remembered. Unset: a temporary folder.",
    "threads": "CPU threads for each worker. Unset: an equal share of the cores.",
}


def plan(
    workers: int, given: Mapping[str, Any]
) -> tuple[TokenizerSettings, SchedulerSettings, list[WorkerSettings]]:
    values = dict(given)
    values["scheduler_listen"] = values.get("scheduler_listen") or values.get("scheduler") or "127.0.0.1:0"
    values["threads"] = (
        values["threads"] if values.get("threads") is not None else max(1, usable_cores() // workers)
    )
    with ExitStack() as held:  # Each port is held until all are chosen, so that no two are the same.
        scheduler = _claim_ports(_settings(SchedulerSettings, values), held)
        values["scheduler"] = values.get("scheduler") or reachable(scheduler.scheduler_listen)
        tokenizer = _claim_ports(_settings(TokenizerSettings, values), held)
    worker = _settings(WorkerSettings, values)
    if workers == 1:
        return tokenizer, scheduler, [worker]
    if worker.advertise or split_address(worker.worker_listen)[1]:
        flag = "--advertise" if worker.advertise else "--worker-listen"
        raise CommandError(f"{flag} names one port, which {workers} workers cannot share")
    ids = [worker.worker_id and f"{worker.worker_id}-{number}" for number in range(1, workers + 1)]
    return tokenizer, scheduler, [replace(worker, worker_id=each) for each in ids]


def reachable(address: str) -> str:
    host, port = split_address(address)
    return f"127.0.0.1:{port}" if is_wildcard(host) else address


def _settings(kind: type[S], values: Mapping[str, Any]) -> S:
    return kind(
        **{each.name: values[each.name] for each in fields(kind) if values.get(each.name) is not None}
    )


def _claim_ports(settings: S, held: ExitStack) -> S:
    """Settles port 0, and finds a port in use now: its owner's health could pass for this cluster's."""
    chosen: dict[str, Any] = {}
    for field in fields(settings):
        if field.name.endswith("listen") and (address := getattr(settings, field.name)):
            host, port = split_address(address)
            try:
                family, *_, where = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
                listener = held.enter_context(socket.create_server(where[:2], family=family))
            except (OSError, UnicodeError) as error:
                reason = str(error.args[-1]).partition(" (while")[0]
                raise CommandError(
                    f"{flag_name(field.name)} {address}: cannot listen there: {reason}"
                ) from None
            chosen[field.name] = f"{host}:{listener.getsockname()[1]}"
    return replace(settings, **chosen)


def _banner(tokenizer: TokenizerSettings, scheduler: SchedulerSettings) -> str:
    script = Path(sysconfig.get_path("scripts")) / "shoal"
    words = [str(script)] if script.exists() else [sys.executable, "-m", "shoal.cli"]
    words += ["generate", "Why is the sky blue?"]
    if (address := reachable(tokenizer.listen)) != DEFAULT_ADDRESS or os.environ.get("SHOAL_ADDRESS"):
        words += ["--address", address]
    if tokenizer.api_key:
        words += ["--api-key", "YOUR_KEY"]
    return (
        f"\nShoal is ready, serving {tokenizer.served_model_name or tokenizer.model}\n"
        f"  inference  {tokenizer.listen}\n"
        f"  admin      {scheduler.admin_listen}\n"
        f"  scheduler  {scheduler.scheduler_listen}\n"
        f"Ctrl-C stops it. In another terminal, try:\n  {shlex.join(words)}\n"
    )


def _up(workers: int, **values: Any) -> None:
    """Start a whole cluster on this machine. It takes the flags of all three services."""
    from shoal.cli import supervisor

    services.refuse_empty(values.items())
    with ExitStack() as stack:
        if values["state_dir"] is None:
            values["state_dir"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-state-"))
        tokenizer, scheduler, replicas = plan(workers, values)
        supervisor.run(
            tokenizer, scheduler, replicas, reachable(tokenizer.listen), _banner(tokenizer, scheduler)
        )


def _parameters() -> list[inspect.Parameter]:
    count = Annotated[int, Option(min=1, max=1024, metavar="N", help="How many workers to start.")]
    parameters = [inspect.Parameter("workers", inspect.Parameter.KEYWORD_ONLY, default=1, annotation=count)]
    for name, field in services.fields_of(*services.SERVICES.values()).items():
        parameter = services.parameter(field)
        if name in _OWN_DEFAULTS:
            kind: Any = field.type
            option = Option(help=_OWN_DEFAULTS[name], metavar=field.metadata["metavar"])
            parameter = parameter.replace(default=None, annotation=Annotated[kind | None, option])
        parameters.append(parameter)
    return parameters


up = with_parameters(_up, _parameters())
