"""A model's tokenizer is in tokenizer.json, or in the older pair of vocab.json and merges.txt."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.checkpoint.files import read_bytes, read_json
from shoal.common.errors import SetupError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FURTHER_TEMPLATES = "additional_chat_templates"  # a subfolder, whose files are named like tool_use.jinja
# The files that transformers makes a tokenizer from.
_PATTERNS = (
    "config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    f"{FURTHER_TEMPLATES}/*.jinja",
)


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
        with _in_plain_utf8(folder) as readable:
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                readable, local_files_only=True, trust_remote_code=False
            )
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise SetupError(f"cannot load the tokenizer in {folder}: {reason}") from None
    return tokenizer


@contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in if `read_json` accepts a file's encoding and transformers would not.

    Each file is read here first, also because transformers would take a FIFO for a missing file.
    """
    recoded = {
        path.name: json.dumps(read_json(path))
        for pattern in _PATTERNS
        for path in folder.glob(pattern)
        if json.detect_encoding(read_bytes(path)) != "utf-8" and path.suffix == ".json"
    }
    if not recoded:
        yield folder
        return
    with tempfile.TemporaryDirectory() as stand_in:
        for path in folder.iterdir():
            if path.name in recoded:
                Path(stand_in, path.name).write_text(recoded[path.name], "utf-8")
            else:
                Path(stand_in, path.name).symlink_to(path.absolute())
        yield Path(stand_in)
