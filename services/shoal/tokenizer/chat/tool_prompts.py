"""The words with which Shoal offers tools when a template cannot do so in a form that Shoal reads."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from shoal.tokenizer.chat.conversation import Json
from shoal.tokenizer.chat.dialects import HERMES, Dialect


@dataclass(frozen=True, slots=True)
class ToolPrompt:
    dialect: Dialect
    describe: Callable[[list[Json], Dialect], str]  # the tools, for the system message
    report: Callable[[list[Json]], str]  # the results of one turn's calls, for a user message


def _describe_by_line(tools: list[Json], dialect: Dialect) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = dialect.write("tool name", {"parameter name": "value"})
    return f"You can use these tools:\n{listing}\n\nTo call a tool, answer in this form:\n{example}"


def _report_in_tags(results: list[Json]) -> str:
    return "\n".join(f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)


TAGGED = ToolPrompt(HERMES, _describe_by_line, _report_in_tags)
