"""A failure as OpenAI's status and error object."""

import re
from functools import partial

from shoal.apis.fields import Json

_KINDS = {
    "INVALID_ARGUMENT": (400, "invalid_request_error", None),
    "FAILED_PRECONDITION": (400, "invalid_request_error", None),
    "UNAUTHENTICATED": (401, "invalid_request_error", "invalid_api_key"),
    "NOT_FOUND": (404, "invalid_request_error", "model_not_found"),
    "ALREADY_EXISTS": (409, "invalid_request_error", "already_exists"),
    "RESOURCE_EXHAUSTED": (429, "rate_limit_error", "rate_limit_exceeded"),
    "UNAVAILABLE": (503, "server_error", "unavailable"),
    "DEADLINE_EXCEEDED": (504, "server_error", "timeout"),
}
# The server's messages name the proto's fields. Most lose only their prefix; these have other names too.
_PROTO_FIELD = re.compile(
    r"(?<![\w.'\"])(?:sampling|stopping|chat|constraint|logprobs)\.(\w+)"
    r"|^(text|tokens|n|max_tokens|prompt_logprobs)\b"
)
_TOO_LONG = re.compile("the context of|tokens that a worker can hold")
_NAMES = {
    "strings": "stop",
    "token_ids": "stop_token_ids",
    "template_arguments": "chat_template_kwargs",
    "ebnf": "grammar",
    "top": "top_logprobs",
    "text": "prompt",
    "tokens": "prompt",
    "prompt_logprobs": "echo with logprobs",
}
# What else a body may have called the same thing.
_ALIASES = {
    "top_logprobs": "logprobs",
    "json_schema": "response_format",
    "max_tokens": "max_completion_tokens",
}


def error_reply(status: str, message: str, param: str | None, body: object) -> tuple[int, Json]:
    """`status` is a gRPC status's name. Without `param`, the message is the server's own."""
    number, kind, code = _KINDS.get(status, (500, "server_error", None))
    if param is None and number == 400:
        renamed = partial(_renamed, body if isinstance(body, dict) else {})
        if field := _PROTO_FIELD.match(message):
            param = renamed(field).partition(" ")[0]
        message = _PROTO_FIELD.sub(renamed, message)
        if _TOO_LONG.search(message):  # Frameworks look for this code, and then shorten the history.
            code = "context_length_exceeded"
    return number, {"error": {"message": message, "type": kind, "param": param or None, "code": code}}


def spellings(body: object) -> Json:
    """All that `error_reply` needs of a body: which of two names for one thing it used."""
    names = (*_ALIASES, *_ALIASES.values())
    return {name: True for name in names if isinstance(body, dict) and body.get(name) is not None}


def _renamed(body: Json, field: re.Match[str]) -> str:
    name = _NAMES.get(own := field[1] or field[2], own)
    alias = _ALIASES.get(name, name)
    return alias if body.get(name) is None and body.get(alias) is not None else name
