"""A model's tokenizer, and the bytes that each of its tokens stands for."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.runtime.errors import SetupError
from shoal.runtime.model_card import read_card

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer  # Slow to import.

        self.card = read_card(folder)
        try:
            self.tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
            self.backend: Tokenizer = self.tokenizer.backend_tokenizer
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            raise SetupError(f"cannot load the tokenizer in {folder}: {reason}") from None
        self.backend.no_truncation()
        self.backend.no_padding()

        added = self.backend.get_added_tokens_decoder()
        self.special = {token.content: number for number, token in added.items() if token.special}
        self.special_ids = frozenset(self.special.values())
        to_bytes = _byte_reader(
            json.loads(self.backend.decoder.__getstate__()) if self.backend.decoder else {}
        )
        self.pieces = [
            added[number].content.encode()
            if number in added
            else to_bytes(self.backend.id_to_token(number) or "")
            for number in range(self.card.vocab_size)  # The logits may be wider than the tokenizer.
        ]
        self.longest_piece = max(map(len, self.pieces))


def _byte_reader(decoder: dict[str, Any]) -> Callable[[str], bytes]:
    """A SentencePiece token keeps its leading space, since an answer goes on from its prompt."""
    steps = {step.get("type"): step for step in decoder.get("decoders") or [decoder]}
    if "ByteLevel" in steps:
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = sorted(set(range(256)) - set(printable))
        byte_of = {chr(byte): bytes([byte]) for byte in printable}
        byte_of |= {chr(256 + number): bytes([byte]) for number, byte in enumerate(others)}
        return lambda token: b"".join([byte_of.get(letter) or letter.encode() for letter in token])
    if unknown := steps.keys() - {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        raise SetupError(
            f"the tokenizer's decoder, {unknown.pop()}, is neither byte-level nor SentencePiece's"
        )

    def read(token: str) -> bytes:
        if "ByteFallback" in steps and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    return read
