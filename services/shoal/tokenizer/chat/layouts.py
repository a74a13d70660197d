"""Rewrites a chat into messages that a template can take, without losing any of its content.

Each step rewrites a message from that message and earlier ones alone, or joins it to its neighbour.
So the prompt of one turn is the start of the next turn's, and hits the prefix cache.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from shoal.tokenizer.chat.capabilities import INSTRUCTION_ROLES, SHORT_ID_LENGTH, TemplateCapabilities
from shoal.tokenizer.chat.conversation import CheckedConversation, Json
from shoal.tokenizer.chat.tool_prompts import ToolPrompt, ToolResult

# Nothing but user and assistant messages that take turns, which every chat template is made for.
_PLAINEST = TemplateCapabilities(
    takes_system=False, later_instructions=frozenset(), alternates=True, user_first=True
)


@dataclass(frozen=True, slots=True)
class Layout:
    capabilities: TemplateCapabilities
    tool_prompt: ToolPrompt

    def arrange(self, conversation: CheckedConversation) -> CheckedConversation:
        # The message that the model is to continue stays last, and is not joined to one with calls.
        split = len(conversation.messages) - conversation.continues
        earlier, continued = conversation.messages[:split], conversation.messages[split:]
        earlier = _join_neighbours(earlier, _are_one_reply)
        if not self.capabilities.takes_empty_answer:
            earlier = [message | {"content": " "} if _is_empty(message) else message for message in earlier]
        messages = [*earlier, *continued]

        if self.capabilities.tool_format:
            messages, tools = [self._native(message) for message in messages], conversation.tools
        else:
            messages, tools = self._with_tools_as_text(messages, conversation.tools), []
        messages = self._with_instructions_placed(messages, conversation.involves_tools)
        return replace(conversation, messages=self._with_turns_in_order(messages), tools=tools)

    def _native(self, message: Json) -> Json:
        calls = message.get("tool_calls", ())
        if self.capabilities.one_call_alone and calls and (message["content"] or len(calls) > 1):
            return self._with_written_calls(message)
        return _with_short_ids(message) if self.capabilities.short_ids else message

    def _with_written_calls(self, message: Json) -> Json:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        written = self.tool_prompt.tool_format.write_all((call["name"], call["arguments"]) for call in calls)
        content = "\n".join(filter(None, [message["content"], written]))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

    def _with_tools_as_text(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """Tools are described after the opening instructions, and the user reports their results."""
        plain: list[Json] = []
        calls: list[Json] = []  # the most recent calls, to which the next results belong
        for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                plain.append({"role": "user", "content": self.tool_prompt.report(_results(group, calls))})
                continue
            for message in group:
                plain.append(self._with_written_calls(message))
                calls = message.get("tool_calls", calls)
        if tools:
            description = self.tool_prompt.describe(tools, self.tool_prompt.tool_format)
            plain.insert(len(_opening_instructions(plain)), {"role": "system", "content": description})
        return plain

    def _with_instructions_placed(self, messages: list[Json], involves_tools: bool) -> list[Json]:
        """An instruction that the template would refuse, drop or move becomes a user message in its place."""
        capabilities = self.capabilities
        opening = _opening_instructions(messages)
        rest = [
            message | {"role": "user"}
            if message["role"] in INSTRUCTION_ROLES - capabilities.later_instructions
            else message
            for message in messages[len(opening) :]
        ]
        # Templates write tools around the first message or two, and Llama 3 takes the second for the user's.
        if opening and (involves_tools or capabilities.later_instructions != INSTRUCTION_ROLES):
            opening = [_joined(opening)]
        # In an ordinary chat a template may move the system message, since the model was trained that way.
        # In an agent's loop the move would miss the prefix cache at every turn.
        ordinary = not involves_tools and bool(rest) and rest[0]["role"] == rest[-1]["role"] == "user"
        if not capabilities.takes_system or (capabilities.moves_system and not ordinary):
            opening = [message | {"role": "user"} for message in opening]
        return [*opening, *rest]

    def _with_turns_in_order(self, messages: list[Json]) -> list[Json]:
        if self.capabilities.alternates:
            messages = _join_neighbours(messages, _repeat_a_turn)
        first = len(_opening_instructions(messages))
        if self.capabilities.user_first and first < len(messages) and messages[first]["role"] == "assistant":
            return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]
        return messages


def layouts(
    conversation: CheckedConversation, capabilities: TemplateCapabilities, tool_prompt: ToolPrompt
) -> Iterator[Layout]:
    """Layouts to try in order. The first serves nearly every chat; the rest cover what probing missed."""
    yield Layout(capabilities, tool_prompt)
    if capabilities.tool_format and conversation.involves_tools:
        yield Layout(replace(capabilities, tool_format=None), tool_prompt)
    yield Layout(replace(_PLAINEST, takes_empty_answer=capabilities.takes_empty_answer), tool_prompt)


def _opening_instructions(messages: list[Json]) -> list[Json]:
    return list(takewhile(lambda message: message["role"] in INSTRUCTION_ROLES, messages))


def _results(messages: Iterable[Json], calls: list[Json]) -> list[ToolResult]:
    """Results may come in any order, so each finds the name of its tool by the call's id."""
    names = {call["id"]: call["function"]["name"] for call in calls if call["id"]}
    return [
        ToolResult(names.get(message.get("tool_call_id")) or message.get("name", ""), message["content"])
        for message in messages
    ]


def _is_empty(message: Json) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _are_one_reply(first: Json, second: Json) -> bool:
    """Agents store a reply's reasoning, its text and each of its calls as messages of their own."""
    return first["role"] == second["role"] == "assistant" and (
        _is_empty(first) or "tool_calls" in first or "tool_calls" in second
    )


def _repeat_a_turn(first: Json, second: Json) -> bool:
    return first["role"] == second["role"] in ("user", "assistant") and "tool_calls" not in first


def _join_neighbours(messages: list[Json], belong_together: Callable[[Json, Json], bool]) -> list[Json]:
    groups: list[list[Json]] = []
    for message in messages:
        if groups and belong_together(groups[-1][-1], message):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [_joined(group) for group in groups]


def _joined(messages: list[Json]) -> Json:
    """One message with the role and the name of the first, and the texts and calls of all."""
    if len(messages) == 1:
        return messages[0]
    parts = {
        "content": "\n\n".join(filter(None, (message["content"] for message in messages))),
        "reasoning_content": "\n\n".join(filter(None, (m.get("reasoning_content") for m in messages))),
        "tool_calls": [call for message in messages for call in message.get("tool_calls", ())],
    }
    return messages[0] | {key: value for key, value in parts.items() if value}


def _with_short_ids(message: Json) -> Json:
    """Shortens ids by hashing, so that a call and its result still match, in this and every later turn."""

    def short(call_id: str) -> str:
        if len(call_id) == SHORT_ID_LENGTH and call_id.isalnum():
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:SHORT_ID_LENGTH]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message
