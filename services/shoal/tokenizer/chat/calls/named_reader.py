"""Finds the tool calls in an answer as it is written, in the formats that name a tool in markup."""

import re
from collections import Counter
from collections.abc import Mapping

from shoal.common.call_syntax.arguments import read_arguments
from shoal.common.call_syntax.scanner import MalformedError, Reading, Scanner
from shoal.common.call_syntax.value_types import ArgumentTypes
from shoal.tokenizer.chat.calls.json_reader import is_json
from shoal.tokenizer.chat.conversation import NAME_CHARACTERS
from shoal.tokenizer.chat.tool_formats import NamedCalls, new_call_id
from shoal.v1 import inference_pb2 as pb

_NAME = re.compile(f"[{NAME_CHARACTERS}]*")
_CALL_NUMBER = re.compile(r":\d+$")


class NamedCallReader:
    """Implements `CallReader`. `tools` has the types of each offered tool's arguments, by the tool's name.

    transformers' `ResponseParser` reads such formats too, but it gives a call only once the call has ended.
    """

    def __init__(
        self, tool_format: NamedCalls, tools: Mapping[str, ArgumentTypes], anchored: bool, enforced: bool
    ) -> None:
        self._format, self._tools, self._anchored = tool_format, tools, anchored
        self.enforced = enforced
        self.count = 0
        self.by_enforced: Counter[bool] = Counter()
        self.in_call = False

        # A grammar for the whole reply takes a call without its opener for text, and does not check it.
        self._may_lack_opener = tool_format.opener_is_optional and not enforced
        self._streaming = False  # whether pieces of an unfinished call have been passed on
        self._broken = False
        self._text: list[str] = []
        self._pieces: list[pb.ToolCall] = []
        self._unsent: list[str] = []  # arguments that belong after the last of `_pieces`
        self._scanner = Scanner()
        self._reading = self._read_answer()

    def broke_arguments(self, stopped: bool) -> bool:
        return self._broken or (stopped and self._streaming)

    def feed(self, text: str, final: bool) -> tuple[str, list[pb.ToolCall]]:
        self._scanner.add(text, final)
        next(self._reading, None)
        self._send_arguments()
        result = "".join(self._text), self._pieces
        self._text.clear()
        self._pieces = []
        return result

    def _read_answer(self) -> Reading[None]:
        scanner, opener, before_name = self._scanner, self._format.opener, self._format.before_name
        starts = (opener, before_name) if self._may_lack_opener else (opener,)
        while True:
            yield from scanner.skip_space()  # Alone, before a call or after one, it does not count as text.
            lacks_opener = self._may_lack_opener and (yield from scanner.comes_next(before_name.lstrip()))
            if lacks_opener or (yield from scanner.accept(opener)):
                if (yield from self._read_calls()):
                    continue
            elif scanner.exhausted and self.count:
                return
            self._text.append(scanner.pop_taken())
            if self._anchored:
                yield from scanner.rest(self._pass_text)
            if not (yield from scanner.up_to(starts, self._pass_text)):
                return

    def _pass_text(self, text: str) -> None:
        self._text.append(text)
        self._scanner.pop_taken()  # Only what may be a call needs to be kept.

    def _read_calls(self) -> Reading[bool]:
        """Reads what follows an opener. Returns False if the text that was taken last is no call."""
        scanner, tool_format = self._scanner, self._format
        try:
            self.in_call = True
            yield from scanner.expect_markup(tool_format.before_name)
            yield from self._read_call()
            while tool_format.between_calls and (yield from scanner.accept_markup(tool_format.between_calls)):
                yield from self._read_call()
        except MalformedError:
            self.in_call = False
            self._broken |= self._streaming and not scanner.ended
            if not (self._streaming or (self.enforced and self.count and scanner.ended)):
                return False
            yield from scanner.rest(lambda _: None)  # The rest of a call that was cut off is not text.
        yield from self._skip_trailer(tool_format.closer)
        yield from self._skip_trailer(tool_format.stop)
        return True

    def _read_call(self) -> Reading[None]:
        scanner, tool_format = self._scanner, self._format
        self.in_call = True
        name = yield from scanner.run(_NAME)
        name = _CALL_NUMBER.sub("", name) if tool_format.numbered else name
        if name not in self._tools or scanner.exhausted:
            raise MalformedError
        for markup in tool_format.after_name:
            if (yield from scanner.accept_markup(markup)):
                break
        else:
            raise MalformedError

        call = pb.ToolCall(index=self.count, id=new_call_id(tool_format), name=name)
        arguments: list[str] = []

        def receive(piece: str) -> None:
            arguments.append(piece)
            if self._streaming:
                self._unsent.append(piece)

        if self.enforced:
            self._pieces.append(call)
            self._streaming = True
        yield from read_arguments(scanner, tool_format.notation, self._tools[name], receive)
        if not (self.enforced or is_json("".join(arguments))):
            raise MalformedError
        if not self._streaming:
            call.arguments = "".join(arguments)
            self._pieces.append(call)
        self._send_arguments()
        self.count += 1
        self.by_enforced[self.enforced] += 1
        self._streaming = self.in_call = False
        yield from self._skip_trailer(tool_format.after_arguments)

    def _skip_trailer(self, markup: str) -> Reading[None]:
        """A call is complete without the markup after it, and models often stop before its end."""
        scanner = self._scanner
        scanner.pop_taken()
        if markup and not (yield from scanner.accept_markup(markup)) and scanner.ended:
            rest = yield from scanner.peek(2 * len(markup))
            if "".join(markup.split()).startswith("".join(rest.split())):
                yield from scanner.take(len(rest))
        scanner.pop_taken()

    def _send_arguments(self) -> None:
        if text := "".join(self._unsent):
            if not (self._pieces and self._pieces[-1].index == self.count):
                self._pieces.append(pb.ToolCall(index=self.count))
            self._pieces[-1].arguments += text
        self._unsent.clear()
