"""Tells a model's formats from its chat template. Its name would not do: other makers reuse formats."""

import re
from collections.abc import Collection

from shoal.tokenizer.chat import tool_formats as formats
from shoal.tokenizer.chat.reasoning_formats import (
    CHANNELS,
    GEMMA_THOUGHT,
    MISTRAL_THINK,
    THINK,
    ReasoningFormat,
)
from shoal.tokenizer.chat.tool_formats import ToolFormat

SAMPLE_TOOL_NAME = "called"

_JSON_CALL = rf'\{{\s*"name":\s*"{SAMPLE_TOOL_NAME}"'
# What gives each format away. The first match counts, so a format comes before any that it builds on.
_SIGNS: dict[ToolFormat, str] = {
    formats.HERMES: rf"<tool_call>\s*{_JSON_CALL}",
    formats.LLAMA: rf'{_JSON_CALL},\s*"parameters"',
    formats.QWEN_XML: r"<tool_call>\s*<function=",
    formats.GLM: r"<tool_call>[^<>]+<arg_key>",
    formats.GEMMA: r"<\|tool_call>call:",
    formats.MISTRAL: r"\[TOOL_CALLS].*\[ARGS]",
    formats.MISTRAL_LIST: r"\[TOOL_CALLS]\s*\[",
    formats.DEEPSEEK_V3: rf"{formats.DEEPSEEK.opener}.*```json",
    formats.DEEPSEEK: formats.DEEPSEEK.opener,
    formats.KIMI: re.escape(formats.KIMI.opener),
    # Some of LFM2's templates leave calls to the caller, and have only their way of listing the tools.
    formats.LFM2: r"<\|tool_call_start\|>|List of tools: (\[|<\|tool_list_start\|>)",
}


def recognise_tool_format(text: str) -> ToolFormat | None:
    """`text` is a prompt with a call to SAMPLE_TOOL_NAME, or the source of a template that writes none."""
    return next((each for each, sign in _SIGNS.items() if re.search(sign, text, re.DOTALL)), None)


def recognise_reasoning(source: str, tokens: Collection[str]) -> ReasoningFormat | None:
    if "<|channel|>" in source and "<|message|>" in source:
        return CHANNELS
    for each in (GEMMA_THOUGHT, MISTRAL_THINK, THINK):
        if each.start in source:
            return each
    return THINK if THINK.end in tokens else None
