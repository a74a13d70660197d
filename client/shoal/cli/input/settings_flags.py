"""Turns the fields of the services' settings into flags, and the flags' values back into fields."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import Field, fields
from typing import Annotated, Any

from typer import CallbackParam, Context, Option

from shoal.cli.output.terminal import CommandError, note
from shoal.common.settings import Settings, flag_name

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
    """Unless several different models are given, the last --model and --served-model-name count."""
    models, names = (str(values.get(name) or "").split("\n") for name in ("model", "served_model_name"))
    if len(set(models)) > 1:
        return values
    for name, given in (("model", models), ("served_model_name", names)):
        if len(given) > 1:
            note(f"warning: {flag_name(name)} is given {len(given)} times, and only the last counts")
            values = values | {name: given[-1]}
    return values


def fields_of(*kinds: type[Settings]) -> dict[str, Field[Any]]:
    """The fields of these settings classes by name. Where several have a field, the last one's counts."""
    return {field.name: field for kind in kinds for field in fields(kind)}
