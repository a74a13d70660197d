"""Writes the Lark grammar that holds a reply to its tool choice."""

import json
from collections.abc import Mapping

from shoal.runtime.constraints import TOOLS_HEADER
from shoal.tokenizer.chat.conversation import Choice, Json
from shoal.tokenizer.chat.dialects import Dialect

# Any of these may admit a key that "properties" does not list.
_OPENING_KEYWORDS = {
    *("additionalProperties", "patternProperties", "minProperties"),
    *("$ref", "allOf", "anyOf", "oneOf", "const", "enum"),
}
_SPACE = r"( |\n {0,8})?"  # before a call in a list; bounded, so that a model cannot pad for ever


def call_grammar(
    choice: Choice, dialect: Dialect, special: Mapping[str, int], answer: Json | None = None
) -> str:
    """The reply is calls and nothing after them or, unless one is required, text without any.

    With `answer`, that text is JSON of this schema. `special` gives the ids of special tokens,
    which a grammar's strings do not match.
    """

    def marker(text: str) -> str:
        return f"({_quote(text)} | <[{special[text]}]>)" if text in special else _quote(text)

    if dialect.bare:
        first = f"{marker(dialect.opener)}? call"
        following = '("; " | "\\n") call'
        text = rf"/(?s:.*)/ & ~/\s*(\{{\s*\"name\"|{_escape(dialect.opener)})(?s:.*)/"
        before, after = "", _quote("}")
    else:
        first = f"{marker(dialect.opener)} call"
        following = f'"\\n" {first}'
        text = rf"/(?s:.*)/ & ~/(?s:.*){_escape(dialect.opener)}(?s:.*)/"
        before, after = "\n", f'"}}\\n" {marker(dialect.closer)}'
    if dialect.listed:
        first, following = f"{marker(dialect.opener)} calls", rf"/,{_SPACE}/ call"
        before, after = "", _quote("}")

    if not choice.parameters:
        return f"{TOOLS_HEADER}\nstart: TEXT?\nTEXT: {text}\n"

    repeat = "*" if choice.max_calls is None else f"{{0,{choice.max_calls - 1}}}"
    more = "" if choice.max_calls == 1 else f" ({following}){repeat}"
    called, listing = "call", []
    if dialect.listed:
        items = f"call{more}" if choice.required else f"(call{more})?"
        listing = [rf"calls: /\n?\[{_SPACE}/ {items} /\n?\]\n?/ {marker(dialect.closer)}"]
        called, more = "calls", ""
    # Reasoning models leave a blank line after their marker.
    at_once = rf"/\n{{1,2}}/? {first}"
    if choice.required:
        rules = [f"start: {at_once}{more}"]
    elif answer is not None:
        rules = [f"start: {first}{more} | answer", f"answer: %json {_quote(answer)}"]
    elif dialect.bare:
        # The lexer never backs up, so a call's opening and text must be told apart by their lexemes alone.
        rules = [f"start: TEXT? | {first}{more}", f"TEXT: {text}"]
    else:
        by_token = f" | TEXT? <[{special[dialect.opener]}]>" if dialect.opener in special else ""
        rules = [
            f"start: TEXT? | (preamble{by_token}) {called}{more}",
            f"preamble[lazy]: /(?s:.*)/ {_quote(dialect.opener)}",
            f"TEXT: {text}",
        ]

    rules.append(f"call: ({' | '.join(f'tool_{i}' for i in range(len(choice.parameters)))}) {after}")
    for index, (name, parameters) in enumerate(choice.parameters.items()):
        head = f'{before}{{"name": "{name}", "{dialect.arguments_key}": '
        rules.append(f"tool_{index}: {_quote(head)} {_arguments(parameters)}")
    return "\n".join([TOOLS_HEADER, *rules, *listing, ""])


def _arguments(parameters: Json) -> str:
    """A function takes the parameters that it lists, so other keys are shut out unless the schema speaks."""
    schema = parameters | {"type": "object"}
    listed, required = schema.get("properties", {}), schema.get("required", [])
    well_formed = isinstance(listed, dict) and isinstance(required, list)
    if well_formed and not _OPENING_KEYWORDS & schema.keys() and all(str(key) in listed for key in required):
        schema["additionalProperties"] = False
    if not listed and schema.get("additionalProperties") is False:
        schema["x-guidance"] = {"whitespace_flexible": False}
    return f"%json {_quote(schema)}"


def _quote(value: str | Json) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _escape(marker: str) -> str:
    return marker.replace("|", r"\|")
