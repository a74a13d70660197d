"""A model's tokenizer is in tokenizer.json, or in the older pair of vocab.json and merges.txt."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.runtime.errors import SetupError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or needs_converting(folder)


def needs_converting(folder: Path) -> bool:
    found = [(folder / name).exists() for name in ("tokenizer.json", "vocab.json", "merges.txt")]
    return found == [False, True, True]


def converted(folder: Path) -> str:
    """What tokenizer.json would hold."""
    return str(load_tokenizer(folder).backend_tokenizer.to_str())


def load_tokenizer(folder: Path) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer  # Slow to import.

    # It warns of architectures that it lacks, though only the tokenizer is asked of it.
    logging.getLogger("transformers.configuration_utils").setLevel(logging.ERROR)
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise SetupError(f"cannot load the tokenizer in {folder}: {reason}") from None
    return tokenizer
