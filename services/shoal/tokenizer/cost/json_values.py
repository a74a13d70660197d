"""Measures JSON without parsing it.

Python's parser holds the GIL until it is done, and turns the three bytes of `{},` into seventy.
"""

from itertools import accumulate

from shoal.common.errors import invalid

MAX_DEPTH = 128

_SLICE_BYTES = 2**16
_OTHER_BYTES = bytes(set(range(256)) - set(b"[]{},:"))
_DEPTH_CHANGES = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1), **dict.fromkeys(b",:", 0)}


class JsonValueCounter:
    """A count over one or more texts, in which each unit stands for about 40 bytes of memory.

    A number counts 1; a string, an array or an object counts 4; and a key adds 6 to its value. Every 10
    levels of nesting add 1, since a chat template may indent each value by its depth.
    """

    def __init__(self, most: int, scope: str) -> None:
        self._most, self._scope = most, scope
        self._count = 0.0

    def add(self, text: bytes, field: str) -> None:
        """`text` is UTF-8. Raises INVALID_ARGUMENT as soon as a limit is passed."""
        unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        depth = in_string = 0
        for start in range(0, len(unescaped), _SLICE_BYTES):
            parts = unescaped[start : start + _SLICE_BYTES].split(b'"')
            marks = b"".join(parts[in_string::2]).translate(None, _OTHER_BYTES)
            quotes = len(parts) - 1
            in_string = (in_string + quotes) % 2
            depths = list(accumulate(map(_DEPTH_CHANGES.__getitem__, marks), initial=depth))
            depth = depths[-1]
            if max(depths) > MAX_DEPTH:
                raise invalid(f"{field} is nested too deeply: the limit is {MAX_DEPTH} levels")
            if min(depths) < 0:
                return  # The text is not JSON, and the parser will stop there too and say why.
            large = quotes / 2 + sum(map(marks.count, b"[{:"))
            self._count += marks.count(b",") + 3 * large + sum(depths) / 10
            if self._count > self._most:
                raise invalid(
                    f"{field} has too many JSON values: the limit for {self._scope} is {self._most:,},"
                    " where a string, an array or an object counts 4, and a key 6"
                )
