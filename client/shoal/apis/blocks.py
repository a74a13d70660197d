"""Splits a completion into blocks of reasoning, text and calls, for the APIs that reply in blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from pydantic_core import from_json

from shoal.apis.json_text import Json
from shoal.v1 import inference_pb2 as pb


class BlockKind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class ChangeKind(Enum):
    BEGAN = auto()
    GREW = auto()
    ENDED = auto()


@dataclass
class Block:
    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""  # of the tool that is called
    cut_off: bool = False  # whether the completion ended in the middle of this block
    written: bytearray = field(default_factory=bytearray)  # A str for each token would take 60 bytes.

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return self.written.decode()

    @property
    def is_whole_call(self) -> bool:
        try:
            return self.kind is BlockKind.CALL and from_json(self.written) is not None
        except ValueError:
            return False

    def arguments(self, allow_partial: bool | Literal["trailing-strings"]) -> Json:
        """A call's arguments, parsed. `allow_partial` reads as much as it can of a call that was cut off."""
        try:
            arguments = from_json(self.written, allow_partial=allow_partial)
        except ValueError:
            return {}
        return arguments if isinstance(arguments, dict) else {}


class Change(NamedTuple):
    kind: ChangeKind
    block: Block
    piece: str = ""  # the text that the block grew by


class BlockSplitter:
    """Turns a completion's deltas into changes to its blocks. One block is open at a time."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self.matched_stop = ""
        self._open: Block | None = None

    def add(self, delta: pb.Completion) -> Iterator[Change]:
        """A call's first piece has its name. A piece without one belongs to the call that is open."""
        yield from self._write(BlockKind.REASONING, delta.reasoning)
        for call in delta.tool_calls:
            if not call.name:
                yield from self._write(BlockKind.CALL, call.arguments)
        yield from self._write(BlockKind.TEXT, delta.text)
        for call in delta.tool_calls:
            if call.name:
                yield from self._begin(BlockKind.CALL, call.id, call.name)
                yield from self._write(BlockKind.CALL, call.arguments)
        if delta.finish_reason:
            self.finish_reason, self.matched_stop = delta.finish_reason, delta.matched_stop
            if self._open:
                self._open.cut_off = self.cut_off and not self._open.is_whole_call
            elif not self.all:  # Clients read the first block's text without checking that there is one.
                yield from self._begin(BlockKind.TEXT)
            yield from self._end()

    def add_whole(self, completion: pb.Completion) -> None:
        for _ in self.add(completion):
            pass

    @property
    def cut_off(self) -> bool:
        return self.finish_reason in (pb.FINISH_REASON_LENGTH, pb.FINISH_REASON_ABORTED)

    def _write(self, kind: BlockKind, piece: str) -> Iterator[Change]:
        if piece:
            if self._open is None or self._open.kind is not kind:
                yield from self._begin(kind)
            self.all[-1].written += piece.encode()
            yield Change(ChangeKind.GREW, self.all[-1], piece)

    def _begin(self, kind: BlockKind, call_id: str = "", name: str = "") -> Iterator[Change]:
        yield from self._end()
        self._open = Block(len(self.all), kind, call_id, name)
        self.all.append(self._open)
        yield Change(ChangeKind.BEGAN, self._open)

    def _end(self) -> Iterator[Change]:
        if block := self._open:
            self._open = None
            yield Change(ChangeKind.ENDED, block)
