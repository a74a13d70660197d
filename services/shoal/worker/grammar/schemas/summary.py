"""Simple facts about every value that satisfies some schemas: its types, listed values and names."""

from typing import Any

from shoal.worker.grammar.schemas.nodes import BASIC_TYPES, Json, basic_type_of, basic_types, reachable


class Summary:
    """An over-approximation: a summary may admit more values than its schemas do, and never fewer."""

    def __init__(self, *schemas: Json) -> None:
        self.parts = reachable(schemas, through=("$ref", "allOf"))  # A value satisfies each of them.
        self.types = set(BASIC_TYPES)
        self.values: list[Any] | None = None  # if they are listed
        self.required = list(dict.fromkeys(name for part in self.parts for name in part.get("required", [])))
        for part in self.parts:
            if part.get("not") == {}:
                self.types = set()
            if "type" in part:
                self.types &= basic_types(part["type"])
            listed = [part["const"]] if "const" in part else part.get("enum")
            if listed is not None and (self.values is None or len(listed) < len(self.values)):
                self.values = listed
        if self.values is not None:
            self.values = [value for value in self.values if basic_type_of(value) in self.types]
            self.types = set(map(basic_type_of, self.values))

    def every(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def stated(self) -> list[str]:
        """The keywords that say more than what type a value has."""
        return [name for part in self.parts for name in part if name not in ("$ref", "allOf", "type")]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for listed in self.every("properties") for name in listed))

    def of_property(self, name: str) -> "Summary":
        schemas = []
        for part in self.parts:
            if name in part.get("properties", {}):
                schemas.append(part["properties"][name])
            elif "additionalProperties" in part and "patternProperties" not in part:
                schemas.append(part["additionalProperties"])
        return Summary(*schemas)

    def excludes(self, other: "Summary", depth: int = 3) -> bool:
        """Whether it is certain that no value satisfies both."""
        if not (shared := self.types & other.types):
            return True
        if self.values is not None and other.values is not None:
            return not any(value in other.values for value in self.values)
        if shared != {"object"} or not depth:
            return False
        names = dict.fromkeys(self.required + other.required)
        return any(self.of_property(name).excludes(other.of_property(name), depth - 1) for name in names)
