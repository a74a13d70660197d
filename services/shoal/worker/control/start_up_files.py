"""The files of a checkpoint that services read only at start-up. A weights update reports changes to them."""

from pathlib import Path

from shoal.checkpoint.files import read_bytes, read_json

_GENERATION_FIELDS = (
    *("do_sample", "temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "eos_token_id"),
)


def read_start_up_files(folder: Path) -> dict[str, object]:
    """Each setting under the name that an operator would look for. Any of the files may be absent."""
    settings: dict[str, object] = {}
    if templates := _chat_templates(folder):
        settings["the chat template"] = templates
    if generation := read_json(folder / "generation_config.json", optional=True):
        settings |= {f"{name} in generation_config.json": generation.get(name) for name in _GENERATION_FIELDS}
    return settings


def _chat_templates(folder: Path) -> object:
    """The templates by name, wherever they are: saving a tokenizer again moves them out of its config."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    texts = {name: read_bytes(path).decode(errors="replace") for name, path in files.items() if path.exists()}
    if texts:
        return texts
    match read_json(folder / "tokenizer_config.json", optional=True).get("chat_template"):
        case list(named):
            return {each.get("name"): each.get("template") for each in named if isinstance(each, dict)}
        case template:
            return template and {"default": template}
