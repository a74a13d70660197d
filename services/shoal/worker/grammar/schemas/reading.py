"""Reads a caller's schema, of any draft from 4 on, into nodes that say the same in draft 2020-12.

The result has no annotations, no malformed keyword and no reference to another document, so neither the
grammar nor the check of a finished document has to allow for those.
"""

import re

from shoal.worker.grammar.schemas.keywords import COUNT, KEYWORDS
from shoal.worker.grammar.schemas.llguidance_limits import check_exact
from shoal.worker.grammar.schemas.nodes import (
    BASIC_TYPES,
    LISTED_SUBSCHEMAS,
    NAMED_SUBSCHEMAS,
    ONE_SUBSCHEMA,
    Json,
    Node,
    Place,
    Reference,
    basic_types,
    reachable,
    subschemas,
)
from shoal.worker.grammar.schemas.references import Located, References

_DRAFT = re.compile(r"json-schema\.org/draft[-/](\d+)")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")


class Schema:
    """Raises ValueError for an unusable keyword. If `lenient`, such keywords go to `left_out` instead."""

    def __init__(self, document: Json, lenient: bool = False) -> None:
        self.definitions: dict[str, Node] = {}  # the targets of references, by their new names
        self.left_out: list[Place] = []
        self._lenient = lenient
        named = _DRAFT.search(str(document.get("$schema", "")))
        self._draft = int(named[1]) if named else 2020
        if self._draft < 4 and not lenient:
            raise ValueError(f"$schema names draft {self._draft}; use draft 4 or later")
        self._references = References(document, self._draft)
        self._targets: dict[str, Reference] = {}  # by path
        self._too_new: list[tuple[Node, str]] = []

        self.root = Node("#")
        # A queue, since a chain of references can be longer than the stack is deep.
        self._unread = [(self.root, self._references.root)]
        for node, found in self._unread:
            self._fill(node, found)
        if self._too_new and not lenient:
            self._check_draft()

    def _read(self, found: Located) -> Node:
        self._fill(node := Node(found.path), found)
        return node

    def _fill(self, node: Node, found: Located) -> None:
        if found.value is False:
            node["not"], node.spellings["not"] = Node(found.path), "false"
        elif isinstance(found.value, dict):
            self._fill_keywords(node, found)
        elif found.value is not True:
            self._refuse(Place("the schema", found.path), "a schema must be an object, true or false")

    def _fill_keywords(self, node: Node, found: Located) -> None:
        declared = found.value.get("type")
        types = basic_types(declared) if KEYWORDS["type"].rule.fits(declared) else BASIC_TYPES
        for name, value in found.value.items():
            if (keyword := KEYWORDS.get(name)) is None or keyword.applies_to not in (None, *types):
                continue
            try:
                if not keyword.rule.fits(value):
                    raise ValueError(f"{name} must be {keyword.rule.description}")
                check_exact(name, value)
                self._add(node, name, found)
            except _RefusedError:
                raise
            except ValueError as error:
                self._refuse(Place(name, found.path), str(error))
            if keyword.first_draft > self._draft:
                self._too_new.append((node, name))
        for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
                node[exclusive] = node.pop(inclusive)
        # `nullable` is OpenAPI's. A JSON Schema validator would refuse the null, so a strict schema does too.
        if self._lenient and found.value.get("nullable") is True:
            without_null = Node(found.path)
            without_null.update(node)
            without_null.spellings = node.spellings
            node.clear()
            node["anyOf"] = [without_null, {"type": "null"}]

    def _add(self, node: Node, name: str, parent: Located) -> None:
        child, value = self._references.child, parent.value[name]
        is_tuple = isinstance(parent.value.get("items"), list)
        if name == "$ref":
            node[name] = self._reference(self._references.resolve(value, parent.base))
        elif name in ("$dynamicRef", "$recursiveRef"):
            raise ValueError(f"{name} is not supported; use $ref")
        elif name == "additionalItems":
            if is_tuple:
                node["items"], node.spellings["items"] = self._read(child(parent, name)), name
        elif name in _DEPENDENCIES:
            self._add_dependencies(node, name, child(parent, name))
        elif name in LISTED_SUBSCHEMAS or (name == "items" and is_tuple):
            items = [self._read(child(child(parent, name), index)) for index in range(len(value))]
            node["prefixItems" if name == "items" else name] = items
        elif name in ONE_SUBSCHEMA:
            node[name] = self._read(child(parent, name))
        elif name in NAMED_SUBSCHEMAS:
            node[name] = {key: self._read(child(child(parent, name), key)) for key in value}
        else:
            node[name] = int(value) if KEYWORDS[name].rule is COUNT else value

    def _add_dependencies(self, node: Node, name: str, found: Located) -> None:
        for key, value in found.value.items():
            names = isinstance(value, list)
            keyword = "dependentRequired" if names else "dependentSchemas"
            node.spellings[keyword] = name
            dependency = value if names else self._read(self._references.child(found, key))
            node.setdefault(keyword, {})[key] = dependency

    def _reference(self, found: Located) -> Reference:
        if (reference := self._targets.get(found.path)) is None:
            name = f"ref{len(self.definitions)}"
            reference = self._targets[found.path] = Reference(f"#/$defs/{name}")
            reference.target = self.definitions[name] = Node(found.path)
            self._unread.append((reference.target, found))
        return reference

    def _refuse(self, place: Place, reason: str) -> None:
        if not self._lenient:
            raise _RefusedError(f"{reason} (at {place.path[-200:]})")
        self.left_out.append(place)

    def _check_draft(self) -> None:
        """A keyword that is newer than the schema's draft is enforced, since its author meant it.

        A validator skips it, which is harmless where the keyword only narrows. Elsewhere, a document that
        does what the author meant would fail that validator.
        """
        nodes = reachable([self.root])
        tested = [child for node in nodes for child in subschemas(node, ("oneOf", "not", "if"))]
        two_sided = {id(node) for node in reachable(tested)}
        for node, name in self._too_new:
            widens = (name == "prefixItems" and "items" in node) or (name == "minContains" and not node[name])
            if widens or id(node) in two_sided:
                reason = f"{name} has no effect in the draft that $schema names; name a later one"
                self._refuse(node.place(name), reason)


class _RefusedError(ValueError):
    """An error whose message already names its place in the schema."""
