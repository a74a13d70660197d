"""What a request runs on. It is decided when the request arrives, and never changes."""

from typing import NamedTuple


class ModelChoice(NamedTuple):
    name: str = ""  # the name that answers, which may be an adapter's
    served_name: str = ""  # the same, but for an adapter its pool's, so that metrics have few labels
    pool: str = ""
    vocabulary: str = ""  # the fingerprint of the pool's; empty until its files have been read
    adapter_fingerprint: str = ""

    @property
    def adapter_name(self) -> str:
        return self.name if self.adapter_fingerprint else ""

    @property
    def pin(self) -> str:
        """A name for this choice that outlasts a move of its served name, and a change of its adapter."""
        return f"{self.vocabulary}/{self.adapter_fingerprint}/{self.pool}"

    @classmethod
    def from_pin(cls, pin: str) -> "ModelChoice":
        vocabulary, _, rest = pin.partition("/")
        adapter_fingerprint, _, pool = rest.partition("/")
        return cls(pool=pool, vocabulary=vocabulary, adapter_fingerprint=adapter_fingerprint)
