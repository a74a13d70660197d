"""Finds a model's files: in a folder, in the hub's cache, or on the hub."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from shoal.runtime.errors import SetupError
from shoal.runtime.tokenizer_files import has_tokenizer

log = logging.getLogger(__name__)


def fetch(model: str, weights: bool, *, newest: bool = False) -> Path:
    """A complete copy in the cache is used without asking the hub, unless `newest`."""
    try:
        folder = Path(model).expanduser()
        if model and folder.is_dir():
            return folder.resolve()
        if folder.exists() or not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise SetupError(f"{model!r} is not a folder or a model hub name")
    except (OSError, ValueError, RuntimeError) as error:
        raise SetupError(f"cannot read {model!r}: {error}") from None

    from huggingface_hub import errors, snapshot_download  # Slow to import, and a folder needs none of it.

    def download(local: bool) -> Path:
        wanted = ["*.json", "*.jinja", "merges.txt"] + ["*.safetensors"] * weights
        unwanted = ["*/*", "consolidated*"]  # Further copies, in other formats.
        name, _, revision = model.partition("@")
        return Path(
            snapshot_download(
                name,
                revision=revision or None,
                allow_patterns=wanted,
                ignore_patterns=unwanted,
                local_files_only=local,
            )
        )

    if not newest:
        with suppress(Exception):  # Whatever is wrong with the cache, the hub has the answer.
            if _is_complete(folder := download(local=True), weights):
                return folder
    log.info("fetching %s from the model hub", model)
    try:
        return download(local=False)
    except errors.GatedRepoError:
        raise SetupError(f"{model} is gated: accept its terms on the model hub and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(
            f"{model} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        ) from None
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        if isinstance(answer := error.__cause__ or error, errors.HfHubHTTPError):
            reason = f"it answered {answer.response.status_code}; check the name and HF_TOKEN"
        raise SetupError(f"{model} is not a folder, and fetching it from the hub failed: {reason}") from None


def pinned(source: str, folder: Path) -> str:
    """A source that will always mean what `fetch` found for it in `folder`: NAME@COMMIT for the hub's."""
    return source if Path(source).expanduser().is_dir() else f"{source.partition('@')[0]}@{folder.name}"


def _is_complete(folder: Path, weights: bool) -> bool:
    names = {"config.json", "tokenizer_config.json"}
    if weights:
        index = folder / "model.safetensors.index.json"
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else None
        names.update(shards or ["model.safetensors"])
    return has_tokenizer(folder) and all((folder / name).exists() for name in names)
