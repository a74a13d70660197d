"""Keeps steps short while streams wait on them, and lets the tokens of quick steps share a frame."""

import math

STEP_SECONDS = 0.25


class StepPacer:
    """Its estimates come from recent steps, so they fit any model, context and machine."""

    def __init__(self, cheap_rows: int, stream_delay: float) -> None:
        self.cheap_rows = cheap_rows
        # The rows that fit in STEP_SECONDS. In steps below the floor, a prompt would wait on memory reads.
        self.rows = self._fewest = 4 * cheap_rows
        self._stream_delay = stream_delay
        self._row_seconds = math.inf

    def record(self, rows: int, seconds: float) -> None:
        self._row_seconds = seconds / (rows + self.cheap_rows)
        if rows >= self._fewest:
            self.rows = max(self._fewest, int(rows * STEP_SECONDS / max(seconds, 1e-6)))

    def may_hold(self, waited: float, rows: int) -> bool:
        """Whether a token that has waited so long can also wait for a step of so many rows."""
        return waited + self._row_seconds * (rows + self.cheap_rows) < self._stream_delay
