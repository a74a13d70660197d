"""The tokenizers that are connected, and what all of them are told about the cluster."""

import itertools
from dataclasses import dataclass, field

from shoal.rpc.outbox import Outbox
from shoal.v1.cluster_pb2 import Notice


@dataclass(eq=False)
class TokenizerStream:
    """One tokenizer's stream for one pool. Workers address their output to its number, as `origin`."""

    number: int
    vocabulary: str
    follows_catalog: bool  # A tokenizer of release 0.1.0 does not, and always serves the first pool.
    notices: Outbox[Notice] = field(default_factory=Outbox)
    missed_heartbeats: int = 0  # heartbeat intervals since its last frame


class TokenizerStreams:
    """Each tokenizer is sent the cluster's state when it connects, and again whenever that changes."""

    def __init__(self) -> None:
        self.by_number: dict[int, TokenizerStream] = {}
        self._numbers = itertools.count(1)
        self._announced: dict[str | None, Notice] = {"can_serve": Notice(can_serve=False)}  # by kind

    @property
    def has_early_release(self) -> bool:
        """Whether a tokenizer that follows no catalog is connected."""
        return any(not each.follows_catalog for each in self.by_number.values())

    def connect(self, vocabulary: str, follows_catalog: bool) -> TokenizerStream:
        tokenizer = TokenizerStream(next(self._numbers), vocabulary, follows_catalog)
        self.by_number[tokenizer.number] = tokenizer
        for notice in self._announced.values():
            tokenizer.notices.put(notice)
        return tokenizer

    def announce(self, notice: Notice) -> None:
        kind = notice.WhichOneof("kind")
        if notice != self._announced.get(kind):
            self._announced[kind] = notice
            for tokenizer in self.by_number.values():
                tokenizer.notices.put(notice)
