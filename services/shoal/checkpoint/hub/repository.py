"""One model on the hub, and its copies in the hub's cache.

The cache has a folder for each commit (a snapshot), which any program may have filled in part. A download of
several files also leaves the commit's list of files there, and only that list proves a snapshot complete.
"""

import glob
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import (
    HfApi,
    HfFileSystem,
    constants,
    errors,
    get_cached_repo_tree,
    snapshot_download,
    try_to_load_from_cache,
)

from shoal.checkpoint.files import in_one_line, read_json, weight_files
from shoal.checkpoint.gguf.header_copy import copy_header
from shoal.checkpoint.gguf.names import (
    choose_model,
    files_in,
    list_models,
    matching,
    part_names,
    refuse_untagged,
)
from shoal.checkpoint.peft.adapter import ADAPTER_FILES, require_adapter_files
from shoal.checkpoint.sentence_files import INPUT_FILES, MODEL_FILE, MODULES_FILE, has_pooling_module
from shoal.checkpoint.tokenizer.loading import FURTHER_TEMPLATES, has_tokenizer
from shoal.common.errors import SetupError
from shoal.models.families import ENCODERS

log = logging.getLogger(__name__)

# Subfolders, and files that are named "consolidated", hold further copies in other formats.
_TOKENIZER_FILE = re.compile(r"tokenizer\.json|merges\.txt|tiktoken\.model|tekken\.json")
_WORDPIECE_FILE = "vocab.txt"  # is needed only where there is no tokenizer.json
_MODULE_FILE = re.compile(r"[^/]*(Pooling|Normalize)/config\.json")  # of sentence-transformers
_SMALL_FILE = re.compile(
    rf"(?!consolidated)[^/]*\.json|({FURTHER_TEMPLATES}/)?[^/]*\.jinja|{_TOKENIZER_FILE.pattern}"
    rf"|{_MODULE_FILE.pattern}"
)
_WEIGHT_FILE = re.compile(r"(?!consolidated)[^/]*\.safetensors")


class _HubFailure(SetupError):
    """The hub could not be reached, or would not give the files."""


class Repository:
    """`weights` says whether the model's weights are wanted, or only its small files."""

    def __init__(self, name: str, weights: bool) -> None:
        self._name, self._weights = name, weights

    def cached(self, revision: str) -> Path | None:
        """The cache's snapshot for a revision, if that has a config, a tokenizer and any wanted weights."""
        try:
            config = try_to_load_from_cache(self._name, "config.json", revision=revision)
            if not isinstance(config, str) or not has_tokenizer(snapshot := Path(config).parent):
                return None
            if not self._weights:
                return snapshot
            files = weight_files(snapshot)
            return snapshot if files and all(file.exists() for file in files) else None
        except (OSError, ValueError, SetupError):  # Whatever is wrong with the cache, the hub has the answer.
            return None

    def is_complete(self, snapshot: Path) -> bool:
        return self._missing(snapshot) == []

    def missing_essentials(self, snapshot: Path) -> list[str]:
        """The files that an incomplete snapshot must not be served without.

        Release 0.1.0 downloaded no further chat templates, and the caches that it filled must start offline.
        """
        if (missing := self._missing(snapshot)) is not None:
            return [file for file in missing if not file.startswith(f"{FURTHER_TEMPLATES}/")]
        # Without the list, the cache still knows of each file that was asked for and is not on the hub.
        needed = ["tokenizer_config.json", "generation_config.json"]
        is_encoder = read_json(snapshot / "config.json").get("model_type") in list(ENCODERS)
        if is_encoder or has_pooling_module(snapshot):
            needed[1:] = (
                [MODEL_FILE, INPUT_FILES[0]] if (snapshot / MODULES_FILE).exists() else [MODULES_FILE]
            )
        look_up = partial(try_to_load_from_cache, self._name, revision=snapshot.name)
        return [file for file in needed if look_up(file) is None]

    def lacks_weights(self, snapshot: Path) -> bool:
        """Whether the commit's list of files shows that it has no safetensors. No weights are fetched."""
        files = self._listed_files(snapshot)
        if files is None or any(map(_WEIGHT_FILE.fullmatch, files)):
            return False
        refuse_untagged(self._name, files)
        return True

    def download(self, revision: str, update_ref: bool) -> Path:
        """Returns the snapshot. With `update_ref`, the cache's own branch or tag moves to its commit."""

        def choose(files: list[str]) -> list[str]:
            needed = _WEIGHT_FILE if self._weights else _TOKENIZER_FILE
            if not any(map(needed.fullmatch, files)):
                refuse_untagged(self._name, files)
            return self._wanted(files)

        return self._download(revision, update_ref, choose)[0]

    def fetch_adapter(self, revision: str, may_use_cache: bool) -> Path:
        def choose(files: list[str]) -> list[str]:
            require_adapter_files(self._name, files)
            return list(ADAPTER_FILES)

        snapshot = self._snapshot(revision) if may_use_cache else None
        if snapshot and all((snapshot / file).exists() for file in ADAPTER_FILES):
            return snapshot
        log.info("fetching the adapter %s from the model hub", self._name)
        return self._download(revision, update_ref=False, choose=choose)[0]

    def fetch_gguf(self, tag: str, revision: str, may_use_cache: bool, update_ref: bool) -> Path:
        """The first file of the GGUF model that has this tag, with its other parts beside it."""

        def choose(files: list[str]) -> list[str]:
            return part_names(choose_model(self._name, files, tag))

        snapshot = self._snapshot(revision) if may_use_cache else None
        if snapshot and (parts := self._known_parts(snapshot, tag)):
            if all(part.exists() for part in parts):
                return parts[0]
            revision, update_ref = snapshot.name, False  # the missing files of the same commit
        log.info("fetching %s:%s from the model hub", self._name, tag)
        try:
            folder, files = self._download(revision, update_ref, choose)
        except _HubFailure as error:
            if snapshot and (cached := list_models(files_in(snapshot))):
                raise SetupError(f"{error}; the cache has: {', '.join(cached)}") from None
            raise
        return folder / files[0]

    def fetch_gguf_headers(self, tag: str, revision: str, folder: Path) -> Path:
        """What `fetch_gguf` gives if the cache has it, and otherwise copies of the headers, in `folder`."""
        snapshot = self._snapshot(revision)
        if snapshot and (cached := self._known_parts(snapshot, tag)):
            if all(part.exists() for part in cached):
                return cached[0]
            revision = snapshot.name
        with self._hub_failures(revision):
            commit, files = self._list_commit(revision)
            parts = part_names(choose_model(self._name, files, tag))
            hub = HfFileSystem(skip_instance_cache=True)
            for part in parts:
                # Without a cache of its own, the file asks the hub for just the ranges that are read.
                with hub.open(f"{self._name}@{commit}/{part}", "rb", cache_type="none") as original:
                    copy_header(original, original.size, folder / Path(part).name)
        return folder / Path(parts[0]).name

    def _download(
        self, revision: str, update_ref: bool, choose: Callable[[list[str]], list[str]]
    ) -> tuple[Path, list[str]]:
        """The snapshot, and those of the commit's files that were chosen."""
        with self._hub_failures(revision):
            # snapshot_download would ask for both, but answers from the cache when the hub refuses or fails.
            commit, files = self._list_commit(revision)
            wanted = choose(files)
            patterns = [glob.escape(file) for file in wanted]
            snapshot = Path(snapshot_download(self._name, revision=commit, allow_patterns=patterns))
            if missing := [file for file in wanted if not (snapshot / file).exists()]:
                raise FileNotFoundError(f"it did not send {missing[0]}")
            if update_ref:
                HfApi().resolve_revision(self._name, revision=revision)
        return snapshot, wanted

    def _list_commit(self, revision: str) -> tuple[str | None, list[str]]:
        """The commit that the hub has for a revision, and its files."""
        api = HfApi()
        commit = api.model_info(self._name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        return commit, [each.path for each in api.list_repo_tree(self._name, revision=commit, recursive=True)]

    @contextmanager
    def _hub_failures(self, revision: str) -> Iterator[None]:
        try:
            yield
        except SetupError:
            raise
        except Exception as error:
            raise _HubFailure(self._explain(error, revision)) from None

    def _snapshot(self, revision: str) -> Path | None:
        """The cache's folder for a revision, whatever it holds."""
        folder = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{self._name.replace('/', '--')}"
        try:
            ref = folder / "refs" / revision
            commit = ref.read_text().strip() if ref.is_file() else revision
            snapshot = folder / "snapshots" / commit
            return snapshot if commit.isalnum() and snapshot.is_dir() else None
        except (OSError, ValueError):
            return None

    def _known_parts(self, snapshot: Path, tag: str) -> list[Path]:
        """Where the GGUF model with this tag belongs in a snapshot. Empty if the cache knows of none."""
        known = self._listed_files(snapshot) or files_in(snapshot)
        if not matching(list_models(known), tag):
            return []
        return [snapshot / file for file in part_names(choose_model(self._name, known, tag))]

    def _listed_files(self, snapshot: Path) -> list[str] | None:
        """The commit's files. None if the cache has no list of them."""
        try:
            return [each.path for each in get_cached_repo_tree(self._name, revision=snapshot.name)]
        except errors.CachedRepoTreeNotFoundError:
            return None

    def _wanted(self, files: list[str]) -> list[str]:
        patterns = (_SMALL_FILE, _WEIGHT_FILE) if self._weights else (_SMALL_FILE,)
        wanted = [file for file in files if any(pattern.fullmatch(file) for pattern in patterns)]
        needs_wordpiece = _WORDPIECE_FILE in files and not any(map(_TOKENIZER_FILE.fullmatch, files))
        return wanted + [_WORDPIECE_FILE] * needs_wordpiece

    def _missing(self, snapshot: Path) -> list[str] | None:
        """The wanted files that a snapshot lacks. None if the cache has no list of the commit's files."""
        if (listed := self._listed_files(snapshot)) is None:
            return None
        return [file for file in self._wanted(listed) if not (snapshot / file).exists()]

    def _explain(self, error: Exception, revision: str) -> str:
        if isinstance(error, errors.GatedRepoError):
            return f"{self._name} is gated: accept its terms on the model hub and set HF_TOKEN"
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return f"{self._name} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self._name} has no commit, tag or branch {revision!r} on the hub"
        reason = in_one_line(error)
        for answer in (error, error.__cause__):
            if isinstance(answer, errors.HfHubHTTPError):
                response = answer.response
                advice = "check the name and HF_TOKEN" if response.is_client_error else "try again later"
                reason = f"it answered {response.status_code}; {advice}"
        return f"{self._name} is not a folder, and fetching it from the hub failed: {reason}"
