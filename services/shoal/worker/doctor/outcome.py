"""How one check ended."""

from enum import StrEnum
from typing import NamedTuple


class Status(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WRONG = "wrong"  # numbers
    ERROR = "error"  # an exception
    CRASHED = "crashed"
    HUNG = "hung"
    REFUSED = "refused"  # a SetupError, such as a full card, which is no kernel's fault


class Outcome(NamedTuple):
    status: Status
    detail: str  # one line
    share_of_tolerance: float | None = None
    trace: str = ""  # where it raised, crashed or hung

    @property
    def failed(self) -> bool:
        return self.status not in (Status.OK, Status.SKIPPED)
