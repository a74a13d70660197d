"""Ways to put tools, calls and results before a template, and a test of whether it kept them."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from shoal.runtime.errors import invalid
from shoal.tokenizer.chat.conversation import Conversation, Json
from shoal.tokenizer.chat.dialects import HERMES, Dialect

_LABEL = re.compile(r"shoalpart\d+x")


def layouts(conversation: Conversation, native: Dialect | None) -> Iterator[Conversation]:
    """The best first. `native` is the template's own dialect, if it has one that we can parse."""
    if not conversation.involves_tools:
        yield conversation
        return
    dialect = native or HERMES
    written = [_with_written_calls(message, dialect) for message in conversation.messages]
    if native:
        yield conversation
        # Llama 3's template takes one call a message, and drops the text beside it.
        yield replace(conversation, messages=written)

    messages = _with_results_from_user(written)
    plain = replace(conversation, messages=messages, tools=[])
    if not conversation.tools:
        yield plain
        return
    description = _describe(conversation.tools, dialect)
    first, rest = messages[0], messages[1:]
    if first["role"] in ("system", "developer"):
        yield replace(plain, messages=[first | {"content": f"{first['content']}\n\n{description}"}, *rest])
    else:
        yield replace(plain, messages=[{"role": "system", "content": description}, *messages])
        # Some templates have no system role.
        yield replace(plain, messages=[first | {"content": f"{description}\n\n{first['content']}"}, *rest])


def labelled(conversation: Conversation) -> tuple[Conversation, dict[str, str]]:
    """A chat of the same shape whose every part is a unique label, and the field of each label.

    Searching a prompt for the real text would not do: templates trim and escape it, and a short
    text is found by chance.
    """
    fields: dict[str, str] = {}

    def label(field: str) -> str:
        text = f"shoalpart{len(fields)}x"
        fields[text] = field
        return text

    def renamed(item: Json, field: str) -> Json:
        return item | {"function": item["function"] | {"name": label(field)}}

    messages = [dict(message) for message in conversation.messages]
    for index, message in enumerate(messages):
        field = f"chat.messages[{index}]"
        if message["content"]:
            message["content"] = label(f"{field} (role {message['role']})")
        if "tool_calls" in message:
            message["tool_calls"] = [renamed(call, f"{field}.tool_calls") for call in message["tool_calls"]]
    tools = [renamed(tool, f"chat.tools[{index}]") for index, tool in enumerate(conversation.tools)]
    return replace(conversation, messages=messages, tools=tools), fields


def check_nothing_dropped(
    probe: Conversation, fields: dict[str, str], render: Callable[[Conversation], str]
) -> None:
    found = set(_LABEL.findall(render(probe)))
    for label, field in fields.items():
        if label not in found:
            raise invalid(f"the model's chat template would leave out {field}")


def _with_written_calls(message: Json, dialect: Dialect) -> Json:
    calls = [dialect.write(**call["function"]) for call in message.get("tool_calls", ())]
    content = "\n".join(filter(None, [message["content"], *calls]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _with_results_from_user(messages: list[Json]) -> list[Json]:
    """Results join the user's turn, since many templates insist that turns alternate."""
    turns: list[list[Json]] = []
    for message in messages:
        if turns and turns[-1][-1]["role"] == "tool" and message["role"] in ("tool", "user"):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [
        {"role": "user", "content": "\n".join(map(_result, turn))} if turn[0]["role"] == "tool" else turn[0]
        for turn in turns
    ]


def _result(message: Json) -> str:
    content: str = message["content"]
    return f"<tool_response>\n{content}\n</tool_response>" if message["role"] == "tool" else content


def _describe(tools: list[Json], dialect: Dialect) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = dialect.write("tool name", {"parameter name": "value"})
    return f"You can use these tools:\n{listing}\n\nTo call a tool, answer in this form:\n{example}"
