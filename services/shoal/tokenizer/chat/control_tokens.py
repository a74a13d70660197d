"""Keeps a caller's text as text when it spells a control token.

A mark goes inside each such spelling before the template runs. The prompt is then encoded in
pieces, cut at the marks, so that the tokenizer never sees the spelling whole. Unlike transformers'
`sanitize_control_tokens`, this reaches the keys of objects, and drops no character.
"""

import re
import secrets
from array import array
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from shoal.common.errors import invalid
from shoal.tokenizer.chat.conversation import Conversation, Json
from shoal.tokenizer.chat.dialects import END_THINK, THINK
from shoal.tokenizer.text.windows import WINDOW, TokenLimit, WindowEncoder

MAX_SPELLINGS = 100_000
_BATCH_PIECES = 256

# The tokens with which model families write calls and reasoning inside a turn. None of them opens or ends
# a turn, as Mistral's [TOOL_RESULTS] and Granite's <|tool|> do.
_MARKUP = re.compile(
    r"tool.call|tool.sep|python_tag|think|arg_key|arg_value|^\[ARGS]$|^</?(tools|tool_response)>$",
    re.IGNORECASE,
)


def is_markup(token: str) -> bool:
    return bool(_MARKUP.search(token))


class ControlTokens:
    def __init__(self, tokens: Collection[str], encoder: WindowEncoder) -> None:
        self._encode, self._encode_batch = encoder.encode, encoder.encode_batch
        self._spelling = _starts_of(tokens)
        # Markup stays a token where the model wrote it, and where the operator shows the model an example.
        not_markup = {token for token in tokens if not is_markup(token)}
        self._spelling_in_trusted = _starts_of(not_markup)
        # Reasoning is already between these two markers, and must not end early.
        self._spelling_in_reasoning = _starts_of(not_markup | ({THINK, END_THINK} & set(tokens)))

    def mark(self, conversation: Conversation) -> tuple[Conversation, str]:
        """Returns the conversation with marks in it, and the mark: "" if none was needed."""
        parts = [conversation.messages, conversation.tools, conversation.variables]
        count = sum(1 for _ in islice(_spellings(parts, self._spelling), MAX_SPELLINGS + 1))
        if not count:
            return conversation, ""
        if count > MAX_SPELLINGS:
            raise invalid(
                f"chat.messages spell control tokens more often than the limit of {MAX_SPELLINGS:,}"
            )
        # No caller can guess it, and no template's escaping changes it.
        mark = secrets.token_hex(12)
        marked = replace(
            conversation,
            messages=[self._marked_message(message, mark) for message in conversation.messages],
            tools=_marked(conversation.tools, self._spelling, mark),
            variables=_marked(conversation.variables, self._spelling, mark),
        )
        return marked, mark

    def encode(self, prompt: str, mark: str, limit: TokenLimit) -> "array[int]":
        first, *rest = prompt.split(mark)
        # SentencePiece puts a space before each text. A newline takes that space, and is then removed.
        ids, newline = self._encode(first, limit), self._encode("\n", limit)
        for batch in _batches(rest):
            texts = list(set(batch))
            led = self._encode_batch(["\n" + text for text in texts], limit, len(ids))
            pieces = {
                text: piece[len(newline) :]
                for text, piece in zip(texts, led, strict=True)
                if piece[: len(newline)] == newline
            }
            merged = [text for text in texts if text not in pieces]  # Their start joined the newline.
            pieces.update(zip(merged, self._encode_batch(merged, limit, len(ids)), strict=True))
            for text in batch:
                ids += pieces[text]
            limit.check(len(ids))
        return ids

    def _marked_message(self, message: Json, mark: str) -> Json:
        marked: Json = _marked(message, self._spelling, mark)
        if message["role"] in ("system", "developer", "assistant"):
            marked["content"] = _marked(message["content"], self._spelling_in_trusted, mark)
        if "reasoning_content" in message:
            reasoning = message["reasoning_content"]
            marked["reasoning_content"] = _marked(reasoning, self._spelling_in_reasoning, mark)
        return marked


def _batches(texts: list[str]) -> Iterator[list[str]]:
    """Each call to the tokenizer gives up the GIL and waits for it, so short texts go together."""
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and (size + len(text) > WINDOW or len(batch) == _BATCH_PIECES):
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    if batch:
        yield batch


def _starts_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, so that overlapping ones are all found."""
    heads = _by_first_character([token for token in tokens if len(token) > 1])
    return re.compile("|".join(f"{head}(?={_any_of(tails)})" for head, tails in heads.items()) or "(?!)")


def _any_of(texts: list[str]) -> str:
    """A pattern shaped like a trie: `re` holds the GIL, and would try hundreds of spellings in turn."""
    if "" in texts:
        return ""
    if len(texts) == 1:
        return re.escape(texts[0])
    return f"(?:{'|'.join(head + _any_of(tails) for head, tails in _by_first_character(texts).items())})"


def _by_first_character(texts: list[str]) -> dict[str, list[str]]:
    groups = groupby(sorted(texts), key=lambda text: re.escape(text[0]))
    return {head: [text[1:] for text in group] for head, group in groups}


def _spellings(value: Any, spelling: re.Pattern[str]) -> Iterator[re.Match[str]]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield from spelling.finditer(value)
        elif isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif isinstance(value, list):
            waiting += value


def _marked(value: Any, spelling: re.Pattern[str], mark: str) -> Any:
    if isinstance(value, str):
        return spelling.sub(rf"\g<0>{mark}", value)
    if isinstance(value, dict):
        return {_marked(key, spelling, mark): _marked(item, spelling, mark) for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item, spelling, mark) for item in value]
    return value
