"""What a line of the input asks for, and what its line of the output says."""

import difflib
import inspect
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from shoal.apis.completions.body import CompletionQuery
from shoal.apis.endpoints import ENDPOINTS, ApiEndpoint
from shoal.apis.errors import Failure, failure_of, openai_error
from shoal.apis.fields import BadField
from shoal.apis.reading import UnknownField
from shoal.cli.input.records import Record
from shoal.cli.output.terminal import CommandError
from shoal.client import InvalidRequest, ShoalError, inference, replies
from shoal.v1 import inference_pb2 as pb

Json = dict[str, Any]

_COPIED = ("id", "custom_id", "metadata")
_ARGUMENTS = [name for name in inspect.signature(inference.generate).parameters if name != "timeout"]
_CONSTRAINTS = {"json_schema", "regex", "ebnf", "structural_tag", "choices"}


@dataclass(frozen=True)
class ParsedLine:
    """The requests that one line asks for, and how their responses become its result."""

    requests: Sequence[pb.GenerateRequest]
    result: Callable[[Sequence[pb.GenerateResponse]], Json]
    names: Mapping[str, str] = field(default_factory=dict)  # the body's name for each proto field
    ignored: Sequence[UnknownField] = ()


def weights_of(responses: Sequence[pb.GenerateResponse]) -> Json:
    """Names the weights that scored or wrote any of a line's answers, each once."""
    used = []
    for response in responses:
        used.append((response.prompt.weights_version, response.prompt.weights_fingerprint))
        used += [(span.version, span.fingerprint) for each in response.completions for span in each.weights]
    named = [(version, fingerprint) for version, fingerprint in dict.fromkeys(used) if version]
    return {"weights": [{"version": version, "fingerprint": fingerprint} for version, fingerprint in named]}


class LineParser:
    """Parses lines as the command's flags say. `defaults` are arguments of the client's `generate`."""

    def __init__(self, defaults: Json, chat: bool, any_model: bool, strict_fields: bool) -> None:
        self._defaults = {name: value for name, value in defaults.items() if value is not None}
        self._chat, self._any_model, self._strict_fields = chat, any_model, strict_fields
        default_request = _request("x", self._defaults)
        default_request.ClearField("text")
        self.flags = default_request.SerializeToString(deterministic=True) + bytes([chat, any_model])
        plain = _request("x", {})
        self._given = [
            name for name, value in self._defaults.items() if _request("x", {name: value}) != plain
        ]

    def check_flags(self, record: Record) -> None:
        if self._given and isinstance(record.value, dict) and _is_openai(record.value):
            raise CommandError(
                f"line {record.line:,} is an OpenAI request, which takes no defaults: leave out the flags"
                f" or variables that set {', '.join(self._given)}, and put what you need in each body"
            )

    def parse(self, record: Record, model: str) -> ParsedLine:
        """Raises InvalidRequest or BadField."""
        if record.problem:
            raise InvalidRequest(record.problem)
        line = {"prompt": record.value} if isinstance(record.value, str) else record.value
        if not isinstance(line, dict):
            raise InvalidRequest('a request is a text or an object, such as {"prompt": "..."}')
        parsed = self._openai(record, model) if _is_openai(line) else self._native(line)
        if self._any_model:
            for request in parsed.requests:
                request.model = ""
        return parsed

    def _native(self, line: Json) -> ParsedLine:
        given = {name: value for name, value in line.items() if value is not None and name not in _COPIED}
        for name, value in given.items():
            if isinstance(value, float) and value.is_integer():  # Data frames write 5 as 5.0.
                given[name] = int(value)
            if name not in (known := [*_ARGUMENTS, "messages"]):
                near = difflib.get_close_matches(name.lower(), known, 1, 0.75)
                guess = f" (did you mean {near[0]}?)" if near else ""
                raise InvalidRequest(f"unknown key {name[:100]!r}{guess}; your own data goes under metadata")
        if ("prompt" in given) == ("messages" in given):
            raise InvalidRequest("a request needs either prompt or messages")
        if not isinstance(given.get("messages", []), list):
            raise InvalidRequest("messages must be a list of objects with a role and a content")
        prompt = given.pop("prompt" if "prompt" in given else "messages")
        if self._chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(biases := given.get("logit_bias"), dict):  # JSON's keys are always texts.
            given["logit_bias"] = {int(k) if k.isdecimal() and len(k) < 12 else k: biases[k] for k in biases}
        overruled = _CONSTRAINTS if given.keys() & _CONSTRAINTS else set()
        defaults = {name: value for name, value in self._defaults.items() if name not in overruled}
        return ParsedLine([_request(prompt, defaults | given)], lambda each: _copied(line) | _answer(each[0]))

    def _openai(self, record: Record, model: str) -> ParsedLine:
        line = record.value
        if unknown := line.keys() - {"method", "url", "body", *_COPIED}:
            raise BadField(min(unknown)[:100], "is not a key of an OpenAI batch request")
        if line.get("method", "POST") != "POST":
            raise BadField("method", "must be POST")
        if not (endpoint := _endpoint(line)):
            raise BadField("url", f"must be {' or '.join(ENDPOINTS)}")
        query = endpoint.read(line.get("body"))
        if query.unknown and self._strict_fields:
            raise query.unknown[0].refusal()
        if query.stream:
            raise BadField("stream", "has no place in a batch")
        echo = isinstance(query, CompletionQuery) and query.echo
        if echo and any(each.HasField("logprobs") or not each.text for each in query.requests):
            raise BadField("echo", "works in a batch only for a text prompt without logprobs")
        if not line["body"].get("request_id"):  # A retry under a fixed id could collide with its first try.
            for request in query.requests:
                request.request_id = ""
        reply = endpoint.reply(query, model, ())
        return ParsedLine(
            query.requests, lambda each: _response(line, 200, reply.whole(each)), query.names, query.unknown
        )


def failure(record: Record, error: ShoalError | BadField, names: Mapping[str, str], context: int) -> Json:
    """The result of a line that failed. `names` are the parsed line's, and `context` the model's length."""
    line = record.value if isinstance(record.value, dict) else {}
    status = error.code.name if isinstance(error, ShoalError) else "INVALID_ARGUMENT"
    result, message = _copied(line), str(error)
    if _is_openai(line):
        if isinstance(error, BadField):
            reworded = Failure(400, None, message, error.param)
        else:
            reworded = failure_of(status, error.reason, message, names, context)
        endpoint = _endpoint(line)
        body = (endpoint.error if endpoint else openai_error)(reworded)
        result, message = _response(line, reworded.status, body), body["error"]["message"]
    if status == "NOT_FOUND":
        message += "; --any-model runs it on the model being served, with --overwrite or another output"
    return result | {"error": {"line": record.line, "code": status.lower(), "message": message}}


def _is_openai(line: Json) -> bool:
    return "body" in line or "url" in line


def _endpoint(line: Json) -> ApiEndpoint | None:
    """Azure's files leave out the /v1, or name a deployment in its place, and may add a query."""
    path = str(line.get("url")).partition("?")[0].rstrip("/")
    # The table has /chat/completions before /completions, with which that also ends.
    matches = (each for url, each in ENDPOINTS.items() if f"/{path}".endswith(url.removeprefix("/v1")))
    return next(matches, None)


def _request(prompt: Any, arguments: Mapping[str, Any]) -> pb.GenerateRequest:
    request = inference.generate(prompt, **arguments).request
    assert isinstance(request, pb.GenerateRequest)
    return request


def _copied(line: Json) -> Json:
    return {name: line[name] for name in _COPIED if name in line}


def _response(line: Json, status: int, body: Json) -> Json:
    own_id = f"batch_req_{uuid.uuid4().hex}"
    response = {"status_code": status, "request_id": body.get("id", own_id), "body": body}
    return {"id": own_id} | _copied(line) | {"response": response, "error": None}


def _answer(response: pb.GenerateResponse) -> Json:
    """A response as a result, without empty fields and those that differ from one run to the next."""
    whole = replies.generation(response)
    completions = [
        {"text": each.text} | {k: v for k, v in asdict(each).items() if v and k not in ("index", "weights")}
        for each in whole.completions
    ]
    answer: Json = completions[0] if len(completions) == 1 else {"completions": completions}
    if prompt := {k: v for k, v in asdict(whole.prompt).items() if v and not k.startswith("weights_")}:
        answer["prompt"] = prompt
    usage = {"prompt_tokens": whole.usage.prompt_tokens, "completion_tokens": whole.usage.completion_tokens}
    return answer | {"usage": usage}
