"""Finds what can be known of a model without reading or downloading its weights."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from shoal.checkpoint import hub
from shoal.checkpoint.files import weight_files
from shoal.checkpoint.folder import ModelFolder
from shoal.checkpoint.gguf.names import is_gguf
from shoal.checkpoint.model_files import ModelFiles, open_model
from shoal.common.errors import SetupError

_LARGEST_CONFIG = 20_000_000  # bytes. A larger file is weights, named by mistake, and is not read.


class Preview(NamedTuple):
    path: Path | None  # what `hub.fetch` would give. A config file by itself has none.
    files: ModelFiles
    has_headers: bool  # whether the weights' files can be opened, or else are known to be missing
    is_whole: bool  # whether the source has weights, here or on the hub, and so is meant to be served


@contextmanager
def open_preview(source: str) -> Iterator[Preview]:
    """The source is what `hub.fetch` takes, or a config file of any name."""
    if config := _config_file(source):
        files = ModelFolder(config.parent)
        files.config_path = config
        yield Preview(None, files, has_headers=False, is_whole=False)
    elif path := hub.local_path(source):
        has_weights = not path.is_dir() or ModelFolder(path).has_weights()
        yield Preview(path, open_model(path), has_headers=has_weights, is_whole=has_weights)
    else:
        with _open_on_hub(source) as preview:
            yield preview


def _config_file(source: str) -> Path | None:
    try:
        path = Path(source).expanduser()
        is_config = path.is_file() and not is_gguf(source) and path.stat().st_size <= _LARGEST_CONFIG
    except (OSError, ValueError, RuntimeError):  # `hub.local_path` says what is wrong with it.
        return None
    return path if is_config else None


@contextmanager
def _open_on_hub(source: str) -> Iterator[Preview]:
    from shoal.checkpoint.hub.repository import Repository  # a slow import, which a folder never needs

    name, tag, revision = hub.split_source(source)
    repository = Repository(name, weights=True)
    if tag is None:
        folder = hub.fetch(source, weights=False)
        cached = weight_files(folder)
        is_cached = bool(cached) and all(file.exists() for file in cached)
        has_headers = is_cached or repository.lacks_weights(folder)
        yield Preview(folder, open_model(folder), has_headers, is_whole=True)
        return
    with tempfile.TemporaryDirectory(prefix="shoal-headers-") as scratch:
        try:
            path = repository.fetch_gguf_headers(tag, revision, Path(scratch))
            yield Preview(path, open_model(path), has_headers=True, is_whole=True)
        except SetupError as error:  # The user knows the repository, and not the copies.
            raise SetupError(str(error).replace(scratch, name)) from None
