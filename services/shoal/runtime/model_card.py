"""What the tokenizer and the workers must agree on about a model, read from its small files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from shoal.runtime.errors import SetupError


@dataclass(frozen=True)
class ModelCard:
    vocab_size: int
    context_length: int
    bos_id: int | None
    eos_ids: tuple[int, ...]
    generation: dict[str, Any]  # generation_config.json
    vocabulary: str  # a fingerprint of what each token id means


def read_card(folder: Path) -> ModelCard:
    config = _read(folder / "config.json")
    tokenizer = _read(folder / "tokenizer.json")
    generation = _read(folder / "generation_config.json", optional=True)
    tokenizer_config = _read(folder / "tokenizer_config.json", optional=True)
    try:
        added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
        eos_token = tokenizer_config.get("eos_token")
        eos_token = eos_token["content"] if isinstance(eos_token, dict) else eos_token
        named = (generation.get("eos_token_id"), config.get("eos_token_id"), added.get(eos_token))
        every = (each for ids in named for each in (ids if isinstance(ids, list) else [ids]))
        vocab_size = int(config["vocab_size"])
        eos_ids = tuple(sorted({each for each in every if each is not None and 0 <= each < vocab_size}))
        meaning = json.dumps([vocab_size, tokenizer["model"]["vocab"], added], sort_keys=True)
        return ModelCard(
            vocab_size=vocab_size,
            context_length=int(config["max_position_embeddings"]),
            bos_id=config.get("bos_token_id", generation.get("bos_token_id")),
            eos_ids=eos_ids,
            generation=generation,
            vocabulary=xxhash.xxh3_64_hexdigest(meaning.encode()),
        )
    except (KeyError, TypeError, ValueError) as error:
        kind = config.get("architectures") or config.get("model_type")
        raise SetupError(f"cannot serve {folder} ({kind}): its files lack or garble {error}") from None


def _read(path: Path, optional: bool = False) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, so that a BOM or UTF-16 reads too.
    except FileNotFoundError:
        if optional:
            return {}
        raise SetupError(f"{path.parent} has no {path.name}") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} is not a JSON object")
    return content
