"""Completions as OpenAI's objects, whole or in chunks."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from shoal.openai_format.fields import Json
from shoal.openai_format.logprobs import TextLogprobs, chat_logprobs
from shoal.openai_format.requests import Query
from shoal.v1 import inference_pb2 as pb

_REASONS = {
    pb.FINISH_REASON_UNSPECIFIED: None,
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
    pb.FINISH_REASON_ABORTED: "abort",
}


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
        self._begun: set[int] = set()
        self._text_logprobs: defaultdict[int, TextLogprobs] = defaultdict(TextLogprobs)

    def whole(self, responses: Sequence[pb.GenerateResponse]) -> Json:
        """Takes one response for each of the query's requests."""
        choices = [
            self._choice(number, completion, response.prompt, streamed=False)
            for number, response in enumerate(responses)
            for completion in response.completions
        ]
        kind = "chat.completion" if self._chat else "text_completion"
        usage = _usage([response.usage for response in responses])
        return self._head | {"object": kind, "choices": choices, "usage": usage}

    def chunk(
        self, number: int, delta: pb.Completion, prompt: pb.Prompt | None, usages: Sequence[pb.Usage] = ()
    ) -> Json | None:
        """What a completion of the request with that number has gained; None if there is nothing to see."""
        visible = delta.text or delta.finish_reason or delta.reasoning or delta.tool_calls or self._scored
        if not visible and number * self._n + delta.index in self._begun:
            return None
        chunk = self._chunk_head | {"choices": [self._choice(number, delta, prompt, streamed=True)]}
        if usages:
            chunk["usage"] = _usage(usages)
        return chunk

    def usage_chunk(self, usages: Sequence[pb.Usage]) -> Json:
        return self._chunk_head | {"choices": [], "usage": _usage(usages)}

    def _choice(self, number: int, made: pb.Completion, prompt: pb.Prompt | None, streamed: bool) -> Json:
        index = number * self._n + made.index
        first = index not in self._begun
        self._begun.add(index)
        choice: Json = {"index": index, "logprobs": None, "finish_reason": _REASONS[made.finish_reason]}
        if self._chat:
            choice["delta" if streamed else "message"] = _delta(made, first) if streamed else _message(made)
            if self._scored:
                choice["logprobs"] = chat_logprobs(made.logprobs.details)
            return choice
        echo = self._echo(number, index, prompt) if first and self._query.echo and prompt else ""
        choice["text"] = echo + made.text
        if self._scored:
            self._text_logprobs[index].add(made.logprobs.details)
            choice["logprobs"] = self._text_logprobs[index].take()
        return choice

    def _echo(self, number: int, index: int, prompt: pb.Prompt) -> str:
        text = self._query.requests[number].text
        if text and not self._scored:
            return text
        pieces = [self._pieces[token] for token in prompt.token_ids]
        text = text or b"".join(pieces).decode(errors="replace")
        if self._scored:
            self._text_logprobs[index].add_prompt(text, pieces, prompt.logprobs.details)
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
