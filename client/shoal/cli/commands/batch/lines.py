"""What a line of the input asks for, and how its responses become a line of the output."""

import difflib
import inspect
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from shoal.apis.completions.body import CompletionQuery
from shoal.apis.endpoints import ENDPOINTS, POOLING_ENDPOINTS, ApiEndpoint, PoolingEndpoint
from shoal.apis.errors import Failure, failure_of, openai_error
from shoal.apis.fields import BadField
from shoal.apis.json_text import Json
from shoal.apis.query import ParsedBody
from shoal.apis.reading import UnknownField
from shoal.cli.commands.batch.results import embeddings_result, generation_result, ranking_result
from shoal.cli.input.models import find_model
from shoal.cli.input.records import JsonRecord
from shoal.cli.output.terminal import CommandError
from shoal.client import InvalidRequest, Model, ShoalError, inference
from shoal.client.calls import Call
from shoal.v1 import inference_pb2 as pb

Request = pb.GenerateRequest | pb.EmbedRequest | pb.RerankRequest

# Keys of a line that its result repeats, and that are no part of the request.
_ECHOED_KEYS = ("id", "custom_id", "metadata")
_CONSTRAINTS = {"json_schema", "regex", "ebnf", "structural_tag", "choices"}
_ONE_INPUT = "a request needs either prompt or messages"
_KINDS = {pb.GenerateRequest: "generator", pb.EmbedRequest: "embedder", pb.RerankRequest: "reranker"}
_ENDPOINTS: dict[str, ApiEndpoint | PoolingEndpoint] = {**ENDPOINTS, **POOLING_ENDPOINTS}


@dataclass(frozen=True)
class ParsedLine:
    """The requests that one line asks for, and how their responses become its result."""

    requests: Sequence[Request]
    result: Callable[[Sequence[Any]], Json]
    names: Mapping[str, str] = field(default_factory=dict)  # the body's name for each proto field
    ignored: Sequence[UnknownField] = ()
    model: Model | None = None  # None if the cluster did not list it when the run began


class LineParser:
    """Parses lines as the command's flags say. `defaults` are arguments of the client's `generate`."""

    def __init__(
        self, defaults: Json, model: str | None, chat: bool, any_model: bool, strict_fields: bool
    ) -> None:
        self._defaults = {name: value for name, value in defaults.items() if value is not None}
        self._model, self._chat, self._any_model = model or "", chat, any_model
        self._strict_fields = strict_fields
        default_request = _generate_request("x", self._defaults | {"model": model})
        default_request.ClearField("text")
        # What the flags add to every line's digest.
        self.flags = default_request.SerializeToString(deterministic=True) + bytes([chat, any_model])
        plain = _generate_request("x", {})
        self._set_by_flags = [
            name for name, value in self._defaults.items() if _generate_request("x", {name: value}) != plain
        ]

    def check_flags(self, record: JsonRecord) -> None:
        if self._set_by_flags and isinstance(record.value, dict) and _is_openai(record.value):
            raise CommandError(
                f"line {record.line:,} is an OpenAI request, which takes no defaults: leave out the flags"
                f" or variables that set {', '.join(self._set_by_flags)}, and put what you need in each body"
            )

    def check_model(self, model: Model) -> None:
        """For the model that --model names."""
        if model.kind != "generator" and (given := self._set_by_flags + ["chat"] * self._chat):
            raise CommandError(
                f"--model {model.name}: this {model.kind} does not generate text, so leave out the flags or"
                f" variables that set {', '.join(given)}"
            )

    def parse(self, record: JsonRecord, models: Sequence[Model]) -> ParsedLine:
        """Raises InvalidRequest or BadField."""
        if record.problem:
            raise InvalidRequest(record.problem)
        line = record.value
        if isinstance(line, str):
            chosen = find_model(models, self._model, "generator")
            line = {"texts" if chosen and chosen.kind == "embedder" else "prompt": line}
        if not isinstance(line, dict):
            raise InvalidRequest('a request is a text or an object, such as {"prompt": "..."}')
        if _is_openai(line):
            return self._openai(line, models)
        parsed = self._native(line)
        return replace(parsed, model=self._choose_model(parsed.requests, models))

    def _choose_model(self, requests: Sequence[Request], models: Sequence[Model]) -> Model | None:
        """Writes the flags' choice into a line's requests, and returns the model that they will reach."""
        for request in requests:
            if self._any_model or not request.model:
                request.model = self._model
        return find_model(models, requests[0].model, _KINDS[type(requests[0])])

    def _native(self, line: Json) -> ParsedLine:
        given = {
            name: value for name, value in line.items() if value is not None and name not in _ECHOED_KEYS
        }
        for name, value in given.items():
            if isinstance(value, float) and value.is_integer():  # Data frames write 5 as 5.0.
                given[name] = int(value)
        write: Callable[[Any], Json]
        if "prompt" in given or "messages" in given:
            request, write = self._generation(given), generation_result
        elif "texts" in given:
            request, write = _pooling_request(inference.embed, given), embeddings_result
        elif "query" in given and "documents" in given:
            request, write = _pooling_request(inference.rerank, given), ranking_result
        elif "query" in given or "documents" in given:
            _check_keys(given, _arguments(inference.rerank))
            raise InvalidRequest("a request to rerank needs both query and documents")
        else:  # A key may be a typo of the one that is missing.
            _check_keys(given, (*_arguments(inference.generate), "messages", "texts", "query", "documents"))
            raise InvalidRequest(f"{_ONE_INPUT}, or else texts to embed, or query and documents")
        return ParsedLine([request], lambda each: _echoed_keys(line) | write(each[0]))

    def _generation(self, given: Json) -> Request:
        _check_keys(given, (*_arguments(inference.generate), "messages"))
        if "prompt" in given and "messages" in given:
            raise InvalidRequest(_ONE_INPUT)
        if not isinstance(given.get("messages", []), list):
            raise InvalidRequest("messages must be a list of objects with a role and a content")
        prompt = given.pop("prompt" if "prompt" in given else "messages")
        if self._chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(biases := given.get("logit_bias"), dict):  # JSON's keys are always texts.
            given["logit_bias"] = {int(k) if k.isdecimal() and len(k) < 12 else k: biases[k] for k in biases}
        overruled = _CONSTRAINTS if given.keys() & _CONSTRAINTS else set()
        defaults = {name: value for name, value in self._defaults.items() if name not in overruled}
        return _generate_request(prompt, defaults | given)

    def _openai(self, line: Json, models: Sequence[Model]) -> ParsedLine:
        if unknown := line.keys() - {"method", "url", "body", *_ECHOED_KEYS}:
            raise BadField(min(unknown)[:100], "is not a key of an OpenAI batch request")
        if line.get("method", "POST") != "POST":
            raise BadField("method", "must be POST")
        if not (endpoint := _endpoint(line)):
            raise BadField(
                "url", f"must be {' or '.join(url for url in _ENDPOINTS if url.startswith('/v1/'))}"
            )
        if isinstance(endpoint, PoolingEndpoint):
            return self._openai_pooling(line, endpoint, models)
        query = endpoint.read(line.get("body"))
        self._check_fields(query)
        if query.stream:
            raise BadField("stream", "has no place in a batch")
        echo = isinstance(query, CompletionQuery) and query.echo
        if echo and any(each.HasField("logprobs") or not each.text for each in query.requests):
            raise BadField("echo", "works in a batch only for a text prompt without logprobs")
        if not line["body"].get("request_id"):  # A retry under a fixed id could collide with its first try.
            for request in query.requests:
                request.request_id = ""
        model = self._choose_model(query.requests, models)
        reply = endpoint.reply(query, model.name if model else query.requests[0].model, ())
        return ParsedLine(
            query.requests,
            lambda each: _response(line, 200, reply.whole(each)),
            query.names,
            query.unknown,
            model,
        )

    def _openai_pooling(self, line: Json, endpoint: PoolingEndpoint, models: Sequence[Model]) -> ParsedLine:
        query = endpoint.read(line.get("body"))
        self._check_fields(query)
        if model := self._choose_model([query.request], models):
            query.check_token_limits(model.context_length)

        def result(responses: Sequence[Any]) -> Json:
            return _response(line, 200, json.loads("".join(endpoint.write(query, responses[0]))))

        return ParsedLine([query.request], result, query.names, query.unknown, model)

    def _check_fields(self, query: ParsedBody) -> None:
        if query.unknown and self._strict_fields:
            raise query.unknown[0].refusal()


def failure_result(record: JsonRecord, error: ShoalError | BadField, parsed: ParsedLine | None) -> Json:
    """The result of a line that failed, before or after it was parsed."""
    line = record.value if isinstance(record.value, dict) else {}
    status = error.code.name if isinstance(error, ShoalError) else "INVALID_ARGUMENT"
    result, message = _echoed_keys(line), str(error)
    if _is_openai(line):
        if isinstance(error, BadField):
            reworded = Failure(400, None, message, error.param)
        else:
            context = parsed.model.context_length if parsed and parsed.model else 0
            reworded = failure_of(status, error.reason, message, parsed.names if parsed else {}, context)
        endpoint = _endpoint(line)
        body = (endpoint.error if endpoint else openai_error)(reworded)
        result, message = _response(line, reworded.status, body), body["error"]["message"]
    if status == "NOT_FOUND" and parsed and parsed.requests[0].model:
        message += "; --any-model runs it on the model being served, with --overwrite or another output"
    return result | {"error": {"line": record.line, "code": status.lower(), "message": message}}


def _is_openai(line: Json) -> bool:
    return "body" in line or "url" in line


def _endpoint(line: Json) -> ApiEndpoint | PoolingEndpoint | None:
    """Azure's files leave out the /v1, or name a deployment in its place, and may add a query."""
    path = str(line.get("url")).partition("?")[0].rstrip("/")
    # /chat/completions also ends with /completions, so the table lists it first.
    matches = (each for url, each in _ENDPOINTS.items() if f"/{path}".endswith(url.removeprefix("/v1")))
    return next(matches, None)


@cache
def _arguments(call: Callable[..., object]) -> tuple[str, ...]:
    return tuple(name for name in inspect.signature(call).parameters if name != "timeout")


def _check_keys(given: Json, known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name.lower(), known, 1, 0.75)
            guess = f" (did you mean {near[0]}?)" if near else ""
            raise InvalidRequest(f"unknown key {name[:100]!r}{guess}; your own data goes under metadata")


def _generate_request(prompt: Any, arguments: Mapping[str, Any]) -> pb.GenerateRequest:
    request = inference.generate(prompt, **arguments).request
    assert isinstance(request, pb.GenerateRequest)
    return request


def _pooling_request(call: Callable[..., Call[Any]], given: Json) -> Request:
    _check_keys(given, _arguments(call))
    request = call(**given).request
    assert isinstance(request, pb.EmbedRequest | pb.RerankRequest)
    return request


def _echoed_keys(line: Json) -> Json:
    return {name: line[name] for name in _ECHOED_KEYS if name in line}


def _response(line: Json, status: int, body: Json) -> Json:
    own_id = f"batch_req_{uuid.uuid4().hex}"
    response = {"status_code": status, "request_id": body.get("id", own_id), "body": body}
    return {"id": own_id} | _echoed_keys(line) | {"response": response, "error": None}
