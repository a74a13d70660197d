"""Rewrites a chat into messages that a template can take, without losing any of its content.

Each step rewrites a message from that message and earlier ones alone, or joins it to its neighbour.
So the prompt of one turn is the start of the next turn's, and hits the prefix cache.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from shoal.tokenizer.chat.conversation import CheckedConversation, Json
from shoal.tokenizer.chat.prompt import call_history
from shoal.tokenizer.chat.prompt.capabilities import INSTRUCTION_ROLES, TemplateCapabilities
from shoal.tokenizer.chat.prompt.tool_prompts import ToolPrompt, ToolResult
from shoal.tokenizer.chat.tool_formats import NamedCalls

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

        is_native, tools = self.capabilities.tool_format is not None, conversation.tools
        messages = self._with_native_calls(messages) if is_native else self._with_calls_as_text(messages)
        if tools and not (is_native and self.capabilities.shows_tools):
            description = self.tool_prompt.describe(tools, self.tool_prompt.tool_format)
            messages.insert(len(_opening_instructions(messages)), {"role": "system", "content": description})
            tools = []
        messages = self._with_instructions_placed(messages, conversation.involves_tools)
        return replace(conversation, messages=self._with_turns_in_order(messages), tools=tools)

    def _with_native_calls(self, messages: list[Json]) -> list[Json]:
        tool_format = self.capabilities.tool_format
        if isinstance(tool_format, NamedCalls) and tool_format.between_calls is None:
            messages = call_history.with_one_call_at_a_time(messages)
        if isinstance(tool_format, NamedCalls) and tool_format.numbered:
            messages = call_history.with_numbered_ids(messages)
        if self.capabilities.text_as_reasoning:
            messages = call_history.with_text_as_reasoning(messages)
        return [self._native(message) for message in messages]

    def _native(self, message: Json) -> Json:
        capabilities, calls = self.capabilities, message.get("tool_calls", ())
        takes_text = capabilities.takes_text_with_calls or capabilities.text_as_reasoning
        fits = (takes_text or not message["content"]) and (capabilities.takes_several_calls or len(calls) < 2)
        if calls and not (capabilities.shows_calls and fits):
            return self._with_written_calls(message)
        return call_history.with_short_ids(message) if capabilities.short_ids else message

    def _with_written_calls(self, message: Json) -> Json:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        written = self.tool_prompt.tool_format.write_all((call["name"], call["arguments"]) for call in calls)
        content = "\n".join(filter(None, [message["content"], written]))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

    def _with_calls_as_text(self, messages: list[Json]) -> list[Json]:
        """Calls go into the assistant's text, and the user reports their results."""
        plain: list[Json] = []
        calls: list[Json] = []  # the most recent calls, to which the next results belong
        for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                plain.append({"role": "user", "content": self.tool_prompt.report(_results(group, calls))})
                continue
            for message in group:
                plain.append(self._with_written_calls(message))
                calls = message.get("tool_calls", calls)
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
        questions = [index for index, message in enumerate(rest) if message["role"] == "user"]
        if (
            opening
            and capabilities.moves_system
            and capabilities.tool_format
            and involves_tools
            and questions
        ):
            # Such a template moves its tools too, and would drop the system message after a tool's result.
            rest[questions[-1]] = _joined([opening[0] | {"role": "user"}, rest[questions[-1]]])
            return rest
        ordinary = not involves_tools and bool(rest) and rest[0]["role"] == rest[-1]["role"] == "user"
        if not capabilities.takes_system or (capabilities.moves_system and not ordinary):
            opening = [message | {"role": "user"} for message in opening]
        return [*opening, *rest]

    def _with_turns_in_order(self, messages: list[Json]) -> list[Json]:
        if self.capabilities.alternates:
            messages = _join_neighbours(messages, _repeat_a_turn)
        if self.capabilities.answers_results:
            messages = _with_results_answered(messages)
        first = len(_opening_instructions(messages))
        if self.capabilities.user_first and first < len(messages) and messages[first]["role"] == "assistant":
            return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]
        return messages


def layouts(
    conversation: CheckedConversation, capabilities: TemplateCapabilities, tool_prompt: ToolPrompt
) -> Iterator[Layout]:
    """Layouts to try in order. The first serves nearly every chat; the rest cover what probing missed."""
    yield Layout(capabilities, tool_prompt)
    if isinstance(capabilities.tool_format, NamedCalls) and conversation.tools:
        # gpt-oss's template fails on some schemas, such as an enum of numbers with a default.
        yield Layout(replace(capabilities, shows_tools=False), tool_prompt)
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


def _with_results_answered(messages: list[Json]) -> list[Json]:
    answered: list[Json] = []
    for message in messages:
        if answered and answered[-1]["role"] == "tool" and message["role"] == "user":
            answered.append({"role": "assistant", "content": " "})
        answered.append(message)
    return answered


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
