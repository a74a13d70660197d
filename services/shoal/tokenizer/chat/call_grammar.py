"""Writes the Lark grammars for tool calls: one for a whole reply, and one for the rest of a begun call."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace

from shoal.common.constraints import MAX_CHARACTERS, TOOLS_HEADER
from shoal.tokenizer.chat.conversation import Json, ToolPolicy
from shoal.tokenizer.chat.tool_formats import SPACE, ToolFormat

GrammarWriter = Callable[[ToolPolicy, ToolFormat, Mapping[str, int]], str]

# Any of these may admit a key that "properties" does not list.
_EXTRA_KEY_KEYWORDS = {
    *("additionalProperties", "patternProperties", "minProperties"),
    *("$ref", "allOf", "anyOf", "oneOf", "const", "enum"),
}
_ANY_ARGUMENTS: Json = {"additionalProperties": True}
_ANYTHING = "(?s:.*)"
_BLANK_LINE = r"/\n{1,2}/"  # Models leave one after their reasoning.
# How a bare call without its opener starts. Llama 3 often puts a "type" before the name.
_BARE_START = r"\{\s*(\"type\"\s*:\s*\"function\"\s*,\s*)?\"name\""


def call_grammar(
    policy: ToolPolicy,
    tool_format: ToolFormat,
    special: Mapping[str, int],
    answer: Json | None = None,
    after_reasoning: bool = False,
) -> str:
    """The grammar of a whole reply: calls and nothing after them or, unless one is required, plain text.

    With `answer`, that text is JSON of this schema. `special` gives the ids of special tokens,
    which a grammar's strings do not match.
    """
    opener, closer = _marker(tool_format.opener, special), _marker(tool_format.closer, special)
    escaped = tool_format.opener.replace("|", r"\|")
    start_of_call = rf"\s*({_BARE_START}|{escaped})" if tool_format.bare else f"{_ANYTHING}{escaped}"
    text = f"TEXT: /{_ANYTHING}/ & ~/{start_of_call}{_ANYTHING}/"
    if not policy.schemas:
        return _grammar("start: TEXT?", text)

    def and_more(following: str) -> str:
        repeat = "*" if policy.max_calls is None else f"{{0,{policy.max_calls - 1}}}"
        return "" if policy.max_calls == 1 else f" ({following}){repeat}"

    # The rule `calls` is all that follows the first opener.
    if tool_format.bare:
        opener, calls = f"{opener}?", "call" + and_more('("; " | "\\n") call')
    elif tool_format.listed:
        items = "call" + and_more('"," SPACE? call')
        calls = rf'"\n"? "[" SPACE? ({items}){"" if policy.required else "?"} /\n?\]\n?/ {closer}'
    else:
        one = rf'"\n" call "\n" {closer}'
        calls = one + and_more(rf'"\n" {opener} {one}')

    if policy.required:
        rules = [f"start: {_BLANK_LINE}? {opener} calls"]
    elif answer is not None:
        gap = f"{_BLANK_LINE}?" if after_reasoning else ""
        rules = [f"start: {gap} ({opener} calls | answer)", f"answer: {_json(answer)}"]
    elif tool_format.bare:
        rules = [f"start: TEXT? | {opener} calls", text]
    else:
        by_token = f" | TEXT? <[{special[tool_format.opener]}]>" if tool_format.opener in special else ""
        preamble = f"preamble[lazy]: /{_ANYTHING}/ {_quote(tool_format.opener)}"
        rules = [f"start: TEXT? | (preamble{by_token}) calls", preamble, text]

    if tool_format.bare:
        # The lexer takes the longest match and never backs up. So beside text, a call's head must be one
        # lexeme, or TEXT would swallow its brace. Beside a document, it must be cut into JSON's own lexemes.
        head, lead = ("HEAD", "SPACE?") if answer is None else ("head", "")
        call = _call_rules(tool_format, head, lead)
    else:
        key = _quote(f', "{tool_format.arguments_key}": ')
        call = [r'call: "{\"name\": " tool "}"', f"key: {key}"]
    return _grammar(*rules, f"calls: {calls}", *call, *_tool_rules(policy))


def begun_call_grammar(policy: ToolPolicy, tool_format: ToolFormat, special: Mapping[str, int]) -> str:
    """The grammar for the rest of a reply, from the token with a call's first bracket or brace: calls only.

    The model chose that token freely, so it may begin with the end of the opener (LEAD), and the model keeps
    the form and the spacing that it prefers.
    """
    opener, closer = _marker(tool_format.opener, special), _marker(tool_format.closer, special)
    # A model that wants to go on in prose writes a newline, and must then be able to stop.
    if tool_format.bare:
        calls = r'call (("; " | "\n") call)* "\n"?'
    else:
        listed = f'"[" SPACE? call ("," SPACE? call)* SPACE? "]" SPACE? {closer}'
        calls = f"{listed} | call SPACE? {closer} (SPACE? {opener} SPACE? call SPACE? {closer})* SPACE?"
    # LEAD is at most the end of an opener, so it admits no marker, bracket or brace.
    rules = ["start: LEAD? calls", r"LEAD: /[^<{\[]+/", f"calls: {calls}"]
    return _grammar(*rules, *_call_rules(tool_format, head="HEAD"), *_tool_rules(policy))


def within_limit(
    write: GrammarWriter, policy: ToolPolicy, tool_format: ToolFormat, special: Mapping[str, int]
) -> tuple[str, tuple[str, ...]]:
    """The grammar that `write` gives, and a sentence for each schema that was left out to make it fit.

    The largest schemas go first. A strict tool keeps its schema, so the grammar may still be too large.
    """
    grammar = write(policy, tool_format, special)
    if (excess := len(grammar) - MAX_CHARACTERS) <= 0:
        return grammar, ()
    savings = {
        name: len(_quote(_without_extra_keys(schema))) - len(_quote(_without_extra_keys(_ANY_ARGUMENTS)))
        for name, schema in policy.schemas.items()
        if name not in policy.strict
    }
    left_out = []
    for name in sorted(savings, key=savings.__getitem__, reverse=True):
        if excess > 0 and savings[name] > 0:
            left_out.append(name)
            excess -= savings[name]
    smaller = replace(policy, schemas=policy.schemas | dict.fromkeys(left_out, _ANY_ARGUMENTS))
    why = f"the grammar of all tools would have over {MAX_CHARACTERS:,} characters"
    unenforced = tuple(f"The parameters of {name} are not enforced: {why}." for name in left_out)
    return write(smaller, tool_format, special), unenforced


def _call_rules(tool_format: ToolFormat, head: str, lead: str = "") -> list[str]:
    """The rules of a call whose spacing is up to the model. In Lark, a `head` in capitals is one lexeme."""
    typed = r'"\"type\"" ":" SPACE? "\"function\"" "," SPACE?'
    return [
        f'call: {head} tool SPACE? "}}"',
        rf'{head}: {lead} "{{" SPACE? ({typed})? "\"name\"" ":" SPACE?',
        rf'key: "," SPACE? "\"{tool_format.arguments_key}\"" ":" SPACE?',
    ]


def _tool_rules(policy: ToolPolicy) -> list[str]:
    """The rule `tool`: a quoted name, then the rule `key`, then that tool's arguments."""
    rules = [f"tool: {' | '.join(f'tool_{index}' for index in range(len(policy.schemas)))}"]
    for index, (name, parameters) in enumerate(policy.schemas.items()):
        lenient = name not in policy.strict
        if lenient and "properties" not in parameters:  # Such a tool may be meant to take any arguments.
            parameters = _ANY_ARGUMENTS | parameters
        arguments = _json(_without_extra_keys(parameters), tool=name, lenient=lenient)
        rules.append(f"tool_{index}: {_quote(_quote(name))} key {arguments}")
    return rules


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


def _json(schema: Json, **options: str | bool) -> str:
    """A schema as a Lark rule. `options` go to the worker in x-guidance, where callers set only spacing."""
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
