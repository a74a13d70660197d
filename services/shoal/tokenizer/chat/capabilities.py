"""Finds what a chat template can take, by rendering small sample chats once, at start-up.

A chat is laid out by these capabilities and not by trial, so that a later message never changes how the
earlier ones are written. Each turn of a conversation can therefore hit the prefix cache.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shoal.common.errors import RequestError
from shoal.tokenizer.chat.conversation import ROLES, CheckedConversation, Json, PartJoiner
from shoal.tokenizer.chat.tool_formats import HERMES, LLAMA, ToolFormat

INSTRUCTION_ROLES = frozenset({"system", "developer"})
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SHORT_ID_LENGTH = 9  # Mistral's templates refuse a tool call's id of any other length.

Render = Callable[[CheckedConversation], str]  # raises RequestError if the template refuses

_SAMPLE_TEXT = re.compile(r"sample\d+x")
_SAMPLE_ID = "1" * SHORT_ID_LENGTH
_SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "offered", "description": "", "parameters": {"type": "object", "properties": {}}},
}


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """The defaults describe a template that takes any order of messages, and knows no tools."""

    takes_system: bool = True  # as the first message
    moves_system: bool = False  # into the last user message, as Mistral-Nemo does
    later_instructions: frozenset[str] = INSTRUCTION_ROLES  # the roles that stay in place in mid-chat
    alternates: bool = False  # user and assistant must take turns
    user_first: bool = False  # the assistant may not open the chat
    takes_empty_answer: bool = True
    shows_tools: bool = False  # in any form, even one that Shoal cannot read
    tool_format: ToolFormat | None = None  # the template's own format for calls, if Shoal can parse it
    one_call_alone: bool = False  # a message may have one call and no text, as in Llama 3
    short_ids: bool = False  # a call's id must have SHORT_ID_LENGTH characters
    joiners: Mapping[str, PartJoiner] = field(default_factory=dict)  # for the roles that take parts
    efforts: tuple[str, ...] = EFFORTS  # the values of `reasoning_effort` that the template accepts

    def nearest_effort(self, effort: str) -> str:
        """A tie goes to the higher effort, so that a little reasoning does not become none."""
        wanted = EFFORTS.index(effort)
        return min(reversed(self.efforts), key=lambda each: abs(EFFORTS.index(each) - wanted))


def probe_capabilities(render: Render) -> TemplateCapabilities:
    prober = _Prober(render)
    shows_all = prober.shows_all
    tool_format = prober.tool_format()
    if not shows_all(_chat("user", "assistant", "user")):
        # The samples say nothing about a template that needs a variable, or that shows only one message.
        return TemplateCapabilities(tool_format=tool_format)
    takes_system = shows_all(_chat("system", "user"))
    empty = _chat("user", "assistant", "user")
    empty[1]["content"] = ""
    text_and_calls = [*_chat("user"), _calling("sample2x", "sample3x", text="sample1x")]
    long_id = [*_chat("user"), _calling("called", call_id="call_of_any_length")]
    return TemplateCapabilities(
        takes_system=takes_system,
        moves_system=takes_system and not shows_all(_chat("system", "user", "assistant", "user")),
        later_instructions=frozenset(
            role
            for role in INSTRUCTION_ROLES
            if shows_all(_chat("user", "assistant", role, "user", role, "assistant", "user"))
        ),
        alternates=not shows_all(_chat("user", "user", "assistant", "assistant", "user")),
        user_first=not shows_all(_chat("assistant", "user")),
        takes_empty_answer=shows_all(empty),
        shows_tools="offered" in prober.prompt(_chat("user"), [_SAMPLE_TOOL]),
        tool_format=tool_format,
        one_call_alone=not shows_all(text_and_calls, [_SAMPLE_TOOL]),
        short_ids=not prober.prompt(long_id, [_SAMPLE_TOOL]),
        joiners={role: joiner for role in ROLES if (joiner := prober.joiner(role))},
        efforts=tuple(e for e in EFFORTS if prober.prompt(_chat("user"), reasoning_effort=e)) or EFFORTS,
    )


class _Prober:
    def __init__(self, render: Render) -> None:
        self._render = render

    def prompt(self, messages: list[Json], tools: list[Json] | None = None, **variables: Any) -> str:
        """Returns "" if the template refuses."""
        try:
            return self._render(CheckedConversation(messages, tools or [], variables, continues=False))
        except RequestError:
            return ""

    def shows_all(self, messages: list[Json], tools: list[Json] | None = None) -> bool:
        """Whether every sample text is in the prompt, in the order of the messages."""
        return _SAMPLE_TEXT.findall(self.prompt(messages, tools)) == _SAMPLE_TEXT.findall(str(messages))

    def tool_format(self) -> ToolFormat | None:
        prompt = self.prompt([*_chat("user"), _calling("called")], [_SAMPLE_TOOL])
        call = r'\{\s*"name":\s*"called"'
        if re.search(rf"{HERMES.opener}\s*{call}", prompt):
            return HERMES
        return LLAMA if re.search(rf'{call},\s*"{LLAMA.arguments_key}"', prompt) else None

    def joiner(self, role: str) -> PartJoiner | None:
        """The way of joining that gives the same prompt as a list of parts does, if there is one."""
        before = {"assistant": _chat("user"), "tool": [*_chat("user"), _calling("called")]}.get(role, [])
        after = [] if role in ("user", "tool") else _chat("user")

        def prompt_with(content: object) -> str:
            message = {"role": role, "content": content, "tool_call_id": _SAMPLE_ID}
            return self.prompt([*before, message, *after])

        parts = ["firstpart ", " secondpart"]
        listed = prompt_with([{"type": "text", "text": part} for part in parts])
        if not (found := re.search(r"firstpart(\s*)secondpart", listed)):
            return None
        between = found[1]
        joiners = PartJoiner(between[1:-1]), PartJoiner(between, trims=True)
        return next((joiner for joiner in joiners if prompt_with(joiner.join(parts)) == listed), None)


def _chat(*roles: str) -> list[Json]:
    return [{"role": role, "content": f"sample{index}x"} for index, role in enumerate(roles)]


def _calling(*names: str, text: str = "", call_id: str = _SAMPLE_ID) -> Json:
    calls = [{"id": call_id, "type": "function", "function": {"name": n, "arguments": {}}} for n in names]
    return {"role": "assistant", "content": text, "tool_calls": calls}
