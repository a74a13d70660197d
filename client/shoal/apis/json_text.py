"""Writes JSON text, and joins pieces of it without parsing them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Json = dict[str, Any]

encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def merged(*objects: str) -> str:
    """The JSON text of one object that has the fields of all of these, which are JSON text already."""
    return "{" + ",".join(text[1:-1] for text in objects if text != "{}") + "}"


def array_text(slices: Iterable[Sequence[object]]) -> Iterator[str]:
    """The JSON text of one array that holds the items of all the slices."""
    yield "["
    for number, items in enumerate(filter(None, slices)):
        yield ("," if number else "") + encode(items)[1:-1]
    yield "]"
