"""A fingerprint is a hash of a checkpoint's contents. state.json stores them, so no release changes them.

It is 32 hex digits. Release 0.1.0 did not hash the separate output head of a checkpoint whose config ties its
embeddings. Such a checkpoint has 64 digits: the hash of all its contents, then the hash that 0.1.0 gave it.
"""


def is_known_as(found: str, saved: str) -> bool:
    """Whether the checkpoint whose fingerprint is `found` is the one that was saved as `saved`."""
    return bool(saved) and found.endswith(saved)


def short(fingerprint: str) -> str:
    """The form that messages show, and the version of weights that were given no label."""
    return fingerprint[:12]
