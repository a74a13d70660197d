"""A stream's chunks so far: checks their order, and joins them into the answer that Generate gives."""

from shoal.client import replies
from shoal.client.errors import Cancelled, ShoalError, StreamBroken, Timeout
from shoal.client.results import Completion, Generation
from shoal.v1 import inference_pb2 as pb


class Transcript:
    """Accepts chunks until `end` or `fail` is called."""

    def __init__(self) -> None:
        self.request_id = self.pinned_model = ""
        self.count = 0
        self.finish_reasons: dict[int, int] = {}  # by index, of the completions that have ended
        self._pieces: dict[int, list[pb.Completion]] = {}
        self._last: pb.GenerateChunk | None = None
        self._settled = False
        self._error: ShoalError | None = None

    @property
    def has_end(self) -> bool:
        return self._last is not None

    def is_open(self) -> bool:
        """Raises the stream's error, if it has one: a cut answer must never look complete."""
        if self._error:
            raise self._error
        return not self._settled

    def add(self, chunk: pb.GenerateChunk) -> Completion | None:
        """The chunk's piece of a completion, if it has one."""
        if chunk.sequence_number != self.count:
            self.mark_broken(f"chunk {chunk.sequence_number} came where chunk {self.count} was due")
        elif self._last is not None or (chunk.status == pb.STREAM_STATUS_START) != (self.count == 0):
            self.mark_broken(f"chunk {self.count} is out of place: a stream is START, then DATA, then END")
        else:
            self.count += 1
            if chunk.status == pb.STREAM_STATUS_DATA:
                self._pieces.setdefault(chunk.delta.index, []).append(chunk.delta)
                if chunk.delta.finish_reason:
                    self.finish_reasons[chunk.delta.index] = chunk.delta.finish_reason
                return replies.completion(chunk.delta)
            if chunk.status == pb.STREAM_STATUS_START:
                self.request_id, self.pinned_model = chunk.request_id, chunk.pinned_model
            elif chunk.status == pb.STREAM_STATUS_END:
                self._last = chunk
        return None

    def end(self) -> None:
        """The server has closed the stream."""
        if self._last is None:
            self.mark_broken("the stream closed before its END")
        self._settled = True

    def fail(self, error: ShoalError, *, by_caller: bool) -> None:
        """Records the stream's error. An error after END loses nothing, and is dropped."""
        self._settled = True
        if self._last is not None:
            return
        if self.count:
            if not isinstance(error, Timeout) and not (isinstance(error, Cancelled) and by_caller):
                cause, error = error, StreamBroken(f"the stream broke: {error}")
                vars(error).update(vars(cause), code=cause.code)
            error.partial = self.generation()
        self._error = error

    def generation(self) -> Generation:
        last = self._last or pb.GenerateChunk()
        whole = pb.GenerateResponse(
            request_id=self.request_id,
            completions=self.completions(),
            usage=last.usage,
            prompt=last.prompt,
            diagnostics=last.diagnostics,
        )
        return replies.generation(whole)

    def completions(self) -> list[pb.Completion]:
        return [_join(pieces) for _, pieces in sorted(self._pieces.items())]

    def tokens_until_reasoning_ends(self) -> int:
        """Counts whole pieces, up to each completion's last one with reasoning."""
        total = 0
        for pieces in self._pieces.values():
            last = max((place for place, piece in enumerate(pieces) if piece.reasoning), default=-1)
            total += sum(len(piece.token_ids) for piece in pieces[: last + 1])
        return total

    def mark_broken(self, why: str) -> None:
        self._error = StreamBroken(f"the stream broke: {why}")
        self._error.partial = self.generation()


def _join(pieces: list[pb.Completion]) -> pb.Completion:
    whole = pb.Completion()
    for piece in pieces:
        whole.MergeFrom(piece)  # Lists grow, and the last piece gives the finish reason.
    whole.text = "".join(piece.text for piece in pieces)
    whole.reasoning = "".join(piece.reasoning for piece in pieces)
    calls: dict[int, list[pb.ToolCall]] = {}
    for piece in pieces:
        for part in piece.tool_calls:
            calls.setdefault(part.index, []).append(part)
    del whole.tool_calls[:]
    for index, parts in sorted(calls.items()):
        whole.tool_calls.add(
            index=index,
            id="".join(part.id for part in parts),
            name="".join(part.name for part in parts),
            arguments="".join(part.arguments for part in parts),
        )
    return whole
