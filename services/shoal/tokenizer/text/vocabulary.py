"""A model's tokenizer, and the bytes that each of its tokens stands for."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.checkpoint.model_card import read_card
from shoal.checkpoint.model_files import open_model
from shoal.checkpoint.tokenizer.token_bytes import byte_reader
from shoal.common.errors import SetupError
from shoal.common.settings import ModelSettings

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Vocabulary:
    def __init__(self, path: Path, settings: ModelSettings | None = None) -> None:
        self.card = read_card(path, settings)
        self.tokenizer = open_model(path).load_tokenizer()
        try:
            self.backend: Tokenizer = self.tokenizer.backend_tokenizer
            to_bytes = _spelling if self.card.pooling else byte_reader(self.backend.decoder)
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            raise SetupError(f"cannot load the tokenizer in {path}: {reason}") from None
        self.backend.no_truncation()
        self.backend.no_padding()

        added = self.backend.get_added_tokens_decoder()
        self.special = {token.content: number for number, token in added.items() if token.special}
        self.special_ids = frozenset(self.special.values())
        self.pieces = [
            added[number].content.encode()
            if number in self.special_ids
            else to_bytes(self.backend.id_to_token(number) or "", number in added)
            for number in range(self.card.vocab_size)  # The logits may be wider than the tokenizer.
        ]
        self.longest_piece = max(map(len, self.pieces))
        # SentencePiece writes a space before a text's first word, and its decoder drops that space.
        word = next((n for n, piece in enumerate(self.pieces) if piece[:1] == b" " and piece.strip()), None)
        self.drops_leading_space = word is not None and not self.backend.decode(
            [word], skip_special_tokens=False
        ).startswith(" ")

    def text_bytes(self, ids: Iterable[int]) -> int:
        """How long the text of these tokens is, without making it."""
        return sum(len(self.pieces[token]) for token in ids)


def _spelling(piece: str, added: bool) -> bytes:
    """An embedder writes no text, so its pieces serve only to estimate sizes, and any decoder will do."""
    return piece.encode()
