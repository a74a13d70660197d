"""The entry point to grammars for the rest of the worker.

A caller's grammar is untrusted computation. llguidance holds the GIL in most of its calls, and some of its
work has no limit. So llguidance never runs in the worker: each grammar has a process, which can be killed.
"""

from collections.abc import Sequence
from pathlib import Path

from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar.forks import Forks
from shoal.worker.grammar.guides import Grammar, Inbox
from shoal.worker.grammar.pool import ProcessPool


class Grammars:
    """Create and use this on the event loop. Nothing is loaded or started until the first constraint."""

    def __init__(self, folder: Path, vocab_size: int, stop_ids: Sequence[int], timeout: float) -> None:
        self.pool = ProcessPool(Forks(folder, vocab_size, stop_ids), timeout)
        self._inbox = Inbox()

    def open(self, constraint: pb.Constraint) -> Grammar:
        """Starts compiling a constraint that passed `check_constraint`. Raises its cached refusal, if any."""
        return Grammar(self.pool, self._inbox, constraint)
