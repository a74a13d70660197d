"""One model on the hub, and its copies in the hub's cache.

The cache has a folder for each commit (a snapshot), which any program may have filled in part. A download of
several files also leaves the commit's list of files there, and only that list proves a snapshot complete.
"""

import glob
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    snapshot_download,
    try_to_load_from_cache,
)

from shoal.checkpoint.files import weight_files
from shoal.checkpoint.tokenizer_files import FURTHER_TEMPLATES, has_tokenizer
from shoal.common.errors import SetupError

# Subfolders, and files that are named "consolidated", hold further copies in other formats.
_SMALL_FILE = re.compile(rf"(?!consolidated)[^/]*\.json|({FURTHER_TEMPLATES}/)?[^/]*\.jinja|merges\.txt")
_WEIGHT_FILE = re.compile(r"(?!consolidated)[^/]*\.safetensors")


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
        needed = ("tokenizer_config.json", "generation_config.json")
        look_up = partial(try_to_load_from_cache, self._name, revision=snapshot.name)
        return [file for file in needed if look_up(file) is None]

    def download(self, revision: str, update_ref: bool) -> Path:
        """With `update_ref`, the cache's own branch or tag of that name moves to the commit."""
        api = HfApi()
        try:
            # snapshot_download would ask for both, but answers from the cache when the hub refuses or fails.
            commit = api.model_info(self._name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
            listed = api.list_repo_tree(self._name, revision=commit, recursive=True)
            wanted = self._wanted(each.path for each in listed)
            patterns = [glob.escape(file) for file in wanted]
            snapshot = Path(snapshot_download(self._name, revision=commit, allow_patterns=patterns))
            if missing := [file for file in wanted if not (snapshot / file).exists()]:
                raise FileNotFoundError(f"it did not send {missing[0]}")
            if update_ref:
                api.resolve_revision(self._name, revision=revision)
        except Exception as error:
            raise SetupError(self._explain(error, revision)) from None
        return snapshot

    def _wanted(self, files: Iterable[str]) -> list[str]:
        patterns = (_SMALL_FILE, _WEIGHT_FILE) if self._weights else (_SMALL_FILE,)
        return [file for file in files if any(pattern.fullmatch(file) for pattern in patterns)]

    def _missing(self, snapshot: Path) -> list[str] | None:
        """The wanted files that a snapshot lacks. None if the cache has no list of the commit's files."""
        try:
            listed = get_cached_repo_tree(self._name, revision=snapshot.name)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return [file for file in self._wanted(each.path for each in listed) if not (snapshot / file).exists()]

    def _explain(self, error: Exception, revision: str) -> str:
        if isinstance(error, errors.GatedRepoError):
            return f"{self._name} is gated: accept its terms on the model hub and set HF_TOKEN"
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return f"{self._name} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self._name} has no commit, tag or branch {revision!r} on the hub"
        reason = " ".join(str(error).split())[:300]
        for answer in (error, error.__cause__):
            if isinstance(answer, errors.HfHubHTTPError):
                response = answer.response
                advice = "check the name and HF_TOKEN" if response.is_client_error else "try again later"
                reason = f"it answered {response.status_code}; {advice}"
        return f"{self._name} is not a folder, and fetching it from the hub failed: {reason}"
