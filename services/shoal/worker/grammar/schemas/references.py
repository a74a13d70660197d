"""Finds what a `$ref` points to, within its own document only.

The `referencing` package does this too, but it cannot say where its result lies, which errors need, and it
fails on schemas that mix drafts.
"""

from typing import Any, NamedTuple
from urllib.parse import urldefrag, urljoin

from shoal.common.call_syntax.json_pointer import escape_step, pointer_steps
from shoal.worker.grammar.schemas.nodes import NAMED_SUBSCHEMAS, Json

_MAPS_OF_SCHEMAS = NAMED_SUBSCHEMAS | {"$defs", "definitions", "dependencies"}
_DATA = {"const", "enum", "default", "examples"}


class Located(NamedTuple):
    value: Any
    path: str
    base: str  # the URI that its references are relative to


class References:
    def __init__(self, document: Json, draft: int) -> None:
        self._draft = draft
        self.root = Located(document, "#", self._base_of(document, ""))
        self._named = {self.root.base: self.root}  # by URI, with "#name" for an anchor
        self._has_names = False

    def child(self, parent: Located, step: str | int) -> Located:
        value = parent.value[step]
        return Located(value, f"{parent.path}/{escape_step(step)}", self._base_of(value, parent.base))

    def resolve(self, reference: str, base: str) -> Located:
        """Raises ValueError if the reference leads nowhere."""
        uri, fragment = (base, reference[1:]) if reference[:1] == "#" else urldefrag(urljoin(base, reference))
        anchor = fragment[:1] not in ("", "/")
        name = f"{uri}#{fragment}" if anchor else uri
        if name not in self._named:
            self._collect_names()
        if (found := self._named.get(name)) is None:
            raise ValueError(f"$ref leads outside the schema, to {reference[:200]!r}")
        try:
            for step in [] if anchor else pointer_steps(fragment):
                found = self.child(found, int(step) if type(found.value) is list else step)
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"$ref leads to {reference[:200]!r}, which does not exist") from None
        return found

    def _identifier(self, value: Any) -> str:
        if not isinstance(value, dict) or ("$ref" in value and self._draft <= 7):
            return ""
        identifier = value.get("id" if self._draft <= 4 else "$id")
        return identifier if isinstance(identifier, str) else ""

    def _base_of(self, value: Any, outer: str) -> str:
        identifier = self._identifier(value).partition("#")[0]
        return urljoin(outer, identifier) if identifier else outer

    def _collect_names(self) -> None:
        pending = [] if self._has_names else [self.root]
        self._has_names = True
        for found in pending:
            if isinstance(found.value, list):
                pending += [self.child(found, index) for index in range(len(found.value))]
            elif isinstance(found.value, dict):
                uri, _, fragment = self._identifier(found.value).partition("#")
                if uri:
                    self._named.setdefault(found.base, found)
                for anchor in (fragment, found.value.get("$anchor"), found.value.get("$dynamicAnchor")):
                    if anchor and isinstance(anchor, str):
                        self._named.setdefault(f"{found.base}#{anchor}", found)
                for child, key in [(self.child(found, key), key) for key in found.value if key not in _DATA]:
                    is_map = key in _MAPS_OF_SCHEMAS and isinstance(child.value, dict)
                    pending += [self.child(child, name) for name in child.value] if is_map else [child]
