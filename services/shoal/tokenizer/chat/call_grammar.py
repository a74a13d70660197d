"""Writes the Lark grammars for tool calls: one for a whole reply, and one for the rest of a begun call."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace

from shoal.common.constraints import MAX_CHARACTERS, TOOLS_HEADER
from shoal.tokenizer.chat.conversation import Choice, Json
from shoal.tokenizer.chat.dialects import SPACE, Dialect

# Any of these may admit a key that "properties" does not list.
_OPENING_KEYWORDS = {
    *("additionalProperties", "patternProperties", "minProperties"),
    *("$ref", "allOf", "anyOf", "oneOf", "const", "enum"),
}
_ANY_ARGUMENTS: Json = {"additionalProperties": True}
_ANYTHING = "(?s:.*)"
_BLANK_LINE = r"/\n{1,2}/"  # Models leave one after their reasoning.
# How a bare call without its opener starts. Llama 3 often puts a "type" before the name.
_BARE_START = r"\{\s*(\"type\"\s*:\s*\"function\"\s*,\s*)?\"name\""


def call_grammar(
    choice: Choice,
    dialect: Dialect,
    special: Mapping[str, int],
    answer: Json | None = None,
    after_reasoning: bool = False,
) -> str:
    """The reply is calls and nothing after them or, unless one is required, text without any.

    With `answer`, that text is JSON of this schema. `special` gives the ids of special tokens,
    which a grammar's strings do not match.
    """
    opener, closer = _marker(dialect.opener, special), _marker(dialect.closer, special)
    escaped = dialect.opener.replace("|", r"\|")
    start_of_call = rf"\s*({_BARE_START}|{escaped})" if dialect.bare else f"{_ANYTHING}{escaped}"
    text = f"TEXT: /{_ANYTHING}/ & ~/{start_of_call}{_ANYTHING}/"
    if not choice.parameters:
        return _grammar("start: TEXT?", text)

    def and_more(following: str) -> str:
        repeat = "*" if choice.max_calls is None else f"{{0,{choice.max_calls - 1}}}"
        return "" if choice.max_calls == 1 else f" ({following}){repeat}"

    # The rule `calls` is all that follows the first opener.
    if dialect.bare:
        opener, calls = f"{opener}?", "call" + and_more('("; " | "\\n") call')
    elif dialect.listed:
        items = "call" + and_more('"," SPACE? call')
        calls = rf'"\n"? "[" SPACE? ({items}){"" if choice.required else "?"} /\n?\]\n?/ {closer}'
    else:
        one = rf'"\n" call "\n" {closer}'
        calls = one + and_more(rf'"\n" {opener} {one}')

    if choice.required:
        rules = [f"start: {_BLANK_LINE}? {opener} calls"]
    elif answer is not None:
        gap = f"{_BLANK_LINE}?" if after_reasoning else ""
        rules = [f"start: {gap} ({opener} calls | answer)", f"answer: {_json(answer)}"]
    elif dialect.bare:
        rules = [f"start: TEXT? | {opener} calls", text]
    else:
        by_token = f" | TEXT? <[{special[dialect.opener]}]>" if dialect.opener in special else ""
        preamble = f"preamble[lazy]: /{_ANYTHING}/ {_quote(dialect.opener)}"
        rules = [f"start: TEXT? | (preamble{by_token}) calls", preamble, text]

    if dialect.bare:
        # The lexer takes the longest match and never backs up. So beside text, a call's head must be one
        # lexeme, or TEXT would swallow its brace. Beside a document, it must be cut into JSON's own lexemes.
        call = (
            _loose_call(dialect, head="HEAD", lead="SPACE?")
            if answer is None
            else _loose_call(dialect, "head")
        )
    else:
        key = _quote(f', "{dialect.arguments_key}": ')
        call = [r'call: "{\"name\": " tool "}"', f"key: {key}"]
    return _grammar(*rules, f"calls: {calls}", *call, *_tools(choice))


def begun_call_grammar(choice: Choice, dialect: Dialect, special: Mapping[str, int]) -> str:
    """The rest of a reply, from the token with a call's first bracket or brace: calls, and no text.

    The model chose that token freely, so it may begin with the end of the opener (LEAD), and the model keeps
    the form and the spacing that it prefers.
    """
    opener, closer = _marker(dialect.opener, special), _marker(dialect.closer, special)
    # A model that wants to go on in prose writes a newline, and must then be able to stop.
    if dialect.bare:
        calls = r'call (("; " | "\n") call)* "\n"?'
    else:
        listed = f'"[" SPACE? call ("," SPACE? call)* SPACE? "]" SPACE? {closer}'
        calls = f"{listed} | call SPACE? {closer} (SPACE? {opener} SPACE? call SPACE? {closer})* SPACE?"
    # LEAD is at most the end of an opener, so it admits no marker, bracket or brace.
    rules = ["start: LEAD? calls", r"LEAD: /[^<{\[]+/", f"calls: {calls}"]
    return _grammar(*rules, *_loose_call(dialect, head="HEAD"), *_tools(choice))


def within_limit(choice: Choice, write: Callable[[Choice], str]) -> tuple[str, tuple[str, ...]]:
    """The grammar that `write` gives, and a sentence for each schema that was left out to make it fit.

    The largest schemas go first. A strict tool keeps its schema, so the grammar may still be too large.
    """
    grammar = write(choice)
    if (excess := len(grammar) - MAX_CHARACTERS) <= 0:
        return grammar, ()
    savings = {
        name: len(_quote(_closed(schema))) - len(_quote(_closed(_ANY_ARGUMENTS)))
        for name, schema in choice.parameters.items()
        if name not in choice.strict
    }
    left_out = []
    for name in sorted(savings, key=savings.__getitem__, reverse=True):
        if excess > 0 and savings[name] > 0:
            left_out.append(name)
            excess -= savings[name]
    smaller = replace(choice, parameters=choice.parameters | dict.fromkeys(left_out, _ANY_ARGUMENTS))
    why = f"the grammar of all tools would have over {MAX_CHARACTERS:,} characters"
    return write(smaller), tuple(f"The parameters of {name} are not enforced: {why}." for name in left_out)


def _loose_call(dialect: Dialect, head: str, lead: str = "") -> list[str]:
    """The rules of a call whose spacing is the model's choice. A `head` in capitals is one lexeme."""
    typed = r'"\"type\"" ":" SPACE? "\"function\"" "," SPACE?'
    return [
        f'call: {head} tool SPACE? "}}"',
        rf'{head}: {lead} "{{" SPACE? ({typed})? "\"name\"" ":" SPACE?',
        rf'key: "," SPACE? "\"{dialect.arguments_key}\"" ":" SPACE?',
    ]


def _tools(choice: Choice) -> list[str]:
    """The rule `tool`: a quoted name, then the rule `key`, then that tool's arguments."""
    rules = [f"tool: {' | '.join(f'tool_{index}' for index in range(len(choice.parameters)))}"]
    for index, (name, parameters) in enumerate(choice.parameters.items()):
        lenient = name not in choice.strict
        if lenient and "properties" not in parameters:  # Its caller may mean it to take any arguments.
            parameters = _ANY_ARGUMENTS | parameters
        arguments = _json(_closed(parameters), tool=name, lenient=lenient)
        rules.append(f"tool_{index}: {_quote(_quote(name))} key {arguments}")
    return rules


def _closed(parameters: Json) -> Json:
    """A function takes the parameters that it lists, so other keys are shut out unless the schema speaks."""
    schema = parameters | {"type": "object"}
    listed, required = schema.get("properties", {}), schema.get("required", [])
    well_formed = isinstance(listed, dict) and isinstance(required, list)
    if well_formed and not _OPENING_KEYWORDS & schema.keys() and all(str(key) in listed for key in required):
        schema["additionalProperties"] = False
    if not listed and schema.get("additionalProperties") is False:
        schema["x-guidance"] = {"whitespace_flexible": False}
    return schema


def _json(schema: Json, **options: str | bool) -> str:
    """The worker reads `options` from x-guidance, of which a caller may set only the whitespace."""
    asked = schema.get("x-guidance")
    if isinstance(asked, dict) and asked.get("whitespace_flexible") is False:
        options["whitespace_flexible"] = False
    return f"%json {_quote(schema | {'x-guidance': options})}"


def _grammar(*rules: str) -> str:
    return "\n".join([TOOLS_HEADER, *rules, f"SPACE: /{SPACE}/", ""])


def _marker(text: str, special: Mapping[str, int]) -> str:
    return f"({_quote(text)} | <[{special[text]}]>)" if text in special else _quote(text)


def _quote(value: str | Json) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
