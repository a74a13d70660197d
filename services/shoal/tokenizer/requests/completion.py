"""One completion: tokens come in, and text, reasoning and tool calls gather until they are taken."""

import codecs
from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from shoal.common.errors import invalid
from shoal.tokenizer.requests.logprobs import LogprobBuffer
from shoal.tokenizer.requests.validation import RequestPlan
from shoal.tokenizer.text.stop_strings import StopStrings
from shoal.v1 import inference_pb2 as pb
from shoal.v1.cluster_pb2 import Output

_ID_BYTES = 3  # on the wire
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class WeightsId(NamedTuple):
    """Identifies the weights that made a worker's output."""

    version: str
    fingerprint: str


class CompletionState:
    """The work per token is constant, and the result does not depend on when `take` is called.

    With a grammar on demand, a completion is unconstrained until it begins a tool call. It then accepts no
    more tokens from that attempt, and `constraint_from` tells the next attempt where the grammar starts.
    """

    def __init__(self, index: int, plan: RequestPlan, pieces: Sequence[bytes]) -> None:
        self.index = index
        self.tokens = array("i")
        self.scores = LogprobBuffer(plan.task.logprobs, pieces)
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self.constraint_from: int | None = None
        self.needs_new_attempt = False
        self._plan, self._pieces = plan, pieces
        self._may_constrain = plan.task.constraint_on_demand
        self._decoder = _Utf8Decoder("replace")
        self._stops = StopStrings(plan.stop_strings)
        self._stopped_by: str | None = None  # the stop string, or "" for a plain stop token
        self._parser = plan.reply.parser()
        needs_boundary = self._may_constrain or plan.stop_strings or plan.stop_tokens.in_free_text
        self._boundary = plan.reply.boundary() if needs_boundary else None
        # The text of a begun call waits here until it is known whether the worker accepts the grammar.
        self._unparsed: list[str] | None = None
        self._weights: WeightsId | None = None
        self._delta = pb.Completion()
        self._text, self._reasoning = bytearray(), bytearray()  # A str for each token would take 60 bytes.
        self._calls: list[pb.ToolCall] = []
        self._calls_in_prefix: Counter[bool] = Counter()
        self.reasoning_tokens = self.passes = 0
        for token in plan.output_prefix:
            self._read(token)
            if self._stopped_by is not None:
                kind = "string" if self._stops.matched else "token"
                raise invalid(f"output_prefix holds a stop {kind}, so its completion is already finished")
        if plan.output_prefix:
            self._discard_prefix()

    @property
    def calls_by_enforced(self) -> Counter[bool]:
        """The number of finished tool calls, keyed by whether a grammar enforced them."""
        return (self._parser.calls.by_enforced if self._parser.calls else Counter()) - self._calls_in_prefix

    @property
    def broke_a_call(self) -> bool:
        """Whether a call lost its grammar while its arguments were streaming, and they are not JSON."""
        stopped = self.finish_reason in (pb.FINISH_REASON_STOP, pb.FINISH_REASON_TOOL_CALLS)
        return self._parser.calls is not None and self._parser.calls.broke_arguments(stopped)

    def add(self, output: Output, weights: WeightsId) -> int:
        """Returns the bytes that the reply gains. Tokens past a stop, or past a call's head, are left out."""
        self._parse_begun_call(enforced=True)
        if output.tokens and weights != self._weights:
            self._weights = weights
            self._delta.weights.add(first_token=len(self.tokens), **weights._asdict())
        before, size = len(self.tokens), -self.scores.size
        for token in output.tokens:
            self._read(token)
            self._delta.token_ids.append(token)
            size += _ID_BYTES + len(self._pieces[token])
            if self._stopped_by is not None or self.needs_new_attempt:
                break
        kept = len(self.tokens) - before
        if output.scores:
            self.scores.extend(self.tokens[before:], output.scores)
        self.passes += sum(output.passes[:kept])
        if self._stopped_by is not None:
            self.finish(pb.FINISH_REASON_STOP)
        elif output.finish_reason and kept == len(output.tokens):
            self.finish(output.finish_reason)
        return size + self.scores.size

    def drop_grammar(self) -> None:
        """Continues without constraint, after the grammar on demand has failed."""
        self._may_constrain, self.constraint_from, self.needs_new_attempt = False, None, False
        self._parse_begun_call(enforced=False)
        self._parser.set_enforced(False)

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        self._parse_begun_call(enforced=False)
        rest = ""
        if not self._stops.matched:
            rest = (self._boundary.flush() if self._boundary else "") + self._decoder.decode(b"", final=True)
            rest = self._stops.feed(rest, armed=False) + self._stops.flush()
        self._parse(rest, final=True)
        if reason == pb.FINISH_REASON_STOP:
            self._delta.matched_stop = self._stopped_by or ""
            reason = pb.FINISH_REASON_TOOL_CALLS if self._parser.called else reason
        self.finish_reason = self._delta.finish_reason = reason
        self.needs_new_attempt = False

    def take(self) -> pb.Completion:
        """Returns what the completion has gained since the last `take`, apart from `scores`."""
        delta, self._delta = self._delta, pb.Completion()
        delta.index, delta.text = self.index, self._text.decode()
        self._text.clear()
        if self._reasoning or self._calls:
            delta.reasoning = self._reasoning.decode()
            for _, (call, *rest) in groupby(self._calls, key=lambda piece: piece.index):
                call.arguments += "".join(piece.arguments for piece in rest)
                delta.tool_calls.append(call)
            self._reasoning, self._calls = bytearray(), []
        return delta

    def _read(self, token: int) -> None:
        plan, boundary = self._plan, self._boundary
        stop = plan.stop_tokens.anywhere.get(token)
        if token in plan.stop_tokens.in_free_text and self._in_free_text():
            stop = plan.stop_tokens.in_free_text[token]
        piece = b"" if token in plan.hidden or stop is not None else self._pieces[token]
        if plan.task.leading_space and not self.tokens:
            piece = piece.removeprefix(b" ")
        self.tokens.append(token)
        text = self._decoder.decode(piece)
        if boundary is None or (boundary.crossed and self._in_free_text()):
            self._parse(self._before_stop(text))
        elif boundary.crossed:
            self._parse(self._stops.flush() + text)
        else:
            free, constrained = boundary.feed(text, len(self.tokens) - 1)
            free = self._before_stop(free)
            if not boundary.crossed or self._stops.matched:
                self._parse(free)
            elif self._may_constrain:
                self._parse(free + self._stops.flush())
                self._unparsed, self.constraint_from = [constrained], boundary.first_token
                self.needs_new_attempt = True
            else:
                self._parse(free + self._stops.flush() + constrained)
        if stop is None and self._parser.finished and plan.stops_at_end_of_answer:
            stop = ""
        self._stopped_by = self._stops.matched or stop
        self.reasoning_tokens += self._parser.reasoning

    def _in_free_text(self) -> bool:
        """Whether a stop string or a caller's stop token would act here."""
        if self._boundary is None or self._boundary.in_free_text:
            return True
        # A grammar holds to the reply's end. Without one, text may follow a call.
        has_grammar = self._may_constrain or self._plan.reply.constraint is not None
        in_call = self._parser.calls is not None and self._parser.calls.in_call
        return self._boundary.crossed and not (has_grammar or in_call)

    def _before_stop(self, text: str) -> str:
        return self._stops.feed(text, armed=len(self.tokens) > self._plan.task.min_tokens)

    def _parse(self, text: str, final: bool = False) -> None:
        if self._unparsed is not None:
            self._unparsed.append(text)
            return
        parts = self._parser.feed(text, final)
        self._text += parts.text.encode()
        if parts.reasoning:
            self._reasoning += parts.reasoning.encode()
        self._calls += parts.tool_calls

    def _parse_begun_call(self, enforced: bool) -> None:
        """An enforced call streams in pieces. An unenforced one is held until it ends, or proves text."""
        if self._unparsed is not None:
            text, self._unparsed = "".join(self._unparsed), None
            self._parser.set_enforced(enforced)
            self._parse(text)
            if len(self.tokens) == len(self._plan.output_prefix):
                self._discard_prefix()

    def _discard_prefix(self) -> None:
        """Drops the output for the tokens of output_prefix, which the caller already has."""
        self.take()
        self.reasoning_tokens = 0
        self._calls_in_prefix += self.calls_by_enforced
