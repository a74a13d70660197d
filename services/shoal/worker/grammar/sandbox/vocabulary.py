"""A model's tokens as a grammar sees them: the bytes that each adds to the visible text."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from shoal.checkpoint.files import Json
from shoal.checkpoint.model_files import ModelFiles, open_model
from shoal.checkpoint.tokenizer.token_bytes import byte_reader
from shoal.common.errors import Code, RequestError
from shoal.worker.engine.step import Ints

SPECIAL_PREFIX = b"\xff"  # how llguidance marks a token that no text matches
_FORCED_BYTES = 512  # The caller needs only the first token, so the rest of a long text is cut off.


class GrammarVocabulary:
    """The tokenizer that llguidance is given, which needs `tokens`, the two token ids and `__call__`.

    llguidance can read tokenizer.json itself, but it then takes visible tokens such as `<tool_call>` for
    special ones, and forces a hidden token where a grammar's text happens to spell one.
    """

    bos_token_id = None

    def __init__(self, path: Path, size: int, stop_ids: Sequence[int]) -> None:
        if not stop_ids:
            raise _unusable("it has no stop token with which to end a constrained answer")
        self.size = size
        self.stop_ids = tuple(stop_ids)
        files = open_model(path)
        self._tokenizer = _load(files)

        added, special = _added_tokens(files.tokenizer_config(), self._tokenizer)
        hidden = special | set(stop_ids)
        try:
            to_bytes = byte_reader(self._tokenizer.decoder)
        except ValueError as error:
            raise _unusable(str(error)) from None
        self.special_ids: dict[str, int] = {}  # the special tokens that do not end the text
        self.tokens: list[bytes] = []
        for number in range(size):
            piece = added.get(number) or self._tokenizer.model.id_to_token(number)
            if piece is None:  # the logits are wider than the tokenizer
                self.tokens.append(SPECIAL_PREFIX + b"<[%d]>" % number)
            elif number in hidden:
                if number not in stop_ids:
                    self.special_ids[piece] = number
                self.tokens.append(SPECIAL_PREFIX + piece.encode())
            else:
                self.tokens.append(to_bytes(piece, number in added))

        self._byte_tokens = {token[0]: number for number, token in enumerate(self.tokens) if len(token) == 1}
        self.visible = self.mask(number for number in range(size) if self.text(number))
        self.stops = self.mask(stop_ids)
        # These are arrays because a fork copies the page of every Python object that it even reads.
        self._bytes = np.frombuffer(b"".join(self.tokens), np.uint8)
        self._ends = np.cumsum([len(token) for token in self.tokens])
        self.spaced = self.mask(self.starting_with(b" "))
        self.eos_token_id = stop_ids[0]
        self.llguidance = LLTokenizer(TokenizerWrapper(self), eos_token=list(stop_ids))

    def text(self, token: int) -> bytes:
        """Empty for a special token."""
        piece = self.tokens[token]
        return b"" if piece.startswith(SPECIAL_PREFIX) and len(piece) > 1 else piece

    def mask(self, tokens: Iterable[int]) -> Ints:
        bits = np.zeros(-(-self.size // 32) * 32, dtype=np.uint8)
        bits[list(tokens)] = 1
        return np.packbits(bits, bitorder="little").view(np.int32)

    def starting_with(self, prefix: bytes) -> list[int]:
        starts = np.concatenate([[0], self._ends[:-1]])
        found = np.flatnonzero(self._ends - starts >= len(prefix))
        for offset, byte in enumerate(prefix):
            found = found[self._bytes[starts[found] + offset] == byte]
        return [int(token) for token in found]

    def bytewise(self, text: bytes) -> list[int]:
        """One token for each byte, up to the first byte that has no token."""
        return [self._byte_tokens[byte] for byte in takewhile(self._byte_tokens.__contains__, text)]

    @cache  # noqa: B019 (a vocabulary lives as long as its process)
    def opening(self, marker: bytes, prefix: bytes, drops_space: bool) -> Ints:
        """The tokens that continue `marker`, in an output that so far is only `prefix`, the marker's start.

        Where one token spells all of the marker, its pieces are not offered: a model that draws "<" for
        another reason would be made to finish the marker.
        """
        rest = marker[len(prefix) :]
        whole, pieces = [], []
        for lead in (b"", b" ") if drops_space else (b"",):
            for token in self.starting_with(lead + rest[:1]):
                text = self.tokens[token][len(lead) :]
                whole += [token] if text == marker and not prefix else []
                pieces += [token] if rest.startswith(text) or text.startswith(rest) else []
        whole += [token for name, token in self.special_ids.items() if name.encode() == rest]
        return self.mask(whole or pieces)

    @cache  # noqa: B019
    def before_marker(self, marker: bytes, prefix: bytes) -> Ints:
        """The tokens that may follow free text that ends with `prefix`, the start of `marker`.

        A token may not run on past the marker, since no grammar would have seen the rest of that token.
        A special token may not come inside the marker, since the text's reader may or may not be shown it.
        """
        closing = np.searchsorted(self._ends, np.flatnonzero(self._bytes == marker[-1]), "right")
        overruns = [n for n in closing.tolist() if marker in (prefix + self.tokens[n])[:-1]]
        special = [n for name, n in self.special_ids.items() if not prefix or name.encode() == marker]
        return (self.visible | self.mask(special)) & ~self.mask(overruns)

    def __call__(self, text: bytes) -> list[int]:
        """The tokens with which `text` starts. llguidance asks this at each step of forced text."""
        text = text[:_FORCED_BYTES]
        whole = text.decode(errors="ignore")
        text = text if len(text) < _FORCED_BYTES else whole.encode()
        # SentencePiece puts a space before each text, which a leading newline absorbs.
        for lead in ("", "\n"):
            ids: list[int] = self._tokenizer.encode(lead + whole, add_special_tokens=False).ids
            start, length = len(ids), 0
            while start > 0 and length < len(text) and ids[start - 1] < self.size:
                start -= 1
                length += len(self.tokens[ids[start]])
            if b"".join(self.tokens[number] for number in ids[start:]) == text:
                return ids[start:]
        # The tokenizer changes this text, as normalization does. A byte that has no token gets one that
        # no grammar takes, so that the guide fails instead of skipping it.
        return [self._byte_tokens.get(byte, self.eos_token_id) for byte in text]


def _load(files: ModelFiles) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(files.tokenizer_json())
    except Exception as error:  # tokenizers raises nothing narrower
        raise _unusable(f"its tokenizer.json cannot be read: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _added_tokens(config: Json, tokenizer: Tokenizer) -> tuple[dict[int, str], set[int]]:
    """The added tokens' texts, and the special ids. As in transformers, tokenizer_config.json wins."""
    if "added_tokens_decoder" in config:
        listed = {int(n): (t["content"], t.get("special")) for n, t in config["added_tokens_decoder"].items()}
    else:
        listed = {n: (t.content, t.special) for n, t in tokenizer.get_added_tokens_decoder().items()}

    named = [value for key, value in config.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = config.get(key) or []
        named += extra.values() if isinstance(extra, dict) else extra
    for token in named:
        name = token.get("content") if isinstance(token, dict) else token
        if isinstance(name, str) and (number := tokenizer.token_to_id(name)) is not None:
            listed[number] = (name, True)
    return {n: text for n, (text, _) in listed.items()}, {n for n, (_, special) in listed.items() if special}


def _unusable(reason: str) -> RequestError:
    return RequestError(Code.INVALID_ARGUMENT, f"constraint cannot be used with this model: {reason}")
