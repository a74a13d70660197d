"""`shoal up`: takes the flags of all three services, plans a local cluster, and runs it."""

import inspect
import tempfile
from contextlib import ExitStack
from typing import Annotated, Any

from typer import Option

from shoal.cli.commands import services
from shoal.cli.commands.up.placement import gpu_warning
from shoal.cli.commands.up.planning import plan
from shoal.cli.input import settings_flags
from shoal.cli.input.signatures import with_parameters
from shoal.common.settings import TokenizerSettings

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


def _up(workers: int, **values: Any) -> None:
    """Start a whole cluster on this machine. It takes the flags of all three services.

    With several models, a flag that describes one model, such as --draft-model, is for the first.
    """
    from shoal.cli.commands.up import supervisor

    values = settings_flags.last_name_for_one_model(settings_flags.field_values(values))
    with ExitStack() as stack:
        if values["state_dir"] is None:
            values["state_dir"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-state-"))
        cluster = plan(workers, values, stack)
        cluster.inference_port()  # A bad certificate is refused before anything starts.
        supervisor.run(cluster, gpu_warning(cluster.workers[0]))


def _parameters() -> list[inspect.Parameter]:
    number = Annotated[int, Option(min=1, max=1024, metavar="N", help=WORKERS_HELP)]
    parameters = [inspect.Parameter("workers", inspect.Parameter.KEYWORD_ONLY, default=1, annotation=number)]
    every = settings_flags.fields_of(*services.SERVICES.values())
    every["model"] = settings_flags.fields_of(TokenizerSettings)["model"]  # Only this --model may repeat.
    for name, field in every.items():
        parameter = settings_flags.parameter(field)
        if name in _OWN_DEFAULTS:
            kind: Any = field.type
            option = Option(help=_OWN_DEFAULTS[name], metavar=field.metadata["metavar"])
            parameter = parameter.replace(default=None, annotation=Annotated[kind | None, option])
        parameters.append(parameter)
    return parameters


up = with_parameters(_up, _parameters())
