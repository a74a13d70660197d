"""Validates a GenerateRequest, once, and turns it into a `RequestPlan`. No later stage checks it again."""

import secrets
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from shoal.apis.limits import MAX_BIASES
from shoal.checkpoint.model_card import ModelCard
from shoal.common.constraints import check_constraint
from shoal.common.errors import invalid, too_long
from shoal.common.page_hashes import page_size_for
from shoal.common.settings import MAX_EDIT_PASSES
from shoal.tokenizer.chat.reply.spec import ReplySpec
from shoal.tokenizer.requests.stop_tokens import StopTokens, choose_stop_tokens
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.v1 import inference_pb2 as pb
from shoal.v1.cluster_pb2 import Task

MAX_NAME_LENGTH = 1_024  # of request_id and cache_salt
MAX_COMPLETIONS = 256
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1_024
MAX_STOP_IDS = 1_024
MAX_BIAS = 1e6
MAX_TOP = 20

# For each sampling field: the least, the most, and the value that has no effect.
_SAMPLING = {
    "temperature": (0, 1_000, 1.0),
    "top_p": (0, 1, 1.0),
    "top_k": (0, 2**31 - 1, 0),
    "min_p": (0, 1, 0.0),
    "repetition_penalty": (0.01, 100, 1.0),
    "frequency_penalty": (-100, 100, 0.0),
    "presence_penalty": (-100, 100, 0.0),
}
_ONLY_WHEN_SAMPLED = {"seed", "top_p", "top_k", "min_p"}
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


@dataclass(frozen=True, slots=True)
class RequestPlan:
    request_id: str
    prompt: "array[int]"
    task: Task  # without the prompt and the sequences, which each attempt adds
    n: int
    max_tokens: int | None
    priority: int
    output_prefix: Sequence[int]
    stop_strings: Sequence[str]  # sorted
    stop_tokens: StopTokens
    stops_at_end_of_answer: bool  # at a marker that ends a reply only in that place, as in Harmony
    reply: ReplySpec
    unenforced: Sequence[str]  # a sentence for each rule that is already known not to be enforced on calls
    hidden: frozenset[int]  # the tokens that add nothing to the text
    returns_prompt: bool
    page_size: int

    @property
    def stop_ids(self) -> Collection[int]:
        return self.stop_tokens.anywhere | self.stop_tokens.in_free_text


def check_fields(request: pb.GenerateRequest, card: ModelCard) -> None:
    """Makes every check that needs no tokenizing, so that a refusal is quick."""
    if not request.WhichOneof("input"):
        raise invalid("input is missing: set one of text, chat and tokens")
    if card.blocks:
        _check_diffusion(request, card.blocks.mask_id)
    elif request.HasField("diffusion"):
        raise invalid("diffusion is for block-diffusion models, and this one is autoregressive")
    if request.add_special_tokens and not request.HasField("text"):
        raise invalid("add_special_tokens applies only to text input")
    check_length("request_id", request.request_id, MAX_NAME_LENGTH, "characters")
    check_length("cache_salt", request.cache_salt, MAX_NAME_LENGTH, "characters")
    check_range("max_tokens", request.max_tokens, 0, 2**31 - 1)
    if request.HasField("n"):
        check_range("n", request.n, 1, MAX_COMPLETIONS)
    if request.output_prefix and request.n > 1:
        raise invalid(f"output_prefix needs n of 1, not {request.n}")
    check_range("logprobs.top", request.logprobs.top, 0, MAX_TOP)
    check_range("prompt_logprobs.top", request.prompt_logprobs.top, 0, MAX_TOP)

    sampling, stopping = request.sampling, request.stopping
    for field, value in sampling.ListFields():
        if field.name in _SAMPLING:
            check_range(f"sampling.{field.name}", value, *_SAMPLING[field.name][:2])
    check_length("sampling.logit_bias", sampling.logit_bias, MAX_BIASES, "entries")
    check_ids("sampling.logit_bias", sampling.logit_bias, card.vocab_size)
    for token, bias in sampling.logit_bias.items():
        check_range(f"sampling.logit_bias[{token}]", bias, -MAX_BIAS, MAX_BIAS)

    check_length("stopping.strings", stopping.strings, MAX_STOP_STRINGS, "entries")
    for number, string in enumerate(stopping.strings):
        check_length(f"stopping.strings[{number}]", string, MAX_STOP_LENGTH, "characters")
    check_length("stopping.token_ids", stopping.token_ids, MAX_STOP_IDS, "entries")
    check_ids("stopping.token_ids", stopping.token_ids, card.vocab_size)
    most = request.max_tokens if request.HasField("max_tokens") else 2**31 - 1
    check_range("stopping.min_tokens", stopping.min_tokens, 0, most)


def _check_diffusion(request: pb.GenerateRequest, mask_id: int) -> None:
    check_range("diffusion.threshold", request.diffusion.threshold, 0, 1)
    check_range("diffusion.edit_threshold", request.diffusion.edit_threshold, 0, 1)
    check_range("diffusion.max_edit_passes", request.diffusion.max_edit_passes, 0, MAX_EDIT_PASSES)
    if request.HasField("prompt_logprobs"):
        raise invalid("prompt_logprobs has no meaning for a block-diffusion model, where a token sees itself")
    for field, value in request.sampling.ListFields():
        if field.name in _PENALTIES and value != _SAMPLING[field.name][2]:
            raise invalid(
                f"sampling.{field.name} has no meaning for a block-diffusion model, which draws a block's"
                " tokens together"
            )
    if request.sampling.logit_bias.get(mask_id, 0) > 0:
        raise invalid(f"sampling.logit_bias favours the mask token ({mask_id}), which is never drawn")


def check_ids(name: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:  # `min` and `max` would hold the GIL through millions of ids, and stall every stream.
        if not 0 <= token < vocab_size:
            raise invalid(f"{name} has the token id {token}, outside the vocabulary of {vocab_size:,}")


def make_plan(
    request: pb.GenerateRequest, prompt: Sequence[int], reply: ReplySpec, vocabulary: Vocabulary
) -> RequestPlan:
    card, stopping = vocabulary.card, request.stopping
    _check_lengths(request, len(prompt), card.context_length)
    check_ids(request.WhichOneof("input") or "input", prompt, card.vocab_size)
    check_ids("output_prefix", request.output_prefix, card.vocab_size)

    if request.HasField("constraint"):
        check_constraint(request.constraint)
        reply = reply.with_constraint(request.constraint)
    obstacle, why = _obstacle_to_grammar(request)
    if obstacle and reply.constraint is not None:
        if reply.requested is not None or reply.policy.schemas:
            what = "chat.tool_choice or a strict tool" if reply.requested is None else "constraint"
            raise invalid(f"{obstacle} cannot go with {what}, {why}")
        reply = replace(reply, constraint=None)  # The grammar only forbade calls, and none will be parsed.

    hidden = vocabulary.special_ids
    if visible_tokens := reply.visible_tokens:
        hidden -= {vocabulary.special[name] for name in visible_tokens}
    stops = choose_stop_tokens(stopping, reply, vocabulary, hidden)
    starts_text = request.HasField("chat") and not request.chat.continue_final_message
    task = Task(
        sampling=_sampling_with_defaults(request, card),
        stop_ids=stops.anywhere,
        turn_end=stops.turn_end,
        min_tokens=stopping.min_tokens,
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        prompt_logprobs=request.prompt_logprobs if request.HasField("prompt_logprobs") else None,
        cache_salt=request.cache_salt,
        constraint=reply.constraint,
        reasoning_start=reply.reasoning_start,
        leading_space=starts_text and vocabulary.drops_leading_space,
        diffusion=request.diffusion if card.blocks else None,
    )
    if task.constraint.after_reasoning:
        task.reasoning_end = reply.reasoning_end
    unenforced = reply.unenforced
    if reply.policy.schemas and reply.constraint is None:
        if obstacle:
            unenforced = (f"Calls are not held to their schemas: {obstacle} cannot go with a grammar.",)
        else:
            constraint, unenforced = reply.constraint_on_demand()
            task.MergeFrom(Task(constraint=constraint, constraint_on_demand=True))
    return RequestPlan(
        request_id=request.request_id,
        prompt=array("i", prompt),
        task=task,
        n=request.n or 1,
        max_tokens=request.max_tokens if request.HasField("max_tokens") else None,
        priority=request.priority,
        output_prefix=tuple(request.output_prefix),
        stop_strings=tuple(sorted(filter(None, stopping.strings))) if reply.may_end_in_free_text else (),
        stop_tokens=stops,
        stops_at_end_of_answer=not (stopping.ignore_eos or stopping.min_tokens),
        reply=reply.without_schemas(),
        unenforced=unenforced,
        hidden=frozenset() if request.show_control_tokens else hidden,
        returns_prompt=request.return_prompt_token_ids,
        page_size=page_size_for(card.block_size),
    )


def _obstacle_to_grammar(request: pb.GenerateRequest) -> tuple[str, str]:
    """The field of the request that no grammar can go with, if any, and why."""
    for name in ("min_tokens", "ignore_eos"):
        if getattr(request.stopping, name):
            return f"stopping.{name}", "whose grammar decides the end"
    if request.diffusion.HasField("edit_threshold") and request.diffusion.edit_threshold < 1:
        return "diffusion.edit_threshold", "under which every token is final"
    return "", ""


def _check_lengths(request: pb.GenerateRequest, prompt: int, context: int) -> None:
    if not prompt:
        raise invalid(f"{request.WhichOneof('input')} is empty: the model needs at least one token")
    check_range("prompt_logprobs.start", request.prompt_logprobs.start, 0, prompt)
    prefix = len(request.output_prefix)
    if request.HasField("max_tokens"):
        name, rest = "max_tokens", request.max_tokens
        check_length("output_prefix", request.output_prefix, rest, "tokens, which is max_tokens")
    elif request.stopping.min_tokens > prefix:
        name, rest = "stopping.min_tokens", request.stopping.min_tokens
    else:
        name, rest = "output_prefix with one more token" if prefix else "the least output", prefix + 1
    if prompt + rest > context:
        raise too_long(f"prompt ({prompt:,} tokens) and {name} ({rest:,}) exceed the context of {context:,}")


def _sampling_with_defaults(request: pb.GenerateRequest, card: ModelCard) -> pb.Sampling:
    """Adds the model's defaults. Unless the model or some field of the request implies sampling, greedy."""
    asked = request.sampling
    generation = {
        key: value for key, value in card.generation.items() if not (card.blocks and key in _PENALTIES)
    }
    values: dict[str, object] = {name: neutral for name, (_, _, neutral) in _SAMPLING.items()}
    if not asked.HasField("temperature"):
        for name, (least, most, neutral) in _SAMPLING.items():
            if isinstance(value := generation.get(name), int | float) and least <= value <= most:
                values[name] = type(neutral)(value)
        implied = request.n > 1 or any(field.name in _ONLY_WHEN_SAMPLED for field, _ in asked.ListFields())
        if not (implied or generation.get("do_sample", "temperature" in generation)):
            values["temperature"] = 0.0
    sampling = pb.Sampling(seed=secrets.randbits(63), **values)  # type: ignore[arg-type]
    sampling.logit_bias.update(dict.fromkeys(card.suppressed_ids, -MAX_BIAS))
    sampling.MergeFrom(asked)
    if sampling.top_p == 0:  # Only the likeliest token is left, which is what a temperature of 0 draws.
        sampling.top_p, sampling.temperature = 1, 0
    return sampling


def check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:  # NaN fails too.
        raise invalid(f"{name} ({value:,}) must be between {least:,} and {most:,}")


def check_length(name: str, items: Collection[object], most: int, unit: str) -> None:
    if len(items) > most:
        raise invalid(f"{name} has {len(items):,}, over the limit of {most:,} {unit}")
