"""The bytes that a token adds to the text. The text decoder and the grammars must agree on them."""

import json
import re
from collections.abc import Callable
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def byte_reader(decoder: Any) -> Callable[[str, bool], bytes]:
    """Takes a `tokenizers` decoder. The result takes a token's spelling, and whether it is an added token.

    A SentencePiece token keeps its space, since answers go on from prompts. Its added tokens, such as
    Gemma's runs of spaces, are spelt like the others. A byte-level tokenizer's are plain text.
    """
    config = json.loads(decoder.__getstate__()) if decoder else {}
    steps = {step.get("type") for step in config.get("decoders") or [config]}
    if "ByteLevel" in steps:
        # Printable bytes stand for themselves; the others are numbered from U+0100, in order.
        moved = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
        table = {0x100 + index: byte for index, byte in enumerate(moved)}
        return lambda piece, added: (
            piece.encode() if added else piece.translate(table).encode("latin-1", "ignore")
        )
    if unknown := steps - {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        raise ValueError(f"its decoder, {unknown.pop()}, is neither byte-level nor of the SentencePiece kind")

    def read(piece: str, added: bool) -> bytes:
        byte = "ByteFallback" in steps and _BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode()

    return read
