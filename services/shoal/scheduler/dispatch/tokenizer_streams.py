"""The tokenizers that are connected, and what all of them are told about the cluster."""

import itertools
from dataclasses import dataclass, field

from shoal.rpc.outbox import Outbox
from shoal.v1.cluster_pb2 import Capacity, Notice


@dataclass(eq=False)
class TokenizerStream:
    """One connected tokenizer. Workers address their output to its number, as `origin`."""

    number: int
    vocabulary: str
    notices: Outbox[Notice] = field(default_factory=Outbox)
    missed_heartbeats: int = 0  # heartbeat intervals since its last frame


class TokenizerStreams:
    """Each tokenizer is sent the cluster's state when it connects, and again whenever that changes."""

    def __init__(self) -> None:
        self.by_number: dict[int, TokenizerStream] = {}
        self._numbers = itertools.count(1)
        self._capacity: Capacity | None = None
        self._can_serve = False

    def connect(self, vocabulary: str) -> TokenizerStream:
        tokenizer = TokenizerStream(next(self._numbers), vocabulary)
        self.by_number[tokenizer.number] = tokenizer
        if self._capacity:
            tokenizer.notices.put(Notice(capacity=self._capacity))
        tokenizer.notices.put(Notice(can_serve=self._can_serve))
        return tokenizer

    def announce_capacity(self, capacity: Capacity | None) -> None:
        if capacity != self._capacity:
            self._capacity = capacity
            self._broadcast(Notice(capacity=capacity))

    def announce_can_serve(self, can_serve: bool) -> None:
        if can_serve != self._can_serve:
            self._can_serve = can_serve
            self._broadcast(Notice(can_serve=can_serve))

    def _broadcast(self, notice: Notice) -> None:
        for tokenizer in self.by_number.values():
            tokenizer.notices.put(notice)
