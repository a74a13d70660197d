"""The ways in which models write reasoning and tool calls."""

import json
from dataclasses import dataclass
from typing import Any

THINK = "<think>"
END_THINK = "</think>"


@dataclass(frozen=True, slots=True)
class Dialect:
    """A call is a JSON object with "name" and `arguments_key`."""

    opener: str
    closer: str
    arguments_key: str
    # Bare calls need no opener, and so count only at the start of the answer.
    bare: bool

    def write(self, name: str, arguments: Any) -> str:
        call = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return call if self.bare else f"{self.opener}\n{call}\n{self.closer}"


HERMES = Dialect("<tool_call>", "</tool_call>", "arguments", bare=False)
LLAMA = Dialect("<|python_tag|>", "", "parameters", bare=True)

MARKERS = (THINK, END_THINK, HERMES.opener, HERMES.closer, LLAMA.opener)


def partial_marker(text: str, marker: str) -> tuple[str, str]:
    """Splits off the end of `text` that may grow into `marker`, whose first character is in it once."""
    start = text.rfind(marker[0], -len(marker))
    return (text[:start], text[start:]) if start >= 0 and marker.startswith(text[start:]) else (text, "")
