"""The words with which Shoal offers tools when a template cannot do so in a form that Shoal reads."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from shoal.tokenizer.chat.capabilities import Habits
from shoal.tokenizer.chat.conversation import Json
from shoal.tokenizer.chat.dialects import HERMES, LISTED, Dialect


class ToolResult(NamedTuple):
    tool: str  # its name, or "" if no earlier call says
    text: str


@dataclass(frozen=True, slots=True)
class ToolPrompt:
    dialect: Dialect
    describe: Callable[[list[Json], Dialect], str]  # the tools, for the system message
    report: Callable[[list[ToolResult]], str]  # the results of one reply's calls, for a user message


def choose_tool_prompt(habits: Habits, control_tokens: Collection[str]) -> ToolPrompt:
    """A model whose template or vocabulary knows tools was trained on results, and needs no coaching.

    Coaching would also harm it: Qwen3.5's template takes any text beside a result for a new question, and
    then drops the reasoning so far.
    """
    if habits.dialect or habits.shows_tools or any("tool" in token.lower() for token in control_tokens):
        return replace(_TAGGED, dialect=habits.dialect or HERMES)
    return _COACHED


def _describe_briefly(tools: list[Json], dialect: Dialect) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = dialect.write("tool name", {"parameter name": "value"})
    return f"You can use these tools:\n{listing}\n\nTo call a tool, answer in this form:\n{example}"


def _report_in_tags(results: list[ToolResult]) -> str:
    return "\n".join(f"<tool_response>\n{result.text}\n</tool_response>" for result in results)


def _describe_with_advice(tools: list[Json], dialect: Dialect) -> str:
    """The tags and the list of calls are those on which SmolLM2 was trained."""
    example = dialect.write("tool_name", {"parameter": "value"})
    return (
        "You are an assistant that can call functions. "
        f"You have access to these tools:\n<tools>{json.dumps(tools, ensure_ascii=False)}</tools>\n\n"
        f"To call tools, reply in exactly this format:\n{example}\n\n"
        "Answer greetings and questions of general knowledge yourself, in plain text. "
        "Whenever a tool can give what the user asks for, call it, with the values that the user gave."
    )


def _report_with_advice(results: list[ToolResult]) -> str:
    """SmolLM2 tends to repeat its call if results are in tags, or if the advice mentions calls or tools."""
    lines = [f"The {f'{tool} ' if tool else ''}tool returned: {text}" for tool, text in results]
    # The condition leaves room for a further call, for a model that can tell when it needs one.
    advice = "If you now know the answer, tell me in a sentence or more."
    return "\n".join([*lines, "", advice])


_TAGGED = ToolPrompt(HERMES, _describe_briefly, _report_in_tags)
# Small changes to these words change the outcome a lot. Measure any with benchmarks/tool_loops.py.
_COACHED = ToolPrompt(LISTED, _describe_with_advice, _report_with_advice)
