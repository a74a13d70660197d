"""The body of a chat or completion request, as GenerateRequests."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shoal.apis.chat import read_chat
from shoal.apis.errors import spellings
from shoal.apis.fields import BadField, Fields, Json, checked
from shoal.apis.limits import MAX_BIASES
from shoal.v1 import inference_pb2 as pb

MAX_CHOICES = 2_048
_MAX_COPIED_BYTES = 2**26  # Each prompt of a list gets its own copy of the other parameters.
_BIAS_BYTES = 80  # what an entry of logit_bias takes in memory, beyond its size on the wire

_NUMBERS = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
_HARMLESS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
)
_NEUTRAL: Json = {
    "suffix": "",
    "echo": False,
    "modalities": ["text"],
    "verbosity": "medium",
    "use_beam_search": False,
    "length_penalty": 1,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
}


@dataclass(frozen=True)
class Query:
    """What one body asks for."""

    id: str
    prompts: list[pb.GenerateRequest]  # each with its input, until `requests` completes them
    shared: pb.GenerateRequest  # the other parameters
    copied_bytes: int  # the size of the copies of those that a list needs
    echo: bool
    stream: bool
    usage_at_end: bool
    usage_throughout: bool
    spellings: Json  # stands in for the body in `error_reply`

    @cached_property
    def requests(self) -> list[pb.GenerateRequest]:
        """One for each prompt. They are made on first use, so that a server can first find room for them."""
        for number, request in enumerate(self.prompts):
            request.MergeFrom(self.shared)
            request.request_id = self.id if len(self.prompts) == 1 else f"{self.id}-{number}"
        return self.prompts


def _read_chat_completion(value: object) -> Query:
    body = Fields(value)
    shared = _shared(body)
    scored, top = body.take("logprobs", bool), body.take("top_logprobs", int)
    if scored:
        shared.logprobs.MergeFrom(pb.LogprobOptions(top=top or 0, details=True))
    elif top:
        raise BadField("top_logprobs", "needs logprobs to be true")
    chat = read_chat(body)
    neutral = {"add_generation_prompt": not chat.continue_final_message}
    return _query(body, "chatcmpl", shared, [pb.GenerateRequest(chat=chat)], False, neutral)


def _read_completion(value: object) -> Query:
    body = Fields(value)
    shared = _shared(body)
    echo = bool(body.take("echo", bool))
    shared.return_prompt_token_ids = echo
    if (top := body.take("logprobs", int)) is not None:
        shared.logprobs.MergeFrom(pb.LogprobOptions(top=top, details=True))
        if echo:
            shared.prompt_logprobs.MergeFrom(pb.PromptLogprobOptions(top=top, details=True))
    return _query(body, "cmpl", shared, _prompts(body), echo, {})


READERS: dict[str, Callable[[object], Query]] = {
    "/v1/chat/completions": _read_chat_completion,
    "/v1/completions": _read_completion,
}


def _query(
    body: Fields,
    prefix: str,
    shared: pb.GenerateRequest,
    requests: list[pb.GenerateRequest],
    echo: bool,
    neutral: Json,
) -> Query:
    count, n = len(requests), shared.n or 1
    copied = count * (shared.ByteSize() + _BIAS_BYTES * len(shared.sampling.logit_bias))
    if count > 1 and (count * n > MAX_CHOICES or copied > _MAX_COPIED_BYTES):
        limits = f"{MAX_CHOICES:,} choices and {_MAX_COPIED_BYTES:,} bytes of parameters"
        raise BadField("prompt", f"has {count:,} prompts, which together exceed the limit of {limits}")
    options = body.inner("stream_options")
    query = Query(
        id=body.take("request_id", str) or f"{prefix}-{uuid.uuid4().hex}",
        prompts=requests,
        shared=shared,
        copied_bytes=copied if count > 1 else 0,
        echo=echo,
        stream=bool(body.take("stream", bool)),
        usage_at_end=bool(options.take("include_usage", bool)),
        usage_throughout=bool(options.take("continuous_usage_stats", bool)),
        spellings=spellings(body.given),
    )
    options.finish(harmless=("include_obfuscation",))
    body.finish(_HARMLESS, _NEUTRAL | neutral | {"best_of": n})
    return query


def _prompts(body: Fields) -> list[pb.GenerateRequest]:
    given: list[Any] = [body.need("prompt", str)] if body.holds("prompt", str) else body.need("prompt", list)
    if not given:
        raise BadField("prompt", "is empty")
    if not isinstance(given[0], str | list):
        return [_prompt(given, "prompt")]
    if len(given) > MAX_CHOICES:
        raise BadField("prompt", f"has {len(given):,} prompts, over the limit of {MAX_CHOICES:,}")
    return [_prompt(each, f"prompt[{i}]") for i, each in enumerate(given)]


def _prompt(given: object, param: str) -> pb.GenerateRequest:
    if not isinstance(given, list):
        return pb.GenerateRequest(text=checked(given, str, param))
    # Naming each id for an error takes ten times as long as this test.
    if not all(type(each) is int and 0 <= each < 2**31 for each in given):
        given = [checked(each, int, f"{param}[{i}]") for i, each in enumerate(given)]
    request = pb.GenerateRequest(tokens=pb.TokenIds())
    request.tokens.ids.extend(given)
    return request


def _shared(body: Fields) -> pb.GenerateRequest:
    """The fields that both endpoints have."""
    newer, older = body.take("max_completion_tokens", int), body.take("max_tokens", int)
    return pb.GenerateRequest(
        model=body.take("model", str) or "",
        max_tokens=older if newer is None else newer,
        n=body.take("n", int),
        priority=body.take("priority", int) or 0,
        cache_salt=body.take("cache_salt", str) or "",
        add_special_tokens=body.take("add_special_tokens", bool),
        sampling=_sampling(body),
        constraint=_constraint(body),
        diffusion=_diffusion(body.inner("diffusion")),
        stopping=pb.Stopping(
            strings=[body.need("stop", str)] if body.holds("stop", str) else body.array("stop", str),
            token_ids=body.array("stop_token_ids", int),
            ignore_eos=bool(body.take("ignore_eos", bool)),
            min_tokens=body.take("min_tokens", int) or 0,
        ),
    )


def _sampling(body: Fields) -> pb.Sampling:
    numbers: Json = {name: body.take(name, float) for name in _NUMBERS}
    top_k = body.take("top_k", int)
    sampling = pb.Sampling(seed=body.take("seed", int, bits=64), top_k=0 if top_k == -1 else top_k, **numbers)
    if len(biases := body.take("logit_bias", dict) or {}) > MAX_BIASES:
        raise BadField("logit_bias", f"has {len(biases):,}, over the limit of {MAX_BIASES:,} entries")
    for key, bias in biases.items():
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise BadField("logit_bias", f"has the key {key[:40]!r}, which is not a token id")
        sampling.logit_bias[int(key)] = checked(bias, float, f"logit_bias[{key}]")
    return sampling


def _diffusion(given: Fields) -> pb.Diffusion | None:
    filling = pb.Diffusion(
        threshold=given.take("threshold", float),
        edit_threshold=given.take("edit_threshold", float),
        max_edit_passes=given.take("max_edit_passes", int),
    )
    given.finish()
    return filling if filling.ListFields() else None


def _constraint(body: Fields) -> pb.Constraint | None:
    kinds = {
        "response_format": ("json_schema", _format_schema(body.inner("response_format"))),
        "json_schema": ("json_schema", body.json_text("json_schema")),
        "regex": ("regex", body.take("regex", str)),
        "grammar": ("ebnf", body.take("grammar", str)),
        "structural_tag": ("structural_tag", body.json_text("structural_tag")),
    }
    given = [name for name, (_, source) in kinds.items() if source is not None]
    if len(given) > 1:
        raise BadField(given[1], f"cannot go with {given[0]}: give one constraint")
    fields: Json = dict(kinds[name] for name in given)
    return pb.Constraint(**fields) if fields else None


def _format_schema(given: Fields) -> str | None:
    schema = None
    match given.one_of("type", ("text", "json_object", "json_schema"), default="text"):
        case "json_object":
            schema = '{"type": "object"}'
        case "json_schema":
            inner = given.inner("json_schema")
            if (schema := inner.json_text("schema")) is None:
                raise BadField(inner.param("schema"), "is missing")
            inner.finish(harmless=("name", "description", "strict"))
    given.finish()
    return schema
