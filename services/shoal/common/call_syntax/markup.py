"""Markup is the fixed text of a format, such as "\\n<function=". This module cuts it into pieces.

A marker is a piece of markup that a model's vocabulary may have as one token, such as "<tool_call>".
"""

import re
from functools import cache

_MARKER = r"<[^<>]+>|\[/?[A-Z_]+]"
_CUTS = re.compile(rf"(\s+|{_MARKER})")


@cache
def pieces_of(markup: str) -> tuple[str, ...]:
    """Cuts markup into its markers, its runs of whitespace, and the text between those."""
    return tuple(filter(None, _CUTS.split(markup)))


def markers_in(*markup: str) -> frozenset[str]:
    return frozenset(marker for each in markup for marker in re.findall(_MARKER, each))


def partial_marker(text: str, marker: str) -> tuple[str, str]:
    """Splits off the longest end of `text` that may grow into `marker`."""
    start = text.find(marker[0], -len(marker))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return (text[:start], text[start:]) if start >= 0 else (text, "")
