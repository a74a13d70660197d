"""Draws as the words that the sampler's kernels read, and its results as they come back.

Triton's cache on disk notices a changed `NAME`, but not a changed `draws.NAME`. So kernels import the two
sizes by name, and a change to either layout must change its size.
"""

import math
import struct
from collections.abc import Sequence

import numpy as np
import triton.language as tl

from shoal.worker.engine.draw_columns import NO_SCORE, Draws
from shoal.worker.engine.step import NO_TOKEN, Draw, Drawn, Ints, Score
from shoal.worker.kernels.noise import LARGEST, inverse_temperatures, noise_keys

# A draw's record. A list is where it starts among the words, and then its length.
(GIVEN, KEY, _, TOP_K, TOP, AS_SAMPLED, CONFIDENT, INVERSE_TEMPERATURE, TOP_P, LOG_MIN_P) = map(
    tl.constexpr, range(10)
)
(EDITED, BIASES, _, HISTORY, _, MASK, _, PROMPT_LENGTH) = map(tl.constexpr, range(10, 18))
(REPETITION, FREQUENCY, PRESENCE, RECORD_WORDS) = map(tl.constexpr, range(18, 22))
_EDITS = struct.Struct("=8i3f")  # from EDITED on; all zeros for a draw without edits
_RECORD = np.dtype(
    [
        ("given", "i4"),
        ("key", "u8"),
        *((name, "i4") for name in ("top_k", "top", "as_sampled", "wants_confidence")),
        *((name, "f4") for name in ("inverse_temperature", "top_p", "log_min_p")),
        ("edits", f"V{_EDITS.size}"),
    ]
)
_COPIED = ["given", "top_k", "top", "as_sampled", "wants_confidence", "top_p"]  # from DRAW_COLUMNS

# A draw's result. The likeliest tokens follow, each as its id and its log-probability.
(TOKEN, LOGPROB, CONFIDENCE, PLAIN_PEAK, PEAK, PEAK_ID, FLOOR, RESULT_WORDS) = map(tl.constexpr, range(8))


class PackedDraws:
    """One record for each draw, and after them the lists that they point to.

    The records are filled a field at a time, since Python would take too long over each draw of a large step.
    """

    def __init__(self, asked: Sequence[Draw], vocab_size: int) -> None:
        draws = asked if isinstance(asked, Draws) else Draws(asked)
        self._end, self._lists = len(draws) * RECORD_WORDS.value, list[Ints]()
        columns, records = draws.columns(), np.zeros(len(draws), _RECORD)
        records[_COPIED] = columns[_COPIED]
        records["top_k"] *= columns["top_k"] < vocab_size
        if len(sampled := np.flatnonzero(temperatures := columns["temperature"])):
            records["key"] = noise_keys(columns)
            records["inverse_temperature"][sampled] = inverse_temperatures(temperatures[sampled])
        with np.errstate(divide="ignore"):
            records["log_min_p"] = np.log(columns["min_p"])
        for number, draw in enumerate(draws.listed):
            if not NO_TOKEN <= draw.given < vocab_size:
                raise ValueError(f"token {draw.given} is outside the vocabulary")
            if (
                draw.banned
                or draw.sampling.logit_bias
                or draw.allowed is not None
                or draw.history is not None
            ):
                records["edits"][number] = self._edits(draw)
        self.words: Ints = np.concatenate([records.view(np.int32), *self._lists], dtype=np.int32)
        # The draws that ask for a score, and how many of the likeliest tokens each wants.
        scored = np.flatnonzero(columns["top"] != NO_SCORE)
        self.tops: dict[int, int] = dict(zip(scored.tolist(), columns["top"][scored].tolist(), strict=True))
        self.edited, self.confident = bool(self._lists), bool(columns["wants_confidence"].any())

    def _edits(self, draw: Draw) -> bytes:
        sampling, scoring = draw.sampling, draw.scoring
        if draw.given != NO_TOKEN and not (scoring and scoring.as_sampled):
            return bytes(_EDITS.size)
        history = draw.history if sampling.penalises else None
        biases = [*sampling.logit_bias, *((token, -math.inf) for token in draw.banned)]
        return _EDITS.pack(
            True,
            *self._keep(np.array(biases, "i4,f4").view(np.int32)),
            *((0, 0) if history is None else self._keep(history)),
            *((0, -1) if draw.allowed is None else self._keep(draw.allowed)),
            draw.prompt_length,
            min(max(sampling.repetition_penalty, 1e-37), LARGEST),
            sampling.frequency_penalty,
            sampling.presence_penalty,
        )

    def _keep(self, values: Ints) -> tuple[int, int]:
        self._lists.append(values)
        self._end += len(values)
        return self._end - len(values), len(values)


def read_results(words: Ints, tops: dict[int, int], confident: bool) -> Drawn:
    """`tops` has the draws that asked for a score, and how many of the likeliest tokens each wants."""
    tokens, numbers, scores = words[:, TOKEN.value].tolist(), words.view(np.float32), {}
    for draw, top in tops.items():
        if tokens[draw] == NO_TOKEN:
            scores[draw] = Score(math.nan, [], [])
            continue
        first, end = RESULT_WORDS.value, RESULT_WORDS.value + 2 * top
        logprobs = [each for each in numbers[draw, first + 1 : end : 2].tolist() if each > -math.inf]
        ids = words[draw, first:end:2].tolist()[: len(logprobs)]
        scores[draw] = Score(float(numbers[draw, LOGPROB.value]), ids, logprobs)
    return Drawn(tokens, scores, tuple(numbers[:, CONFIDENCE.value].tolist()) if confident else ())
