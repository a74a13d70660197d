"""What calls return. Fields are named as in the protos, which describe them in full."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

T = TypeVar("T")

FinishReason = Literal["stop", "length", "aborted", "tool_calls"]
ModelKind = Literal["generator", "embedder", "reranker"]


def loads_older_pickles(kind: type[T]) -> type[T]:
    """Lets a result that has gained fields load older pickles. New fields must come last, with defaults.

    A dataclass with slots is pickled as a list of values, and would leave the fields past its end unset.
    """

    def restore(self: Any, values: list[Any]) -> None:
        for place, each in enumerate(fields(self)):
            object.__setattr__(self, each.name, values[place] if place < len(values) else each.default)

    kind.__setstate__ = restore  # type: ignore[attr-defined]
    return kind


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenDetail:
    token_id: int
    piece: bytes
    logprob: float
    alternatives: tuple["TokenDetail", ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    index: int
    id: str
    name: str
    arguments: str


@loads_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class WeightsSpan:
    """`fingerprint` names the weights' contents, since a label may be used twice. `==` leaves it out."""

    version: str
    first_token: int
    fingerprint: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """One completion or, in a stream, what it gained. Only its last piece has a finish_reason."""

    index: int
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    token_details: tuple[TokenDetail, ...]
    finish_reason: FinishReason | None
    tool_calls: tuple[ToolCall, ...]
    reasoning: str
    weights: tuple[WeightsSpan, ...]
    matched_stop: str


@loads_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    """What was asked for about the input."""

    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    token_details: tuple[TokenDetail, ...]
    weights_version: str
    weights_fingerprint: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    decode_passes: int
    reasoning_tokens: int


@loads_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class Diagnostics:
    trace_id: str
    worker_ids: tuple[str, ...]
    queue_seconds: float
    grammar_seconds: float
    prefill_seconds: float
    decode_seconds: float
    preemptions: int
    moves: int
    unenforced: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Generation:
    """A whole answer. The properties are those of its first completion."""

    request_id: str
    completions: tuple[Completion, ...]
    usage: Usage
    prompt: Prompt
    diagnostics: Diagnostics

    @property
    def text(self) -> str:
        return self.completions[0].text if self.completions else ""

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.completions[0].token_ids if self.completions else ()

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completions[0].finish_reason if self.completions else None

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.completions[0].tool_calls if self.completions else ()

    @property
    def reasoning(self) -> str:
        return self.completions[0].reasoning if self.completions else ""

    def as_message(self) -> dict[str, Any]:
        """The assistant's message, to append to a conversation."""
        extras = {"tool_calls": self.tool_calls, "reasoning": self.reasoning}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}


@loads_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class Model:
    """A name that requests may give as their model. Only an adapter has an `adapter_fingerprint`.

    A tokenizer of release 0.1.0 sets nothing after `eos_token_ids`, and `==` leaves those fields out.
    """

    name: str
    context_length: int
    vocab_size: int
    block_size: int
    bos_token_id: int | None
    eos_token_ids: tuple[int, ...]
    kind: ModelKind = field(default="generator", compare=False)
    pool: str = field(default="", compare=False)
    adapter_fingerprint: str = field(default="", compare=False)
    ready: bool = field(default=False, compare=False)
    dimensions: int = field(default=0, compare=False)
    prompt_names: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerResult:
    worker_id: str
    success: bool
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ControlResult:
    """A control call's outcome. While `done` is false, `success` and `results` mean nothing yet."""

    success: bool
    message: str
    results: tuple[WorkerResult, ...]
    operation_id: str
    done: bool


@loads_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerStatus:
    """`state` is the proto's WorkerState in lower case and without its prefix, such as "ready".

    `problem` says why a worker is "failed" or "refused". A scheduler of release 0.1.0 leaves it and
    `shoal_version` empty.
    """

    worker_id: str
    state: str
    device: str
    weights_version: str
    running_requests: int
    waiting_requests: int
    kv_capacity_tokens: int
    kv_used_tokens: int
    kv_cached_tokens: int
    generated_tokens: int
    preemptions: int
    hostname: str
    address: str
    prompt_tokens: int
    cached_prompt_tokens: int
    weights_fingerprint: str = field(default="", compare=False)
    problem: str = field(default="", compare=False)
    shoal_version: str = field(default="", compare=False)
    pool: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Batching:
    """`batch_wait_timeout` is in seconds. None: each worker keeps its own value."""

    max_batch_size: int | None
    max_batch_tokens: int | None
    batch_wait_timeout: float | None
    max_concurrent_batches: int | None
    max_step_tokens: int | None
    max_running: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Adapter:
    """`problems` says, for each worker that could not get the adapter, why not."""

    name: str
    source: str
    fingerprint: str
    slotted_worker_ids: tuple[str, ...]
    problems: dict[str, str] = field(hash=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Pool:
    """One model, with its own workers, queue and desired state."""

    name: str
    served_names: tuple[str, ...]
    queued_requests: int
    paused: bool
    weights_version: str
    weights_fingerprint: str
    batching: Batching
    adapters: tuple[Adapter, ...]


@loads_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class Cluster:
    """`paused`, `batching` and the weights are those of the first of the `pools`."""

    workers: tuple[WorkerStatus, ...]
    queued_requests: int
    paused: bool
    weights_version: str
    batching: Batching
    weights_fingerprint: str = field(default="", compare=False)
    pools: tuple[Pool, ...] = field(default=(), compare=False)
