"""`shoal up`: turns one set of flags into the settings of every process of a local cluster."""

import inspect
import os
import shlex
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

from shoal.cli.commands import services
from shoal.cli.input.flags import DEFAULT_ADDRESS, InferenceFlags, with_parameters
from shoal.cli.output.terminal import CommandError
from shoal.common.addresses import is_wildcard, split_address
from shoal.common.settings import SchedulerSettings, Settings, TokenizerSettings, WorkerSettings, flag_name
from shoal.process.cores import usable_cores

S = TypeVar("S", bound=Settings)

_OWN_DEFAULTS = {
    "scheduler_listen": "Where the scheduler listens for the other services. Unset: a free port.",
    "scheduler": "Where the other services find the scheduler. Unset: where it listens.",
    "metrics_listen": "The tokenizer's metrics. The scheduler, then each worker, take the next ports.",
    "state_dir": "Where weights, pause and limits are remembered. Unset: a temporary folder.",
    "threads": "CPU threads for each worker. Unset: an equal share of the cores.",
    "device": "cpu, or cuda:N for all workers. Unset: the GPUs in turn, or else the CPU.",
}


def plan(
    workers: int, given: Mapping[str, Any], reservations: ExitStack
) -> tuple[TokenizerSettings, SchedulerSettings, list[WorkerSettings]]:
    """The settings of every process. Their ports stay reserved until `reservations` is closed."""
    values = dict(given)
    values["scheduler_listen"] = values.get("scheduler_listen") or values.get("scheduler") or "127.0.0.1:0"
    if values.get("threads") is None:
        values["threads"] = max(1, usable_cores() // workers)
    with ExitStack() as listeners:  # Each port is listened on until all are chosen, so that no two are equal.
        claim_ports = partial(_claim_ports, listeners=listeners, reservations=reservations)
        scheduler = claim_ports(_shift_metrics(_settings(SchedulerSettings, values), 1))
        values["scheduler"] = values.get("scheduler") or reachable(scheduler.scheduler_listen)
        tokenizer = claim_ports(_settings(TokenizerSettings, values))
        worker = _settings(WorkerSettings, values)
        replicas = [claim_ports(_shift_metrics(worker, 2 + i), "metrics_listen") for i in range(workers)]
    if workers == 1:
        return tokenizer, scheduler, replicas
    if worker.advertise or split_address(worker.worker_listen)[1]:
        flag = "--advertise" if worker.advertise else "--worker-listen"
        raise CommandError(f"{flag} names one port, which {workers} workers cannot share")
    ids = [worker.worker_id and f"{worker.worker_id}-{number}" for number in range(1, workers + 1)]
    own = zip(replicas, ids, _devices(workers, worker), strict=True)
    return tokenizer, scheduler, [replace(one, worker_id=name, device=device) for one, name, device in own]


def _devices(workers: int, worker: WorkerSettings) -> list[str]:
    """A worker's ranks take consecutive GPUs, from its device on."""
    devices, ranks = [worker.device] * workers, worker.tensor_parallel
    if worker.device in ("auto", "cuda") and worker.backend != "cpu" and (places := _count_gpus() // ranks):
        devices = [f"cuda:{number % places * ranks}" for number in range(workers)]
    if devices[0].startswith("cuda:"):
        _require_room_to_share(worker, devices)
    return devices


def _require_room_to_share(worker: WorkerSettings, devices: list[str]) -> None:
    sharing, share = devices.count(devices[0]), worker.memory_share
    if sharing == 1 or (share * sharing <= 1 if share else worker.kv_cache_tokens):
        return
    each = f"--memory-share {share:g} of it" if share else "all its free memory"
    raise CommandError(
        f"--workers {len(devices)}: {sharing} would share a GPU, and each would take {each};"
        f" set --memory-share {100 // sharing / 100:g} or less,"
        f" or use --workers {len(set(devices))} or --device cpu"
    )


def _count_gpus() -> int:
    return int(_ask_about_gpus() or 0)


def _gpu_warning(worker: WorkerSettings) -> str:
    """A line for the end of the banner, where the services' logs cannot bury it."""
    from shoal.worker.host.gpus import expects_gpu

    warning = expects_gpu(worker.device, worker.backend) and _ask_about_gpus(worker.device, worker.backend)
    return f"\nwarning: {warning}\n" if warning else ""


def _ask_about_gpus(*arguments: str) -> str:
    """Asks another process, as it may import torch. If that fails, so will a worker, which says why."""
    command = [sys.executable, "-P", "-m", "shoal.worker.host.gpus", *arguments]
    asked = subprocess.run(command, capture_output=True, text=True)
    return "" if asked.returncode else asked.stdout.splitlines()[-1]


def reachable(address: str) -> str:
    host, port = split_address(address)
    return f"127.0.0.1:{port}" if is_wildcard(host) else address


def _settings(kind: type[S], values: Mapping[str, Any]) -> S:
    return kind(
        **{each.name: values[each.name] for each in fields(kind) if values.get(each.name) is not None}
    )


def _shift_metrics(settings: S, places: int) -> S:
    if not settings.metrics_listen:
        return settings
    host, port = split_address(settings.metrics_listen)
    return replace(settings, metrics_listen=f"{host}:{port and port + places}")


def _claim_ports(settings: S, ending: str = "listen", *, listeners: ExitStack, reservations: ExitStack) -> S:
    """Chooses a port for each port 0. Refuses a port in use, whose owner's health could pass for ours."""
    chosen: dict[str, Any] = {}
    for field in fields(settings):
        if field.name.endswith(ending) and (address := getattr(settings, field.name)):
            host, port = split_address(address)
            try:
                family, *_, where = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
                if sys.platform == "linux":
                    # Linux hands out no port that is bound, yet lets a service listen there if both sockets
                    # set SO_REUSEADDR. So the port stays ours until its service starts, and over restarts.
                    reservation = reservations.enter_context(socket.socket(family))
                    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    reservation.bind(where[:2])
                    where = reservation.getsockname()
                listener = listeners.enter_context(socket.create_server(where[:2], family=family))
            except (OSError, UnicodeError) as error:
                flag, reason = flag_name(field.name), str(error.args[-1]).partition(" (while")[0]
                raise CommandError(f"{flag} {address}: cannot listen there: {reason}") from None
            chosen[field.name] = f"{host}:{listener.getsockname()[1]}"
    return replace(settings, **chosen)


def _inference_flags(tokenizer: TokenizerSettings) -> InferenceFlags:
    """How this machine reaches the inference port, trusting only the cluster's own certificate."""
    server = InferenceFlags(address=reachable(tokenizer.listen))
    if not (tokenizer.tls_cert and tokenizer.tls_key):
        return server
    from shoal.rpc.tls import public_names

    names = public_names(tokenizer.tls_cert, tokenizer.tls_key)
    name = None if split_address(server.address)[0] in names else names[0].replace("*", "shoal")
    return replace(server, tls_ca=str(Path(tokenizer.tls_cert).absolute()), tls_name=name)


def _banner(tokenizer: TokenizerSettings, scheduler: SchedulerSettings, server: InferenceFlags) -> str:
    script = Path(sysconfig.get_path("scripts")) / "shoal"
    words = [str(script)] if script.exists() else [sys.executable, "-m", "shoal.cli"]
    words += ["generate", "Why is the sky blue?"]
    if server.address != DEFAULT_ADDRESS or os.environ.get("SHOAL_ADDRESS"):
        words += ["--address", server.address]
    for flag, value in (("--tls-ca", server.tls_ca), ("--tls-name", server.tls_name)):
        words += [flag, value] if value else []
    if tokenizer.api_key:
        words += ["--api-key", "YOUR_KEY"]
    return (
        f"\nShoal is ready, serving {tokenizer.served_model_name or tokenizer.model}\n"
        f"  inference  {tokenizer.listen}\n"
        f"  OpenAI API {'https' if tokenizer.tls_cert else 'http'}://{reachable(tokenizer.http_listen)}/v1\n"
        f"  admin      {scheduler.admin_listen}\n"
        f"  scheduler  {scheduler.scheduler_listen}\n"
        f"Ctrl-C stops it. In another terminal, try:\n  {shlex.join(words)}\n"
    )


def _up(workers: int, **values: Any) -> None:
    """Start a whole cluster on this machine. It takes the flags of all three services."""
    from shoal.cli.commands.up import supervisor

    values = services.field_values(values)
    with ExitStack() as stack:
        if values["state_dir"] is None:
            values["state_dir"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-state-"))
        tokenizer, scheduler, replicas = plan(workers, values, stack)
        server = _inference_flags(tokenizer)
        banner = _banner(tokenizer, scheduler, server) + _gpu_warning(replicas[0])
        supervisor.run(tokenizer, scheduler, replicas, server, banner)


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
