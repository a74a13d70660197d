"""A fingerprint names a checkpoint's contents. The scheduler stores them, so they outlive releases.

It is 32 hex digits. Release 0.1.0 overlooked the separate head of a checkpoint whose config ties its
embeddings. Such a checkpoint has 64: first those of all its contents, then those that 0.1.0 gave it.
"""


def is_known_as(found: str, saved: str) -> bool:
    """Whether the checkpoint whose fingerprint is `found` is the one that was saved as `saved`."""
    return bool(saved) and found.endswith(saved)


def short(fingerprint: str) -> str:
    """As people see it. It is also the version of weights that were given no label."""
    return fingerprint[:12]
