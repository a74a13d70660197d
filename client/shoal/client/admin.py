"""The calls of AdminService. Each function's parameters are those of the clients' method.

`timeout` bounds the whole call. `worker_timeout` is how long each worker has to answer, after which
its silence is a failed result. With `no_wait` the call returns at once; `get_operation` has the outcome.
`model` is a pool's own name or a served name. Without it, a call is for every pool.
"""

import os
from collections.abc import Sequence
from typing import Any, Literal

from shoal.client import replies
from shoal.client.arguments import duration, fill, flag, refuse, text
from shoal.client.calls import Call
from shoal.client.inference import Json, Schema, set_constraint
from shoal.client.listings import Operation, RequestPage
from shoal.client.results import Cluster, ControlResult
from shoal.v1 import admin_pb2 as pb

_SERVICE = "/shoal.v1.AdminService/"
_PAUSE_MODES = {
    "freeze": pb.PAUSE_MODE_FREEZE,
    "requeue": pb.PAUSE_MODE_REQUEUE,
    "abort": pb.PAUSE_MODE_ABORT,
}


def _pool_name(model: str | None) -> str:
    """An empty name is usually an unset variable, and must not widen a call to every pool."""
    if model == "":
        refuse("model", "the name of a pool or a served name", model)
    return "" if model is None else text(model, "model")


def _source_text(source: str | os.PathLike[str]) -> str:
    return os.fspath(source) if isinstance(source, os.PathLike) else source


def _control(
    request: Any, model: str | None, timeout: float | None, worker_timeout: float | None, no_wait: bool
) -> Call[ControlResult]:
    limit = duration(worker_timeout, "worker_timeout")
    options = pb.ControlOptions(timeout=limit, no_wait=flag(no_wait, "no_wait"), model=_pool_name(model))
    request.options.CopyFrom(options)
    path = _SERVICE + request.DESCRIPTOR.name.removesuffix("Request")
    return Call(path, request, pb.ControlResponse, replies.control_result, timeout)


def get_cluster(*, model: str | None = None, timeout: float | None = None) -> Call[Cluster]:
    """Asks every worker for its state."""
    request = pb.GetClusterRequest(model=_pool_name(model))
    return Call(_SERVICE + "GetCluster", request, pb.GetClusterResponse, replies.cluster, timeout)


def get_operation(operation_id: str, *, timeout: float | None = None) -> Call[ControlResult]:
    """The outcome of a recent call, such as one made with no_wait."""
    request = pb.GetOperationRequest(operation_id=text(operation_id, "operation_id"))
    return Call(_SERVICE + "GetOperation", request, pb.ControlResponse, replies.control_result, timeout)


def list_operations(*, limit: int | None = None, timeout: float | None = None) -> Call[tuple[Operation, ...]]:
    """Every unfinished control call, and the last `limit` (20) that have ended, in the order of arrival."""
    request = fill(pb.ListOperationsRequest(), limit=limit)
    return Call(_SERVICE + "ListOperations", request, pb.ListOperationsResponse, replies.operations, timeout)


def list_requests(
    *,
    page_size: int | None = None,
    page_token: str | None = None,
    model: str | None = None,
    timeout: float | None = None,
) -> Call[RequestPage]:
    """One page of the open requests, oldest first. Pass its `next_page_token` to get the next."""
    request = fill(
        pb.ListRequestsRequest(model=_pool_name(model)), page_size=page_size, page_token=page_token
    )
    return Call(_SERVICE + "ListRequests", request, pb.ListRequestsResponse, replies.request_page, timeout)


def flush_cache(
    *,
    model: str | None = None,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Forgets cached prefixes and compiled grammars. Running requests go on."""
    return _control(pb.FlushCacheRequest(), model, timeout, worker_timeout, no_wait)


def update_weights(
    source: str | os.PathLike[str],
    *,
    version: str | None = None,
    model: str | None = None,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Swaps the weights on every worker, or on none. The source is a hub name, a folder or a .gguf file."""
    request = fill(pb.UpdateWeightsRequest(), source=_source_text(source), version=version)
    return _control(request, model, timeout, worker_timeout, no_wait)


def pause(
    mode: Literal["freeze", "requeue", "abort"] = "freeze",
    *,
    model: str | None = None,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Stops generation. The mode says what happens to running requests; new ones wait in the queue."""
    if text(mode, "mode") not in _PAUSE_MODES:
        refuse("mode", '"freeze", "requeue" or "abort"', mode)
    return _control(pb.PauseRequest(mode=_PAUSE_MODES[mode]), model, timeout, worker_timeout, no_wait)


def resume(
    *,
    model: str | None = None,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Undoes `pause` and `release_memory`."""
    return _control(pb.ResumeRequest(), model, timeout, worker_timeout, no_wait)


def release_memory(
    *,
    model: str | None = None,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Frees a paused cluster's weights and KV cache for another program."""
    return _control(pb.ReleaseMemoryRequest(), model, timeout, worker_timeout, no_wait)


def abort_requests(
    id_prefix: str | None = None,
    *,
    all: bool = False,
    model: str | None = None,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Ends the requests whose ids start with a prefix, or all of them."""
    request = fill(pb.AbortRequestsRequest(), id_prefix=id_prefix, all=all)
    return _control(request, model, timeout, worker_timeout, no_wait)


def configure(
    *,
    max_batch_size: int | None = None,
    max_batch_tokens: int | None = None,
    batch_wait_timeout: float | None = None,
    max_concurrent_batches: int | None = None,
    max_step_tokens: int | None = None,
    max_running: int | None = None,
    reset: bool = False,
    model: str | None = None,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Changes the limits that are given. With reset, all first return to their start-up values."""
    limits = pb.Batching(batch_wait_timeout=duration(batch_wait_timeout, "batch_wait_timeout"))
    fill(limits, max_batch_size=max_batch_size, max_batch_tokens=max_batch_tokens, max_running=max_running)
    fill(limits, max_concurrent_batches=max_concurrent_batches, max_step_tokens=max_step_tokens)
    request = pb.ConfigureRequest(batching=limits, reset=flag(reset, "reset"))
    return _control(request, model, timeout, worker_timeout, no_wait)


def prepare_grammar(
    *,
    json_schema: Schema | None = None,
    regex: str | None = None,
    ebnf: str | None = None,
    structural_tag: Json | None = None,
    choices: Sequence[str] | None = None,
    model: str | None = None,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Compiles a grammar on every worker, ahead of its use."""
    request = pb.PrepareGrammarRequest()
    set_constraint(request.constraint, json_schema, regex, ebnf, structural_tag, choices)
    return _control(request, model, timeout, worker_timeout, no_wait)


def profile(
    steps: int,
    *,
    model: str | None = None,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Records this many forward passes in each worker's profile folder."""
    request = fill(pb.ProfileRequest(), steps=steps)
    return _control(request, model, timeout, worker_timeout, no_wait)


def drain(
    worker_ids: str | Sequence[str],
    *,
    undo: bool = False,
    model: str | None = None,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Moves these workers' requests away and sends them no more or, with undo, puts them back to work."""
    worker_ids = [worker_ids] if isinstance(worker_ids, str) else worker_ids
    return _control(
        fill(pb.DrainRequest(), worker_ids=worker_ids, undo=undo), model, timeout, worker_timeout, no_wait
    )


def load_adapter(
    source: str | os.PathLike[str],
    name: str,
    *,
    model: str | None = None,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Gives a LoRA adapter, from a hub name or a folder, to every worker of a pool, or to none.

    Requests use it by giving `name` as their model. An adapter that has the name already is replaced.
    """
    request = fill(pb.LoadAdapterRequest(), source=_source_text(source), name=name)
    return _control(request, model, timeout, worker_timeout, no_wait)


def unload_adapter(
    name: str,
    *,
    model: str | None = None,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Takes an adapter's name out of use. Running requests end on the adapter."""
    return _control(fill(pb.UnloadAdapterRequest(), name=name), model, timeout, worker_timeout, no_wait)


def move_name(
    name: str,
    *,
    model: str,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Makes a served name, which may be a new one, mean the pool `model`. Running requests stay."""
    request = fill(pb.MoveNameRequest(), name=name)
    return _control(request, text(model, "model"), timeout, worker_timeout, no_wait)


def retire_model(
    model: str,
    *,
    timeout: float | None = None,
    worker_timeout: float | None = None,
    no_wait: bool = False,
) -> Call[ControlResult]:
    """Stops serving a pool, waits for its requests to end, and forgets its desired state."""
    return _control(pb.RetireModelRequest(), text(model, "model"), timeout, worker_timeout, no_wait)
