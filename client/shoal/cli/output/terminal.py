"""Printing. Text from models, servers and users is escaped before it reaches a terminal."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from typing import Any, TextIO

from shoal.common.fingerprints import short

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_CONTROLS[ord("\r")] = ""


class CommandError(Exception):
    """The command cannot go on. The message is one line that says why."""


@contextmanager
def requiring_server_extra() -> Iterator[None]:
    """For code that imports the services, whose dependencies an install of only the client lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CommandError(
            f"{error.name} is not installed: the services need Shoal's `server` extra "
            "(in a clone: pip install '.[server]')"
        ) from None


def escape_controls(text: str) -> str:
    """Escapes control characters one by one, so an escape sequence split over chunks is caught too."""
    return text.translate(_CONTROLS)


def write(text: str, stream: TextIO) -> None:
    """Escapes the text for a terminal. A pipe or a file gets it unchanged."""
    stream.write(escape_controls(text) if stream.isatty() else text)
    stream.flush()


def note(line: str) -> None:
    """Prints a line for the user on standard error."""
    print(escape_controls(line), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    def plain(each: Any) -> Any:
        if isinstance(each, datetime):
            return each.isoformat(timespec="milliseconds")
        return list(each) if isinstance(each, bytes) else asdict(each)

    print(json.dumps(value, default=plain, indent=2), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(each, overflow="fold") for each in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_controls(str(cell))) for cell in row))
    # In a pipe, a row stays on one line.
    Console(width=None if sys.stdout.isatty() else 100_000).print(table)


def first_few(names: Sequence[str], most: int) -> str:
    """Joins at most that many names, and shows whether there are more."""
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def name_weights(version: str = "", fingerprint: str = "") -> str:
    """A label may be used twice, so the start of the fingerprint goes with it."""
    start = short(fingerprint)
    return f"{version} ({start})" if version and start not in (version, "") else version or start
