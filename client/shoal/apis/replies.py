"""Completions as OpenAI's objects, whole or in chunks."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from shoal.apis.fields import Json, encode
from shoal.apis.logprobs import Slices, TextLogprobs, chat_logprobs
from shoal.apis.requests import Query
from shoal.v1 import inference_pb2 as pb

_REASONS = {
    pb.FINISH_REASON_UNSPECIFIED: None,
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
    pb.FINISH_REASON_ABORTED: "abort",
}


class Choice(NamedTuple):
    """One completion, or what it has gained. Its log-probabilities come apart from it, serialized."""

    number: int  # of its request, among the query's
    made: pb.Completion
    scores: Slices
    prompt: pb.Prompt | None
    prompt_scores: Slices = ()


class Reply:
    """The answer to one query. `pieces`, the bytes of each token id, is needed only for an echo."""

    def __init__(self, query: Query, model: str, pieces: Sequence[bytes] = ()) -> None:
        self._query, self._pieces = query, pieces
        first = query.requests[0]
        self._chat, self._scored, self._n = first.HasField("chat"), first.HasField("logprobs"), first.n or 1
        self._head = {"id": query.id, "created": int(time.time()), "model": model}
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        self._chunk_head: Json = self._head | {"object": kind}
        if query.usage_at_end:
            self._chunk_head["usage"] = None
        self._chunk_opening = encode(self._chunk_head)[:-1]
        self._begun: set[int] = set()
        self._text_logprobs: defaultdict[int, TextLogprobs] = defaultdict(TextLogprobs)

    def whole(self, responses: Sequence[pb.GenerateResponse]) -> Json:
        """Takes one response for each of the query's requests."""
        choices = (
            Choice(
                number,
                made,
                [made.logprobs.SerializeToString()],
                response.prompt,
                [response.prompt.logprobs.SerializeToString()],
            )
            for number, response in enumerate(responses)
            for made in response.completions
        )
        whole: Json = json.loads("".join(self.whole_text(choices, [each.usage for each in responses])))
        return whole

    def whole_text(self, choices: Iterable[Choice], usages: Sequence[pb.Usage]) -> Iterator[str]:
        """JSON text, in pieces that are each quick to make."""
        kind = "chat.completion" if self._chat else "text_completion"
        yield encode(self._head | {"object": kind})[:-1] + ',"choices":['
        for count, choice in enumerate(choices):
            yield "," if count else ""
            yield from self._choice_text(choice, streamed=False)
        yield f'],"usage":{encode(_usage(usages))}}}'

    def chunk_text(self, choice: Choice, usages: Sequence[pb.Usage] = ()) -> Iterator[str] | None:
        """The same for what a completion has gained; None if there is nothing to see."""
        delta = choice.made
        visible = delta.text or delta.finish_reason or delta.reasoning or delta.tool_calls or self._scored
        if not visible and choice.number * self._n + delta.index in self._begun:
            return None
        head = self._chunk_opening
        if usages:
            head = encode(self._chunk_head | {"usage": _usage(usages)})[:-1]
        return chain([head + ',"choices":['], self._choice_text(choice, streamed=True), ["]}"])

    def usage_chunk(self, usages: Sequence[pb.Usage]) -> Json:
        return self._chunk_head | {"choices": [], "usage": _usage(usages)}

    def _choice_text(self, choice: Choice, streamed: bool) -> Iterator[str]:
        made = choice.made
        index = choice.number * self._n + made.index
        first = index not in self._begun
        self._begun.add(index)
        fields: Json = {"index": index, "finish_reason": _REASONS[made.finish_reason]}
        if self._chat:
            fields["delta" if streamed else "message"] = _delta(made, first) if streamed else _message(made)
        else:
            fields["text"] = (self._echo(choice, index) if first and self._query.echo else "") + made.text
        if not self._scored:
            yield encode(fields | {"logprobs": None})
            return
        yield encode(fields)[:-1] + ',"logprobs":'
        yield from (chat_logprobs if self._chat else self._text_logprobs[index].write)(choice.scores)
        yield "}"

    def _echo(self, choice: Choice, index: int) -> str:
        text = self._query.requests[choice.number].text
        if choice.prompt is None or (text and not self._scored):
            return text
        pieces = [self._pieces[token] for token in choice.prompt.token_ids]
        text = text or b"".join(pieces).decode(errors="replace")
        if self._scored:
            self._text_logprobs[index].echo(text, pieces, choice.prompt_scores)
        return text


def _message(made: pb.Completion) -> Json:
    message: Json = {"role": "assistant", "content": made.text, "refusal": None}
    if made.reasoning:
        message["reasoning_content"] = made.reasoning
    if made.tool_calls:
        message |= {"content": made.text or None, "tool_calls": [_call(each) for each in made.tool_calls]}
    return message


def _delta(made: pb.Completion, first: bool) -> Json:
    delta: Json = {"role": "assistant", "content": ""} if first else {}
    if made.text:
        delta["content"] = made.text
    if made.reasoning:
        delta["reasoning_content"] = made.reasoning
    if made.tool_calls:
        delta["tool_calls"] = [{"index": each.index} | _call(each) for each in made.tool_calls]
    return delta


def _call(call: pb.ToolCall) -> Json:
    """In a stream, only a call's first piece has its name."""
    if not call.name:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _usage(usages: Iterable[pb.Usage]) -> Json:
    prompt = completion = cached = reasoning = 0
    for usage in usages:
        prompt += usage.prompt_tokens
        completion += usage.completion_tokens
        cached += usage.cached_tokens
        reasoning += usage.reasoning_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
