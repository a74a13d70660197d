"""Finds a model's files: in a folder, in the hub's cache, or on the hub.

A source is a folder, a .gguf file, a hub NAME, or NAME@REVISION with a commit, a tag or a branch. In
FOLDER:TAG, NAME:TAG and NAME:TAG@REVISION, a tag such as Q4_K_M chooses one of several GGUF models.
"""

import logging
import os
import re
from pathlib import Path

from shoal.checkpoint.gguf.names import choose_model, files_in, is_gguf, refuse_untagged
from shoal.common.errors import SetupError

log = logging.getLogger(__name__)

_COMMIT = re.compile("[0-9a-f]{40}")
# What git allows in the name of a branch or a tag, less "@". The cache uses that name as a path.
_REVISION = re.compile(r"(?!/|.*\.\.)[^\x00-\x20\x7f~^:?*\[\\@]+")


def fetch(source: str, weights: bool, *, newest: bool = False) -> Path:
    """The folder of a source's files, or its GGUF file. They are downloaded if need be.

    A branch or a tag means the commit that the cache has for it, so that a restart loads the same model and
    needs no network. With `newest` it means the commit that the hub has now, and the hub must answer. That
    leaves the cache's own branches and tags where they are.
    """
    if path := local_path(source):
        return path
    name, tag, revision = split_source(source)

    from shoal.checkpoint.hub.repository import Repository  # a slow import, which a folder never needs

    repository = Repository(name, weights)
    may_use_cache = not newest or bool(_COMMIT.fullmatch(revision))
    if tag is not None:  # The one file has the tokenizer and the weights, so it is fetched whole for either.
        return repository.fetch_gguf(tag, revision, may_use_cache, update_ref=not newest)
    cached = repository.cached(revision) if may_use_cache else None
    if cached and repository.is_complete(cached):
        return cached
    log.info("fetching %s from the model hub", source)
    if not cached:
        return repository.download(revision, update_ref=not newest)
    try:
        return repository.download(cached.name, update_ref=False)  # the missing files of the same commit
    except SetupError as error:
        if missing := repository.missing_essentials(cached):
            advice = f"to serve it as it is, name {cached}"
            raise SetupError(f"{error}; the cached copy lacks {missing[0]} ({advice})") from None
        log.warning("%s; using the cached copy, which may lack a chat template", error)
        return cached


def fetch_adapter(source: str, *, newest: bool = False) -> Path:
    """The folder of a LoRA adapter. `newest` is as for `fetch`."""
    from shoal.checkpoint.peft.adapter import (
        require_adapter_folder,  # It imports numpy, which `fetch` does not need.
    )

    if is_gguf(source):
        raise SetupError(f"{source}: an adapter in GGUF is not supported, only one in PEFT's format")
    if path := local_path(source):
        require_adapter_folder(path)
        return path
    name, tag, revision = split_source(source)
    if tag is not None:
        raise SetupError(f"{source!r} is not a folder, and an adapter on the hub is named NAME[@REVISION]")

    from shoal.checkpoint.hub.repository import Repository

    may_use_cache = not newest or bool(_COMMIT.fullmatch(revision))
    return Repository(name, weights=True).fetch_adapter(revision, may_use_cache)


def split_source(source: str) -> tuple[str, str | None, str]:
    """The name, the tag and the revision of a model on the hub."""
    tagged_name, at, revision = source.partition("@")
    name, colon, tag = tagged_name.partition(":")
    if at and not _REVISION.fullmatch(revision):
        raise SetupError(f"{source!r} is not a folder, and {revision!r} is not one commit, tag or branch")
    return name, tag if colon else None, revision or "main"


def pinned(source: str, path: Path) -> str:
    """A source that will always mean what `fetch` found for it at `path`: NAME[:TAG]@COMMIT for the hub's."""
    tagged_name = source.partition("@")[0]
    name, colon, _ = tagged_name.partition(":")
    for folder in path.parents if colon else [path]:
        if folder.parts[-3:-1] == (f"models--{name.replace('/', '--')}", "snapshots"):
            return f"{tagged_name}@{folder.name}"
    return source


def is_pinned(source: str) -> bool:
    """Whether the source is NAME@COMMIT. No file is read."""
    return bool(_COMMIT.fullmatch(source.partition("@")[2]))


def local_path(source: str) -> Path | None:
    """None if the source can only be a model on the hub."""
    name, unrevised = source.partition("@")[0].partition(":")[0], source.rpartition("@")[0]
    try:
        if found := _existing(source):
            return found
        if unrevised and (Path(unrevised).expanduser().is_dir() or _existing(unrevised)):
            kind = "a GGUF file" if is_gguf(unrevised) else "a folder"
            raise SetupError(f"{unrevised!r} is {kind}, and only a model on the hub has a revision")
        is_path = not name or name.startswith(("/", ".", "~")) or name.count("/") > 1 or ":/" in source
        if is_gguf(source) and name == source and (is_path or "/" not in name):
            raise SetupError(f"{source!r} is not a file; a GGUF model on the hub is named like REPO:Q4_K_M")
        if is_path or Path(source).expanduser().exists():
            raise SetupError(f"{source!r} is not a folder or a model hub name, nor a .gguf file")
    except (OSError, ValueError, RuntimeError) as error:
        raise SetupError(f"cannot read {source!r}: {error}") from None
    return None


def _existing(source: str) -> Path | None:
    path = Path(source).expanduser()
    if source and path.is_dir():
        if not os.path.lexists(path / "config.json"):
            refuse_untagged(source, files_in(path))
        return path.resolve()
    if is_gguf(source) and path.exists():
        # A file in the hub's cache links to a blob, which has neither its name nor the other parts beside it.
        return path.parent.resolve() / path.name
    owner, _, tag = source.rpartition(":")
    if owner and "@" not in tag and (folder := Path(owner).expanduser()).is_dir():
        return folder.resolve() / choose_model(owner, files_in(folder), tag)
    return None
