"""How fast the engine decodes and prefills, from its recent steps. Rebalancing plans with these rates."""

import math

MEMORY_SECONDS = 2.0  # After this much more work of its kind, a step counts for about a third.


class Rates:
    """A step's time is taken to be linear in its rows, plus `cheap_rows` for reading the weights."""

    def __init__(self, cheap_rows: int, rows_per_sequence: int) -> None:
        self.fixed_sequences = cheap_rows / rows_per_sequence
        self._cheap_rows = cheap_rows
        self._decode, self._prefill = _MovingAverage(), _MovingAverage()

    @property
    def decode_seconds(self) -> float:
        """Each of n sequences gets a token every (n + fixed_sequences) times this. 0 until it is measured."""
        return self._decode.value

    @property
    def prefill_seconds(self) -> float:
        """For one token of a prompt. 0 until it is measured."""
        return self._prefill.value

    def record_decode(self, seconds: float, sequences: int, tokens: int) -> None:
        """With speculation or diffusion, a step makes more or fewer tokens than it has sequences."""
        self._decode.add(seconds, tokens / sequences * (sequences + self.fixed_sequences))

    def record_prefill(self, seconds: float, rows: int) -> None:
        self._prefill.add(seconds, rows + self._cheap_rows)


class _MovingAverage:
    def __init__(self) -> None:
        self._seconds = self._work = 0.0

    @property
    def value(self) -> float:
        return self._seconds / self._work if self._work else 0.0

    def add(self, seconds: float, work: float) -> None:
        fade = math.exp(-seconds / MEMORY_SECONDS)
        self._seconds, self._work = self._seconds * fade + seconds, self._work * fade + work
