"""Writes draws as the records that the sampler reads, and reads its results back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.checkpoint.tensors import Tensor
from shoal.worker.engine.step import NO_TOKEN, Draw, Drawn, Score
from shoal.worker.kernels.cpu.records import address
from shoal.worker.kernels.noise import coldness, noise_key

_BIAS = np.dtype([("token", np.int32), ("bias", np.float32)])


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
            *self._keep(list(sampling.logit_bias), _BIAS),
            *self._keep(draw.banned),
            *((0, -1) if draw.allowed is None else self._keep(draw.allowed)),
            *self._keep(draw.history if sampling.penalises else None),
            max(draw.prompt_length, 0),
            draw.wants_confidence,
            coldness(sampling.temperature) if sampling.temperature else 0,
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
