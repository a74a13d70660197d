"""How an embedder or a reranker turns the rows of an input into one vector."""

from enum import StrEnum


class PoolingMode(StrEnum):
    FIRST = "first"  # the first token's row, which for BERT is [CLS]
    LAST = "last"
    MEAN = "mean"
    MAX = "max"

    @property
    def reads_every_row(self) -> bool:
        return self in (PoolingMode.MEAN, PoolingMode.MAX)
