"""The fields that the bodies of every API have: how to sample, and Shoal's and vLLM's extras."""

import uuid
from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator

from shoal.apis.fields import BodyModel, Int32, Int64, Text, TokenIds
from shoal.apis.limits import MAX_BIASES
from shoal.v1 import inference_pb2 as pb

# Fields that control the caching, billing and records of OpenAI's own service.
SERVICE_FIELDS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)


def _token_keys(biases: object) -> object:
    if isinstance(biases, dict):
        if len(biases) > MAX_BIASES:
            raise ValueError(f"has {len(biases):,}, over the limit of {MAX_BIASES:,} entries")
        for key in biases:
            if not (key.isascii() and key.isdigit() and len(key) < 10):
                raise ValueError(f"has the key {key[:40]!r}, which is not a token id")
    return biases


class _DiffusionOptions(BodyModel):
    threshold: float | None = None
    edit_threshold: float | None = None
    max_edit_passes: Int32 | None = None


class GenerationBody(BodyModel):
    model: Text = ""
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], BeforeValidator(_token_keys)] = {}
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    min_tokens: Int32 = 0
    priority: Int32 = 0
    cache_salt: Text = ""
    request_id: Text = ""
    diffusion: _DiffusionOptions | None = None
    return_diagnostics: bool = False

    def answer_id(self, prefix: str) -> str:
        return self.request_id or f"{prefix}{uuid.uuid4().hex}"

    def parameters(self, max_tokens: int | None, stop: Sequence[str] = ()) -> pb.GenerateRequest:
        """A request that lacks only its input and its constraint."""
        request = pb.GenerateRequest(
            model=self.model,
            max_tokens=max_tokens,
            priority=self.priority,
            cache_salt=self.cache_salt,
            sampling=pb.Sampling(
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=0 if self.top_k == -1 else self.top_k,
                min_p=self.min_p,
                seed=self.seed,
                repetition_penalty=self.repetition_penalty,
                frequency_penalty=self.frequency_penalty,
                presence_penalty=self.presence_penalty,
                logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            ),
            stopping=pb.Stopping(
                strings=stop,
                token_ids=self.stop_token_ids,
                ignore_eos=self.ignore_eos,
                min_tokens=self.min_tokens,
            ),
        )
        if self.diffusion:
            options = pb.Diffusion(**vars(self.diffusion))
            if options.ListFields():
                request.diffusion.CopyFrom(options)
        return request
