"""The JSON types that a tool's schema allows for each argument, for notations whose values do not show one.

The schema may be malformed, since that of a tool which is not strict is never refused.

Only a `$ref` that is a JSON pointer from the root is followed. The grammar's `References` also knows anchors
and `$id`, but its work can be quadratic, which is safe only under the limits of a grammar's own process.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from shoal.common.call_syntax.json_pointer import pointer_steps
from shoal.common.call_syntax.notations import Json

Types = frozenset[str]
ANY_TYPE: Types = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})

_MAX_DEPTH = 32  # of references and alternatives, beyond which a value may have any type
_NAMES = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}


class ArgumentTypes(NamedTuple):
    listed: Mapping[str, Types] = {}
    others: Types = ANY_TYPE

    def of(self, key: str) -> Types:
        return self.listed.get(key, self.others)


def type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _NAMES[type(value)]


def declared_types(schema: Json) -> Types:
    """What `type`, `enum` and `const` allow. Wherever a number is allowed, so is an integer."""
    declared = schema.get("type")
    types = ANY_TYPE & set(map(str, declared if isinstance(declared, list) else [declared])) or ANY_TYPE
    types |= {"integer"} if "number" in types else set()
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return types & set(map(type_of, values)) if isinstance(values, list) else types


def argument_types(parameters: Json) -> ArgumentTypes:
    finder = _TypeFinder(parameters)
    listed: dict[str, Types] = {}
    for schema in finder.branches():
        if isinstance(properties := schema.get("properties"), dict):
            for key, value in properties.items():
                listed[key] = listed.get(key, frozenset()) | finder.types(value)
    others = parameters.get("additionalProperties") if "patternProperties" not in parameters else None
    return ArgumentTypes(listed, finder.types(others))


class _TypeFinder:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._known: dict[int, Types] = {}  # by the id of a subschema, so that shared ones cost nothing more

    def branches(self) -> Iterator[Json]:
        """The root, and the subschemas that apply to the same object."""
        schemas, seen = [self._root], {id(self._root)}
        for schema in schemas:
            yield schema
            for child in [*self._conditions(schema), *_listed(schema, "anyOf"), *_listed(schema, "oneOf")]:
                if isinstance(child, dict) and id(child) not in seen:
                    seen.add(id(child))
                    schemas.append(child)

    def types(self, schema: object, depth: int = 0) -> Types:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return ANY_TYPE
        if id(schema) not in self._known:
            self._known[id(schema)] = ANY_TYPE  # for a reference that leads back here
            types = declared_types(schema)
            for condition in self._conditions(schema):
                types &= self.types(condition, depth + 1)
            for keyword in ("anyOf", "oneOf"):
                if alternatives := _listed(schema, keyword):
                    types &= {name for each in alternatives for name in self.types(each, depth + 1)}
            self._known[id(schema)] = types | {"null"} if schema.get("nullable") is True else types
        return self._known[id(schema)]

    def _conditions(self, schema: Json) -> list[Any]:
        """The subschemas that a value must also satisfy."""
        reference = schema.get("$ref")
        if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
            with suppress(LookupError, TypeError, ValueError):
                target: Any = self._root
                for key in pointer_steps(reference[1:]):
                    target = target[int(key) if isinstance(target, list) else key]
                return [target, *_listed(schema, "allOf")]
        return _listed(schema, "allOf")


def _listed(schema: Json, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []
