"""The tokenizers that are connected, and what all of them are told about the cluster."""

import itertools
from dataclasses import dataclass, field

from shoal.rpc.outbox import Outbox
from shoal.v1.cluster_pb2 import Capacity, Notice


@dataclass(eq=False)
class Origin:
    """One tokenizer's stream."""

    number: int
    vocabulary: str
    notices: Outbox[Notice] = field(default_factory=Outbox)
    silent_beats: int = 0  # heartbeats since its last frame


class Origins:
    """Each hears the cluster's state when it connects, and again whenever that changes."""

    def __init__(self) -> None:
        self.by_number: dict[int, Origin] = {}
        self._numbers = itertools.count(1)
        self._capacity: Capacity | None = None
        self._can_serve = False

    def connect(self, vocabulary: str) -> Origin:
        origin = Origin(next(self._numbers), vocabulary)
        self.by_number[origin.number] = origin
        if self._capacity:
            origin.notices.put(Notice(capacity=self._capacity))
        origin.notices.put(Notice(can_serve=self._can_serve))
        return origin

    def announce_capacity(self, capacity: Capacity | None) -> None:
        if capacity != self._capacity:
            self._capacity = capacity
            self._tell_all(Notice(capacity=capacity))

    def announce_can_serve(self, can_serve: bool) -> None:
        if can_serve != self._can_serve:
            self._can_serve = can_serve
            self._tell_all(Notice(can_serve=can_serve))

    def _tell_all(self, notice: Notice) -> None:
        for origin in self.by_number.values():
            origin.notices.put(notice)
