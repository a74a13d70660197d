"""`shoal up`: turns one set of flags into the settings of every process of a local cluster."""

import inspect
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from itertools import count
from typing import Annotated, Any, TypeVar

from typer import Option

from shoal.cli.commands import services
from shoal.cli.commands.up.local_cluster import LocalCluster, reachable
from shoal.cli.commands.up.placement import gpu_warning, place
from shoal.cli.input.flags import with_parameters
from shoal.cli.output.terminal import CommandError
from shoal.common.addresses import split_address
from shoal.common.settings import SchedulerSettings, Settings, TokenizerSettings, WorkerSettings, flag_name
from shoal.process.cores import usable_cores

S = TypeVar("S", bound=Settings)

WORKERS_HELP = "How many workers each model gets."

# Flags that `shoal up` leaves unset so that it can choose their values, with the help that says how.
_OWN_DEFAULTS = {
    "scheduler_listen": "Where the scheduler listens for the other services. Unset: a free port.",
    "scheduler": "Where the other services find the scheduler. Unset: where it listens.",
    "metrics_listen": "The tokenizer's metrics. The scheduler, then each worker, take the next ports.",
    "state_dir": "Where weights, pause and limits are remembered. Unset: a temporary folder.",
    "threads": "CPU threads for each worker. Unset: the cores, divided by --workers.",
    "device": "cpu, or cuda:N for all workers. Unset: the GPUs in turn, or else the CPU.",
}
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
        claim_ports = partial(_claim_ports, listeners=listeners, reservations=reservations)
        scheduler = claim_ports(_shift_metrics(_settings(SchedulerSettings, values), 1))
        values["scheduler"] = values.get("scheduler") or reachable(scheduler.scheduler_listen)
        tokenizer = claim_ports(_settings(TokenizerSettings, values))
        numbers = count(2)
        by_model = [
            [claim_ports(_shift_metrics(worker, next(numbers)), "metrics_listen") for _ in range(workers)]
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


def _up(workers: int, **values: Any) -> None:
    """Start a whole cluster on this machine. It takes the flags of all three services.

    With several models, a flag that describes one model, such as --draft-model, is for the first.
    """
    from shoal.cli.commands.up import supervisor

    values = services.last_name_for_one_model(services.field_values(values))
    with ExitStack() as stack:
        if values["state_dir"] is None:
            values["state_dir"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-state-"))
        cluster = plan(workers, values, stack)
        cluster.inference_port()  # A bad certificate is refused before anything starts.
        supervisor.run(cluster, gpu_warning(cluster.workers[0]))


def _parameters() -> list[inspect.Parameter]:
    number = Annotated[int, Option(min=1, max=1024, metavar="N", help=WORKERS_HELP)]
    parameters = [inspect.Parameter("workers", inspect.Parameter.KEYWORD_ONLY, default=1, annotation=number)]
    every = services.fields_of(*services.SERVICES.values())
    every["model"] = services.fields_of(TokenizerSettings)["model"]  # A worker's does not repeat.
    for name, field in every.items():
        parameter = services.parameter(field)
        if name in _OWN_DEFAULTS:
            kind: Any = field.type
            option = Option(help=_OWN_DEFAULTS[name], metavar=field.metadata["metavar"])
            parameter = parameter.replace(default=None, annotation=Annotated[kind | None, option])
        parameters.append(parameter)
    return parameters


up = with_parameters(_up, _parameters())
