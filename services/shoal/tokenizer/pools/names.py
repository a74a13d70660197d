"""Finds the pool and the adapter that a request's `model` means, by one catalog."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from shoal.common.errors import Code, RequestError
from shoal.tokenizer.requests.model_choice import ModelChoice
from shoal.v1.cluster_pb2 import Catalog
from shoal.v1.inference_pb2 import (
    MODEL_KIND_EMBEDDER,
    MODEL_KIND_GENERATOR,
    MODEL_KIND_RERANKER,
    MODEL_KIND_UNSPECIFIED,
    ModelKind,
)

Kind: TypeAlias = ModelKind.ValueType
ANY_KIND = MODEL_KIND_UNSPECIFIED

_NAMES_IN_AN_ERROR = 10
_NOUNS = {
    MODEL_KIND_GENERATOR: "a generator of text",
    MODEL_KIND_EMBEDDER: "an embedder",
    MODEL_KIND_RERANKER: "a reranker",
}


class ModelNames:
    """`kinds` has each pool's kind, and grows as files are read. A pool not in it might be of any kind."""

    def __init__(self, catalog: Catalog, kinds: Mapping[str, Kind]) -> None:
        self._kinds = kinds
        self._served = [ModelChoice(each.name, each.name, each.pool) for each in catalog.names]
        # By pool: its first served name or, if every name has been moved away from it, its own.
        self._labels = {pool.name: pool.name for pool in catalog.pools}
        self._labels |= {each.pool: each.name for each in reversed(self._served)}
        self._adapters = {  # by pool and fingerprint: an adapter's name, if it still has one
            pool.name: {each.fingerprint: each.name for each in pool.adapters} for pool in catalog.pools
        }
        adapters = [
            ModelChoice(each.name, self._labels[pool.name], pool.name, adapter_fingerprint=each.fingerprint)
            for pool in catalog.pools
            for each in pool.adapters
            if each.name
        ]
        self.choices = self._served + sorted(adapters)  # in the order of ListModels
        self._by_name = {each.name: each for each in reversed(self.choices)}

    def find(self, name: str, kind: Kind) -> ModelChoice:
        """An empty name means the first model that might be of that kind."""
        if not self._served:
            raise RequestError(Code.NOT_FOUND, "no model is served; start a worker with --pool")
        if not name:
            if fitting := self._of_kind(kind):
                return fitting[0]
            message = f"this call needs {_NOUNS[kind]}, and none is among {_listed(self._served)}"
            raise RequestError(Code.NOT_FOUND, message)
        if (choice := self._by_name.get(name)) is None:
            raise RequestError(Code.NOT_FOUND, f"model {name[:200]!r} is not served; {_are(self.choices)}")
        if not self._may_be(choice, kind):
            raise self.wrong_kind(choice, self._kinds[choice.pool], kind)
        return choice

    def find_pinned(self, pinned: ModelChoice, name: str) -> ModelChoice:
        """`name` is the request's `model`, which now only labels it in the log, in metrics and in spans."""
        adapters = self._adapters.get(pinned.pool)
        if adapters is None or (pinned.adapter_fingerprint and pinned.adapter_fingerprint not in adapters):
            raise pin_is_gone()
        label = self._labels[pinned.pool]
        return pinned._replace(
            name=name[:200] or adapters.get(pinned.adapter_fingerprint) or label,
            served_name=name if any(each.name == name for each in self._served) else label,
        )

    def wrong_kind(self, choice: ModelChoice, actual: Kind, needed: Kind) -> RequestError:
        problem = f"model {choice.name!r} is {_NOUNS[actual]}, and this call needs {_NOUNS[needed]}"
        message = f"{problem}; {_are(self._of_kind(needed))}"
        return RequestError(Code.INVALID_ARGUMENT, message, reason="WRONG_MODEL_KIND")

    def _of_kind(self, kind: Kind) -> list[ModelChoice]:
        return [each for each in self._served if self._may_be(each, kind)]

    def _may_be(self, choice: ModelChoice, kind: Kind) -> bool:
        return kind == ANY_KIND or self._kinds.get(choice.pool, ANY_KIND) in (kind, ANY_KIND)


def pin_is_gone() -> RequestError:
    message = "pinned_model names a model or an adapter that is no longer served; start the request anew"
    return RequestError(Code.NOT_FOUND, message)


def _are(choices: Sequence[ModelChoice]) -> str:
    if not choices:
        return "no served model is"
    return f"{_listed(choices)} {'is' if len(choices) == 1 else 'are'}"


def _listed(choices: Sequence[ModelChoice]) -> str:
    shown = ", ".join(repr(each.name) for each in choices[:_NAMES_IN_AN_ERROR])
    rest = len(choices) - _NAMES_IN_AN_ERROR
    return f"{shown} and {rest:,} more" if rest > 0 else shown
