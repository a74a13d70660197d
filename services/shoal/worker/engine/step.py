"""What the engine asks of a model, and what it gets back. All are plain values that can be pickled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shoal.worker.engine.step_times import StepTimes

Ints = NDArray[np.int32]

NO_TOKEN = -1
NO_STATE = -1
NO_ADAPTER = -1


class PageTables(NamedTuple):
    """A back end keeps every running sequence's page tables under a number, so a step brings only changes.

    An entry beyond a sequence's end or behind its window may name any page, and is never used.
    """

    numbers: Ints  # [sequences]
    changes: Ints  # [changes, 4]: a cache group, a table's number, a place in that table, and the page there

    @classmethod
    def whole(cls, pages: Ints) -> "PageTables":
        """For a step that relies on no earlier one's tables. `pages` is [cache groups, sequences, pages]."""
        changes = np.column_stack([*np.indices(pages.shape).reshape(3, -1), pages.ravel()])
        return cls(np.arange(pages.shape[1], dtype=np.int32), changes.astype(np.int32))


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass. Each sequence feeds a run of rows, which are its last tokens.

    Every row's K and V are stored before any row of that layer attends, so a sequence may read
    pages that another fills in the same step.

    A state slot holds the state of all of a model's recurrent layers, after some token of some sequence. A
    sequence may write the slot that it reads. It never uses a slot that another writes in the same step.

    For a model that pools, a sequence has at most one logit row. If the pooling reads every row, that is the
    first of the rows that it reads, and the others follow it in the same step.
    """

    tokens: Ints  # [rows]; a negative t stands for the token of the previous step's draw -1 - t
    positions: Ints  # [rows]
    slots: Ints  # [cache groups, rows]: page * page_size + offset, where the row's K and V go
    starts: Ints  # [sequences + 1]: sequence s feeds rows starts[s] to starts[s + 1]
    page_tables: PageTables
    logit_rows: Ints  # [draws], ascending: the rows whose logits are wanted
    # These two are empty for a model without recurrent layers.
    # [sequences]: the slot that each sequence starts from. With NO_STATE, it starts from zeros.
    state_sources: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    # [rows]: the slot that gets the state after each row, or NO_STATE.
    state_targets: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    # [sequences]: the slot of each sequence's adapter, or NO_ADAPTER. Empty if no sequence has one.
    adapter_slots: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    # [rows]: 1 in the second text of a pair. Empty means all 0.
    token_types: Ints = field(default_factory=lambda: np.empty(0, np.int32))


@dataclass(frozen=True, slots=True)
class Sampling:
    """Applied in this order: bias, penalties, bans and mask, temperature, top_k, top_p, min_p."""

    temperature: float = 0.0  # 0 is greedy; ties go to the lowest id
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # signed, 64 bits
    repetition_penalty: float = 1.0  # over the prompt and the output
    frequency_penalty: float = 0.0  # over the output
    presence_penalty: float = 0.0  # over the output
    logit_bias: tuple[tuple[int, float], ...] = ()

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0


class Scoring(NamedTuple):
    """Asks for a token's log-probability."""

    top: int = 0  # with this many of the likeliest tokens
    as_sampled: bool = False  # after everything in Sampling, instead of from the plain logits


class Draw(NamedTuple):
    """How to turn one row of logits into a token. The noise is a hash of seed, completion, position, id."""

    sampling: Sampling
    completion: int = 0
    position: int = 0  # of the token being drawn, counted from the prompt's start
    scoring: Scoring | None = None
    given: int = NO_TOKEN  # score this token instead of drawing one
    banned: tuple[int, ...] = ()
    allowed: Ints | None = None  # a bit per token: token t may be drawn if bit t % 32 of word t // 32 is set
    history: Ints | None = None  # the prompt and the output so far, when sampling.penalises
    prompt_length: int = 0  # within the history
    block_pass: int = 0  # how many passes a diffusion block has had, so that each gets new noise
    wants_confidence: bool = False


class Score(NamedTuple):
    logprob: float
    top_ids: list[int]  # likeliest first; a token that cannot be drawn is left out
    top_logprobs: list[float]


class Drawn(NamedTuple):
    tokens: list[int]  # one per draw; NO_TOKEN where the logits were NaN or allowed nothing
    scores: dict[int, Score]  # by the number of each draw that asked
    # By draw, where it asked: the token's probability by the plain logits, at the temperature unless 0.
    confidences: Sequence[float] = ()


class Runner(Protocol):
    """A model on a device, with its KV cache. Only the engine's thread calls it."""

    @property
    def overlaps(self) -> bool:
        """Whether calls return before the device is done, so that planning ahead pays."""

    @property
    def cheap_rows(self) -> int:
        """About how many rows' arithmetic takes as long as reading the weights once."""

    @property
    def step_times(self) -> StepTimes:
        """Of the weights in memory."""

    def forward(self, step: Step) -> None:
        """Launches a pass."""

    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        """Launches one draw per logit row of the last pass. The function returned waits for them."""


class PoolingRunner(Runner, Protocol):
    """An embedder or a reranker. Nothing is sampled from it."""

    def logits(self) -> NDArray[Any]:
        """Waits for the last pass, and gives a vector for each of its logit rows."""
