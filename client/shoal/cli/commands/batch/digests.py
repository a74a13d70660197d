"""The digest that ties a result to its request. Output files hold it, so its values must never change."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from shoal.cli.input.records import JsonRecord

# Keys whose objects are read by field name. Any other object, such as a schema or a tool call's arguments,
# reaches the grammar or the prompt as text, where the order of its keys can change the answer.
_READ_BY_NAME = {"body", "messages", "content", "tools", "tool_choice", "tool_calls", "function"}
_READ_BY_NAME |= {"response_format", "diffusion", "logit_bias"}
# More such keys, by the end of a line's URL. In a Responses body `input` is a list of messages, and in a
# Messages body it is a tool call's arguments.
_READ_BY_NAME_AT = {
    "/responses": {"input", "output", "summary", "reasoning", "text", "format"},
    "/messages": {
        "system",
        "source",
        "cache_control",
        "thinking",
        "output_config",
        "format",
        "output_format",
    },
}
_NEVER_READ = {"id", "custom_id", "metadata"}


class Digests(NamedTuple):
    exact: str  # covers all that decides the answer, and nothing of how the file was saved
    unordered: str  # disregards the order of all keys; results of the first release have this one


def digests_of(record: JsonRecord, flags: bytes) -> Digests:
    text = flags + json.dumps(record.value, sort_keys=True).encode()
    if record.problem:  # The bad line `hello` has the same value as the good line `"hello"`.
        more = "\nunreadable"
    else:
        more = "".join(f"\n{json.dumps(keys)}" for keys in _key_orders(record.value))
    return Digests(_hash(text + more.encode()), _hash(text))


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _key_orders(line: Any) -> Iterator[list[str]]:
    """The keys of each object whose order matters."""
    path = str(line.get("url") if isinstance(line, dict) else "").partition("?")[0].rstrip("/")
    read_by_name = _READ_BY_NAME | _READ_BY_NAME_AT.get(f"/{path.rpartition('/')[2]}", set())
    waiting = [(line, False)]  # Not by recursion: a line may be nested as deeply as the parser allows.
    while waiting:
        value, ordered = waiting.pop()
        if isinstance(value, list):
            waiting += [(each, ordered) for each in value if isinstance(each, list | dict)]
        elif isinstance(value, dict):
            if ordered and len(value) > 1:
                yield list(value)
            names = sorted(value if ordered else value.keys() - _NEVER_READ)
            waiting += [(value[name], ordered or name not in read_by_name) for name in names]
