"""Collects workers' scores as the `Logprobs` messages that callers get."""

from collections.abc import Sequence

from shoal.v1 import inference_pb2 as pb
from shoal.v1.cluster_pb2 import Score

_SLICE_BYTES = 2**15
_TOKENS_AT_ONCE = 64


class LogprobBuffer:
    """The log-probabilities of a run of tokens.

    They are kept serialized, which takes a quarter of the memory. Each slice is a `Logprobs` message
    that is quick to render, and all the slices joined are the `Logprobs` of the whole run.
    """

    def __init__(self, options: pb.LogprobOptions | pb.PromptLogprobOptions, pieces: Sequence[bytes]) -> None:
        self.slices: list[bytearray] = []
        self.tokens = self.size = 0
        self._detailed, self._pieces = bool(options.details or options.top), pieces

    def extend(self, tokens: Sequence[int], scores: Sequence[Score]) -> None:
        """Scores beyond the last of `tokens` are left out."""
        for start in range(0, len(tokens), _TOKENS_AT_ONCE):
            part = slice(start, min(start + _TOKENS_AT_ONCE, len(tokens)))
            serialized = self._message(tokens[part], scores[part]).SerializeToString()
            if not self.slices or len(self.slices[-1]) >= _SLICE_BYTES:
                self.slices.append(bytearray())
            self.slices[-1] += serialized
            self.size += len(serialized)
        self.tokens += len(tokens)

    def take(self) -> list[bytearray]:
        slices, self.slices = self.slices, []
        self.tokens = self.size = 0
        return slices

    def _message(self, tokens: Sequence[int], scores: Sequence[Score]) -> pb.Logprobs:
        logprobs, pieces = pb.Logprobs(values=[score.logprob for score in scores]), self._pieces
        if self._detailed:
            for token, score in zip(tokens, scores, strict=True):
                detail = logprobs.details.add(token_id=token, piece=pieces[token], logprob=score.logprob)
                for other, logprob in zip(score.top_ids, score.top_logprobs, strict=True):
                    detail.alternatives.add(token_id=other, piece=pieces[other], logprob=logprob)
        return logprobs
