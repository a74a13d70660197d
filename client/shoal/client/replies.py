"""From the services' replies to the client's results."""

from dataclasses import fields
from typing import Any, TypeVar

from google.protobuf.message import Message

from shoal.client import results
from shoal.v1 import admin_pb2
from shoal.v1 import inference_pb2 as pb

T = TypeVar("T")

_FINISH_REASONS: dict[int, results.FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_ABORTED: "aborted",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_WORKER_STATES: dict[int, str] = {
    number: name.removeprefix("WORKER_STATE_").lower() for name, number in admin_pb2.WorkerState.items()
}


def _copy(kind: type[T], message: Message, **converted: Any) -> T:
    """Takes the fields that are not given from the message's fields of the same names."""
    for field in fields(kind):  # type: ignore[arg-type]
        if field.name not in converted:
            converted[field.name] = _value(message, field.name)
    return kind(**converted)


def _value(message: Message, name: str) -> Any:
    field = message.DESCRIPTOR.fields_by_name[name]
    if field.has_presence and not message.HasField(name):
        return None
    value = getattr(message, name)
    return tuple(value) if field.is_repeated else value


def _token_detail(message: pb.TokenDetail) -> results.TokenDetail:
    return results.TokenDetail(
        token_id=message.token_id,
        piece=message.piece,
        logprob=message.logprob,
        alternatives=tuple(map(_token_detail, message.alternatives)),
    )


def completion(message: pb.Completion) -> results.Completion:
    """Spelt out, because it runs once for every token of a stream."""
    logprobs = message.logprobs
    return results.Completion(
        index=message.index,
        text=message.text,
        token_ids=tuple(message.token_ids),
        logprobs=tuple(logprobs.values),
        token_details=tuple(map(_token_detail, logprobs.details)),
        finish_reason=_FINISH_REASONS.get(message.finish_reason),
        tool_calls=tuple([_copy(results.ToolCall, call) for call in message.tool_calls]),
        reasoning=message.reasoning,
        weights=tuple([_copy(results.WeightsSpan, span) for span in message.weights]),
        matched_stop=message.matched_stop,
    )


def generation(message: pb.GenerateResponse) -> results.Generation:
    scored = message.prompt.logprobs
    details = tuple(map(_token_detail, scored.details))
    return results.Generation(
        request_id=message.request_id,
        completions=tuple(map(completion, message.completions)),
        usage=_copy(results.Usage, message.usage),
        prompt=_copy(results.Prompt, message.prompt, logprobs=tuple(scored.values), token_details=details),
        diagnostics=_copy(results.Diagnostics, message.diagnostics),
    )


def model(message: pb.GetModelResponse) -> results.Model:
    return _copy(results.Model, message)


def control_result(message: admin_pb2.ControlResponse) -> results.ControlResult:
    workers = tuple(_copy(results.WorkerResult, each) for each in message.results)
    return _copy(results.ControlResult, message, results=workers)


def cluster(message: admin_pb2.GetClusterResponse) -> results.Cluster:
    workers = tuple(
        _copy(results.WorkerStatus, each, state=_WORKER_STATES.get(each.state, "unspecified"))
        for each in message.workers
    )
    wait = _value(message.batching, "batch_wait_timeout")
    seconds = None if wait is None else wait.ToNanoseconds() / 1e9
    batching = _copy(results.Batching, message.batching, batch_wait_timeout=seconds)
    return _copy(results.Cluster, message, workers=workers, batching=batching)
