"""The calls of InferenceService. Each function's parameters are those of the clients' method."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from shoal.client import chat, replies
from shoal.client.arguments import fill, flag, integer, items, json_text, number, put, refuse, text
from shoal.client.calls import Call
from shoal.client.errors import InvalidRequest
from shoal.client.results import Generation, Model
from shoal.client.vectors import Embeddings, Ranking
from shoal.v1 import inference_pb2 as pb

Messages = Sequence[Mapping[str, Any]]
Json = Mapping[str, Any] | str
Schema = Json | type[Any]  # The class is a pydantic model.
ToolChoice = Literal["auto", "none", "required"] | Mapping[str, Any]

_SERVICE = "/shoal.v1.InferenceService/"
GENERATE_PATH = _SERVICE + "Generate"
EMBED_PATH = _SERVICE + "Embed"
RERANK_PATH = _SERVICE + "Rerank"


def stream_method(channel: Any) -> Any:
    """StreamGenerate, which takes the request that `generate` makes."""
    return channel.unary_stream(_SERVICE + "StreamGenerate", None, pb.GenerateChunk.FromString)


def generate(
    prompt: str | Messages | Sequence[int],
    *,
    max_tokens: int | None = None,
    clamp_max_tokens: bool = False,
    n: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    repetition_penalty: float | None = None,
    frequency_penalty: float | None = None,
    presence_penalty: float | None = None,
    logit_bias: Mapping[int, float] | None = None,
    stop: str | Sequence[str] | None = None,
    stop_token_ids: Sequence[int] | None = None,
    ignore_eos: bool = False,
    min_tokens: int | None = None,
    json_schema: Schema | None = None,
    regex: str | None = None,
    ebnf: str | None = None,
    structural_tag: Json | None = None,
    choices: Sequence[str] | None = None,
    after_reasoning: bool | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: ToolChoice | None = None,
    allowed_tools: Sequence[str] | None = None,
    max_tool_calls: int | None = None,
    template_arguments: Json | None = None,
    continue_final_message: bool = False,
    add_special_tokens: bool | None = None,
    logprobs: bool = False,
    top_logprobs: int | None = None,
    logprob_details: bool = False,
    logprobs_as_sampled: bool = False,
    prompt_logprobs: bool = False,
    top_prompt_logprobs: int | None = None,
    prompt_logprob_details: bool = False,
    prompt_logprobs_start: int | None = None,
    return_prompt_token_ids: bool = False,
    show_control_tokens: bool = False,
    diffusion_threshold: float | None = None,
    diffusion_edit_threshold: float | None = None,
    diffusion_max_edit_passes: int | None = None,
    output_prefix: Sequence[int] | None = None,
    priority: int = 0,
    cache_salt: str | None = None,
    model: str | None = None,
    pinned_model: str | None = None,
    request_id: str | None = None,
    timeout: float | None = None,
) -> Call[Generation]:
    """Completes a text as it is, a list of messages through the chat template, or a list of token ids."""
    request = pb.GenerateRequest()
    conversation = chat.options(
        tools, tool_choice, allowed_tools, max_tool_calls, template_arguments, continue_final_message
    )
    _set_input(request, prompt, conversation)
    fill(request, max_tokens=max_tokens, n=n, output_prefix=output_prefix, priority=priority)
    fill(request, cache_salt=cache_salt, model=model, pinned_model=pinned_model, request_id=request_id)
    fill(request, add_special_tokens=add_special_tokens, return_prompt_token_ids=return_prompt_token_ids)
    fill(request, clamp_max_tokens=clamp_max_tokens, show_control_tokens=show_control_tokens)

    sampling = request.sampling
    fill(sampling, temperature=temperature, top_p=top_p, top_k=top_k, min_p=min_p, seed=seed)
    fill(sampling, repetition_penalty=repetition_penalty)
    fill(sampling, frequency_penalty=frequency_penalty, presence_penalty=presence_penalty)
    _set_logit_bias(sampling, logit_bias)

    put(request.stopping, "strings", [stop] if isinstance(stop, str) else stop, "stop")
    fill(request.stopping, "stop_", token_ids=stop_token_ids)
    fill(request.stopping, ignore_eos=ignore_eos, min_tokens=min_tokens)

    set_constraint(request.constraint, json_schema, regex, ebnf, structural_tag, choices)
    fill(request.constraint, after_reasoning=after_reasoning)

    # Setting any log-probability option also turns the log-probabilities on.
    if flag(logprobs, "logprobs"):
        request.logprobs.SetInParent()
    put(request.logprobs, "top", top_logprobs, "top_logprobs")
    fill(request.logprobs, "logprob_", details=logprob_details)
    fill(request.logprobs, "logprobs_", as_sampled=logprobs_as_sampled)
    if flag(prompt_logprobs, "prompt_logprobs"):
        request.prompt_logprobs.SetInParent()
    put(request.prompt_logprobs, "top", top_prompt_logprobs, "top_prompt_logprobs")
    fill(request.prompt_logprobs, "prompt_logprob_", details=prompt_logprob_details)
    fill(request.prompt_logprobs, "prompt_logprobs_", start=prompt_logprobs_start)

    fill(request.diffusion, "diffusion_", threshold=diffusion_threshold)
    fill(request.diffusion, "diffusion_", edit_threshold=diffusion_edit_threshold)
    fill(request.diffusion, "diffusion_", max_edit_passes=diffusion_max_edit_passes)
    return Call(GENERATE_PATH, request, pb.GenerateResponse, replies.generation, timeout)


def embed(
    texts: str | Sequence[str] | Sequence[Sequence[int]],
    *,
    model: str | None = None,
    dimensions: int | None = None,
    prompt_name: str | None = None,
    truncate: bool = False,
    priority: int = 0,
    request_id: str | None = None,
    timeout: float | None = None,
) -> Call[Embeddings]:
    """A vector for each text, or for each list of token ids. One text counts as a list of one."""
    request = fill(pb.EmbedRequest(), model=model, dimensions=dimensions, prompt_name=prompt_name)
    fill(request, truncate=truncate, priority=priority, request_id=request_id)
    inputs = [texts] if isinstance(texts, str) else items(texts, "texts", "a string or a list")
    if not inputs:
        raise InvalidRequest("texts is an empty list")
    if isinstance(inputs[0], str | bytes | Mapping) or not isinstance(inputs[0], Iterable):
        fill(request, texts=inputs)
    else:
        for place, ids in enumerate(inputs):
            name = f"texts[{place}]"
            put(request.tokens.add(), "ids", items(ids, name, "a list of token ids, as the first is"), name)
    return Call(EMBED_PATH, request, pb.EmbedResponse, replies.embeddings, timeout)


def rerank(
    query: str,
    documents: Sequence[str],
    *,
    model: str | None = None,
    top_n: int | None = None,
    truncate: bool = False,
    priority: int = 0,
    request_id: str | None = None,
    timeout: float | None = None,
) -> Call[Ranking]:
    """Scores the documents by how well each answers the query, and returns them with the best first."""
    request = fill(pb.RerankRequest(), query=text(query, "query"), documents=items(documents, "documents"))
    fill(request, model=model, top_n=top_n, truncate=truncate, priority=priority, request_id=request_id)
    return Call(RERANK_PATH, request, pb.RerankResponse, replies.ranking, timeout)


def tokenize(
    prompt: str | Messages,
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: ToolChoice | None = None,
    allowed_tools: Sequence[str] | None = None,
    max_tool_calls: int | None = None,
    template_arguments: Json | None = None,
    continue_final_message: bool = False,
    add_special_tokens: bool | None = None,
    model: str | None = None,
    timeout: float | None = None,
) -> Call[list[int]]:
    """The token ids that `generate` would feed to the model."""
    request = pb.TokenizeRequest()
    conversation = chat.options(
        tools, tool_choice, allowed_tools, max_tool_calls, template_arguments, continue_final_message
    )
    _set_input(request, prompt, conversation)
    fill(request, add_special_tokens=add_special_tokens, model=model)
    return Call(_SERVICE + "Tokenize", request, pb.TokenizeResponse, lambda it: list(it.token_ids), timeout)


def detokenize(
    token_ids: Sequence[int], *, model: str | None = None, timeout: float | None = None
) -> Call[str]:
    """The text of token ids, control tokens included."""
    request = fill(pb.DetokenizeRequest(), token_ids=items(token_ids, "token_ids"), model=model)
    return Call(_SERVICE + "Detokenize", request, pb.DetokenizeResponse, lambda it: it.text, timeout)


def abort(request_id: str, *, timeout: float | None = None) -> Call[bool]:
    """Ends the request with exactly this id, and tells whether there was one."""
    request = pb.AbortRequest(request_id=text(request_id, "request_id"))
    return Call(_SERVICE + "Abort", request, pb.AbortResponse, lambda it: it.found, timeout)


def get_model(model: str | None = None, *, timeout: float | None = None) -> Call[Model]:
    """Describes the model or adapter of that name or, without one, the default model."""
    request = fill(pb.GetModelRequest(), model=model)
    return Call(_SERVICE + "GetModel", request, pb.GetModelResponse, replies.model, timeout)


def list_models(*, timeout: float | None = None) -> Call[tuple[Model, ...]]:
    """Describes every name that a request may give as its model. The default comes first."""
    request = pb.ListModelsRequest()
    return Call(_SERVICE + "ListModels", request, pb.ListModelsResponse, replies.models, timeout)


def set_constraint(
    target: pb.Constraint, json_schema: object, regex: object, ebnf: object, tag: object, choices: object
) -> None:
    texts = {
        "json_schema": json_text(json_schema, "json_schema"),
        "regex": regex,
        "ebnf": ebnf,
        "structural_tag": json_text(tag, "structural_tag"),
    }
    given = [name for name, value in {**texts, "choices": choices}.items() if value is not None]
    if len(given) > 1:
        raise InvalidRequest(f"give one constraint, not {' and '.join(given)}")
    fill(target, **texts)
    if choices is not None:
        target.choices.SetInParent()
        put(target.choices, "texts", choices, "choices")


def _set_input(request: pb.GenerateRequest | pb.TokenizeRequest, prompt: object, options: pb.Chat) -> None:
    if isinstance(prompt, str):
        request.text = text(prompt, "prompt")
    elif not (parts := items(prompt, "prompt", "a string or a list")):
        raise InvalidRequest("prompt is an empty list")
    elif isinstance(parts[0], Mapping):
        request.chat.CopyFrom(options)
        chat.add_messages(request.chat, parts)
        return
    elif isinstance(request, pb.GenerateRequest) and not isinstance(parts[0], str):
        put(request.tokens, "ids", parts, "prompt")
    else:
        refuse("prompt", "one text, one conversation or, for generating, token ids", prompt)
    if given := [field.name for field, _ in options.ListFields()]:
        raise InvalidRequest(f"{given[0]} needs a prompt that is a list of messages")


def _set_logit_bias(sampling: pb.Sampling, biases: object) -> None:
    if biases is None:
        return
    if not isinstance(biases, Mapping):
        refuse("logit_bias", "a dict from token ids to numbers", biases)
    for token, bias in biases.items():
        token_id = integer(token, "a key of logit_bias")
        sampling.logit_bias[token_id] = number(bias, f"logit_bias[{token_id}]")
