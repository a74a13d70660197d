"""A failure as an HTTP status, and as the error object of each API."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from shoal.apis.json_text import Json

TOO_LONG = "CONTEXT_LENGTH_EXCEEDED"

# For each gRPC status: its HTTP status, and OpenAI's code.
_STATUSES = {
    "INVALID_ARGUMENT": (400, None),
    "FAILED_PRECONDITION": (400, None),
    "UNAUTHENTICATED": (401, "invalid_api_key"),
    "NOT_FOUND": (404, "model_not_found"),
    "ALREADY_EXISTS": (409, "already_exists"),
    "RESOURCE_EXHAUSTED": (429, "rate_limit_exceeded"),
    "CANCELLED": (499, "cancelled"),  # OpenAI's clients would retry a 500.
    "UNAVAILABLE": (503, "unavailable"),
    "DEADLINE_EXCEEDED": (504, "timeout"),
}
_REASONS_WITH_CODES = (TOO_LONG, "SCHEMA_MISMATCH")
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}

# Finds the protos' fields in a server's message. A body's names lack the prefix, and `_NAMES` differ further.
_PROTO_FIELD = re.compile(
    r"(?<![\w.'\"])(?:sampling|stopping|chat|constraint|logprobs)\.(\w+)(\[\d+\])?(?:\.(?:names|mode)\b)?"
    r"|^(text|tokens|token_ids|n|max_tokens|prompt_logprobs"
    r"|texts|dimensions|prompt_name|query|documents|top_n)(?:\.top)?\b"
)
_NAMES = {"token_ids": "stop_token_ids", "template_arguments": "chat_template_kwargs"}
# A body's `names` put this after an array whose indexes differ from the proto's, so errors omit the index.
RENUMBERED = "[]"


class Failure(NamedTuple):
    """An error, worded with the field names of the body that caused it."""

    status: int
    code: str | None  # OpenAI's
    message: str
    param: str | None = None
    context_length: int = 0  # the model's, if the request did not fit it


ErrorShape = Callable[[Failure], Json]


def failure_of(status: str, reason: str, message: str, names: Mapping[str, str], context: int) -> Failure:
    """Rewords a server's error. `status` names a gRPC status, and `context` is the model's length."""
    number, code = _STATUSES.get(status, (500, None))
    if number != 400:
        return Failure(number, code, message)

    def renamed(field: re.Match[str]) -> str:
        own = field[1] or field[3]
        name = names.get(own) or _NAMES.get(own, own)
        return name.removesuffix(RENUMBERED) if name.endswith(RENUMBERED) else name + (field[2] or "")

    leading = _PROTO_FIELD.match(message)
    return Failure(
        number,
        reason.lower() if reason in _REASONS_WITH_CODES else None,
        _PROTO_FIELD.sub(renamed, message),
        re.split(r"[ \[]", renamed(leading))[0] if leading else None,
        context if reason == TOO_LONG else 0,
    )


def openai_error(failure: Failure) -> Json:
    message = failure.message
    if failure.context_length:  # Agent frameworks match some of these words, and then shorten the history.
        limit = f"This model's maximum context length is {failure.context_length} tokens"
        message = f"{limit}, and the prompt is too long: {message}"
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    kind = "rate_limit_error" if failure.status == 429 else kind
    return {"error": {"message": message, "type": kind, "param": failure.param or None, "code": failure.code}}


def anthropic_error(failure: Failure) -> Json:
    message = failure.message
    if failure.context_length:  # Claude Code and frameworks look for these words.
        message = f"prompt is too long: {message}"
    other = "invalid_request_error" if failure.status < 500 else "api_error"
    error: Json = {"type": _ANTHROPIC_TYPES.get(failure.status, other), "message": message}
    if failure.param == "thread":  # This code makes Anthropic's tool runner send whole conversations.
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}
