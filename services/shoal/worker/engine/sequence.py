"""A request as the engine sees it, its sequences, and what they give back."""

from array import array
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from shoal.common.errors import RequestError
from shoal.common.page_hashes import extend_hashes
from shoal.worker.engine.guide import Guidance, Guide
from shoal.worker.engine.kv_cache import KvCache, PageTable
from shoal.worker.engine.state_pool import SequenceState
from shoal.worker.engine.step import NO_ADAPTER, Sampling, Score, Scoring

NOT_PLAIN = -1
_GREEDY = Sampling()


class Finish(Enum):
    STOP = "stop"
    LENGTH = "length"


@dataclass(frozen=True, slots=True)
class Request:
    key: int
    prompt: "array[int]"
    max_tokens: int  # within what this worker can hold
    sampling: Sampling = _GREEDY
    priority: int = 0
    arrival: float = 0.0
    stop_ids: tuple[int, ...] = ()
    min_tokens: int = 0
    scoring: Scoring | None = None
    salt: bytes = b""
    filling: Mapping[str, Any] = field(default_factory=dict)  # overrides of the worker's Filling
    adapter: str = ""  # its fingerprint, which must be part of the salt
    # For an input to pool: how many of the last tokens have type 1, and how many of the first are not pooled.
    second_text_tokens: int = 0
    skipped_tokens: int = 0

    def finish_at(self, position: int, token: int) -> Finish | None:
        if token in self.stop_ids:
            return Finish.STOP
        return Finish.LENGTH if position + 1 - len(self.prompt) >= self.max_tokens else None


class Sequence:
    """One completion in the making. Its request and its tokens are enough to rebuild the rest."""

    def __init__(
        self,
        request: Request,
        completion: int = 0,
        output: Iterable[int] = (),
        *,
        guide: Guide | None = None,
        prompt_scoring: Scoring | None = None,
        score_from: int = 1,
    ) -> None:
        self.request = request
        self.completion = completion
        self.rank = (-request.priority, request.arrival, request.key, completion)  # the lowest goes first
        self.guidance = Guidance(guide) if guide else None
        # While a draw is in flight, the last token is the negative number that a Step knows it by.
        self.tokens = request.prompt + array("i", output)
        self.prompt_scoring = prompt_scoring
        self.unscored = max(1, score_from) if prompt_scoring else len(request.prompt)  # the next to score
        self.decoding_state: Any = None  # what its `Decoding` keeps, which a preemption drops
        self.plain_lengths = range(0)  # the numbers of tokens at which it may be a plain decode
        self.plain_row = NOT_PLAIN  # its place among the plain decodes, while it is one
        self.ended = False

        # The sequence's place in the KV cache, which the planner keeps.
        self.running = False
        self.tables: list[PageTable] = []  # one for each cache group
        self.computed = 0  # tokens whose K and V are stored, once the steps in flight have run
        self.hashes: list[bytes] = []  # of its first pages
        self.shared = 0  # how many of those pages the prefix cache has been offered
        self.state: SequenceState | None = None  # while it runs on a model with recurrent layers
        self.adapter_slot = NO_ADAPTER  # while it runs with an adapter

        self.admitted_at: float | None = None
        self.cached_tokens = 0  # at its first admission
        self.unreported_preemptions = self.unreported_passes = 0
        self.prefill_reported = False

    @property
    def made(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def known(self) -> int:
        """How many tokens it has, without a draw that is in flight."""
        return len(self.tokens) - (self.tokens[-1] < 0)

    def output_before(self, position: int) -> "array[int]":
        return self.tokens[len(self.request.prompt) : position]

    def page_hashes(self, tokens: int, page_size: int) -> list[bytes]:
        """Of the full pages among the sequence's first tokens."""
        extend_hashes(self.hashes, self.tokens, self.request.salt, tokens // page_size, page_size)
        return self.hashes[: tokens // page_size]

    def share_pages(self, cache: KvCache, final_tokens: int) -> None:
        """Offers pages as soon as they are planned, so that a prefix that many bring is computed once."""
        if final_tokens // cache.page_size > self.shared:
            hashes = self.page_hashes(final_tokens, cache.page_size)
            cache.share(self.tables, hashes, self.shared)
            self.shared = len(hashes)


class Prefill(NamedTuple):
    began: float  # on time.monotonic()
    ended: float
    cached_tokens: int


@dataclass(slots=True)
class Output:
    """What one sequence gained since its last output."""

    key: int
    completion: int
    offset: int
    tokens: list[int] = field(default_factory=list)
    passes: list[int] = field(default_factory=list)  # for each token, the passes since the token before
    # These are seldom wanted, and two more lists for each token of each stream would slow a large step.
    scores: Collection[Score] = ()
    prompt_scores: Collection[Score] = ()
    finish: Finish | None = None
    error: RequestError | None = None
    prefill: Prefill | None = None
    preemptions: int = 0
    guesses: int = 0  # that its steps checked
    accepted_guesses: int = 0
    vector: bytes = b""  # a pooled input's result, as little-endian float32

    def extend(self, later: "Output") -> None:
        self.offset = self.offset if self.tokens else later.offset
        self.tokens += later.tokens
        self.scores = [*self.scores, *later.scores]
        self.prompt_scores = [*self.prompt_scores, *later.prompt_scores]
        self.finish, self.error, self.prefill = later.finish, later.error, self.prefill or later.prefill
        self.preemptions += later.preemptions
        self.guesses += later.guesses
        self.accepted_guesses += later.accepted_guesses
        self.passes += later.passes
