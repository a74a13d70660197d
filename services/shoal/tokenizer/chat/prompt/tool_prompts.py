"""The prompts that offer tools to a model when its template does not, or not in a format that Shoal reads."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from shoal.tokenizer.chat.conversation import Json
from shoal.tokenizer.chat.prompt.capabilities import TemplateCapabilities
from shoal.tokenizer.chat.tool_formats import HERMES, HERMES_LIST, JsonCalls, ToolFormat


class ToolResult(NamedTuple):
    tool: str  # the tool's name, or "" if no earlier call gives it
    text: str


@dataclass(frozen=True, slots=True)
class ToolPrompt:
    tool_format: ToolFormat
    describe: Callable[[list[Json], ToolFormat], str]  # the tools, for the system message
    report: Callable[[list[ToolResult]], str]  # the results of one reply's calls, for a user message


def choose_tool_prompt(
    capabilities: TemplateCapabilities, control_tokens: Collection[str], chosen: ToolFormat | None
) -> ToolPrompt:
    """A model whose template or vocabulary knows tools was trained on their results, and needs no advice.

    Advice would also harm such a model: Qwen3.5's template takes any text beside a result for a new question,
    and then drops the reasoning so far.
    """
    has_tool_tokens = any("tool" in token.lower() for token in control_tokens)
    tool_format = chosen or capabilities.tool_format
    if tool_format is not HERMES_LIST and (tool_format or capabilities.shows_tools or has_tool_tokens):
        return ToolPrompt(tool_format or HERMES, _describe_briefly, _report_in_tags)
    # Small changes to this prompt change the outcome a lot. Measure any with benchmarks/tool_loops.py.
    return ToolPrompt(HERMES_LIST, _describe_with_advice, _report_with_advice)


def _describe_briefly(tools: list[Json], tool_format: ToolFormat) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    gap = " " if isinstance(tool_format, JsonCalls) else "_"  # A name in markup cannot have spaces.
    example = tool_format.write(f"tool{gap}name", {f"parameter{gap}name": "value"})
    return f"You can use these tools:\n{listing}\n\nTo call a tool, answer in this form:\n{example}"


def _report_in_tags(results: list[ToolResult]) -> str:
    return "\n".join(f"<tool_response>\n{result.text}\n</tool_response>" for result in results)


def _describe_with_advice(tools: list[Json], tool_format: ToolFormat) -> str:
    """The tags and the list of calls are those on which SmolLM2 was trained."""
    example = tool_format.write("tool_name", {"parameter": "value"})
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
