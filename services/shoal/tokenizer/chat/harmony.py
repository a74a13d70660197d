"""Reads and constrains replies in gpt-oss's Harmony format, where a reply is a series of messages.

The prompt ends with "<|start|>assistant". Each message then has a header, which names its channel:

    <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant
    <|channel|>commentary<|message|>TEXT BEFORE A CALL<|end|><|start|>assistant
    <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
    <|channel|>final<|message|>ANSWER<|return|>

So "<|end|>" stops the model only after a final message.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from google.protobuf import json_format

from shoal.common.call_syntax.lark_syntax import lark_markup, lark_text_without, lark_up_to
from shoal.common.call_syntax.scanner import Reading, Scanner
from shoal.common.constraints import FRAME_HEADER
from shoal.tokenizer.chat.reasoning_formats import CHANNELS
from shoal.tokenizer.chat.tool_formats import HARMONY
from shoal.v1 import inference_pb2 as pb

_CHANNEL, _MESSAGE, _END = "<|channel|>", "<|message|>", "<|end|>"
_NEXT_MESSAGE = "<|start|>assistant"
_TO_FUNCTION = "to=functions"


class ReplySection(Enum):
    HEADER = auto()
    ANALYSIS = auto()
    COMMENTARY = auto()
    FINAL = auto()
    CALL = auto()


class HarmonyReader:
    """Drops the headers, except that a call goes into the answer, from the tool format's opener on.

    In a `constrained` answer, text that spells "<|end|>" is just text.
    """

    def __init__(self, first: ReplySection, reads_calls: bool, constrained: bool) -> None:
        self.was_inside = first is ReplySection.ANALYSIS  # whether the text fed last was reasoning
        self.finished = False  # whether the final message has ended
        self.pending = 0  # A call's opener is passed on as soon as it is whole.
        self._section, self._constrained = first, constrained
        self._ends_of_header = (_MESSAGE, _TO_FUNCTION) if reads_calls else (_MESSAGE,)
        self._thought: list[str] = []
        self._answer: list[str] = []
        self._scanner = Scanner()
        self._reading = self._read_messages()

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """Returns reasoning and answer."""
        began_inside = self._section is ReplySection.ANALYSIS
        if not self.finished:
            self._scanner.add(text, final)
            next(self._reading, None)
            self._scanner.pop_taken()
        self.was_inside = began_inside or self._section is ReplySection.ANALYSIS
        parts = "".join(self._thought), "".join(self._answer)
        self._thought.clear()
        self._answer.clear()
        return parts

    def _read_messages(self) -> Reading[None]:
        scanner = self._scanner
        if self._section is ReplySection.ANALYSIS:  # A raw prompt may or may not have opened the reasoning.
            yield from scanner.accept(CHANNELS.start)
        while not self.finished:
            if self._section is ReplySection.HEADER:
                self._section = yield from self._read_header()
            if self._section is ReplySection.CALL or (
                self._section is ReplySection.FINAL and self._constrained
            ):
                yield from scanner.rest(self._answer.append)
            parts = self._thought if self._section is ReplySection.ANALYSIS else self._answer
            if not (yield from scanner.up_to((_END,), parts.append)):
                return
            yield from scanner.accept(_END)
            self.finished, self._section = self._section is ReplySection.FINAL, ReplySection.HEADER

    def _read_header(self) -> Reading[ReplySection]:
        scanner = self._scanner
        yield from scanner.accept(_NEXT_MESSAGE)
        header = [_CHANNEL] if (yield from scanner.accept(_CHANNEL)) else []
        if not (header or (yield from scanner.comes_next(" to="))):
            # A header that `max_tokens` cuts off is dropped. Other text without a header is the answer.
            rest = yield from scanner.peek(len(_NEXT_MESSAGE) if scanner.ended else 0)
            if rest and any(each.startswith(rest) for each in (_NEXT_MESSAGE, _CHANNEL, " to=")):
                yield from scanner.take(len(rest))
            return ReplySection.FINAL
        end = yield from scanner.up_to(self._ends_of_header, header.append)
        yield from scanner.accept(end)
        if end == _TO_FUNCTION:
            self._answer.append(HARMONY.opener)
            return ReplySection.CALL
        return _section_after("".join(header))


def _section_after(header: str) -> ReplySection:
    """The last channel counts, since gpt-oss-20b sometimes starts a header and then starts it again."""
    channel = header.rpartition(_CHANNEL)[2].lstrip()
    if channel.startswith("final"):
        return ReplySection.FINAL
    # A message to one of the model's built-in tools, such as "to=python", is not meant for the user.
    is_for_tool = "to=" in header.replace("to=assistant", "")
    return ReplySection.ANALYSIS if is_for_tool or channel.startswith("analysis") else ReplySection.COMMENTARY


@dataclass(frozen=True, slots=True)
class HarmonyFrame:
    """Writes the Lark rules for the messages around a reply's answer or its call."""

    first: ReplySection
    may_reason: bool
    special: Mapping[str, int]

    def rules(self, answer: str | None, calls: str | None, text_before_calls: bool = False) -> list[str]:
        """`answer` and `calls` are Lark expressions, or None for what the reply may not have."""
        if self.first is ReplySection.FINAL:
            return [f"start: {answer}"]
        markup = partial(lark_markup, special=self.special)
        text, text_rule = lark_up_to("MESSAGE", lark_text_without(_END), _END, self.special)
        message = f"{text} {markup(_NEXT_MESSAGE)}"
        lead = {
            ReplySection.HEADER: f"({markup(CHANNELS.start)} {message})?" if self.may_reason else "",
            ReplySection.ANALYSIS: f"({markup(CHANNELS.start)})? {message}",
            ReplySection.COMMENTARY: markup(_END + _NEXT_MESSAGE),
        }[self.first]
        endings = []
        if answer is not None:
            content_type = markup(" <|constrain|>json")
            endings.append(f"{markup(_CHANNEL + 'final')} ({content_type})? {markup(_MESSAGE)} {answer}")
        if calls is not None:
            before = f"({markup(f'{_CHANNEL}commentary{_MESSAGE}')} {message})?" if text_before_calls else ""
            endings.append(
                f"{before} ({markup(_CHANNEL + 'commentary')})? {markup(' ' + _TO_FUNCTION)} {calls}"
            )
        return [f"start: {lead} ({' | '.join(endings)})", text_rule]

    def around(self, constraint: pb.Constraint) -> pb.Constraint:
        """A caller's constraint, for the final message alone."""
        inner = json_format.MessageToJson(constraint, indent=None, ensure_ascii=False)
        header = f"{FRAME_HEADER}{constraint.WhichOneof('kind')}"
        rules = [header, *self.rules("answer", calls=None), f"answer: %constraint {inner}"]
        return pb.Constraint(ebnf="\n".join(rules))
