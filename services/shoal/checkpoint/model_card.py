"""What the tokenizer and the workers must agree on about a model, read from its small files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from shoal.checkpoint.files import read_json
from shoal.checkpoint.tokenizer_files import converted, needs_converting
from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.common.errors import SetupError
from shoal.common.settings import ModelSettings

_LARGEST_BLOCK = 128


# By architecture and model_type, for the published configs that leave them out.
_FAMILY_BLOCKS = {
    ("SDARForCausalLM", "sdar"): DiffusionBlocks(4, 151_669),
    ("SDARMoeForCausalLM", "sdar_moe"): DiffusionBlocks(4, 151_669),
    ("LLaDA2MoeModelLM", "llada2_moe"): DiffusionBlocks(32, 156_895),
}


@dataclass(frozen=True)
class ModelCard:
    vocab_size: int
    context_length: int  # in whole blocks
    blocks: DiffusionBlocks | None
    bos_id: int | None
    eos_ids: tuple[int, ...]
    generation: dict[str, Any]  # generation_config.json
    vocabulary: str  # a fingerprint of what each token id means, and of the blocks

    @property
    def block_size(self) -> int:
        return self.blocks.size if self.blocks else 1


def read_card(folder: Path, settings: ModelSettings | None = None) -> ModelCard:
    config = read_json(folder / "config.json")
    tokenizer = (
        json.loads(converted(folder)) if needs_converting(folder) else read_json(folder / "tokenizer.json")
    )
    generation = read_json(folder / "generation_config.json", optional=True)
    tokenizer_config = read_json(folder / "tokenizer_config.json", optional=True)
    try:
        added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
        eos_token = tokenizer_config.get("eos_token")
        eos_token = eos_token["content"] if isinstance(eos_token, dict) else eos_token
        named = (generation.get("eos_token_id"), config.get("eos_token_id"), added.get(eos_token))
        every = (each for ids in named for each in (ids if isinstance(ids, list) else [ids]))
        vocab_size = int(config["vocab_size"])
        eos_ids = tuple(sorted({each for each in every if each is not None and 0 <= each < vocab_size}))
        blocks, context = read_blocks(config, settings), int(config["max_position_embeddings"])
        meaning = json.dumps(
            [vocab_size, tokenizer["model"]["vocab"], added, *(blocks or ())], sort_keys=True
        )
        return ModelCard(
            vocab_size=vocab_size,
            context_length=context - context % blocks.size if blocks else context,
            blocks=blocks,
            bos_id=config.get("bos_token_id", generation.get("bos_token_id")),
            eos_ids=eos_ids,
            generation=generation,
            vocabulary=xxhash.xxh3_64_hexdigest(meaning.encode()),
        )
    except (KeyError, TypeError, ValueError) as error:
        kind = config.get("architectures") or config.get("model_type")
        raise SetupError(f"cannot serve {folder} ({kind}): its files lack or garble {error}") from None


def read_blocks(config: dict[str, Any], settings: ModelSettings | None) -> DiffusionBlocks | None:
    """Each value comes from its flag, or else from config.json, or else from the family."""
    named = config.get("architectures")
    names = [config.get("model_type"), *(named if isinstance(named, list) else [named])]
    usual = next((each for keys, each in _FAMILY_BLOCKS.items() if any(key in names for key in keys)), None)
    flags = (settings.block_size, settings.mask_token_id) if settings else (None, None)
    if usual is None:
        if flags != (None, None):
            name = "--block-size" if flags[0] else "--mask-token-id"
            raise SetupError(f"{name} is for block-diffusion models, and this one is autoregressive")
        return None

    def choose(key: str, flag: int | None, default: int, least: int, most: int) -> int:
        value = next(each for each in (flag, config.get(key), default) if each is not None)
        if type(value) is not int or not least <= value <= most:
            raise SetupError(f"{key} ({value!r}) must be a whole number between {least} and {most:,}")
        return value

    return DiffusionBlocks(
        choose("block_size", flags[0], usual.size, 2, _LARGEST_BLOCK),
        choose("mask_token_id", flags[1], usual.mask_id, 0, int(config["vocab_size"]) - 1),
    )
