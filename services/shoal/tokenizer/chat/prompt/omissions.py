"""Finds out whether a template would silently leave out part of a chat.

The template is given a chat of the same shape with a unique placeholder for each part. Searching a prompt for
the real text would not do: templates trim and escape it, and a short text is found by chance.
"""

import re
from dataclasses import replace

from shoal.common.errors import invalid
from shoal.tokenizer.chat.conversation import CheckedConversation, Json

_PLACEHOLDER = re.compile(r"shoalpart\d+x")


class OmissionCheck:
    """`probe` is the chat of placeholders. With `may_drop_answers`, the assistant's text gets none."""

    def __init__(self, conversation: CheckedConversation, may_drop_answers: bool) -> None:
        self._fields: dict[str, str] = {}  # by placeholder
        messages = [dict(message) for message in conversation.messages]
        for index, message in enumerate(messages):
            field = f"chat.messages[{index}]"
            # A message that is continued may be empty even where the template refuses an empty answer.
            has_text = message["content"] or (conversation.continues and message is messages[-1])
            if has_text and may_drop_answers and message["role"] == "assistant":
                message["content"] = "text"
            elif has_text:
                message["content"] = self._placeholder(f"{field} (role {message['role']})")
            if "tool_calls" in message:
                message["tool_calls"] = [
                    self._renamed(c, f"{field}.tool_calls") for c in message["tool_calls"]
                ]
        tools = [self._renamed(tool, f"chat.tools[{index}]") for index, tool in enumerate(conversation.tools)]
        self.probe = replace(conversation, messages=messages, tools=tools)

    def check(self, prompt: str) -> None:
        """Takes the prompt for `probe`. Raises RequestError if it lacks a part."""
        found = set(_PLACEHOLDER.findall(prompt))
        for placeholder, field in self._fields.items():
            if placeholder not in found:
                raise invalid(f"the model's chat template would leave out {field}")

    def _placeholder(self, field: str) -> str:
        text = f"shoalpart{len(self._fields)}x"
        self._fields[text] = field
        return text

    def _renamed(self, item: Json, field: str) -> Json:
        return item | {"function": item["function"] | {"name": self._placeholder(field)}}
