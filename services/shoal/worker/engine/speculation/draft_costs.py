"""What a draft model's passes cost, and whether it has earned what it has spent."""

from shoal.worker.engine.step_times import StepTimes

_REMEMBERED_PASSES = 10
_LARGEST_SURPRISE = 4.0  # One pass that the system interrupted must not put the draft out of work.
_DRIFT = 0.002  # An idle draft's pace is not measured, so in each step it moves towards the served model's.
_ALLOWANCE = 0.02  # the share of the served model's time that the draft may spend without a return
_MOST_CREDIT_STEPS = 30  # so that the gains of one workload cannot pay for long losses in the next


class _Pace:
    """How many times longer a model's passes take while it serves than when they were timed at its start."""

    def __init__(self) -> None:
        self.factor, self._passes = 1.0, 0

    def without_pauses(self, seconds: float, timed_seconds: float) -> float:
        return min(seconds, _LARGEST_SURPRISE * self.factor * timed_seconds)

    def record(self, seconds: float, timed_seconds: float) -> None:
        factor = max(self.without_pauses(seconds, timed_seconds), 1e-9) / timed_seconds
        self._passes = min(self._passes + 1, _REMEMBERED_PASSES)
        self.factor += (factor - self.factor) / self._passes

    def drift_towards(self, other: "_Pace") -> None:
        self.factor += (_DRIFT if self._passes else 1) * (other.factor - self.factor)


class DraftCosts:
    """Costs are on the scale of the served model's `StepTimes`, so that the two can be compared."""

    def __init__(self) -> None:
        self.seconds = 0.0  # that all passes have taken
        self._credit = 0.0  # in seconds: the allowance and what guesses have saved, less what they have cost
        self._most_credit = 0.0
        self._served_pace, self._draft_pace = _Pace(), _Pace()

    @property
    def is_in_debt(self) -> bool:
        return self._credit < 0

    def of_pass(self, draft_times: StepTimes, rows: int) -> float:
        return draft_times.at(rows) * self._draft_pace.factor / self._served_pace.factor

    def record_pass(self, seconds: float, timed_seconds: float, reads_prompt: bool) -> None:
        self.seconds += seconds
        self._credit -= self._draft_pace.without_pauses(seconds, timed_seconds)
        if not reads_prompt:  # Such a pass is unlike those that were timed.
            self._draft_pace.record(seconds, timed_seconds)

    def record_served_step(self, seconds: float, timed_seconds: float | None) -> None:
        self._add_credit(_ALLOWANCE * seconds)
        if timed_seconds:
            self._served_pace.record(seconds, timed_seconds)
            self._draft_pace.drift_towards(self._served_pace)
            self._most_credit = _MOST_CREDIT_STEPS * timed_seconds * self._served_pace.factor

    def record_saving(self, timed_seconds: float) -> None:
        self._add_credit(timed_seconds * self._served_pace.factor)

    def _add_credit(self, seconds: float) -> None:
        self._credit = min(self._credit + seconds, self._most_credit)
