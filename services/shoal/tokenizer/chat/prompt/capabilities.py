"""Finds what a chat template can take, by rendering small sample chats once, at start-up.

A chat is laid out by these capabilities and not by trial, so that a later message never changes how the
earlier ones are written. Each turn of a conversation can therefore hit the prefix cache.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shoal.common.errors import RequestError
from shoal.tokenizer.chat.conversation import ROLES, CheckedConversation, Json, PartJoiner
from shoal.tokenizer.chat.prompt.call_history import with_numbered_ids
from shoal.tokenizer.chat.recognition import SAMPLE_TOOL_NAME, recognise_tool_format
from shoal.tokenizer.chat.tool_formats import HARMONY, KIMI, SHORT_ID_LENGTH, ToolFormat

INSTRUCTION_ROLES = frozenset({"system", "developer"})
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_EFFORTS = ("low", "medium", "high")  # Its template prints any word, but gpt-oss knows only these.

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
    shows_calls: bool = False  # Otherwise Shoal writes earlier calls into their message's content.
    takes_several_calls: bool = True  # in one message
    takes_text_with_calls: bool = True  # and writes that text before them
    text_as_reasoning: bool = False  # the only place for text before a call is the call's reasoning
    answers_results: bool = False  # the assistant must speak between a tool's result and the user
    short_ids: bool = False  # a call's id must have SHORT_ID_LENGTH characters
    joiners: Mapping[str, PartJoiner] = field(default_factory=dict)  # for the roles that take parts
    efforts: tuple[str, ...] = EFFORTS  # the values of `reasoning_effort` that the template accepts

    def nearest_effort(self, effort: str) -> str:
        """A tie goes to the higher effort, so that a little reasoning does not become none."""
        wanted = EFFORTS.index(effort)
        return min(reversed(self.efforts), key=lambda each: abs(EFFORTS.index(each) - wanted))


def probe_capabilities(
    render: Render, source: str, tokens: Collection[str], chosen: ToolFormat | None
) -> TemplateCapabilities:
    """`tokens` are the vocabulary's added tokens, and `chosen` overrides the template's format for calls."""
    prober = _Prober(render, numbers_ids=KIMI.opener in source)
    shows_all = prober.shows_all
    with_tools = prober.tool_capabilities(source, tokens, chosen)
    if not shows_all(_chat("user", "assistant", "user")):
        # The samples say nothing about a template that needs a variable, or that shows only one message.
        return with_tools
    takes_system = shows_all(_chat("system", "user"))
    empty = _chat("user", "assistant", "user")
    empty[1]["content"] = ""
    long_id = [*_chat("user"), _calling(SAMPLE_TOOL_NAME, call_id="call_of_any_length")]
    called = [
        *_chat("user"),
        _calling("sample1x"),
        {"role": "tool", "content": "", "tool_call_id": _SAMPLE_ID},
    ]
    reasoned = [*_chat("user"), {"reasoning_content": "sample1x"} | _calling("sample2x")]
    takes_text = shows_all([*_chat("user"), _calling("sample2x", text="sample1x")], [_SAMPLE_TOOL])
    efforts = _HARMONY_EFFORTS if chosen is HARMONY else EFFORTS
    return replace(
        with_tools,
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
        takes_several_calls=shows_all([*_chat("user"), _calling("sample1x", "sample2x")], [_SAMPLE_TOOL]),
        takes_text_with_calls=takes_text,
        text_as_reasoning=with_tools.tool_format is HARMONY or (not takes_text and shows_all(reasoned)),
        answers_results=shows_all([*called, *_chat("assistant", "user")])
        and not shows_all([*called, *_chat("user")]),
        short_ids=not prober.prompt(long_id, [_SAMPLE_TOOL]),
        joiners={role: joiner for role in ROLES if (joiner := prober.joiner(role))},
        efforts=tuple(e for e in efforts if prober.prompt(_chat("user"), reasoning_effort=e)) or efforts,
    )


class _Prober:
    """Renders sample chats.

    With `numbers_ids`, calls get Kimi's ids, since Kimi's templates may show a call's name nowhere else.
    """

    def __init__(self, render: Render, numbers_ids: bool) -> None:
        self._render, self._numbers_ids = render, numbers_ids

    def prompt(self, messages: list[Json], tools: list[Json] | None = None, **variables: Any) -> str:
        """Returns "" if the template refuses."""
        messages = with_numbered_ids(messages) if self._numbers_ids else messages
        try:
            return self._render(CheckedConversation(messages, tools or [], variables, continues=False))
        except RequestError:
            return ""

    def shows_all(self, messages: list[Json], tools: list[Json] | None = None) -> bool:
        """Whether every sample text is in the prompt, in the order of the messages."""
        return _SAMPLE_TEXT.findall(self.prompt(messages, tools)) == _SAMPLE_TEXT.findall(str(messages))

    def tool_capabilities(
        self, source: str, tokens: Collection[str], chosen: ToolFormat | None
    ) -> TemplateCapabilities:
        offering = self.prompt(_chat("user"), [_SAMPLE_TOOL])
        calling = self.prompt([*_chat("user"), _calling(SAMPLE_TOOL_NAME)], [_SAMPLE_TOOL])
        shows_tools = "offered" in offering
        shows_calls = calling.count(SAMPLE_TOOL_NAME) > offering.count(SAMPLE_TOOL_NAME)
        own = recognise_tool_format(calling if shows_calls else offering + source)
        # R1's distillations have its template without its tokens, so they never learnt its format.
        if own and not (shows_calls or shows_tools or own.opener in tokens):
            own = None
        if chosen and chosen is not own:
            # A template with another format would teach the model that one, so it is not given the tools.
            own = chosen if shows_tools and own is None else None
        return TemplateCapabilities(shows_tools=shows_tools, tool_format=own, shows_calls=shows_calls)

    def joiner(self, role: str) -> PartJoiner | None:
        """The way of joining that gives the same prompt as a list of parts does, if there is one."""
        before = {"assistant": _chat("user"), "tool": [*_chat("user"), _calling(SAMPLE_TOOL_NAME)]}.get(
            role, []
        )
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
    functions = [{"name": name, "arguments": {"key": "value"}} for name in names]
    calls = [{"id": call_id, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": text, "tool_calls": calls}
