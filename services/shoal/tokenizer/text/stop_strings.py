"""Finds stop strings in text that arrives in pieces, and holds back whatever may be the start of one."""

from bisect import bisect_left
from collections.abc import Sequence

_FEW = 2  # With more strings than this, it is quicker to ask first whether any ends in the new text.


class StopStrings:
    def __init__(self, strings: Sequence[str]) -> None:
        """`strings` are sorted, and none is empty."""
        self.matched = ""
        self._strings = tuple(strings)
        self._held = ""

    def feed(self, text: str, armed: bool = True) -> str:
        """Returns the text that is now certain. A string that ends while not `armed` is let through."""
        if not self._strings:
            return text
        seen, window = len(self._held), self._held + text
        if armed and (len(self._strings) <= _FEW or self._one_ends_after(window, seen)):
            places = ((window.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._strings)
            if found := [place for place in places if place[0] >= 0]:
                cut, self.matched = min(found)
                self._held = ""
                return window[:cut]
        cut = next((start for start in range(len(window)) if self._begins_one(window[start:])), len(window))
        self._held = window[cut:]
        return window[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _one_ends_after(self, window: str, seen: int) -> bool:
        return any(window.endswith(self._strings, 0, end + 1) for end in range(seen, len(window)))

    def _begins_one(self, text: str) -> bool:
        after = bisect_left(self._strings, text)
        return after < len(self._strings) and self._strings[after].startswith(text)
