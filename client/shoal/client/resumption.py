"""Splices the attempts at a stream into one stream, which reads as if nothing had happened.

A single completion goes on from `output_prefix`. That field needs n of 1, so several completions are
generated again from their start, with the same seed, and `replay.py` drops what was already delivered.
"""

from collections import deque

from shoal.client.calls import Prepared
from shoal.client.errors import ShoalError
from shoal.client.replay import Diverged, Replay
from shoal.client.results import Completion, Generation
from shoal.client.transcript import Transcript
from shoal.v1 import inference_pb2 as pb


class Resumption:
    """Sits between a stream's attempts and its transcript. It only decides; the stream waits and sends."""

    def __init__(self, prepared: Prepared[Generation], transcript: Transcript) -> None:
        assert isinstance(prepared.call.request, pb.GenerateRequest)
        self._prepared, self._transcript = prepared, transcript
        self._request = prepared.call.request
        self._n = self._request.n or 1
        self._resumed = False  # whether an earlier attempt delivered chunks, so that new ones need splicing
        self._shift = 0  # from this attempt's sequence numbers to the transcript's
        self._replays: dict[int, Replay] = {}
        self._only_prompt = False  # Every token has come, and this attempt fetches the rest of END.
        self._earlier = pb.Usage()  # of the attempts whose tokens are in this one's output_prefix
        self._so_far: pb.Usage | None = None  # of this attempt, as last reported
        self._first_cached_tokens: int | None = None
        self._local_chunks: deque[pb.GenerateChunk] = deque()

    def local_chunk(self) -> pb.GenerateChunk | None:
        """The next chunk of an ending that the client made up. These come before any chunk from a server."""
        return self._local_chunks.popleft() if self._local_chunks else None

    def pause_after(self, error: ShoalError) -> float | None:
        """The seconds to wait before `next_request`, or None if the error ends the stream."""
        policy = self._prepared.policy
        if self._transcript.has_end:
            return None
        if policy.is_temporary(error) and self._can_end_locally():
            return 0.0
        return policy.pause_after(error)

    def next_request(self) -> pb.GenerateRequest | None:
        """What to send now, or None if `local_chunk` has the rest of the stream."""
        delivered = self._transcript.completions()
        self._shift = self._transcript.count
        if self._can_end_locally():
            self._end_locally(delivered)
            return None
        if not self._transcript.count:
            return self._request
        self._resumed = True
        request = pb.GenerateRequest()
        request.CopyFrom(self._request)
        request.request_id = self._transcript.request_id
        # The model's name may have been moved since the stream began, or its adapter replaced.
        request.pinned_model = self._transcript.pinned_model or request.pinned_model
        self._only_prompt = len(self._transcript.finish_reasons) == self._n
        if self._only_prompt or self._n == 1:
            self._earlier = self._usage_of(delivered)
        self._so_far = None
        if self._only_prompt:  # Only END was lost. A request for no tokens gives its prompt and usage.
            request.max_tokens, self._replays = 0, {}
            for field in ("n", "output_prefix", "stopping", "constraint"):
                request.ClearField(field)
            return request
        replayed = self._n > 1
        start = len(request.output_prefix)
        self._replays = {each.index: Replay(each, start, from_start=replayed) for each in delivered}
        if delivered and not replayed:
            request.output_prefix.extend(delivered[0].token_ids)
        return request

    def add(self, chunk: pb.GenerateChunk) -> Completion | None:
        """As `Transcript.add`, for a chunk of the current attempt."""
        chunk.sequence_number += self._shift
        if chunk.sequence_number != self._transcript.count:
            return self._transcript.add(chunk)  # The transcript reports the gap.
        if chunk.HasField("usage_so_far"):
            self._so_far = chunk.usage_so_far
            if self._first_cached_tokens is None:
                self._first_cached_tokens = chunk.usage_so_far.cached_tokens
        if chunk.HasField("seed"):
            self._request.sampling.seed = chunk.seed
        try:
            is_new = not self._resumed or self._splice(chunk)
        except Diverged as error:
            self._transcript.mark_broken(str(error))
            return None
        if not is_new:
            self._shift -= 1
            return None
        piece = self._transcript.add(chunk)
        if chunk.status == pb.STREAM_STATUS_START and self._prepared.abort is None:
            self._prepared.abort = self._prepared.endpoint.abort_flag(chunk.request_id)
        elif piece and piece.token_ids:
            self._prepared.policy.progressed()
        return piece

    def _splice(self, chunk: pb.GenerateChunk) -> bool:
        """Changes a later attempt's chunk to follow what was delivered. False if nothing in it is new."""
        if chunk.status == pb.STREAM_STATUS_END:
            self._add_earlier_usage(chunk.usage)
            return True
        if chunk.status == pb.STREAM_STATUS_START or self._only_prompt:
            return False
        replay = self._replays.get(chunk.delta.index)
        return replay is None or replay.trim(chunk.delta)

    def _add_earlier_usage(self, usage: pb.Usage) -> None:
        """Makes the last attempt's usage that of the whole stream."""
        usage.completion_tokens = sum(len(each.token_ids) for each in self._transcript.completions())
        usage.decode_passes += self._earlier.decode_passes
        usage.reasoning_tokens += self._earlier.reasoning_tokens
        if self._first_cached_tokens is not None:  # A later attempt finds what the first left in the cache.
            usage.cached_tokens = self._first_cached_tokens

    def _usage_of(self, delivered: list[pb.Completion]) -> pb.Usage:
        """The usage of all that was delivered, over every attempt."""
        total = pb.Usage(completion_tokens=sum(len(each.token_ids) for each in delivered))
        total.cached_tokens = self._first_cached_tokens or 0
        total.prompt_tokens = self._so_far.prompt_tokens if self._so_far else self._earlier.prompt_tokens
        if self._first_cached_tokens is None:  # Shoal 0.1.0 reports usage only on END, so this estimates it.
            total.decode_passes = total.completion_tokens
            total.reasoning_tokens = self._transcript.tokens_until_reasoning_ends()
        else:
            so_far = self._so_far or pb.Usage()
            total.decode_passes = self._earlier.decode_passes + so_far.decode_passes
            total.reasoning_tokens = self._earlier.reasoning_tokens + so_far.reasoning_tokens
        return total

    def _can_end_locally(self) -> bool:
        """Whether the stream needs no further attempt: it was aborted, or lost only a predictable END."""
        if self._prepared.abort and self._prepared.abort.is_set():
            return True
        reasons = self._transcript.finish_reasons
        if pb.FINISH_REASON_ABORTED in reasons.values():  # An abort ends all of a request's completions.
            return True
        wants_prompt = self._request.return_prompt_token_ids or self._request.HasField("prompt_logprobs")
        return len(reasons) == self._n and self._so_far is not None and not wants_prompt

    def _end_locally(self, delivered: list[pb.Completion]) -> None:
        """Makes up the missing chunks for `local_chunk`. A completion that is unfinished ends as aborted."""
        chunks = [] if self._transcript.count else [pb.GenerateChunk(status=pb.STREAM_STATUS_START)]
        for index in range(self._n):
            if index not in self._transcript.finish_reasons:
                aborted = pb.Completion(index=index, finish_reason=pb.FINISH_REASON_ABORTED)
                chunks.append(pb.GenerateChunk(status=pb.STREAM_STATUS_DATA, delta=aborted))
        usage, diagnostics = self._usage_of(delivered), pb.Diagnostics(trace_id=self._prepared.trace_id)
        chunks.append(pb.GenerateChunk(status=pb.STREAM_STATUS_END, usage=usage, diagnostics=diagnostics))
        for number, chunk in enumerate(chunks):
            chunk.sequence_number, chunk.request_id = number, self._request.request_id
        self._local_chunks.extend(chunks)
        self._resumed = False  # These chunks follow the transcript as they are.
