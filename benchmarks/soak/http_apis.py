"""Writes a request as each HTTP API's body, and reads the answer from that API's reply.

A whole reply and a stream of events are read to the same value, so that the two can be compared.
"""

from collections import defaultdict

from benchmarks.soak.mix import Request

PATHS = {
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "embeddings": "/v1/embeddings",
    "rerank": "/v1/rerank",
}
_CONSTRAINTS = {"choices": "guided_choice", "ebnf": "grammar"}
_RENAMED = {
    "completions": _CONSTRAINTS | {"top_logprobs": "logprobs"},
    "chat": _CONSTRAINTS | {"prompt": "messages"},
    "responses": {"prompt": "input", "max_tokens": "max_output_tokens"},
    "messages": {"prompt": "messages", "stop": "stop_sequences"},
    "embeddings": {"prompt": "input"},
    "rerank": {"prompt": "documents"},
}


def body_of(request: Request) -> dict:
    fields = {"model": request.model, "prompt": request.prompt, **request.options}
    body = {_RENAMED[request.api].get(name, name): value for name, value in fields.items()}
    tools = body.get("tools")
    if request.api == "chat":
        body["logprobs"] = "top_logprobs" in body
        body["tools"] = tools and [{"type": "function", "function": each} for each in tools]
    elif request.api == "responses":
        body["tools"] = tools and [{"type": "function", **each} for each in tools]
        if schema := body.pop("json_schema", None):
            body["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
    elif request.api == "messages":
        body["tools"] = tools and [
            {"name": each["name"], "input_schema": each["parameters"]} for each in tools
        ]
        body["tool_choice"] = {"type": "any"} if "tool_choice" in body else None
        if schema := body.pop("json_schema", None):
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    return body


def answer_in(api: str, replies: list[dict]) -> object:
    """`replies` is a whole reply alone, or a stream's events."""
    if api in ("embeddings", "rerank"):
        return replies[0]["data" if api == "embeddings" else "results"]
    read = {"responses": _pieces_of_response, "messages": _pieces_of_message}.get(api, _pieces_of_choices)
    answer = defaultdict(str)
    for reply in replies:
        for place, piece in read(reply):
            if piece:
                answer[place] += piece
    if not answer:
        raise ValueError(f"the reply has no answer: {replies}")
    return dict(answer)


def _pieces_of_choices(reply: dict):
    for choice in reply["choices"]:
        index, message = choice["index"], choice.get("message") or choice.get("delta") or {}
        yield (index, "text"), choice.get("text") or message.get("content")
        yield (index, "reasoning"), message.get("reasoning_content")
        yield (index, "end"), choice["finish_reason"]
        for call in message.get("tool_calls") or ():
            yield (index, "arguments"), call["function"].get("arguments")
        scores = choice.get("logprobs") or {}
        logprobs = scores.get("token_logprobs") or [each["logprob"] for each in scores.get("content") or ()]
        yield (index, "logprobs"), "".join(f"{each} " for each in logprobs)


def _pieces_of_response(reply: dict):
    if "output" in reply:
        for item in reply["output"]:
            yield "text", item.get("arguments") or "".join(part["text"] for part in item.get("content", ()))
        yield "end", reply["status"]
    elif reply["type"].endswith(".delta"):
        yield "text", reply["delta"]
    elif reply["type"] in ("response.completed", "response.incomplete"):
        yield "end", reply["response"]["status"]


def _pieces_of_message(reply: dict):
    """A call's arguments are left out, since a stream has them as text and a whole reply as an object."""
    for part in [reply, *reply.get("content", ()), reply.get("content_block", {}), reply.get("delta", {})]:
        for name in ("text", "thinking", "name", "stop_reason"):
            yield name, part.get(name)
