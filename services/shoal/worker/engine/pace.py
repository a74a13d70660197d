"""Keeps steps short while streams wait on them, on whatever model, context and machine."""

STEP_SECONDS = 0.25


class Pace:
    """How many rows fit in STEP_SECONDS, going by the last large step."""

    def __init__(self, cheap_rows: int) -> None:
        self.cheap_rows = cheap_rows
        self.rows = self._fewest = 4 * cheap_rows  # With fewer, prompts would mostly wait for the weights.

    def record(self, rows: int, seconds: float) -> None:
        if rows >= self._fewest:
            self.rows = max(self._fewest, int(rows * STEP_SECONDS / max(seconds, 1e-6)))
