"""Names a model's formats for tool calls and reasoning, without its weights and without a service."""

from typing import TYPE_CHECKING, NamedTuple

from shoal.checkpoint.tokenizer.loading import read_chat_template
from shoal.tokenizer.chat.template import ChatTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatDescription(NamedTuple):
    has_template: bool  # Without one, the model takes text and tokens but no chats.
    tool_format: str | None  # None if the template has none, so that Shoal offers tools in its own words
    reasoning_format: str | None  # None if the model has no markers for reasoning


def describe_chat(
    tokenizer: "PreTrainedTokenizerBase", tool_format: str | None = None, chat_template: str | None = None
) -> ChatDescription:
    """The last two arguments are the values of --tool-format and --chat-template. Raises SetupError."""
    if chat_template:
        tokenizer.chat_template = read_chat_template(chat_template)
    template = ChatTemplate(tokenizer, tool_format)
    return ChatDescription(
        has_template=bool(tokenizer.chat_template),
        tool_format=template.tool_format.name if template.tool_format else None,
        reasoning_format=template.reasoning.name if template.reasoning else None,
    )
