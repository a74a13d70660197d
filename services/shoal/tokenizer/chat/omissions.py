"""Detects a template that silently leaves part of a chat out of the prompt."""

import re
from dataclasses import replace

from shoal.common.errors import invalid
from shoal.tokenizer.chat.capabilities import Render
from shoal.tokenizer.chat.conversation import CheckedConversation, Json

_PLACEHOLDER = re.compile(r"shoalpart\d+x")


def with_placeholders(conversation: CheckedConversation) -> tuple[CheckedConversation, dict[str, str]]:
    """A chat of the same shape with a unique placeholder for each part, and the field of each placeholder.

    Searching a prompt for the real text would not do: templates trim and escape it, and a short
    text is found by chance.
    """
    fields: dict[str, str] = {}

    def placeholder(field: str) -> str:
        text = f"shoalpart{len(fields)}x"
        fields[text] = field
        return text

    def renamed(item: Json, field: str) -> Json:
        return item | {"function": item["function"] | {"name": placeholder(field)}}

    messages = [dict(message) for message in conversation.messages]
    for index, message in enumerate(messages):
        field = f"chat.messages[{index}]"
        # A message that is continued may be empty even where the template refuses an empty answer.
        if message["content"] or (conversation.continues and message is messages[-1]):
            message["content"] = placeholder(f"{field} (role {message['role']})")
        if "tool_calls" in message:
            message["tool_calls"] = [renamed(call, f"{field}.tool_calls") for call in message["tool_calls"]]
    tools = [renamed(tool, f"chat.tools[{index}]") for index, tool in enumerate(conversation.tools)]
    return replace(conversation, messages=messages, tools=tools), fields


def check_nothing_omitted(probe: CheckedConversation, fields: dict[str, str], render: Render) -> None:
    found = set(_PLACEHOLDER.findall(render(replace(probe, continues=False))))
    for placeholder, field in fields.items():
        if placeholder not in found:
            raise invalid(f"the model's chat template would leave out {field}")
