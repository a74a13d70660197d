"""Completions as OpenAI's objects, whole or in chunks."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from shoal.apis.completions.body import CompletionQuery
from shoal.apis.completions.logprobs import TextLogprobs, chat_logprobs, prompt_logprobs
from shoal.apis.errors import Failure, openai_error
from shoal.apis.json_text import Json, encode
from shoal.apis.reply import Choice, Event, Reply, Totals
from shoal.v1 import inference_pb2 as pb

_REASONS = {
    pb.FINISH_REASON_UNSPECIFIED: None,
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
    pb.FINISH_REASON_ABORTED: "abort",
}


class CompletionReply(Reply[CompletionQuery]):
    def __init__(self, query: CompletionQuery, model: str, pieces: Sequence[bytes] = ()) -> None:
        super().__init__(query, model, pieces)
        first = query.requests[0]
        self._chat, self._scored, self._n = first.HasField("chat"), first.HasField("logprobs"), first.n or 1
        self._head = {"id": query.id, "created": int(time.time()), "model": model}
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        self._chunk_opening = encode(self._head | {"object": kind})[:-1]
        self._begun: set[int] = set()
        self._unfinished = len(query.requests) * self._n
        self._text_logprobs = defaultdict[int, TextLogprobs](lambda: TextLogprobs(query.spells_ids))

    def whole_text(self, choices: Iterable[Choice], totals: Totals) -> Iterator[str]:
        kind = "chat.completion" if self._chat else "text_completion"
        yield encode(self._head | {"object": kind})[:-1]
        for count, choice in enumerate(choices):
            self._record_weights(choice)
            if self._chat and not count:
                yield from self._prompt_fields(choice)
            yield "," if count else ',"choices":['
            yield from self._choice_text(choice, streamed=False)
        yield "]," + encode(self._fingerprint() | {"usage": _usage(totals.usage)} | self._extras(totals))[1:]

    def delta_events(self, choice: Choice, totals: Totals) -> Iterator[Event]:
        self._record_weights(choice)
        delta, query = choice.completion, self._query
        if self._chat and self._scored and self._begun and self._index(choice) not in self._begun:
            # OpenAI's stream helper counts twice the scores in the first chunk of any choice but the first.
            opening = choice._replace(completion=pb.Completion(index=delta.index), scores=())
            yield Event("", self._chunk_text(opening, totals))
        reasoning = delta.reasoning and query.keeps_reasoning
        visible = delta.text or delta.finish_reason or reasoning or delta.tool_calls
        if visible or self._scored or query.returns_token_ids or self._index(choice) not in self._begun:
            yield Event("", self._chunk_text(choice, totals))

    def end_events(self, totals: Totals) -> Iterator[Event]:
        if self._query.usage_at_end:
            ending = self._fingerprint() | {"choices": [], "usage": _usage(totals.usage)}
            yield Event("", [self._chunk_opening, ",", encode(ending)[1:]])
        yield Event("", ["[DONE]"])

    def error_events(self, failure: Failure) -> Iterable[Event]:
        return [Event("", [encode(openai_error(failure))])]

    def _index(self, choice: Choice) -> int:
        return choice.request_index * self._n + choice.completion.index

    def _fingerprint(self) -> Json:
        """The fingerprint of the weights that made the latest token."""
        return {"system_fingerprint": self._latest_fingerprint}

    def _chunk_text(self, choice: Choice, totals: Totals) -> Iterator[str]:
        yield self._chunk_opening
        if self._chat and not self._begun:
            yield from self._prompt_fields(choice)
        yield ',"choices":['
        yield from self._choice_text(choice, streamed=True)
        ending = self._fingerprint()
        if self._query.usage_throughout or self._query.usage_at_end:
            ending["usage"] = _usage(totals.usage) if self._query.usage_throughout else None
        if choice.completion.finish_reason:
            self._unfinished -= 1
            ending |= {} if self._unfinished else self._extras(totals)
        yield "]," + encode(ending)[1:]

    def _choice_text(self, choice: Choice, streamed: bool) -> Iterator[str]:
        made, query, index = choice.completion, self._query, self._index(choice)
        first = index not in self._begun
        self._begun.add(index)
        fields: Json = {"index": index, "finish_reason": _REASONS[made.finish_reason]}
        text = made.text + made.matched_stop if query.keeps_stop_string else made.text
        reasoning = made.reasoning if query.keeps_reasoning else ""
        if not self._chat:
            fields["text"] = (self._echo(choice, index) if first and query.echo else "") + text
        elif streamed:
            fields["delta"] = _delta(text, reasoning, made.tool_calls, first)
        else:
            fields["message"] = _message(text, reasoning, made.tool_calls)
        if query.returns_token_ids:
            fields["token_ids"] = list(made.token_ids)
        yield encode(fields)[:-1]
        if first and not self._chat:
            yield from self._prompt_fields(choice)
        if not self._scored:
            yield ',"logprobs":null}'
            return
        yield ',"logprobs":'
        if self._chat:
            yield from chat_logprobs(choice.scores, query.spells_ids)
        else:
            yield from self._text_logprobs[index].write(choice.scores)
        yield "}"

    def _prompt_fields(self, choice: Choice) -> Iterator[str]:
        """As in vLLM, a chat has these fields once, and a text completion has them in each choice."""
        if self._query.returns_token_ids and choice.prompt is not None:
            yield f',"prompt_token_ids":{encode(list(choice.prompt.token_ids))}'
        if self._query.prompt_alternatives is not None:
            yield ',"prompt_logprobs":'
            yield from prompt_logprobs(choice.prompt_scores)

    def _echo(self, choice: Choice, index: int) -> str:
        text = self._query.requests[choice.request_index].text
        if choice.prompt is None or (text and not self._scored):
            return text
        ids = choice.prompt.token_ids
        pieces = [self._pieces[token] for token in ids]
        text = text or b"".join(pieces).decode(errors="replace")
        if self._scored:
            self._text_logprobs[index].echo(text, ids[0], pieces, choice.prompt_scores)
        return text


def _message(text: str, reasoning: str, calls: Sequence[pb.ToolCall]) -> Json:
    message: Json = {"role": "assistant", "content": text, "refusal": None}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message |= {"content": text or None, "tool_calls": [_call(each) for each in calls]}
    return message


def _delta(text: str, reasoning: str, calls: Sequence[pb.ToolCall], first: bool) -> Json:
    delta: Json = {"role": "assistant", "content": ""} if first else {}
    if text:
        delta["content"] = text
    if reasoning:
        delta["reasoning_content"] = reasoning
    if calls:
        delta["tool_calls"] = [{"index": each.index} | _call(each) for each in calls]
    return delta


def _call(call: pb.ToolCall) -> Json:
    """In a stream, only a call's first piece has its name."""
    if not call.name:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _usage(usage: pb.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
