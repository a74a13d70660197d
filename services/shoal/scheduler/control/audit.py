"""The audit record of an admin call: what is redacted, and how the rest goes to the log and to a span.

Every text is truncated. Texts from callers and workers go only into a log line's fields, which the
formatter quotes, so that no text can forge a line.
"""

import logging
import re
from collections.abc import Iterator, Mapping

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from opentelemetry.trace import Span

from shoal.rpc.calls import has_valid_key
from shoal.v1 import admin_pb2 as pb
from shoal.v1.inference_pb2 import Constraint

log = logging.getLogger(__name__)

MAX_TEXT_LENGTH = 1_000
MAX_USER_AGENT_LENGTH = 200

WITHHELD = "the reason may quote the grammar, so only GetOperation shows it"

_URL = re.compile(r"://(?P<login>[^\s/]*@)?(?P<place>[^\s?'\"]*)(?P<query>\?[^\s'\"]*)?")


def truncate(text: str, length: int = MAX_TEXT_LENGTH) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def redact(text: str) -> str:
    """Truncates the text, and hides each URL's login and query, which may hold an access token."""
    searched = truncate(text, 10 * MAX_TEXT_LENGTH)  # A search through megabytes would hold up the streams.
    return truncate(_URL.sub(_without_secrets, searched))


def _without_secrets(url: re.Match[str]) -> str:
    return f"://{'***@' if url['login'] else ''}{url['place']}{'?***' if url['query'] else ''}"


def caller_of(address: str, headers: Mapping[str, str], keys: str | None) -> pb.Caller:
    """`keys` has one admin key on each line. Only the position of the caller's is kept."""
    shown = (number for number, key in enumerate((keys or "").splitlines(), 1) if has_valid_key(headers, key))
    user_agent = truncate(headers.get("user-agent", ""), MAX_USER_AGENT_LENGTH)
    return pb.Caller(address=address, user_agent=user_agent, key_number=next(shown, 0))


def arguments_of(request: Message) -> dict[str, str]:
    """The fields that are set, with those of `options` and `batching` under their own names."""
    return {name: redact(text) for name, text in _fields(request)}


def _fields(message: Message) -> Iterator[tuple[str, str]]:
    for field, value in message.ListFields():
        if isinstance(value, Constraint):  # A grammar says as much about a caller's data as a prompt does.
            yield field.name, f"{value.WhichOneof('kind') or 'empty'} of {value.ByteSize()} bytes"
        elif isinstance(value, Duration):
            yield field.name, f"{value.ToNanoseconds() / 1e9:g}s"
        elif isinstance(value, Message):
            yield from _fields(value)
        elif field.is_repeated:
            yield field.name, ",".join(value[:MAX_TEXT_LENGTH])
        elif field.enum_type and value in field.enum_type.values_by_number:
            yield field.name, field.enum_type.values_by_number[value].name
        else:
            yield field.name, str(value).lower() if isinstance(value, bool) else str(value)


def log_arrival(record: pb.Operation) -> None:
    """Logged before the work starts, so that a crash in the middle still leaves who asked for what."""
    verb = "was accepted" if record.HasField("caller") else "began"
    log.info("%s %s", record.method, verb, extra=_request_fields(record) | _ids(record))


def log_outcome(record: pb.Operation) -> None:
    """Each worker has a line of its own, so that a line is bounded however large the fleet is."""
    for result in record.results:
        level, verb = (logging.INFO, "succeeded") if result.success else (logging.WARNING, "failed")
        outcome = {"worker_id": result.worker_id, "result": result.message}
        log.log(level, "%s %s on a worker", record.method, verb, extra=outcome | _ids(record))
    level = logging.INFO if record.state == pb.OPERATION_STATE_SUCCEEDED else logging.WARNING
    verb = _state(record)
    if record.state in (pb.OPERATION_STATE_REFUSED, pb.OPERATION_STATE_ABANDONED):
        verb = f"was {verb}"
    fields = _request_fields(record) | _outcome_fields(record) | _ids(record)
    log.log(level, "%s %s", record.method, verb, extra=fields)


def trace_arrival(record: pb.Operation, span: Span) -> None:
    span.set_attribute("shoal.operation.id", record.operation_id)
    span.set_attributes({f"shoal.operation.{name}": value for name, value in _request_fields(record).items()})


def trace_outcome(record: pb.Operation, span: Span) -> None:
    results = [
        f"{each.worker_id} {'succeeded' if each.success else 'failed'}: {each.message}"
        for each in record.results
    ]
    span.set_attributes({"shoal.operation.state": _state(record), "shoal.operation.results": results})
    span.set_attributes({f"shoal.operation.{name}": value for name, value in _outcome_fields(record).items()})


def _request_fields(record: pb.Operation) -> dict[str, str | float]:
    """Who asked, and for what."""
    caller = record.caller
    known: dict[str, str | float] = {
        "peer": caller.address,
        "user_agent": caller.user_agent,
        "key_number": caller.key_number,
    }
    arguments = {f"argument.{name}": value for name, value in sorted(record.arguments.items())}
    return {name: value for name, value in known.items() if value} | arguments


def _outcome_fields(record: pb.Operation) -> dict[str, str | float]:
    times = {"seconds": round(record.seconds, 3), "waited_seconds": round(record.waited_seconds, 3)}
    return {"result": record.message, **times} if record.message else {**times}


def _ids(record: pb.Operation) -> dict[str, str | float]:
    return {"operation_id": record.operation_id, "trace_id": record.trace_id}


def _state(record: pb.Operation) -> str:
    return pb.OperationState.Name(record.state).removeprefix("OPERATION_STATE_").lower()
