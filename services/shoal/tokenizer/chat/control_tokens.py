"""Keeps a caller's text as text when it spells a control token.

A mark goes inside each such spelling before the template runs. The prompt is then encoded in
pieces, cut at the marks, so that the tokenizer never sees the spelling whole. Unlike transformers'
`sanitize_control_tokens`, this reaches the keys of objects, and drops no character.
"""

import re
import secrets
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from shoal.tokenizer.chat.conversation import Conversation, Json
from shoal.tokenizer.chat.dialects import END_THINK, THINK


class ControlTokens:
    def __init__(self, tokens: Collection[str], encode: Callable[[list[str]], list[list[int]]]) -> None:
        self._encode = encode
        self._spelling = _starts_of(tokens)
        # The model wrote these itself, and templates look for them to drop old reasoning.
        self._spelling_in_answers = _starts_of(set(tokens) - {THINK, END_THINK})

    def mark(self, conversation: Conversation) -> tuple[Conversation, str]:
        """Returns the conversation with marks in it, and the mark: "" if none was needed."""
        parts = [conversation.messages, conversation.tools, conversation.variables]
        if not _spells(parts, self._spelling):
            return conversation, ""
        # No caller can guess it, and no template's escaping changes it.
        mark = secrets.token_hex(12)
        marked = replace(
            conversation,
            messages=[self._marked_message(message, mark) for message in conversation.messages],
            tools=_marked(conversation.tools, self._spelling, mark),
            variables=_marked(conversation.variables, self._spelling, mark),
        )
        return marked, mark

    def encode(self, prompt: str, mark: str) -> list[int]:
        first, *rest = prompt.split(mark)
        # SentencePiece puts a space before each text. A newline takes that space, and is then removed.
        ids, newline, *pieces = self._encode([first, "\n", *("\n" + piece for piece in rest)])
        for text, piece in zip(rest, pieces, strict=True):
            ids += piece[len(newline) :] if piece[: len(newline)] == newline else self._encode([text])[0]
        return ids

    def _marked_message(self, message: Json, mark: str) -> Json:
        marked: Json = _marked(message, self._spelling, mark)
        if message["role"] == "assistant":
            marked["content"] = _marked(message["content"], self._spelling_in_answers, mark)
        return marked


def _starts_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, so that overlapping ones are all found."""
    tails: dict[str, list[str]] = {}
    for token in sorted(tokens):
        if len(token) > 1:
            tails.setdefault(re.escape(token[0]), []).append(re.escape(token[1:]))
    return re.compile("|".join(f"{head}(?={'|'.join(rest)})" for head, rest in tails.items()) or "(?!)")


def _spells(value: Any, spelling: re.Pattern[str]) -> bool:
    if isinstance(value, str):
        return spelling.search(value) is not None
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return isinstance(value, list) and any(_spells(item, spelling) for item in value)


def _marked(value: Any, spelling: re.Pattern[str], mark: str) -> Any:
    if isinstance(value, str):
        return spelling.sub(rf"\g<0>{mark}", value)
    if isinstance(value, dict):
        return {_marked(key, spelling, mark): _marked(item, spelling, mark) for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item, spelling, mark) for item in value]
    return value
