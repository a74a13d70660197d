"""The files of a checkpoint that services read only at start-up. A weights update reports changes to them."""

from pathlib import Path

from shoal.checkpoint.model_files import open_model

_GENERATION_FIELDS = (
    *("do_sample", "temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "eos_token_id", "suppress_tokens"),
)


def read_start_up_files(path: Path) -> dict[str, object]:
    """Each setting under the name that an operator would look for. Any of the files may be absent."""
    files = open_model(path)
    settings: dict[str, object] = {}
    if templates := files.chat_templates():
        settings["the chat template"] = templates
    if generation := files.generation_config():
        settings |= {f"{name} in generation_config.json": generation.get(name) for name in _GENERATION_FIELDS}
    return settings
