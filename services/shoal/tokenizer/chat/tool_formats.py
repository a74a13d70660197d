"""The formats in which models write reasoning and tool calls."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

THINK = "<think>"
END_THINK = "</think>"
# The whitespace that may stand between the parts of a call. It is bounded, so a model cannot pad for ever.
SPACE = r" |\n[ \t]{0,16}"


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """A call is a JSON object with "name" and `arguments_key`, between the markers `opener` and `closer`."""

    opener: str
    closer: str
    arguments_key: str
    # Bare calls need no opener, and so count only at the start of the answer.
    bare: bool
    # One pair of markers holds all the calls, as a JSON list. Otherwise each call has its own pair.
    listed: bool = False

    def write(self, name: str, arguments: Any) -> str:
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Iterable[tuple[str, Any]]) -> str:
        """The text of a message that makes these calls, each a name and its arguments. "" for none."""
        objects = [
            json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
            for name, arguments in calls
        ]
        if self.listed and objects:
            return f"{self.opener}[{', '.join(objects)}]{self.closer}"
        return "\n".join(each if self.bare else f"{self.opener}\n{each}\n{self.closer}" for each in objects)


HERMES = ToolFormat("<tool_call>", "</tool_call>", "arguments", bare=False)
LISTED = ToolFormat("<tool_call>", "</tool_call>", "arguments", bare=False, listed=True)  # SmolLM2's
LLAMA = ToolFormat("<|python_tag|>", "", "parameters", bare=True)

MARKERS = (THINK, END_THINK, HERMES.opener, HERMES.closer, LLAMA.opener)


def partial_marker(text: str, marker: str) -> tuple[str, str]:
    """Splits off the end of `text` that may grow into `marker`, whose first character must not recur."""
    start = text.rfind(marker[0], -len(marker))
    return (text[:start], text[start:]) if start >= 0 and marker.startswith(text[start:]) else (text, "")
