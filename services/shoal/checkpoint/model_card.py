"""What the tokenizer and the workers must agree on about a model, read from its small files."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from shoal.checkpoint.files import faults_in
from shoal.checkpoint.model_config import read_config_and_spec
from shoal.checkpoint.model_files import ModelFiles, open_model
from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.common.errors import SetupError
from shoal.common.settings import ModelSettings
from shoal.models.config import ModelConfig
from shoal.models.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class PoolingCard:
    """What an embedder's or a reranker's files say about the text going in and the vector coming out."""

    is_reranker: bool
    dimensions: int
    normalises: bool = False  # whether an embedding is scaled to a length of 1
    sigmoid: bool = False  # whether a reranker's logit passes through a sigmoid
    lower_case: bool = False  # whether a text is put in lower case before it is encoded
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name: what is put before a text
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # whether the prompt's tokens count in the pooling


@dataclass(frozen=True)
class ModelCard:
    vocab_size: int
    context_length: int  # in whole blocks
    blocks: DiffusionBlocks | None
    bos_id: int | None
    eos_ids: tuple[int, ...]
    suppressed_ids: tuple[int, ...]  # The publisher says that these must never be drawn.
    generation: dict[str, Any]  # generation_config.json
    vocabulary: str  # a fingerprint of what each token id means, and of the blocks or the pooling
    pooling: PoolingCard | None = None  # None for a model that generates

    @property
    def block_size(self) -> int:
        return self.blocks.size if self.blocks else 1


def read_card(path: Path, settings: ModelSettings | None = None) -> ModelCard:
    files = open_model(path)
    config, spec = read_config_and_spec(files, settings)
    vocab_size, blocks = spec.vocab_size, spec.blocks
    tokenizer, generation = files.token_lists(), files.generation_config()
    tokenizer_config, pooling = files.tokenizer_config(), pooling_card(files, config, spec)
    try:
        added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
        eos_token = tokenizer_config.get("eos_token")
        eos_token = eos_token["content"] if isinstance(eos_token, dict) else eos_token
        named = (generation.get("eos_token_id"), config.get("eos_token_id"), added.get(eos_token))
        every = (each for ids in named for each in (ids if isinstance(ids, list) else [ids]))
        eos_ids = tuple(sorted({each for each in every if each is not None and 0 <= each < vocab_size}))
        extras = [asdict(pooling), spec.context_length] if pooling else blocks or ()
        meaning = json.dumps([vocab_size, tokenizer["model"]["vocab"], added, *extras], sort_keys=True)
        return ModelCard(
            vocab_size=vocab_size,
            context_length=spec.context_length - spec.context_length % spec.block_size,
            blocks=blocks,
            bos_id=config.get("bos_token_id", generation.get("bos_token_id")),
            eos_ids=eos_ids,
            suppressed_ids=_suppressed_ids(generation, vocab_size),
            generation=generation,
            vocabulary=xxhash.xxh3_64_hexdigest(meaning.encode()),
            pooling=pooling,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise SetupError(f"cannot serve {path} ({spec.family}): its files lack or garble {error}") from None


def pooling_card(files: ModelFiles, config: ModelConfig, spec: ModelSpec) -> PoolingCard | None:
    if spec.pooling is None:
        return None
    described, is_reranker = files.sentence_files(), spec.pooling.head is not None
    with faults_in(files.config_path.parent):
        sigmoid = is_reranker and _has_sigmoid(config, described.activation)
    return PoolingCard(
        is_reranker=is_reranker,
        dimensions=spec.output_size,
        normalises=described.normalises,
        sigmoid=sigmoid,
        lower_case=described.lower_case,
        prompts=described.prompts,
        default_prompt_name=described.default_prompt_name,
        pools_prompt=described.pools_prompt,
    )


def _has_sigmoid(config: ModelConfig, activation: str | None) -> bool:
    """Earlier releases of sentence-transformers named the activation in config.json, in one of two places."""
    activation = activation or config.nested("sentence_transformers").get("activation_fn")
    named = str(activation or config.get("sbert_ce_default_activation_function", "torch.nn.Sigmoid"))
    if not named.startswith("torch.") or not named.endswith((".Sigmoid", ".Identity")):
        raise ValueError(f"the reranker's activation {named} is not supported, only Sigmoid and Identity")
    return named.endswith(".Sigmoid")


def _suppressed_ids(generation: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
    """Gemma 4 12B would otherwise write the markers of images and sound in the middle of its text."""
    ids = generation.get("suppress_tokens") or []
    if not isinstance(ids, list) or not all(type(each) is int for each in ids):
        raise ValueError("suppress_tokens, which must be a list of token ids")
    return tuple(sorted({each for each in ids if 0 <= each < vocab_size}))
