"""One completion: tokens come in, and text, reasoning and tool calls gather until they are taken."""

import codecs
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from shoal.runtime.errors import invalid
from shoal.tokenizer.logprobs import Scores
from shoal.tokenizer.stop_strings import StopStrings
from shoal.tokenizer.validation import Plan
from shoal.v1 import inference_pb2 as pb
from shoal.v1.cluster_pb2 import Output

_ID_BYTES = 3  # on the wire
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Weights(NamedTuple):
    """Those that made a worker's output."""

    version: str
    fingerprint: str


class Completion:
    """The work per token is constant, and the result does not depend on when it is taken."""

    def __init__(self, index: int, plan: Plan, pieces: Sequence[bytes]) -> None:
        self.index = index
        self.tokens = array("i")
        self.scores = Scores(plan.task.logprobs, pieces)
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self._plan, self._pieces = plan, pieces
        self._decoder = _Utf8Decoder("replace")
        self._stops = StopStrings(plan.stop_strings)
        self._parser = plan.reply.parser()
        self._weights: Weights | None = None
        self._delta = pb.Completion()
        self._text, self._reasoning = bytearray(), bytearray()  # A str for each token would take 60 bytes.
        self._calls: list[pb.ToolCall] = []
        self.reasoning_tokens = self.passes = 0
        for token in plan.output_prefix:
            self._read(token)
            if self._stops.matched:
                raise invalid("output_prefix holds a stop string, so its completion is already finished")
        if plan.output_prefix:
            self.take()
            self.reasoning_tokens = 0

    def add(self, output: Output, weights: Weights) -> int:
        """Returns the bytes that the reply gains. Whatever the worker made past a stop string is left out."""
        if output.tokens and weights != self._weights:
            self._weights = weights
            self._delta.weights.add(first_token=len(self.tokens), **weights._asdict())
        before, size = len(self.tokens), -self.scores.size
        for token in output.tokens:
            self._read(token)
            self._delta.token_ids.append(token)
            size += _ID_BYTES + len(self._pieces[token])
            if self._stops.matched:
                break
        if output.scores:
            self.scores.extend(self.tokens[before:], output.scores)
        self.passes += sum(output.passes[: len(self.tokens) - before])
        if reason := pb.FINISH_REASON_STOP if self._stops.matched else output.finish_reason:
            self.finish(reason)
        return size + self.scores.size

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        rest = ""
        if not self._stops.matched:
            rest = self._stops.feed(self._decoder.decode(b"", final=True), armed=False) + self._stops.flush()
        self._parse(rest, final=True)
        if reason == pb.FINISH_REASON_STOP:
            self._delta.matched_stop = self._stops.matched or self._plan.stop_ids[self.tokens[-1]]
            reason = pb.FINISH_REASON_TOOL_CALLS if self._parser.called else reason
        self.finish_reason = self._delta.finish_reason = reason

    def take(self) -> pb.Completion:
        """What it has gained since the last call, but for its `scores`."""
        delta, self._delta = self._delta, pb.Completion()
        delta.index, delta.text = self.index, self._text.decode()
        self._text.clear()
        if self._reasoning or self._calls:
            delta.reasoning = self._reasoning.decode()
            delta.tool_calls.extend(_joined(self._calls))
            self._reasoning, self._calls = bytearray(), []
        return delta

    def _read(self, token: int) -> None:
        plan = self._plan
        self.tokens.append(token)
        silent = token in plan.hidden or token in plan.stop_ids
        text = "" if silent else self._decoder.decode(self._pieces[token])
        self._parse(self._stops.feed(text, armed=len(self.tokens) > plan.task.min_tokens))
        self.reasoning_tokens += self._parser.reasoning

    def _parse(self, text: str, final: bool = False) -> None:
        parts = self._parser.feed(text, final)
        self._text += parts.text.encode()
        if parts.reasoning:
            self._reasoning += parts.reasoning.encode()
        self._calls += parts.tool_calls


def _joined(pieces: list[pb.ToolCall]) -> list[pb.ToolCall]:
    by_index: dict[int, list[pb.ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    for same in by_index.values():
        same[0].arguments = "".join(piece.arguments for piece in same)
    return [same[0] for same in by_index.values()]
