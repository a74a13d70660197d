"""What a scheduler stream needs of a job. A request to generate is one job, and one to embed has several."""

from collections.abc import Callable
from typing import Protocol

from shoal.common.errors import RequestError
from shoal.tokenizer.requests.completion import WeightsId
from shoal.v1.cluster_pb2 import Close, Job, Output, Returned


class OpenJob(Protocol):
    id: int
    trace_id: str
    done: bool
    send_close: Callable[[Close], None]  # The stream sets this. The job calls it when it ends.

    def next_attempt(self, reason: str = "") -> Job:
        """Builds the message for the work that is left. `reason` is the last attempt's `Move`."""

    @property
    def needs_new_attempt(self) -> bool:
        """Whether the output so far calls for a change that the running attempt cannot make."""

    def on_accepted(self) -> None: ...

    def on_returned(self, returned: Returned) -> bool:
        """Handles an attempt that the scheduler gave back. Returns whether to send a new one."""

    def outgrows(self, output: Output, sequence_tokens: int) -> bool:
        """Whether this output ends a sequence at its worker's limit, while another worker holds more."""

    def receive(self, output: Output, worker_id: str, weights: WeightsId) -> None: ...

    def abort(self) -> None: ...

    def fail(self, error: RequestError) -> None: ...
