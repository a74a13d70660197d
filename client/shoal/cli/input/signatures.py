"""Gives a command a computed list of flags. Typer reads flags only from a function's signature."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from typing import Any

Command = Callable[..., None]


def with_parameters(command: Command, parameters: Sequence[inspect.Parameter]) -> Command:
    """Replaces the command's signature with these parameters."""
    keywords = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in keywords}
    return command


def grouped(command: Command) -> Command:
    """A parameter whose type is a dataclass becomes one flag for each of that class's fields."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(each.annotation).parameters
        for name, each in own.items()
        if isinstance(each.annotation, type) and is_dataclass(each.annotation)
    }

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, members in groups.items():
            values[name] = own[name].annotation(**{member: values.pop(member) for member in members})
        command(**values)

    flags = [flag for name in own for flag in groups.get(name, {name: own[name]}).values()]
    return with_parameters(run, flags)
