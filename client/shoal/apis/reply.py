"""What the replies of all APIs have in common. Each turns completions into JSON, whole or as events."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from shoal.apis.errors import Failure
from shoal.apis.json_text import Json
from shoal.apis.query import Query
from shoal.v1 import inference_pb2 as pb

Q = TypeVar("Q", bound=Query)
Slices = Sequence[bytes | bytearray]  # each is a serialized Logprobs

_TIMES = ("queue_seconds", "grammar_seconds", "prefill_seconds", "decode_seconds")


class Choice(NamedTuple):
    """One completion, or what it has gained in a stream. Its log-probabilities are separate, serialized."""

    request_index: int  # in the query's list of requests
    completion: pb.Completion
    scores: Slices
    prompt: pb.Prompt | None
    prompt_scores: Slices = ()


class Event(NamedTuple):
    """A server-sent event."""

    name: str  # "" for none
    data: Iterable[str]  # JSON text, in pieces that are each quick to make


class Totals(NamedTuple):
    """What a query's requests have used so far. A server keeps both up to date while it streams."""

    usage: pb.Usage  # summed over the requests
    diagnostics: Sequence[pb.Diagnostics]  # one for each request


def total_usage(usages: Iterable[pb.Usage]) -> pb.Usage:
    total = pb.Usage()
    for usage in usages:
        for field, value in usage.ListFields():
            setattr(total, field.name, getattr(total, field.name) + value)
    return total


def diagnostics_fields(diagnostics: pb.Diagnostics) -> Json:
    return {
        "trace_id": diagnostics.trace_id,
        "worker_ids": list(diagnostics.worker_ids),
        **{name: getattr(diagnostics, name) for name in (*_TIMES, "preemptions", "moves")},
    }


class Reply(ABC, Generic[Q]):
    """The answer to one query. `pieces`, the bytes of each token id, is needed only for an echo."""

    def __init__(self, query: Q, model: str, pieces: Sequence[bytes] = ()) -> None:
        self._query, self._model, self._pieces = query, model, pieces
        self._weights: dict[tuple[str, str], None] = {}  # versions and fingerprints, in the order of use
        self._latest_fingerprint: str | None = None

    @abstractmethod
    def whole_text(self, choices: Iterable[Choice], totals: Totals) -> Iterator[str]:
        """JSON text, in pieces that are each quick to make."""

    def start_events(self) -> Iterable[Event]:
        return ()

    @abstractmethod
    def delta_events(self, choice: Choice, totals: Totals) -> Iterable[Event]:
        """The events for what a completion has gained."""

    def keep_alive_events(self) -> Iterable[Event]:
        """The events for clients that give up on a stream that sends only comments."""
        return ()

    @abstractmethod
    def end_events(self, totals: Totals) -> Iterable[Event]:
        """The events that end a stream that succeeded."""

    @abstractmethod
    def error_events(self, failure: Failure) -> Iterable[Event]:
        """The events that end a stream that failed."""

    def whole(self, responses: Sequence[pb.GenerateResponse]) -> Json:
        """The whole reply as a JSON object, from one gRPC response for each of the query's requests."""
        choices = (
            Choice(
                number,
                made,
                [made.logprobs.SerializeToString()],
                response.prompt,
                [response.prompt.logprobs.SerializeToString()],
            )
            for number, response in enumerate(responses)
            for made in response.completions
        )
        totals = Totals(
            total_usage(each.usage for each in responses), [each.diagnostics for each in responses]
        )
        whole: Json = json.loads("".join(self.whole_text(choices, totals)))
        return whole

    def _record_weights(self, choice: Choice) -> None:
        if choice.prompt is not None and choice.prompt.weights_fingerprint:
            self._weights[choice.prompt.weights_version, choice.prompt.weights_fingerprint] = None
        for span in choice.completion.weights:
            self._weights[span.version, span.fingerprint] = None
            self._latest_fingerprint = span.fingerprint

    def _extras(self, totals: Totals, unenforced: Sequence[str] = ()) -> Json:
        """The field "shoal" of a finished reply, if there is anything to put in it."""
        extras: Json = {}
        if self._query.returns_diagnostics:
            slowest = max(totals.diagnostics, key=lambda each: sum(getattr(each, name) for name in _TIMES))
            weights = [{"version": name, "fingerprint": digest} for name, digest in self._weights]
            extras = {"weights": weights} | diagnostics_fields(slowest)
        if unenforced := [*unenforced, *totals.diagnostics[0].unenforced]:  # A chat is a single request.
            extras["unenforced"] = unenforced
        return {"shoal": extras} if extras else {}
