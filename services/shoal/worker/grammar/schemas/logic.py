"""Substitutes for the keywords that make one thing depend on another: `not`, `if`, `dependent*`, `oneOf`."""

from shoal.worker.grammar.schemas.negation import negate
from shoal.worker.grammar.schemas.nodes import LEFT_OUT, NOTHING, Json, Substitute, any_of
from shoal.worker.grammar.schemas.summary import Summary

_MOST_ALTERNATIVES = 64  # the largest oneOf whose alternatives are compared in pairs
_MOST_CONDITIONS = 4  # the most branches into which one alternative may be split to keep it from the others


def substitute_not(schema: Json) -> Substitute:
    if (ways := negate(schema["not"])) is None:
        return LEFT_OUT
    return Substitute([any_of(ways)], alternatives=max(1, len(ways)))


def substitute_if(schema: Json) -> Substitute:
    if not (schema.get("then") or schema.get("else")):
        return Substitute([])
    holds = {"allOf": [schema["if"], schema.get("then", {})]}
    if (ways := negate(schema["if"])) is None:
        return Substitute([any_of([holds, schema["else"]])], False, 2) if schema.get("else") else LEFT_OUT
    fails = {"allOf": [any_of(ways), schema.get("else", {})]}
    return Substitute([any_of([holds, fails])], alternatives=1 + len(ways))


def substitute_dependent_required(schema: Json) -> Substitute:
    consequences = {name: {"required": others} for name, others in schema["dependentRequired"].items()}
    return substitute_dependent_schemas({"dependentSchemas": consequences})


def substitute_dependent_schemas(schema: Json) -> Substitute:
    conditions = [
        any_of([{"properties": {name: NOTHING}}, {"allOf": [{"required": [name]}, consequence]}])
        for name, consequence in schema["dependentSchemas"].items()
    ]
    return Substitute(conditions, alternatives=2 ** len(conditions))


def loosen_one_of(schema: Json) -> Substitute:
    return Substitute([any_of(schema["oneOf"])], sufficient=False)


def separate_one_of(schema: Json) -> Substitute:
    """An `anyOf` whose alternatives are narrowed until none can satisfy another of the originals."""
    options = schema["oneOf"]
    if len(options) > _MOST_ALTERNATIVES:
        return loosen_one_of(schema)
    shared = {keyword: value for keyword, value in schema.items() if keyword != "oneOf"}
    summaries = [Summary(shared, option) for option in options]
    separated, sufficient = [], True
    for index, option in enumerate(options):
        conditions, ways = [option], 1
        for other, summary in zip(options, summaries, strict=True):
            if other is options[index] or (own := Summary(shared, *conditions)).excludes(summary):
                continue
            choices = _by_properties(own, Summary(option), summary) or negate(other)
            if choices is None or ways * len(choices) > _MOST_CONDITIONS:
                sufficient = False
            else:
                conditions.append(any_of(choices))
                ways *= len(choices)
        separated.append({"allOf": conditions})
    return Substitute([any_of(separated)], sufficient)


def _by_properties(own: Summary, option: Summary, other: Summary) -> list[Json]:
    """One condition that keeps an object from satisfying `other`, if there is one.

    `own` sums up all that holds for the object, and `option` only what its alternative says.
    """
    meant_as_object = own.types == {"object"} or (not own.every("type") and bool(own.required or own.names))
    if not meant_as_object:
        return []
    if Summary(*own.parts, {"type": "object"}).excludes(other):
        return [{"type": "object"}]
    for name in option.names:  # a tag that tells the two apart, but that the schema forgot to require
        if (tag := own.of_property(name)).types and tag.excludes(other.of_property(name)):
            return [{"type": "object", "required": [name]}]
    # Forbid a property that `other` requires and the object does not, preferably one that it does not list.
    spare = sorted((name for name in other.required if name not in own.required), key=option.names.count)
    return [{"type": "object", "properties": {name: NOTHING}} for name in spare[:1]]
