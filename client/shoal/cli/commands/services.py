"""The commands that run one service. Their flags are the fields of its settings."""

import importlib
import inspect
import logging
import os
from collections.abc import Mapping
from dataclasses import Field, fields
from typing import Annotated, Any

from typer import CallbackParam, Context, Option

from shoal.cli.input.flags import Command, with_parameters
from shoal.cli.output.terminal import CommandError, note
from shoal.common.settings import (
    DEFAULT_MODEL,
    SchedulerSettings,
    Settings,
    TokenizerSettings,
    WorkerSettings,
    flag_name,
)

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


_MAY_HOLD_SPACES = ("model", "served_model_name")


def variable_name(name: str) -> str:
    return "SHOAL_" + name.replace("-", "_").upper()


def _split_variable_at_lines(context: Context, flag: CallbackParam, values: list[str] | None) -> Any:
    """Typer splits a repeated flag's variable at all white space, but a folder or a name may hold spaces."""
    source = context.get_parameter_source(str(flag.name))
    if source is None or source.name != "ENVIRONMENT":
        return values
    return [line for line in os.environ[str(flag.envvar)].splitlines() if line.strip()]


def parameter(field: Field[Any]) -> inspect.Parameter:
    declaration = flag_name(field.name)
    if field.default is True:
        declaration += "/" + flag_name(f"no_{field.name}")
    metavar = field.metadata["metavar"] or "|".join(field.metadata.get("choices", ())) or None
    repeats = field.metadata.get("repeats")
    callback = _split_variable_at_lines if repeats and field.name in _MAY_HOLD_SPACES else None
    option = Option(declaration, help=field.metadata["help"], metavar=metavar, callback=callback)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=[field.default] if repeats and field.default else field.default,
        annotation=Annotated[list[str] | None if repeats else field.type, option],
    )


def field_values(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags' values as the settings take them, with those of a repeated flag on a line each."""
    values = {}
    for name, value in flags.items():
        given = value if isinstance(value, list) else [value]
        if "" in given:  # An empty value is usually an unset shell variable, and must not mean the default.
            raise CommandError(f"{flag_name(name)} is empty")
        # A repeated flag's variable is split at spaces, so a blank key would pass for no key at all.
        if value in (None, []) and os.environ.get(variable_name(name), "").isspace():
            raise CommandError(f"{variable_name(name)} holds only white space; give it a value, or unset it")
        values[name] = "\n".join(value) if isinstance(value, list) else value
    return values


def last_name_for_one_model(values: dict[str, Any]) -> dict[str, Any]:
    """With one model, these flags are overridden by repeating them, as any flag that takes one value is."""
    models, names = (str(values.get(name) or "").split("\n") for name in ("model", "served_model_name"))
    if len(set(models)) > 1:
        return values
    for name, given in (("model", models), ("served_model_name", names)):
        if len(given) > 1:
            note(f"warning: {flag_name(name)} is given {len(given)} times, and only the last counts")
            values = values | {name: given[-1]}
    return values


def command(name: str) -> Command:
    def run(**values: Any) -> None:
        settings = SERVICES[name](**last_name_for_one_model(field_values(values)))
        try:
            importlib.import_module(f"shoal.{name}.main").run(settings)
        except ModuleNotFoundError as error:
            raise needs_extra(error) from None

    run.__doc__ = _SUMMARIES[name]
    return with_parameters(run, [parameter(field) for field in fields_of(SERVICES[name]).values()])


def fields_of(*kinds: type[Settings]) -> dict[str, Field[Any]]:
    """The fields of these settings classes by name. Where several have a field, the last one's counts."""
    return {field.name: field for kind in kinds for field in fields(kind)}


def fetch(
    model: Annotated[
        str, Option(metavar="NAME_OR_FOLDER", help="A model hub name, with :TAG for a GGUF model.")
    ] = DEFAULT_MODEL,
    revision: Annotated[
        str | None, Option("--revision", metavar="REVISION", help="Its commit, tag or branch. Unset: main.")
    ] = None,
    random_weights: Annotated[bool, Option("--random-weights", help="Leave out the weights.")] = False,
) -> None:
    """Download a model into the cache, and print its folder or its GGUF file."""
    from shoal.checkpoint import hub

    logging.basicConfig(format="%(message)s")
    hub.log.setLevel(logging.INFO)
    try:
        # SHOAL_MODEL may list a tokenizer's several models.
        for each in TokenizerSettings(model=model.strip("\n") or model, revision=revision).each_model():
            print(hub.fetch(each.source, weights=not random_weights))
    except ModuleNotFoundError as error:
        raise needs_extra(error) from None


def needs_extra(error: ModuleNotFoundError) -> CommandError:
    return CommandError(
        f"{error.name} is not installed: the services need Shoal's `server` extra "
        "(in a clone: pip install '.[server]')"
    )
