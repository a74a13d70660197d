"""Names for prompt prefixes, one per KV page. Workers find pages by them; the scheduler routes by them."""

import hashlib
import math
from array import array

PAGE_SIZE = 16

# Routing uses only a hash's start. A collision there only costs a cache miss.
HINT_BYTES = 8


def page_size_for(block_size: int) -> int:
    """A token's K and V depend on its whole block, so a page holds whole blocks."""
    return math.lcm(PAGE_SIZE, block_size)


def salt_for(cache_salt: str, adapter_fingerprint: str) -> bytes:
    """An adapter changes every K and V, so its pages are kept apart as another caller's are."""
    # No UTF-8 text has the byte 0xFF, so no caller's salt can pass for an adapter's.
    return cache_salt.encode() + (b"\xff" + adapter_fingerprint.encode() if adapter_fingerprint else b"")


def extend_hashes(hashes: list[bytes], tokens: "array[int]", salt: bytes, count: int, page_size: int) -> None:
    """Brings `hashes` up to `count` pages. Each covers the salt and every token up to its page's end."""
    for number in range(len(hashes), count):
        before = hashes[-1] if hashes else hashlib.blake2b(salt, digest_size=16, person=b"salt").digest()
        page = tokens[number * page_size : (number + 1) * page_size].tobytes()
        hashes.append(hashlib.blake2b(before + page, digest_size=16).digest())


def hints(hashes: list[bytes]) -> bytes:
    """The start of each hash, joined: the form in which the scheduler compares prefixes."""
    return b"".join([each[:HINT_BYTES] for each in hashes])
