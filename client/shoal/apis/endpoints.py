"""The endpoints that run a model, each with how its body is read and its answer is written."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from shoal.apis.completions.chat import read_chat_completion
from shoal.apis.completions.reply import CompletionReply
from shoal.apis.completions.text import read_text_completion
from shoal.apis.errors import ErrorShape, anthropic_error, openai_error
from shoal.apis.messages.body import read_message
from shoal.apis.messages.reply import MessageReply
from shoal.apis.pooling.embeddings import EmbedQuery, embeddings_text, read_embeddings
from shoal.apis.pooling.rerank import RerankQuery, read_rerank, rerank_text
from shoal.apis.query import Query
from shoal.apis.reply import Reply
from shoal.apis.responses.body import read_response
from shoal.apis.responses.reply import ResponseReply


class ApiEndpoint(NamedTuple):
    read: Callable[[object], Query]
    reply: Callable[[Any, str, Sequence[bytes]], Reply[Any]]  # takes what `read` returned
    error: ErrorShape


class PoolingEndpoint(NamedTuple):
    read: Callable[[object], EmbedQuery | RerankQuery]
    write: Callable[[Any, Any], Iterator[str]]  # takes what `read` returned, and its request's response
    error: ErrorShape


ENDPOINTS = {
    "/v1/chat/completions": ApiEndpoint(read_chat_completion, CompletionReply, openai_error),
    "/v1/completions": ApiEndpoint(read_text_completion, CompletionReply, openai_error),
    "/v1/responses": ApiEndpoint(read_response, ResponseReply, openai_error),
    "/v1/messages": ApiEndpoint(read_message, MessageReply, anthropic_error),
}
_RERANK = PoolingEndpoint(read_rerank, rerank_text, openai_error)
POOLING_ENDPOINTS = {
    "/v1/embeddings": PoolingEndpoint(read_embeddings, embeddings_text, openai_error),
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,  # where Cohere's ClientV2 calls
    "/rerank": _RERANK,  # where LiteLLM looks on a vLLM server
}
