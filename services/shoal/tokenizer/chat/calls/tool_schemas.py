"""Writes a tool's schema into a grammar, with what the worker needs to know about it."""

import json
from collections.abc import Callable

from shoal.common.call_syntax.notations import Notation
from shoal.tokenizer.chat.conversation import Json, ToolPolicy

ANY_ARGUMENTS: Json = {"additionalProperties": True}
# Any of these may admit a key that "properties" does not list.
_EXTRA_KEY_KEYWORDS = {
    *("additionalProperties", "patternProperties", "minProperties"),
    *("$ref", "allOf", "anyOf", "oneOf", "const", "enum"),
}


def tool_rules(
    policy: ToolPolicy, notation: Notation | None, before_arguments: Callable[[str], str]
) -> tuple[str, list[str]]:
    """An expression for a call to any one of the tools, and the rule for each tool that it refers to.

    `before_arguments` takes a tool's name, and gives the symbols from that name up to the arguments.
    """
    rules = {
        f"tool_{index}": f"{before_arguments(name)} {_arguments_rule(policy, name, notation)}"
        for index, name in enumerate(policy.schemas)
    }
    return " | ".join(rules), [f"{rule}: {body}" for rule, body in rules.items()]


def _arguments_rule(policy: ToolPolicy, name: str, notation: Notation | None) -> str:
    parameters, lenient = policy.schemas[name], name not in policy.strict
    if lenient and "properties" not in parameters:  # Such a tool may be meant to take any arguments.
        parameters = ANY_ARGUMENTS | parameters
    schema = _without_extra_keys(parameters)
    if notation is None:
        return json_rule(schema, tool=name, lenient=lenient)
    return f"%arguments {_with_options(schema, tool=name, lenient=lenient, notation=notation.name)}"


def json_rule(schema: Json, **options: str | bool) -> str:
    return f"%json {_with_options(schema, **options)}"


def size_in_grammar(parameters: Json) -> int:
    return len(_compact(_without_extra_keys(parameters)))


def _without_extra_keys(parameters: Json) -> Json:
    """Forbids the keys that a schema does not list, unless it has a keyword that may admit them."""
    schema = parameters | {"type": "object"}
    listed, required = schema.get("properties", {}), schema.get("required", [])
    well_formed = isinstance(listed, dict) and isinstance(required, list)
    lists_required = well_formed and all(str(key) in listed for key in required)
    if lists_required and not _EXTRA_KEY_KEYWORDS & schema.keys():
        schema["additionalProperties"] = False
    if not listed and schema.get("additionalProperties") is False:
        schema["x-guidance"] = {"whitespace_flexible": False}
    return schema


def _with_options(schema: Json, **options: str | bool) -> str:
    """`options` go to the worker in x-guidance, where callers set only spacing."""
    asked = schema.get("x-guidance")
    if isinstance(asked, dict) and asked.get("whitespace_flexible") is False:
        options["whitespace_flexible"] = False
    return _compact(schema | {"x-guidance": options})


def _compact(schema: Json) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
