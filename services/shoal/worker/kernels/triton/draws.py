"""Draws as the words that the sampler's kernels read, and its results as they come back.

Triton's cache on disk notices a changed `NAME`, but not a changed `draws.NAME`. So kernels import the two
sizes by name, and a change to either layout must change its size.
"""

import math
import struct
from collections.abc import Sequence

import numpy as np
import triton.language as tl

from shoal.worker.engine.step import NO_TOKEN, Draw, Drawn, Ints, Score
from shoal.worker.kernels.noise import LARGEST, inverse_temperature, noise_key

# A draw's record. A list is where it starts among the words, and then its length.
(GIVEN, KEY, _, TOP_K, TOP, AS_SAMPLED, CONFIDENT, INVERSE_TEMPERATURE, TOP_P, LOG_MIN_P) = map(
    tl.constexpr, range(10)
)
(EDITED, BIASES, _, HISTORY, _, MASK, _, PROMPT_LENGTH) = map(tl.constexpr, range(10, 18))
(REPETITION, FREQUENCY, PRESENCE, RECORD_WORDS) = map(tl.constexpr, range(18, 22))
_CHOICE, _EDITS = struct.Struct("=i2I4i3f"), struct.Struct("=8i3f")
_UNEDITED = bytes(_EDITS.size)

# A draw's result. The likeliest tokens follow, each as its id and its log-probability.
(TOKEN, LOGPROB, CONFIDENCE, PLAIN_PEAK, PEAK, PEAK_ID, FLOOR, RESULT_WORDS) = map(tl.constexpr, range(8))


class PackedDraws:
    """One record for each draw, and after them the lists that they point to."""

    def __init__(self, draws: Sequence[Draw], vocab_size: int) -> None:
        self._vocab_size, self._end = vocab_size, len(draws) * RECORD_WORDS.value
        self._lists: list[Ints] = []
        heads = np.frombuffer(b"".join(map(self._record, draws)), np.int32)
        self.words: Ints = np.concatenate([heads, *self._lists], dtype=np.int32)
        self.edited = bool(heads[EDITED.value :: RECORD_WORDS.value].any())

    def _record(self, draw: Draw) -> bytes:
        sampling, scoring = draw.sampling, draw.scoring
        if not NO_TOKEN <= draw.given < self._vocab_size:
            raise ValueError(f"token {draw.given} is outside the vocabulary")
        choice = _CHOICE.pack(
            draw.given,
            *(noise_key(draw) if sampling.temperature else (0, 0)),
            sampling.top_k if sampling.top_k < self._vocab_size else 0,
            *(scoring or (-1, False)),
            draw.wants_confidence,
            inverse_temperature(sampling.temperature) if sampling.temperature else 0,
            sampling.top_p,
            math.log(sampling.min_p) if sampling.min_p else -math.inf,
        )
        history = draw.history if draw.history is not None and sampling.penalises else None
        plain = history is None and draw.allowed is None and not (sampling.logit_bias or draw.banned)
        if plain or (draw.given != NO_TOKEN and not (scoring and scoring.as_sampled)):
            return choice + _UNEDITED
        biases = [*sampling.logit_bias, *((token, -math.inf) for token in draw.banned)]
        return choice + _EDITS.pack(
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
