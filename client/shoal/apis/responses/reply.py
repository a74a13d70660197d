"""A completion as a response object, or as the events that build one."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from shoal.apis.blocks import Block, BlockKind, BlockSplitter, Change, ChangeKind
from shoal.apis.errors import Failure, openai_error
from shoal.apis.json_text import Json, encode, merged
from shoal.apis.reply import Choice, Event, Reply, Totals
from shoal.apis.responses.body import ResponseQuery
from shoal.apis.responses.tools import INPUT
from shoal.v1 import inference_pb2 as pb

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
# For each type of item: the prefix of its text's events, and the field of ".done" that has the whole text.
_TEXT_EVENTS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


class ResponseReply(Reply[ResponseQuery]):
    def __init__(self, query: ResponseQuery, model: str, pieces: Sequence[bytes] = ()) -> None:
        super().__init__(query, model, pieces)
        self._head = {"id": query.id, "object": "response", "created_at": int(time.time()), "model": model}
        self._item_id = secrets.token_hex(12)
        self._blocks = BlockSplitter()
        self._numbers = count()

    def whole_text(self, choices: Iterable[Choice], totals: Totals) -> Iterator[str]:
        [choice] = choices
        self._record_weights(choice)
        self._blocks.add_whole(choice.completion)
        yield self._finished(totals)

    def start_events(self) -> Iterator[Event]:
        yield self._lifecycle("response.created", self._response("in_progress"))
        yield from self.keep_alive_events()

    def keep_alive_events(self) -> Iterator[Event]:
        """Codex gives up on a stream that has only comments."""
        yield self._lifecycle("response.in_progress", self._response("in_progress"))

    def delta_events(self, choice: Choice, totals: Totals) -> Iterator[Event]:
        self._record_weights(choice)
        for change in self._blocks.add(choice.completion):
            yield from self._item_events(change)

    def end_events(self, totals: Totals) -> Iterator[Event]:
        name = "response.incomplete" if self._blocks.cut_off else "response.completed"
        yield self._lifecycle(name, self._finished(totals))

    def error_events(self, failure: Failure) -> Iterator[Event]:
        """OpenAI's clients raise at the first event, and Codex reads only the second."""
        error = openai_error(failure)["error"]
        yield self._event(
            "error", {name: error[name] for name in ("code", "message", "param")} | {"error": error}
        )
        cause = {"code": failure.code or "server_error", "message": error["message"]}
        yield self._lifecycle("response.failed", self._response("failed", {"error": cause}))

    def _response(self, status: str, fields: Json | None = None) -> str:
        blank: Json = {
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        return merged(encode(self._head | blank | (fields or {})), self._query.settings)

    def _finished(self, totals: Totals) -> str:
        fields = {"output": [self._item(block) for block in self._blocks.all], "usage": _usage(totals.usage)}
        fields |= self._extras(totals, self._query.unenforced)
        match self._blocks.finish_reason:
            case pb.FINISH_REASON_LENGTH:
                return self._response(
                    "incomplete", fields | {"incomplete_details": {"reason": "max_output_tokens"}}
                )
            case pb.FINISH_REASON_ABORTED:
                return self._response("cancelled", fields)
        return self._response("completed", fields | {"completed_at": int(time.time())})

    def _item_events(self, change: Change) -> Iterator[Event]:
        block, kind = change.block, self._type(change.block)
        position: Json = {"output_index": block.index}
        within = position | {"item_id": self._id(block)}
        if block.kind is not BlockKind.CALL:
            within["content_index"] = 0
        of_text = within | {"logprobs": []} if block.kind is BlockKind.TEXT else within
        text_event, whole_field = _TEXT_EVENTS[kind]
        match change.kind:
            case ChangeKind.BEGAN:
                yield self._event("response.output_item.added", position | {"item": self._item(block, False)})
                if block.kind is not BlockKind.CALL:
                    yield self._event("response.content_part.added", within | {"part": _part(block)})
            case ChangeKind.GREW if kind != "custom_tool_call":  # A custom input needs its whole JSON.
                yield self._event(f"{text_event}.delta", of_text | {"delta": change.piece})
            case ChangeKind.ENDED:
                item = self._item(block)
                text = item.get(whole_field, block.text)
                if kind == "custom_tool_call":
                    yield self._event(f"{text_event}.delta", of_text | {"delta": text})
                yield self._event(f"{text_event}.done", of_text | {whole_field: text})
                if block.kind is not BlockKind.CALL:
                    yield self._event("response.content_part.done", within | {"part": _part(block)})
                yield self._event("response.output_item.done", position | {"item": item})

    def _item(self, block: Block, ended: bool = True) -> Json:
        status = ("incomplete" if block.cut_off else "completed") if ended else "in_progress"
        item: Json = {"id": self._id(block), "type": self._type(block), "status": status}
        if block.kind is not BlockKind.CALL:
            item["content"] = [_part(block)] if ended else []
            return item | {"role": "assistant"} if block.kind is BlockKind.TEXT else item | {"summary": []}
        tool = self._query.offered[block.name]
        item |= {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if not tool.is_custom:
            return item | {"arguments": block.text}
        given = block.arguments(allow_partial="trailing-strings").get(INPUT, "")
        return item | {"input": given if isinstance(given, str) else encode(given)}

    def _type(self, block: Block) -> str:
        if block.kind is BlockKind.CALL:
            return "custom_tool_call" if self._query.offered[block.name].is_custom else "function_call"
        return "message" if block.kind is BlockKind.TEXT else "reasoning"

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._type(block)]}_{self._item_id}{block.index}"

    def _event(self, name: str, fields: Json) -> Event:
        return Event(name, [encode({"type": name, "sequence_number": next(self._numbers)} | fields)])

    def _lifecycle(self, name: str, response: str) -> Event:
        head = encode({"type": name, "sequence_number": next(self._numbers)})
        return Event(name, [head[:-1], ',"response":', response, "}"])


def _part(block: Block) -> Json:
    if block.kind is BlockKind.REASONING:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
