"""Loads a model's tokenizer and chat templates.

The tokenizer is in tokenizer.json, in the older files of a vocabulary, or in a maker's own kind of file.
"""

import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.checkpoint.files import in_one_line, read_bytes, read_json
from shoal.checkpoint.tokenizer import kimi, tekken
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
    "vocab.txt",
    "chat_template.jinja",
    f"{FURTHER_TEMPLATES}/*.jinja",
)
_OLDER_FILES = (("vocab.json", "merges.txt"), ("vocab.txt",))  # of BPE, and of WordPiece
# For each maker's own file, what gives the files that transformers reads.
_CONVERTERS = {
    kimi.TIKTOKEN_FILE: kimi.converted_files,
    tekken.TEKKEN_FILE: tekken.converted_files,
}


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or needs_converting(folder)


def needs_converting(folder: Path) -> bool:
    if (folder / "tokenizer.json").exists():
        return False
    is_older = any(all((folder / name).exists() for name in names) for names in _OLDER_FILES)
    return is_older or _converter(folder) is not None


def _converter(folder: Path) -> Callable[[Path], dict[str, str]] | None:
    if (folder / "tokenizer.json").exists():
        return None
    return next((convert for name, convert in _CONVERTERS.items() if (folder / name).exists()), None)


def converted_tokenizer_json(folder: Path) -> str:
    """What tokenizer.json would hold, for a folder that has its tokenizer in other files."""
    return str(load_tokenizer(folder).backend_tokenizer.to_str())


def hide_torch_from_transformers() -> None:
    """Keeps transformers from importing torch, which takes 200 MB and seconds.

    Call this only in a process that runs no model.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def load_tokenizer(folder: Path) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer  # Slow to import.

    # It warns of architectures that it lacks, though only the tokenizer is asked of it.
    logging.getLogger("transformers.configuration_utils").setLevel(logging.ERROR)
    made = convert(folder) if (convert := _converter(folder)) else {}
    if read_json(folder / "config.json", optional=True).get("model_type") == "kimi_k2":
        made["config.json"] = "{}"  # transformers lacks that type, and then fails on the config's rope.
    try:
        with _readable_folder(folder, made) as readable:
            # Where mistral-common is installed, transformers would use it, and ignore the chat template.
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                readable, local_files_only=True, trust_remote_code=False, mistral_format=False
            )
    except Exception as error:
        raise SetupError(f"cannot load the tokenizer in {folder}: {in_one_line(error)}") from None
    tokenizer.chat_template = tokenizer.chat_template or processor_template(folder)
    return tokenizer


def processor_template(folder: Path) -> str | None:
    """Some multimodal checkpoints have a chat template only in their processor's file."""
    template = read_json(folder / "chat_template.json", optional=True).get("chat_template")
    return template if isinstance(template, str) else None


def read_chat_template(name: str) -> str:
    """The file that --chat-template names. It is compiled here, so that a mistake shows at start-up."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        contents = read_bytes(Path(name).expanduser())
        source = contents.decode(json.detect_encoding(contents))  # This knows each byte order mark.
        if not source.strip():
            raise SetupError("the file is empty")
        if re.match(r'\s*\{\s*"', source):
            raise SetupError('the file is JSON; save the value of its "chat_template" as a Jinja file')
        render_jinja_template([], chat_template=source)  # With no chats to render, this only compiles.
        if "messages" not in source:
            raise SetupError("the file is not a chat template: it never uses the variable `messages`")
    except TemplateSyntaxError as error:
        raise SetupError(f"--chat-template {name}: line {error.lineno}: {error.message}") from None
    except UnicodeDecodeError:
        raise SetupError(f"--chat-template {name}: the file is not UTF-8") from None
    except SetupError as error:
        raise SetupError(f"--chat-template {name}: {error}") from None
    return source


@contextmanager
def _readable_folder(folder: Path, made: dict[str, str]) -> Iterator[Path]:
    """The folder, or a stand-in that has the files that were `made`, and the others in plain UTF-8.

    `read_json` accepts encodings that transformers does not. Each file is read here first, also because
    transformers would take a FIFO for a missing file.
    """
    recoded = {
        path.name: json.dumps(read_json(path))
        for pattern in _PATTERNS
        for path in folder.glob(pattern)
        if json.detect_encoding(read_bytes(path)) != "utf-8" and path.suffix == ".json"
    } | made
    if not recoded:
        yield folder
        return
    with tempfile.TemporaryDirectory() as stand_in:
        for name, text in recoded.items():
            Path(stand_in, name).write_text(text, "utf-8")
        for path in folder.iterdir():
            if path.name not in recoded:
                Path(stand_in, path.name).symlink_to(path.absolute())
        yield Path(stand_in)
