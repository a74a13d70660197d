"""Converts Mistral's tekken.json, for a checkpoint that has no tokenizer.json."""

import json
from pathlib import Path

from shoal.checkpoint.files import read_json
from shoal.common.errors import SetupError

TEKKEN_FILE = "tekken.json"
_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def converted_files(folder: Path) -> dict[str, str]:
    """The text of tokenizer.json, and of a tokenizer_config.json for it."""
    from tokenizers import processors
    from transformers.integrations.mistral.tokenizer import MistralConverter  # Slow to import.

    path = folder / TEKKEN_FILE
    if "special_tokens" not in read_json(path):
        raise SetupError(
            f"{path} is of an early version, which does not list its special tokens;"
            " use a checkpoint that has tokenizer.json"
        )
    try:
        tokenizer = MistralConverter(str(path)).converted()
        bos = _ROLES["bos_token"]
        # The converter leaves this out, though Mistral's models expect every text to start with it.
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    except Exception as error:  # tokenizers raises nothing narrower
        raise SetupError(f"cannot read {path}: it lacks or garbles {str(error)[:200]}") from None
    config = _ROLES | read_json(folder / "tokenizer_config.json", optional=True)
    config["tokenizer_class"] = "TokenizersBackend"
    return {"tokenizer.json": str(tokenizer.to_str()), "tokenizer_config.json": json.dumps(config)}
