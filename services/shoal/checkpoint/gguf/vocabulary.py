"""Checks the `tokenizer.*` keys of a GGUF file: the tokens, their roles and the chat templates."""

from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from shoal.checkpoint.gguf.header import Strings
from shoal.checkpoint.gguf.pre_tokenizers import (
    OWN_STOP_TOKENS,
    PRE_TOKENIZERS,
    SENTENCEPIECE,
    SENTENCEPIECE_VARIANTS,
    TokenizerRules,
)

PREFIX = "tokenizer.ggml."
SPACE = "\u2581"  # as SentencePiece spells it
_TEMPLATE = "tokenizer.chat_template"


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # a special token
    USER_DEFINED = 4  # an added token that is visible, such as <think>
    UNUSED = 5
    BYTE = 6


class GgufVocabulary:
    """A fault in the metadata is a ValueError that names the key."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self._metadata, self._architecture = metadata, str(metadata.get("general.architecture"))
        self.is_sentencepiece = self._choice("model", {"gpt2": False, "llama": True, "gemma4": True})
        self.has_scores = metadata[f"{PREFIX}model"] == "llama"  # The others list their merges.
        self.rules: TokenizerRules = (
            SENTENCEPIECE_VARIANTS.get(self._architecture, SENTENCEPIECE)
            if self.is_sentencepiece
            else self._choice("pre", PRE_TOKENIZERS)
        )
        self.tokens = self.strings("tokens")
        self.types = self.per_token("token_type", TokenType.NORMAL)
        self.adds_space = self.is_sentencepiece and self.flag("add_space_prefix", self.rules.adds_space)
        if special := set(self.rules.special_tokens):
            self.types = np.where([token in special for token in self.tokens], TokenType.CONTROL, self.types)
        added = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        self._added_ids: list[int] = np.flatnonzero(np.isin(self.types, added)).tolist()
        if self.is_sentencepiece:
            for number in self._added_ids:  # The converter respells Gemma's runs of spaces.
                if self.types[number] == TokenType.USER_DEFINED:
                    self.tokens[number] = self.tokens[number].replace(" ", SPACE)
        for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
            if self.flag(key, False):
                raise ValueError(f"{PREFIX}{key} is not supported")

    @cached_property
    def ids(self) -> dict[str, int]:
        """Each token's id, except for tokens that the converter made up for the embedding's spare rows."""
        ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        if len(ids) < len(self.tokens):
            twice = next(token for number, token in enumerate(self.tokens) if ids[token] != number)
            raise ValueError(f"{PREFIX}tokens has {twice[:100]!r} twice")
        for number in np.flatnonzero(self.types != TokenType.NORMAL).tolist():
            if self.tokens[number] == f"[PAD{number}]":
                del ids[self.tokens[number]]
        ids.pop("", None)
        return ids

    @cached_property
    def added(self) -> dict[str, int]:
        """The tokens that are found in a text before it is cut into words."""
        return {self.tokens[number]: number for number in self._added_ids if self.tokens[number] in self.ids}

    def ordinary(self) -> dict[str, int]:
        """`model.vocab` as the makers' tokenizer.json most likely has it, for the fingerprint."""
        ordinary = dict(self.ids)
        while not self.rules.lists_last_tokens and next(reversed(ordinary), None) in self.added:
            ordinary.popitem()
        return ordinary

    def spelling(self, number: int) -> str:
        if (token := self.tokens[number]) not in self.ids:
            raise ValueError(f"token {number} of {PREFIX}tokens has a role, but is empty or padding")
        return token

    def is_special(self, number: int) -> bool:
        return bool(self.types[number] != TokenType.USER_DEFINED)

    def token_id(self, role: str) -> int | None:
        """The role is "bos", "eos", "unknown" or the like."""
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(role) if self.has_scores else None
        if (number := self._metadata.get(f"{PREFIX}{role}_token_id", usual)) is None:
            return None
        if type(number) is int and number in (-1, 2**32 - 1):  # Some writers mean "none" by these.
            return None
        if type(number) is not int or not 0 <= number < len(self.tokens):
            raise ValueError(
                f"{PREFIX}{role}_token_id must be the id of one of the {len(self.tokens):,} tokens"
            )
        return number

    def stop_ids(self) -> list[int]:
        named = [self.token_id(role) for role in ("eos", "eot", "eom")]
        spellings = self.rules.stop_tokens + OWN_STOP_TOKENS.get(self._architecture, ())
        usual = [self.added.get(token) for token in spellings]
        return sorted({number for number in (*named, *usual) if number is not None})

    def merges(self) -> list[str]:
        """Writers leave an empty array out, and a vocabulary of single bytes needs no merges."""
        is_bytes = all(len(token) == 1 or token in self.added for token in self.ids)
        return [] if is_bytes and f"{PREFIX}merges" not in self._metadata else self.strings("merges")

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self._metadata.get(PREFIX + key, default), bool):
            raise ValueError(f"{PREFIX}{key} must be true or false")
        return value

    def strings(self, key: str) -> list[str]:
        if not isinstance(value := self._metadata.get(PREFIX + key), Strings):
            raise ValueError(f"{PREFIX}{key} is missing, or is not an array of strings")
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise ValueError(f"{PREFIX}{key} has a string that is not UTF-8") from None

    def per_token(self, key: str, default: int) -> np.ndarray[Any, Any]:
        values = self._metadata.get(PREFIX + key, np.full(len(self.tokens), default))
        if not isinstance(values, np.ndarray) or len(values) != len(self.tokens):
            raise ValueError(f"{PREFIX}{key} must have a number for each of the {len(self.tokens):,} tokens")
        return values

    def _choice(self, key: str, meanings: dict[str, Any]) -> Any:
        if (name := self._metadata.get(PREFIX + key)) is None:
            raise ValueError(f"{PREFIX}{key} is missing; convert the model again with a current llama.cpp")
        if not isinstance(name, str) or name not in meanings:
            shown = repr(name[:100]) if isinstance(name, str) else "given"
            raise ValueError(f"the {PREFIX}{key} {shown} is not supported; these are: {', '.join(meanings)}")
        return meanings[name]


def has_vocabulary(metadata: dict[str, Any]) -> bool:
    return f"{PREFIX}tokens" in metadata


def chat_templates(metadata: dict[str, Any]) -> dict[str, str]:
    """The file's chat templates by name, such as "default" and "tool_use"."""
    templates = {}
    for key, template in metadata.items():
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            if not isinstance(template, str):
                raise ValueError(f"{key} must be a string")
            templates[key[len(_TEMPLATE) + 1 :] or "default"] = template
    return templates
