"""Writes draws as the records that the sampler reads, and reads its results back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.checkpoint.tensors import Tensor
from shoal.worker.engine.step import NO_TOKEN, Draw, Drawn, Score
from shoal.worker.kernels.cpu.native.structs import Floats, Ints, Struct, address
from shoal.worker.kernels.noise import inverse_temperature, noise_key


class PackedDraw(Struct):
    """`DrawRecords` writes these as tuples, in the order of the fields."""

    token: int  # the given token, if any, and afterwards the drawn one
    top: int  # -1 if no score is wanted
    as_sampled: bool
    top_ids: Ints
    top_logprobs: Floats
    first_key: int
    second_key: int
    top_k: int
    biased: Ints
    bias_count: int
    biases: Floats
    banned: Ints
    banned_count: int
    allowed: Ints
    allowed_words: int  # -1 without a mask
    history: Ints
    history_length: int
    prompt_length: int
    wants_confidence: bool
    inverse_temperature: float  # 0 is greedy
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logprob: float
    confidence: float


class DrawRecords:
    """Keeps alive the arrays that its records point to."""

    def __init__(self, draws: Sequence[Draw], records: Tensor, vocab_size: int) -> None:
        self._arrays: list[Tensor] = []
        self._tops: dict[int, tuple[Tensor, Tensor]] = {}
        self._records = records[: len(draws)]
        for number, draw in enumerate(draws):
            if not NO_TOKEN <= draw.given < vocab_size:
                raise ValueError(f"token {draw.given} is outside the vocabulary")
            records[number] = self._record(number, draw)

    def results(self) -> Drawn:
        scores = {}
        for number, (ids, logprobs) in self._tops.items():
            logprob, found = float(np.float32(self._records["logprob"][number])), ids != NO_TOKEN
            scores[number] = Score(logprob, ids[found].tolist(), logprobs[found].tolist())
        return Drawn(self._records["token"].tolist(), scores, tuple(self._records["confidence"].tolist()))

    def _record(self, number: int, draw: Draw) -> tuple[float, ...]:
        sampling, scoring = draw.sampling, (-1, 0, 0, 0)
        if draw.scoring:
            top = draw.scoring.top
            ids, logprobs = self._tops[number] = np.full(top, NO_TOKEN, np.int32), np.empty(top, np.float32)
            scoring = top, draw.scoring.as_sampled, address(ids), address(logprobs)
        return (
            draw.given,
            *scoring,
            *(noise_key(draw) if sampling.temperature else (0, 0)),
            sampling.top_k,
            *self._keep([token for token, _ in sampling.logit_bias]),
            self._keep([bias for _, bias in sampling.logit_bias], np.float32)[0],
            *self._keep(draw.banned),
            *((0, -1) if draw.allowed is None else self._keep(draw.allowed)),
            *self._keep(draw.history if sampling.penalises else None),
            max(draw.prompt_length, 0),
            draw.wants_confidence,
            inverse_temperature(sampling.temperature) if sampling.temperature else 0,
            sampling.top_p,
            sampling.min_p,
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
            math.nan,
            0.0,
        )

    def _keep(self, values: Sequence[Any] | Tensor | None, dtype: Any = np.int32) -> tuple[int, int]:
        """Returns their address and their number."""
        if values is None or not len(values):
            return 0, 0
        self._arrays.append(array := np.ascontiguousarray(values, dtype))
        return address(array), len(array)
