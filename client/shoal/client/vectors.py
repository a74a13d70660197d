"""What `embed` and `rerank` return. inference.proto describes the fields in full."""

from dataclasses import dataclass

from shoal.client.results import Diagnostics, Usage


@dataclass(frozen=True, slots=True, kw_only=True)
class Embedding:
    """Vectors can be compared only if their `weights_fingerprint` is the same."""

    values: tuple[float, ...]
    truncated: bool
    weights_fingerprint: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Embeddings:
    """One embedding for each input, in their order. `model` is the name that answered."""

    request_id: str
    embeddings: tuple[Embedding, ...]
    model: str
    usage: Usage
    diagnostics: Diagnostics

    @property
    def vectors(self) -> list[list[float]]:
        """The values alone, in new lists, as NumPy and vector stores take them."""
        return [list(each.values) for each in self.embeddings]


@dataclass(frozen=True, slots=True, kw_only=True)
class RankedDocument:
    """`index` is the document's place in the request. A higher score is better."""

    index: int
    score: float
    truncated: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranking:
    """The best document comes first. `model` is the name that answered."""

    request_id: str
    results: tuple[RankedDocument, ...]
    model: str
    usage: Usage
    diagnostics: Diagnostics
