"""The commands that run one service. Their flags are the fields of its settings."""

import importlib
from typing import Any

from shoal.cli.input.settings_flags import field_values, fields_of, last_name_for_one_model, parameter
from shoal.cli.input.signatures import Command, with_parameters
from shoal.cli.output.terminal import requiring_server_extra
from shoal.common.settings import SchedulerSettings, Settings, TokenizerSettings, WorkerSettings

SERVICES: dict[str, type[Settings]] = {
    "tokenizer": TokenizerSettings,
    "scheduler": SchedulerSettings,
    "worker": WorkerSettings,
}
_SUMMARIES = {
    "tokenizer": "Run a tokenizer service, the cluster's front door.",
    "scheduler": "Run the scheduler, which queues, routes and controls.",
    "worker": "Run a worker, which holds one copy of the model.",
}


def command(name: str) -> Command:
    def run(**values: Any) -> None:
        settings = SERVICES[name](**last_name_for_one_model(field_values(values)))
        with requiring_server_extra():
            importlib.import_module(f"shoal.{name}.main").run(settings)

    run.__doc__ = _SUMMARIES[name]
    return with_parameters(run, [parameter(field) for field in fields_of(SERVICES[name]).values()])
