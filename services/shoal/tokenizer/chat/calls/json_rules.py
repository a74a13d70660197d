"""The Lark rules for calls that are JSON objects. The rule `calls` is all that follows the first opener."""

from collections.abc import Mapping

from shoal.common.call_syntax.lark_syntax import lark_repeats, lark_string, lark_text_or_token
from shoal.tokenizer.chat.calls.tool_schemas import tool_rules
from shoal.tokenizer.chat.conversation import ToolPolicy
from shoal.tokenizer.chat.tool_formats import SHORT_ID_LENGTH, JsonCalls


def json_call_rules(
    policy: ToolPolicy, tool_format: JsonCalls, special: Mapping[str, int], beside_document: bool
) -> list[str]:
    opener, closer = (lark_text_or_token(each, special) for each in (tool_format.opener, tool_format.closer))
    more = policy.further_calls
    if tool_format.bare:
        calls = "call" + lark_repeats('("; " | "\\n") call', more)
        # The lexer takes the longest match and never backs up. So beside text, a call's head must be one
        # lexeme, or TEXT would swallow its brace. Beside a document, it must be cut into JSON's own lexemes.
        head, lead = ("head", "") if beside_document else ("HEAD", "SPACE?")
        return [
            f"calls: {calls}",
            *_call_rules(tool_format, head, lead),
            *_any_tool_rules(policy, tool_format),
        ]
    if tool_format.listed:
        items = "call" + lark_repeats('"," SPACE? call', more)
        calls = rf'"\n"? "[" SPACE? ({items}){"" if policy.required else "?"} /\n?\]\n?/ {closer}'
    else:
        one = rf'"\n" call "\n" {closer}'
        calls = one + lark_repeats(rf'"\n" {opener} {one}', more)
    key = lark_string(f', "{tool_format.arguments_key}": ')
    call = [r'call: "{\"name\": " tool "}"', f"key: {key}"]
    return [f"calls: {calls}", *call, *_any_tool_rules(policy, tool_format)]


def begun_json_call_rules(
    policy: ToolPolicy, tool_format: JsonCalls, special: Mapping[str, int]
) -> list[str]:
    """The rules from the token with a call's first bracket or brace. The model keeps its own spacing."""
    opener, closer = (lark_text_or_token(each, special) for each in (tool_format.opener, tool_format.closer))
    # A model that wants to go on in prose writes a newline, and must then be able to stop.
    if tool_format.bare:
        calls = r'call (("; " | "\n") call)* "\n"?'
    else:
        listed = f'"[" SPACE? call ("," SPACE? call)* SPACE? "]" SPACE? {closer}'
        calls = f"{listed} | call SPACE? {closer} (SPACE? {opener} SPACE? call SPACE? {closer})* SPACE?"
    # LEAD is at most the end of an opener, so it admits no marker, bracket or brace.
    rules = [r"LEAD: /[^<{\[]+/", f"calls: {calls}"]
    return [*rules, *_call_rules(tool_format, head="HEAD"), *_any_tool_rules(policy, tool_format)]


def _call_rules(tool_format: JsonCalls, head: str, lead: str = "") -> list[str]:
    """The rules of a call whose spacing is up to the model. In Lark, a `head` in capitals is one lexeme."""
    typed = r'"\"type\"" ":" SPACE? "\"function\"" "," SPACE?'
    return [
        f'call: {head} tool SPACE? "}}"',
        rf'{head}: {lead} "{{" SPACE? ({typed})? "\"name\"" ":" SPACE?',
        rf'key: "," SPACE? "\"{tool_format.arguments_key}\"" ":" SPACE?',
    ]


def _any_tool_rules(policy: ToolPolicy, tool_format: JsonCalls) -> list[str]:
    """The rule `tool`: a quoted name, then the rule `key`, then that tool's arguments."""
    # The name is quoted twice: once for JSON, and once for Lark.
    any_tool, rules = tool_rules(policy, None, lambda name: f"{lark_string(lark_string(name))} key")
    call_id = rf'("," SPACE? "\"id\"" ":" SPACE? /"[A-Za-z0-9]{{{SHORT_ID_LENGTH}}}"/)?'
    return [f"tool: ({any_tool}) {call_id}" if tool_format.short_ids else f"tool: {any_tool}", *rules]
