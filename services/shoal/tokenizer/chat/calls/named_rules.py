"""The Lark rules for calls that name their tool in markup. `calls` is all that follows the first opener."""

from collections.abc import Mapping
from functools import partial

from shoal.common.call_syntax.lark_syntax import lark_markup, lark_repeats, lark_string
from shoal.common.call_syntax.markup import pieces_of
from shoal.tokenizer.chat.calls.tool_schemas import tool_rules
from shoal.tokenizer.chat.conversation import ToolPolicy
from shoal.tokenizer.chat.tool_formats import NamedCalls


def named_call_rules(policy: ToolPolicy, tool_format: NamedCalls, special: Mapping[str, int]) -> list[str]:
    markup = partial(lark_markup, special=special)
    calls = f"{markup(tool_format.before_name)} call"
    if tool_format.between_calls is not None:
        calls += lark_repeats(f"{markup(tool_format.between_calls)} call", policy.further_calls)
    # A model that wants to go on in prose writes a newline, and must then be able to stop. The format's own
    # stop token is named, since the checkpoint's list of stop tokens may lack it.
    calls += rf' {markup(tool_format.closer)} "\n"?'
    calls += f" {markup(tool_format.stop)}?" if tool_format.stop in special else ""

    number = '":" /[0-9]{1,6}/' if tool_format.numbered else ""
    after_name = " | ".join(markup(each) or '""' for each in tool_format.after_name)
    any_tool, rules = tool_rules(policy, tool_format.notation, lambda name: f"{lark_string(name)} after_name")
    return [
        f"calls: {calls}",
        f"call: ({any_tool}) {markup(tool_format.after_arguments)}",
        f"after_name: {number} ({after_name})",
        *rules,
    ]


def begun_named_call_rules(
    policy: ToolPolicy, tool_format: NamedCalls, special: Mapping[str, int]
) -> list[str]:
    """The rules from the first token that has more than the opener and whitespace."""
    last = pieces_of(tool_format.opener)[-1]
    lead = " | ".join(lark_string(last[start:]) for start in range(len(last)))
    return [f"LEAD: {lead}", *named_call_rules(policy, tool_format, special)]
