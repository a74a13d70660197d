"""Cheap checks of a request's constraint as it arrives. The worker's compiler may still refuse it."""

import json
from dataclasses import dataclass
from typing import Any

from shoal.common.errors import invalid
from shoal.v1 import inference_pb2 as pb

MAX_CHARACTERS = 512 * 1024
MAX_NESTING = 100
MAX_CHOICES = 10_000
MAX_STRUCTURES = 512

BOM = "\ufeff"
# The first line of a grammar that the tokenizer service wrote for a tool choice.
TOOLS_HEADER = "// chat.tools"
# How a grammar starts that the service wrote around a caller's constraint. That constraint's kind follows.
FRAME_HEADER = "// around constraint."


@dataclass(frozen=True, slots=True)
class Structure:
    """Part of a structural tag: `begin`, which starts with `trigger`, then JSON, then `end`."""

    trigger: str
    begin: str
    schema: dict[str, Any]
    end: str


def check_constraint(constraint: pb.Constraint) -> None:
    """Raises INVALID_ARGUMENT for whatever can be seen to be wrong without compiling."""
    match constraint.WhichOneof("kind"):
        case "json_schema":
            parse_schema(constraint.json_schema, "constraint.json_schema")
        case "structural_tag":
            parse_structures(constraint.structural_tag)
        case "regex":
            _check_source(constraint.regex.removeprefix(BOM), "constraint.regex")
        case "ebnf":
            _check_source(constraint.ebnf.removeprefix(BOM).strip(), "constraint.ebnf")
        case "choices":
            texts = constraint.choices.texts
            if not 1 <= len(texts) <= MAX_CHOICES:
                raise invalid(f"constraint.choices has {len(texts):,} texts; give 1 to {MAX_CHOICES:,}")
            check_size(sum(map(len, texts)), "constraint.choices")
        case _:
            raise invalid("constraint has no kind: set json_schema, regex, ebnf, structural_tag or choices")


def field_of(constraint: pb.Constraint) -> str:
    """The field of the caller's request that the constraint came from."""
    if constraint.ebnf.startswith(TOOLS_HEADER):
        return "chat.tools"
    if constraint.ebnf.startswith(FRAME_HEADER):
        return "constraint." + constraint.ebnf.removeprefix(FRAME_HEADER)[:20].partition("\n")[0]
    return f"constraint.{constraint.WhichOneof('kind')}"


def check_size(characters: int, field: str) -> None:
    if characters > MAX_CHARACTERS:
        raise invalid(f"{field} has {characters:,} characters; the limit is {MAX_CHARACTERS:,}")


def parse_json(text: str, field: str) -> Any:
    """Reads a caller's JSON, refusing what could not be written out again as UTF-8 JSON."""
    try:
        value = json.loads(text.removeprefix(BOM))
        _check_nesting(value, field)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise invalid(f"{field} nests deeper than the limit of {MAX_NESTING} levels") from None
    except UnicodeEncodeError:
        raise invalid(f"{field} has a \\u escape that is half of a surrogate pair") from None
    except ValueError as error:
        raise invalid(f"{field} is not valid JSON: {error}") from None
    return value


def parse_object(text: str, field: str) -> dict[str, Any]:
    value = parse_json(text, field)
    if not isinstance(value, dict):
        raise invalid(f"{field} must be a JSON object")
    return value


def parse_schema(text: str, field: str) -> dict[str, Any]:
    check_size(len(text), field)
    return as_schema(parse_json(text, field), field)


def as_schema(value: Any, field: str) -> dict[str, Any]:
    if value is True:
        return {}
    if not isinstance(value, dict):
        raise invalid(f"{field} must be a JSON Schema: an object, or true")
    return value


def parse_structures(text: str) -> list[Structure]:
    field = "constraint.structural_tag"
    check_size(len(text), field)
    tag = parse_object(text, field)
    if tag.pop("type", "structural_tag") != "structural_tag" or tag.keys() != {"structures", "triggers"}:
        raise invalid(f'{field} must have just "structures" and "triggers", and may have its "type"')
    for key, items in tag.items():
        if not isinstance(items, list) or not 1 <= len(items) <= MAX_STRUCTURES:
            raise invalid(f"{field}: {key} must be a list of 1 to {MAX_STRUCTURES} items")
    triggers = tag["triggers"]
    if not all(isinstance(trigger, str) and trigger for trigger in triggers):
        raise invalid(f"{field}: triggers must be strings that are not empty")

    structures = [
        _structure(item, set(triggers), f"{field}: structures[{index}]")
        for index, item in enumerate(tag["structures"])
    ]
    if unused := set(triggers) - {structure.trigger for structure in structures}:
        raise invalid(f"{field}: no structure begins with the trigger {min(unused)!r}")
    return structures


def _structure(item: Any, triggers: set[str], field: str) -> Structure:
    if not isinstance(item, dict) or item.keys() != {"begin", "schema", "end"}:
        raise invalid(f'{field} must have just "begin", "schema" and "end"')
    begin, end = item["begin"], item["end"]
    if not isinstance(begin, str) or not isinstance(end, str):
        raise invalid(f"{field}: begin and end must be strings")
    matching = [trigger for trigger in triggers if begin.startswith(trigger)]
    if len(matching) != 1:
        raise invalid(f"{field}.begin starts with {len(matching)} of the triggers; it must match exactly one")
    return Structure(matching[0], begin, as_schema(item["schema"], f"{field}.schema"), end)


def _check_source(text: str, field: str) -> None:
    if not text:
        raise invalid(f"{field} is empty")
    check_size(len(text), field)


def _check_nesting(value: Any, field: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if type(item) is dict else item)]
    raise invalid(f"{field} nests deeper than the limit of {MAX_NESTING} levels")
