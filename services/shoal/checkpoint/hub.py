"""Finds a model's files: in a folder, in the hub's cache, or on the hub.

A source is a folder, a hub NAME, or NAME@REVISION with a commit, a tag or a branch.
"""

import logging
import re
from pathlib import Path

from shoal.common.errors import SetupError

log = logging.getLogger(__name__)

_COMMIT = re.compile("[0-9a-f]{40}")
# What git allows in the name of a branch or a tag, less "@". The cache uses that name as a path.
_REVISION = re.compile(r"(?!/|.*\.\.)[^\x00-\x20\x7f~^:?*\[\\@]+")


def fetch(source: str, weights: bool, *, newest: bool = False) -> Path:
    """The folder of a source's files, which are downloaded if need be.

    A branch or a tag means the commit that the cache has for it, so that a restart loads the same model and
    needs no network. With `newest` it means the commit that the hub has now, and the hub must answer. That
    leaves the cache's own branches and tags where they are.
    """
    if folder := _local_folder(source):
        return folder
    name, at, revision = source.partition("@")
    if at and not _REVISION.fullmatch(revision):
        raise SetupError(f"{source!r} is not a folder, and {revision!r} is not one commit, tag or branch")

    from shoal.checkpoint.hub_repository import Repository  # a slow import, which a folder never needs

    repository, revision = Repository(name, weights), revision or "main"
    cached = None if newest and not _COMMIT.fullmatch(revision) else repository.cached(revision)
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


def pinned(source: str, folder: Path) -> str:
    """A source that will always mean what `fetch` found for it in `folder`: NAME@COMMIT for the hub's."""
    name = source.partition("@")[0]
    is_snapshot = folder.parts[-3:-1] == (f"models--{name.replace('/', '--')}", "snapshots")
    return f"{name}@{folder.name}" if is_snapshot else source


def is_pinned(source: str) -> bool:
    """Whether the source is NAME@COMMIT. No file is read."""
    return bool(_COMMIT.fullmatch(source.partition("@")[2]))


def _local_folder(source: str) -> Path | None:
    """None if the source can only be a model on the hub."""
    name, unrevised = source.partition("@")[0], source.rpartition("@")[0]
    try:
        path = Path(source).expanduser()
        if source and path.is_dir():
            return path.resolve()
        if unrevised and Path(unrevised).expanduser().is_dir():
            raise SetupError(f"{unrevised!r} is a folder, and only a model on the hub has a revision")
        if path.exists() or not name or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise SetupError(f"{source!r} is not a folder or a model hub name")
    except (OSError, ValueError, RuntimeError) as error:
        raise SetupError(f"cannot read {source!r}: {error}") from None
    return None
