"""Finds the fastest of several ways to launch a kernel by timing them on the card, and remembers it.

Triton's own autotuner is not used. It times inside whichever launch first meets a shape, and for as long as
that takes. It trusts the winner's result, cannot weigh one kernel against two or against cuBLAS, and tells
cards apart only by their generation. The winners are kept in Triton's cache, beside the kernels.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import torch
import triton
from triton.runtime.cache import get_cache_manager

from shoal.common.errors import SetupError

log = logging.getLogger(__name__)

Choice = TypeVar("Choice")
Timer = Callable[[Callable[[], object]], float]  # gives the seconds that the card spends on some work

BUDGET_SECONDS = 90  # for each model, over a worker's whole life. Nearly all of it goes to compiling.
_FILE = "tuned.txt"
# Of the largest result. Two orders of summing differ by a few roundings to 16 bits, and a fault by far more.
_TOLERANCE = 2.0**-5


@dataclass(frozen=True, kw_only=True)
class Contest(Generic[Choice]):
    """The ways to launch one kernel on one shape, of which the tuner picks the fastest."""

    name: str  # for the log
    key: str  # all else that the outcome depends on, such as the kernel's source
    plain: Choice  # is known to fit, and is taken to be right
    others: Sequence[Choice]
    run: Callable[[Choice], object]
    result: Callable[[Choice], torch.Tensor]  # on the same inputs each time
    exact: bool  # whether a winner must give the very bits that `plain` gives


class Tuner:
    def __init__(self, card: str, timer: Timer, clock: Callable[[], float] = time.monotonic) -> None:
        self._card, self._timer, self._clock = card, timer, clock
        self._seconds_left: float = BUDGET_SECONDS

    def choose(self, contest: Contest[Choice], tick: Callable[[], None]) -> Choice:
        """Once the budget is spent, it gives only the winners on disk, and otherwise the plain choice."""
        choices = [contest.plain, *contest.others]
        key = (self._card, triton.__version__, contest.name, contest.key, choices, contest.exact)
        digest = hashlib.sha256(repr(key).encode()).hexdigest()
        remembered = _read(digest)
        for choice in choices:
            if repr(choice) == remembered:
                return choice
        if self._seconds_left <= 0 or not contest.others:
            return contest.plain
        if self._seconds_left == BUDGET_SECONDS:
            log.info("tuning kernels for the %s, for up to %d s", self._card, BUDGET_SECONDS)
        deadline = self._clock() + self._seconds_left
        try:
            winner, is_final = self._time_choices(contest, deadline, tick)
        except torch.OutOfMemoryError:
            log.warning("the card has no room to tune %s, which keeps its plain tiles", contest.name)
            winner, is_final = contest.plain, False
        if is_final:
            with suppress(OSError, SetupError):
                get_cache_manager(digest).put(repr(winner), _FILE, binary=False)
        self._seconds_left = deadline - self._clock()
        if self._seconds_left <= 0:
            log.info("tuning has used its time, and goes on at the next start")
        return winner

    def _time_choices(
        self, contest: Contest[Choice], deadline: float, tick: Callable[[], None]
    ) -> tuple[Choice, bool]:
        """The winner, and whether every choice had its turn."""
        timings, is_final = [(self._timer(partial(contest.run, contest.plain)), contest.plain)], True
        for choice in contest.others:
            tick()
            if self._clock() >= deadline:
                is_final = False
                break
            try:
                timings.append((self._timer(partial(contest.run, choice)), choice))
            except torch.OutOfMemoryError:
                raise
            except (triton.TritonError, RuntimeError) as error:  # A compiler's pass raises the second.
                log.debug("%s cannot use %s on this card: %s", contest.name, choice, error)
        ranking = [choice for _, choice in sorted(timings, key=lambda timing: timing[0])]
        return next(each for each in ranking if each == contest.plain or _agrees(contest, each)), is_final


def _agrees(contest: Contest[Choice], choice: Choice) -> bool:
    expected, found = contest.result(contest.plain).float(), contest.result(choice).float()
    if not (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        log.warning("%s gives a wrong result with %s, so it will not use that", contest.name, choice)
        return False
    return not contest.exact or torch.equal(found, expected)


def _read(digest: str) -> str | None:
    with suppress(OSError, ValueError):
        if path := get_cache_manager(digest).get_file(_FILE):
            return Path(path).read_text()
    return None
