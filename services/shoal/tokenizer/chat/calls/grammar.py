"""Writes the Lark grammars for tool calls: one for a whole reply, and one for the rest of a begun call."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from shoal.common.call_syntax.lark_syntax import ANYTHING, lark_string, lark_text_or_token, lark_text_without
from shoal.common.constraints import MAX_CHARACTERS, TOOLS_HEADER
from shoal.tokenizer.chat.calls.json_rules import begun_json_call_rules, json_call_rules
from shoal.tokenizer.chat.calls.named_rules import begun_named_call_rules, named_call_rules
from shoal.tokenizer.chat.calls.tool_schemas import ANY_ARGUMENTS, json_rule, size_in_grammar
from shoal.tokenizer.chat.conversation import Json, ToolPolicy
from shoal.tokenizer.chat.harmony import HarmonyFrame
from shoal.tokenizer.chat.tool_formats import SPACE, JsonCalls, ToolFormat

GrammarWriter = Callable[[ToolPolicy, ToolFormat, Mapping[str, int]], str]

_BLANK_LINE = r"/\n{1,2}/"  # Models leave one after their reasoning.
# How a bare call without its opener starts. Llama 3 often puts a "type" before the name.
_BARE_START = r"\{\s*(\"type\"\s*:\s*\"function\"\s*,\s*)?\"name\""


def call_grammar(
    policy: ToolPolicy,
    tool_format: ToolFormat,
    special: Mapping[str, int],
    answer: Json | None = None,
    after_reasoning: bool = False,
    frame: HarmonyFrame | None = None,
) -> str:
    """The grammar of a whole reply: calls and nothing after them or, unless one is required, plain text.

    With `answer`, that text is JSON of this schema. `special` gives the ids of special tokens,
    which a grammar's strings do not match.
    """
    rules = [f"TEXT: {_text_without_calls(tool_format)}"]
    if answer is not None:
        rules.append(f"answer: {json_rule(answer)}")
    if policy.schemas:
        if isinstance(tool_format, JsonCalls):
            rules += json_call_rules(policy, tool_format, special, beside_document=answer is not None)
        else:
            rules += named_call_rules(policy, tool_format, special)

    opener = lark_text_or_token(tool_format.opener, special) + "?" * tool_format.bare
    if frame is not None:
        text = None if policy.required else "TEXT?" if answer is None else "answer"
        start = frame.rules(text, "calls" if policy.schemas else None, text_before_calls=text == "TEXT?")
    elif not policy.schemas:
        start = ["start: TEXT?"]
    elif policy.required:
        start = [f"start: {_BLANK_LINE}? {opener} calls"]
    elif answer is not None:
        start = [f"start: {f'{_BLANK_LINE}?' if after_reasoning else ''} ({opener} calls | answer)"]
    elif tool_format.bare:
        start = [f"start: TEXT? | {opener} calls"]
    else:
        by_token = f" | TEXT? <[{special[tool_format.opener]}]>" if tool_format.opener in special else ""
        preamble = f"preamble[lazy]: /{ANYTHING}/ {lark_string(tool_format.opener)}"
        start = [f"start: TEXT? | (preamble{by_token}) calls", preamble]
    return _grammar(*start, *rules)


def begun_call_grammar(policy: ToolPolicy, tool_format: ToolFormat, special: Mapping[str, int]) -> str:
    """The grammar for the rest of a reply, once `CallDetector` has found the head of a call: calls only.

    The model chose the first token freely, so that token may begin with the end of the opener (LEAD).
    """
    if isinstance(tool_format, JsonCalls):
        return _grammar("start: LEAD? calls", *begun_json_call_rules(policy, tool_format, special))
    return _grammar("start: LEAD? calls", *begun_named_call_rules(policy, tool_format, special))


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
        name: size_in_grammar(schema) - size_in_grammar(ANY_ARGUMENTS)
        for name, schema in policy.schemas.items()
        if name not in policy.strict
    }
    left_out = []
    for name in sorted(savings, key=savings.__getitem__, reverse=True):
        if excess > 0 and savings[name] > 0:
            left_out.append(name)
            excess -= savings[name]
    smaller = replace(policy, schemas=policy.schemas | dict.fromkeys(left_out, ANY_ARGUMENTS))
    why = f"the grammar of all tools would have over {MAX_CHARACTERS:,} characters"
    unenforced = tuple(f"The parameters of {name} are not enforced: {why}." for name in left_out)
    return write(smaller, tool_format, special), unenforced


def _text_without_calls(tool_format: ToolFormat) -> str:
    if not tool_format.bare:
        return lark_text_without(tool_format.opener)
    opener = tool_format.opener.replace("|", r"\|")
    return rf"/{ANYTHING}/ & ~/\s*({_BARE_START}|{opener}){ANYTHING}/"


def _grammar(*rules: str) -> str:
    return "\n".join([TOOLS_HEADER, *rules, f"SPACE: /{SPACE}/", ""])
