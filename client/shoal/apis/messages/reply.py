"""A completion as Anthropic's message object, or as the events that build one."""

from collections.abc import Iterable, Iterator, Sequence

from shoal.apis.blocks import Block, BlockKind, BlockSplitter, Change, ChangeKind
from shoal.apis.errors import Failure, anthropic_error
from shoal.apis.json_text import Json, encode, merged
from shoal.apis.query import Query
from shoal.apis.reply import Choice, Event, Reply, Totals
from shoal.v1 import inference_pb2 as pb

# Some clients send thinking back only if it has a signature. Shoal checks none.
_SIGNATURE = "unsigned"
# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    BlockKind.REASONING: ("thinking_delta", "thinking"),
    BlockKind.TEXT: ("text_delta", "text"),
    BlockKind.CALL: ("input_json_delta", "partial_json"),
}


class MessageReply(Reply[Query]):
    def __init__(self, query: Query, model: str, pieces: Sequence[bytes] = ()) -> None:
        super().__init__(query, model, pieces)
        self._head = {"id": query.id, "type": "message", "role": "assistant", "model": model}
        self._blocks = BlockSplitter()
        self._begun = False

    def whole_text(self, choices: Iterable[Choice], totals: Totals) -> Iterator[str]:
        [choice] = choices
        self._record_weights(choice)
        self._blocks.add_whole(choice.completion)
        content = ",".join(map(_whole_block_text, self._blocks.all))
        ending = self._stop(totals.usage) | {"usage": _usage(totals.usage)} | self._extras(totals)
        yield merged(encode(self._head), f'{{"content":[{content}]}}', encode(ending))

    def delta_events(self, choice: Choice, totals: Totals) -> Iterator[Event]:
        if not self._begun:  # The count of cached tokens is known only with the first token.
            self._begun = True
            blank: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            usage = _usage(totals.usage, with_output=False)
            yield _event("message_start", {"message": self._head | blank | {"usage": usage}})
        self._record_weights(choice)
        for change in self._blocks.add(choice.completion):
            yield from _block_events(change)

    def keep_alive_events(self) -> Iterator[Event]:
        yield _event("ping", {})

    def end_events(self, totals: Totals) -> Iterator[Event]:
        ending = {"delta": self._stop(totals.usage), "usage": _usage(totals.usage)}
        yield _event("message_delta", ending | self._extras(totals))
        yield _event("message_stop", {})

    def error_events(self, failure: Failure) -> Iterator[Event]:
        yield _event("error", anthropic_error(failure))

    def _stop(self, usage: pb.Usage) -> Json:
        asked, sequence = self._query.shared, None
        match self._blocks.finish_reason:
            case pb.FINISH_REASON_TOOL_CALLS:
                reason = "tool_use"
            case pb.FINISH_REASON_ABORTED:
                reason = "abort"
            case pb.FINISH_REASON_LENGTH:
                used_up = asked.HasField("max_tokens") and usage.completion_tokens >= asked.max_tokens
                reason = "max_tokens" if used_up else "model_context_window_exceeded"
            case _:
                sequence = self._blocks.matched_stop or None
                reason = "stop_sequence" if sequence else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _block_events(change: Change) -> Iterator[Event]:
    block, index = change.block, {"index": change.block.index}
    match change.kind:
        case ChangeKind.BEGAN:
            yield _event("content_block_start", index | {"content_block": _content(block, "")})
        case ChangeKind.GREW:
            kind, field = _DELTAS[block.kind]
            yield _event("content_block_delta", index | {"delta": {"type": kind, field: change.piece}})
        case ChangeKind.ENDED:
            if block.kind is BlockKind.REASONING:
                signed = {"type": "signature_delta", "signature": _SIGNATURE}
                yield _event("content_block_delta", index | {"delta": signed})
            yield _event("content_block_stop", index)


def _content(block: Block, signature: str) -> Json:
    match block.kind:
        case BlockKind.REASONING:
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        case BlockKind.TEXT:
            return {"type": "text", "text": block.text}
        case BlockKind.CALL:
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}


def _whole_block_text(block: Block) -> str:
    content = _content(block, _SIGNATURE)
    if block.kind is not BlockKind.CALL:
        return encode(content)
    if block.cut_off:  # Anthropic's clients parse this much of a streamed call that is cut off.
        return encode(content | {"input": block.arguments(allow_partial=True)})
    del content["input"]  # The model's own text is used, since parsing could change its numbers.
    return merged(encode(content), f'{{"input":{block.text}}}')


def _usage(usage: pb.Usage, with_output: bool = True) -> Json:
    """In this API, input_tokens leaves out the cached tokens."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens if with_output else 0,
    }


def _event(name: str, fields: Json) -> Event:
    return Event(name, [encode({"type": name} | fields)])
