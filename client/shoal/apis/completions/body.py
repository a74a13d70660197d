"""The fields that chat completions and text completions share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from shoal.apis.constraints import ConstraintFields
from shoal.apis.conversation import ONLY_TEXT
from shoal.apis.fields import Array, BadField, BodyModel, Int32, Text, TokenIds, Unsupported, string_as
from shoal.apis.limits import MAX_CHOICES, MAX_COPIED_BYTES
from shoal.apis.query import Query
from shoal.apis.reading import UnknownField
from shoal.apis.shared_fields import SERVICE_FIELDS, GenerationBody
from shoal.v1 import inference_pb2 as pb

_BIAS_BYTES = 80  # what an entry of logit_bias takes in memory, beyond its size on the wire


@dataclass(frozen=True, kw_only=True)
class CompletionQuery(Query):
    echo: bool
    usage_at_end: bool
    usage_throughout: bool
    returns_token_ids: bool
    prompt_alternatives: int | None  # vLLM's prompt_logprobs
    spells_ids: bool  # whether log-probabilities name a token by its id
    keeps_stop_string: bool
    keeps_reasoning: bool


class _StreamOptions(BodyModel):
    unused = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class CompletionBody(GenerationBody, ConstraintFields):
    unused = (
        ConstraintFields.unused
        | SERVICE_FIELDS
        | {"prediction", "verbosity", "spaces_between_special_tokens"}
    )
    unsupported = {
        **ConstraintFields.unsupported,
        "suffix": Unsupported("write the model's own fill-in-the-middle tokens into the prompt", ""),
        "modalities": Unsupported(neutral=["text"]),
        "audio": Unsupported("the model writes only text"),
        "images": Unsupported(ONLY_TEXT, []),
        "multi_modal_data": Unsupported(ONLY_TEXT),
        "moderation": Unsupported(),
        "use_beam_search": Unsupported(neutral=False),
        "length_penalty": Unsupported(neutral=1),
        "truncate_prompt_tokens": Unsupported("shorten the prompt, which /tokenize can measure"),
        "bad_words": Unsupported("logit_bias can forbid tokens", []),
        "allowed_token_ids": Unsupported("use logit_bias or a constraint"),
        "logits_processors": Unsupported(neutral=[]),
        "prompt_embeds": Unsupported(),
    }

    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    n: Int32 | None = None
    best_of: Int32 | None = None
    stop: Annotated[Array[Text], string_as(lambda text: [text])] = []
    stream_options: _StreamOptions | None = None
    add_special_tokens: bool | None = None
    output_prefix: TokenIds = []
    prompt_logprobs: Int32 | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    include_reasoning: bool = True

    def query(
        self,
        id_prefix: str,
        prompts: list[pb.GenerateRequest],
        top_logprobs: int | None,
        echo: bool,
        unknown: Sequence[UnknownField],
    ) -> CompletionQuery:
        """`top_logprobs` is None if the output is not to be scored."""
        shared, names = self._shared(top_logprobs, echo)
        count, n = len(prompts), self.n or 1
        if self.best_of not in (None, n):
            raise BadField("best_of", f"is supported only as {n}, which is n")
        copied = count * (shared.ByteSize() + _BIAS_BYTES * len(self.logit_bias))
        if count > 1 and (count * n > MAX_CHOICES or copied > MAX_COPIED_BYTES):
            limits = f"{MAX_CHOICES:,} choices and {MAX_COPIED_BYTES:,} bytes of parameters"
            raise BadField("prompt", f"has {count:,} prompts, which together exceed the limit of {limits}")
        is_chat = prompts[0].HasField("chat")
        returns_prompt = echo or self.return_token_ids or self.prompt_logprobs is not None
        options = self.stream_options
        return CompletionQuery(
            id=self.answer_id(id_prefix),
            unknown=unknown,
            names=names | {"top": "top_logprobs" if is_chat else "logprobs"},
            prompts=prompts,
            shared=shared,
            stream=self.stream,
            returns_diagnostics=self.return_diagnostics,
            copied_bytes=copied if count > 1 else 0,
            repeats_prompt=returns_prompt and not is_chat,
            echo=echo,
            usage_at_end=bool(options and options.include_usage),
            usage_throughout=bool(options and options.continuous_usage_stats),
            returns_token_ids=self.return_token_ids,
            prompt_alternatives=self.prompt_logprobs,
            spells_ids=self.return_tokens_as_token_ids,
            keeps_stop_string=self.include_stop_str_in_output,
            keeps_reasoning=self.include_reasoning,
        )

    def _shared(self, top_logprobs: int | None, echo: bool) -> tuple[pb.GenerateRequest, dict[str, str]]:
        """The parameters that all prompts share, and the body's names for the protos' fields."""
        names = {"strings": "stop", "text": "prompt", "tokens": "prompt"}
        max_tokens = self.max_tokens
        if self.max_completion_tokens is not None:
            max_tokens, names["max_tokens"] = self.max_completion_tokens, "max_completion_tokens"
        shared = self.parameters(max_tokens, self.stop)
        shared.MergeFrom(
            pb.GenerateRequest(
                n=self.n,
                add_special_tokens=self.add_special_tokens,
                output_prefix=self.output_prefix,
                show_control_tokens=not self.skip_special_tokens,
                return_prompt_token_ids=echo or self.return_token_ids,
            )
        )
        if given := self.constraint():
            param, constraint = given
            shared.constraint.CopyFrom(constraint)
            names[str(constraint.WhichOneof("kind"))] = param

        prompt_top = self.prompt_logprobs
        if top_logprobs is not None:
            shared.logprobs.MergeFrom(pb.LogprobOptions(top=top_logprobs, details=True))
            if echo and prompt_top is None:
                prompt_top, names["prompt_logprobs"] = top_logprobs, "echo with logprobs"
            elif echo and prompt_top != top_logprobs:
                raise BadField("prompt_logprobs", "must equal logprobs when echo scores the prompt too")
        if prompt_top is not None:
            shared.prompt_logprobs.MergeFrom(pb.PromptLogprobOptions(top=prompt_top, details=True))
        return shared, names
