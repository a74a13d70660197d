"""The endpoints that generate, each with how its body is read and its answer is written."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shoal.apis.completions.chat import read_chat_completion
from shoal.apis.completions.reply import CompletionReply
from shoal.apis.completions.text import read_text_completion
from shoal.apis.errors import ErrorShape, anthropic_error, openai_error
from shoal.apis.messages.body import read_message
from shoal.apis.messages.reply import MessageReply
from shoal.apis.query import Query
from shoal.apis.reply import Reply
from shoal.apis.responses.body import read_response
from shoal.apis.responses.reply import ResponseReply


class ApiEndpoint(NamedTuple):
    read: Callable[[object], Query]
    reply: Callable[[Any, str, Sequence[bytes]], Reply[Any]]  # takes what `read` returned
    error: ErrorShape


ENDPOINTS = {
    "/v1/chat/completions": ApiEndpoint(read_chat_completion, CompletionReply, openai_error),
    "/v1/completions": ApiEndpoint(read_text_completion, CompletionReply, openai_error),
    "/v1/responses": ApiEndpoint(read_response, ResponseReply, openai_error),
    "/v1/messages": ApiEndpoint(read_message, MessageReply, anthropic_error),
}
