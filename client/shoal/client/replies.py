"""Converts the services' replies to the client's results."""

from dataclasses import fields
from datetime import UTC
from typing import Any, TypeVar

from google.protobuf.message import Message

from shoal.client import listings, results, vectors
from shoal.v1 import admin_pb2
from shoal.v1 import inference_pb2 as pb

T = TypeVar("T")

_FINISH_REASONS: dict[int, results.FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_ABORTED: "aborted",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_MODEL_KINDS: dict[int, results.ModelKind] = {
    pb.MODEL_KIND_EMBEDDER: "embedder",
    pb.MODEL_KIND_RERANKER: "reranker",
}


def _copy(kind: type[T], message: Message, /, **converted: Any) -> T:
    """Builds a dataclass from the message's fields of the same names, and the `converted` ones."""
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


def _state(message: Any) -> str:
    """The message's `state` as a word: WORKER_STATE_READY is "ready". A later release may add states."""
    known = message.DESCRIPTOR.fields_by_name["state"].enum_type.values_by_number.get(message.state)
    return str(known.name).partition("_STATE_")[2].lower() if known else "unspecified"


def _token_detail(message: pb.TokenDetail) -> results.TokenDetail:
    return results.TokenDetail(
        token_id=message.token_id,
        piece=message.piece,
        logprob=message.logprob,
        alternatives=tuple(map(_token_detail, message.alternatives)),
    )


def completion(message: pb.Completion) -> results.Completion:
    """Avoids the slower `_copy`, because this runs once for every token of a stream."""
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


def embeddings(message: pb.EmbedResponse) -> vectors.Embeddings:
    made = tuple(
        # A slice converts the values in one call, which is quicker than iterating over them.
        vectors.Embedding(
            values=tuple(each.values[:]),
            truncated=each.truncated,
            weights_fingerprint=each.weights_fingerprint,
        )
        for each in message.embeddings
    )
    usage, diagnostics = _copy(results.Usage, message.usage), _copy(results.Diagnostics, message.diagnostics)
    return _copy(vectors.Embeddings, message, embeddings=made, usage=usage, diagnostics=diagnostics)


def ranking(message: pb.RerankResponse) -> vectors.Ranking:
    ranked = tuple(_copy(vectors.RankedDocument, each) for each in message.results)
    usage, diagnostics = _copy(results.Usage, message.usage), _copy(results.Diagnostics, message.diagnostics)
    return _copy(vectors.Ranking, message, results=ranked, usage=usage, diagnostics=diagnostics)


def model(message: pb.GetModelResponse) -> results.Model:
    return _copy(results.Model, message, kind=_MODEL_KINDS.get(message.kind, "generator"))


def models(message: pb.ListModelsResponse) -> tuple[results.Model, ...]:
    return tuple(map(model, message.models))


def control_result(message: admin_pb2.ControlResponse) -> results.ControlResult:
    workers = tuple(_copy(results.WorkerResult, each) for each in message.results)
    return _copy(results.ControlResult, message, results=workers)


def cluster(message: admin_pb2.GetClusterResponse) -> results.Cluster:
    workers = tuple(_copy(results.WorkerStatus, each, state=_state(each)) for each in message.workers)
    pools = tuple(map(_pool, message.pools))
    return _copy(results.Cluster, message, workers=workers, batching=_batching(message.batching), pools=pools)


def _pool(message: admin_pb2.PoolStatus) -> results.Pool:
    adapters = tuple(
        _copy(results.Adapter, each, problems=dict(sorted(each.problems.items())))
        for each in message.adapters
    )
    return _copy(results.Pool, message, batching=_batching(message.batching), adapters=adapters)


def _batching(message: admin_pb2.Batching) -> results.Batching:
    wait = _value(message, "batch_wait_timeout")
    seconds = None if wait is None else wait.ToNanoseconds() / 1e9
    return _copy(results.Batching, message, batch_wait_timeout=seconds)


def operations(message: admin_pb2.ListOperationsResponse) -> tuple[listings.Operation, ...]:
    return tuple(
        _copy(
            listings.Operation,
            each,
            arguments=dict(sorted(each.arguments.items())),
            caller=_copy(listings.Caller, each.caller) if each.HasField("caller") else None,
            state=_state(each),
            results=tuple(_copy(results.WorkerResult, result) for result in each.results),
            arrival_time=each.arrival_time.ToDatetime(UTC),
        )
        for each in message.operations
    )


def request_page(message: admin_pb2.ListRequestsResponse) -> listings.RequestPage:
    requests = tuple(_copy(listings.RequestStatus, each, state=_state(each)) for each in message.requests)
    return _copy(listings.RequestPage, message, requests=requests)
