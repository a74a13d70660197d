"""Removes from a later attempt's pieces what the caller has already received of a completion."""

from shoal.v1 import inference_pb2 as pb


class Diverged(Exception):
    """The later attempt does not repeat what was delivered, so the two cannot be joined."""


class Replay:
    """`start` is the length of the caller's own output_prefix, which weights spans count too.

    An attempt `from_start` repeats everything. One from an output_prefix repeats only the weights span.
    """

    def __init__(self, delivered: pb.Completion, start: int, *, from_start: bool) -> None:
        self._delivered = delivered
        self._end = start + len(delivered.token_ids)
        repeated = delivered if from_start else pb.Completion()
        # What the attempt has yet to repeat.
        self._tokens = list(repeated.token_ids)
        self._text, self._reasoning = len(repeated.text), len(repeated.reasoning)
        self._arguments = {call.index: len(call.arguments) for call in repeated.tool_calls}
        # The weights of the attempt's first new token, until that token has been passed on.
        self._weights: pb.WeightsSpan | None = None

    def trim(self, piece: pb.Completion) -> bool:
        """Changes the piece in place, and tells whether anything is left of it."""
        if self._delivered.finish_reason:
            return False
        self._trim_tokens(piece)
        self._trim_weights(piece)
        piece.text, self._text = _skip(piece.text, self._text)
        piece.reasoning, self._reasoning = _skip(piece.reasoning, self._reasoning)
        for place, call in reversed(list(enumerate(piece.tool_calls))):
            if call.index in self._arguments:
                call.id = call.name = ""  # Each attempt invents its own ids, and the caller has the first.
                call.arguments, self._arguments[call.index] = _skip(
                    call.arguments, self._arguments[call.index]
                )
                if not call.arguments:
                    del piece.tool_calls[place]
        return any((piece.token_ids, piece.text, piece.reasoning, piece.tool_calls, piece.finish_reason))

    def _trim_tokens(self, piece: pb.Completion) -> None:
        count = min(len(self._tokens), len(piece.token_ids))
        ends_early = count < len(self._tokens) and piece.finish_reason not in (0, pb.FINISH_REASON_ABORTED)
        if ends_early or piece.token_ids[:count] != self._tokens[:count]:
            raise Diverged(
                f"completion {piece.index} came out differently when it was generated again, as it may on a"
                " GPU or with new weights; only a stream with n of 1 can go on from its tokens"
            )
        del self._tokens[:count], piece.token_ids[:count]
        del piece.logprobs.values[:count], piece.logprobs.details[:count]

    def _trim_weights(self, piece: pb.Completion) -> None:
        while piece.weights and piece.weights[0].first_token <= self._end:
            older = piece.weights.pop(0)
            self._weights = pb.WeightsSpan(
                version=older.version, fingerprint=older.fingerprint, first_token=self._end
            )
        if piece.token_ids and (span := self._weights):
            known = [(each.version, each.fingerprint) for each in self._delivered.weights[-1:]]
            if (span.version, span.fingerprint) not in known:
                piece.weights.insert(0, span)
            self._weights = None


def _skip(text: str, count: int) -> tuple[str, int]:
    """What follows the first `count` characters, and how many of those are still to come."""
    return text[count:], max(0, count - len(text))
