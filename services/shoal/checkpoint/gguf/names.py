"""What GGUF files' names say: which are parts of one model, and which model a tag such as Q4_K_M means."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from shoal.common.errors import SetupError

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!00000)\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_USUAL_TAG = re.compile(r"(?<![a-z0-9])(?:[it]?q\d|b?f16|fp?16|f32|mxfp4)\w*", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """Every part of the model that this file is a part of, in order. Most models have only one."""
    if not (part := _PART.fullmatch(name)):
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers]


def files_in(folder: Path) -> list[str]:
    """The GGUF files of a folder and of its subfolders, where publishers keep split models."""
    paths = (*folder.glob("*.gguf"), *folder.glob("*/*.gguf"))
    return [path.relative_to(folder).as_posix() for path in paths]


def list_models(files: Iterable[str]) -> dict[str, str]:
    """Each model's first file, by its path without the part's number and the suffix.

    An mmproj file holds a multimodal model's image encoder, and has tags like those of the model itself.
    """
    models = {}
    for file in sorted(files):
        if is_gguf(file) and "mmproj" not in PurePosixPath(file).name.lower():
            part = _PART.fullmatch(file)
            models[part["stem"] if part else file[: -len(".gguf")]] = part_names(file)[0]
    return models


def choose_model(owner: str, files: Iterable[str], tag: str) -> str:
    """The first file of the one model that has this tag. `owner` is the repository or the folder."""
    models = list_models(files)
    if not models:
        raise SetupError(f"{owner} has no GGUF model; name it without :{tag}")
    if not (found := matching(models, tag)):
        raise SetupError(f"{owner} has no GGUF model with the tag {tag!r}; it has: {_choices(models)}")
    if len(found) > 1:
        raise SetupError(f"{owner} has several models with the tag {tag!r}; use one of: {', '.join(found)}")
    return models[found[0]]


def matching(models: dict[str, str], tag: str) -> list[str]:
    """A tag is a whole word of a model's path, so Q6_K does not mean Q6_K_L. A whole path is a tag too."""
    if whole := [stem for stem, file in models.items() if tag.lower() in (stem.lower(), file.lower())]:
        return whole
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    found = [stem for stem in models if tag and word.search(stem)]
    # Unsloth publishes UD-Q4_K_M beside Q4_K_M.
    return [stem for stem in found if f"-ud-{tag.lower()}" not in stem.lower()] or found


def refuse_untagged(owner: str, files: Iterable[str]) -> None:
    """Raises SetupError, with the tags to choose from, if a repository or a folder has GGUF models."""
    if models := list_models(files):
        raise SetupError(f"{owner} has GGUF models; name one as {owner}:TAG, with one of: {_choices(models)}")


def _choices(models: dict[str, str]) -> str:
    """For each model, a tag that means only that one."""

    def tag_of(stem: str) -> str:
        usual = _USUAL_TAG.findall(stem)
        return str(usual[-1]) if usual and matching(models, usual[-1]) == [stem] else stem

    return ", ".join(map(tag_of, models))
