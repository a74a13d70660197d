"""JSON pointers (RFC 6901), as the fragment of a `$ref` holds them."""

from urllib.parse import unquote


def pointer_steps(fragment: str) -> list[str]:
    """The keys that lead to the target, such as ["$defs", "a/b"] for "/$defs/a~1b"."""
    return [step.replace("~1", "/").replace("~0", "~") for step in unquote(fragment).split("/")[1:]]


def escape_step(key: str | int) -> str:
    return str(key).replace("~", "~0").replace("/", "~1")
