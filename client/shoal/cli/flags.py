"""Flags that several commands share, and the means of giving a command a computed list of flags."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Annotated, Any

from typer import Option

from shoal.cli.files import grammar_argument, json_argument

Command = Callable[..., None]

Address = Annotated[str, Option(metavar="HOST:PORT", help="The tokenizer service's address.")]
DEFAULT_ADDRESS = "127.0.0.1:50051"
ApiKey = Annotated[str | None, Option(metavar="KEY", help="The key that the server asks for.")]
AsJson = Annotated[bool, Option("--json", help="Print the whole result as JSON.")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="Give up after this long. Unset: never.")]


@dataclass(frozen=True)
class ConstraintFlags:
    json_schema: Annotated[str | None, Option(metavar="FILE_OR_JSON", help="A JSON Schema to satisfy.")] = (
        None
    )
    regex: Annotated[str | None, Option(metavar="PATTERN", help="A pattern to match in full.")] = None
    ebnf: Annotated[str | None, Option(metavar="FILE_OR_TEXT", help="A GBNF or Lark grammar.")] = None
    structural_tag: Annotated[str | None, Option(metavar="FILE_OR_JSON", help="Tagged structures.")] = None
    choice: Annotated[list[str] | None, Option(metavar="TEXT", help="An allowed answer. Repeat it.")] = None

    def arguments(self) -> dict[str, Any]:
        return {
            "json_schema": json_argument(self.json_schema, "--json-schema"),
            "regex": self.regex,
            "ebnf": grammar_argument(self.ebnf, "--ebnf"),
            "structural_tag": json_argument(self.structural_tag, "--structural-tag"),
            "choices": self.choice,
        }


def with_parameters(command: Command, parameters: Sequence[inspect.Parameter]) -> Command:
    """Typer reads a command's flags from its signature."""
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

    return with_parameters(
        run, [flag for name in own for flag in groups.get(name, {name: own[name]}).values()]
    )
