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
from shoal.worker.kernels.noise import LARGEST, inverse_temperature, noise_key_bits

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
        *((name, "i4") for name in ("top_k", "top", "as_sampled", "confident")),
        *((name, "f4") for name in ("inverse_temperature", "top_p", "log_min_p")),
        ("edits", f"V{_EDITS.size}"),
    ]
)

# A draw's result. The likeliest tokens follow, each as its id and its log-probability.
(TOKEN, LOGPROB, CONFIDENCE, PLAIN_PEAK, PEAK, PEAK_ID, FLOOR, RESULT_WORDS) = map(tl.constexpr, range(8))


class PackedDraws:
    """One record for each draw, and after them the lists that they point to.

    The records are filled a field at a time, since Python would take too long over each draw of a large step.
    """

    def __init__(self, draws: Sequence[Draw], vocab_size: int) -> None:
        self._end, self._lists = len(draws) * RECORD_WORDS.value, list[Ints]()
        records = np.zeros(len(draws), _RECORD)
        records["given"] = given = [draw.given for draw in draws]
        if outside := [token for token in set(given) if not NO_TOKEN <= token < vocab_size]:
            raise ValueError(f"token {outside[0]} is outside the vocabulary")
        samplings = [draw.sampling for draw in draws]
        records["top_k"] = [each.top_k if each.top_k < vocab_size else 0 for each in samplings]
        records["top_p"] = [each.top_p for each in samplings]
        records["log_min_p"] = [math.log(each.min_p) if each.min_p else -math.inf for each in samplings]
        inverses = {each: each and inverse_temperature(each) for each in {it.temperature for it in samplings}}
        records["inverse_temperature"] = [inverses[each.temperature] for each in samplings]
        records["key"] = [noise_key_bits(draw) if draw.sampling.temperature else 0 for draw in draws]
        records["confident"] = [draw.wants_confidence for draw in draws]
        # The draws that ask for a score, and how many of the likeliest tokens each wants.
        self.tops = {number: draw.scoring.top for number, draw in enumerate(draws) if draw.scoring}
        records["top"] = -1
        if scored := list(self.tops):
            records["top"][scored] = list(self.tops.values())
            records["as_sampled"][scored] = [draw.scoring.as_sampled for draw in draws if draw.scoring]
        for number, draw in enumerate(draws):
            if (
                draw.banned
                or draw.sampling.logit_bias
                or draw.allowed is not None
                or draw.history is not None
            ):
                records["edits"][number] = self._edits(draw)
        self.words: Ints = np.concatenate([records.view(np.int32), *self._lists], dtype=np.int32)
        self.edited, self.confident = bool(self._lists), bool(records["confident"].any())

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
