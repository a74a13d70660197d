"""Finds a call that a model has begun out of place: inside its reasoning, or without the opener.

Models do both often enough to stall an agent. Since prose may quote a format's markup, only a head that has
the whole name of an offered tool counts.
"""

from collections.abc import Iterable

from shoal.common.call_syntax.markup import partial_marker


class CallHeads:
    """A head is `marker`, then `before_name`, then one of `names`."""

    def __init__(self, marker: str, before_name: str, names: Iterable[str]) -> None:
        self.marker = marker
        self._heads = tuple(marker + before_name + name for name in names)

    def find(self, text: str) -> tuple[int, bool]:
        """Where the first head starts, and True. Otherwise where one may yet start, and False."""
        start = text.find(self.marker)
        while start >= 0:
            if text.startswith(self._heads, start):
                return start, True
            if any(len(text) - start < len(head) and head.startswith(text[start:]) for head in self._heads):
                return start, False
            start = text.find(self.marker, start + 1)
        return len(partial_marker(text, self.marker)[0]), False
