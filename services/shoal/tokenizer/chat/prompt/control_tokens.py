"""Keeps a caller's text as text when it spells a control token, such as "<|im_end|>".

A random sentinel goes inside each such spelling before the template runs. The prompt is then cut at the
sentinels and encoded in pieces, so that the tokenizer never sees the spelling whole. Unlike transformers'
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
from shoal.tokenizer.chat.conversation import CheckedConversation, Json
from shoal.tokenizer.text.windows import WINDOW, TokenLimit, WindowEncoder

MAX_SPELLINGS = 100_000
_BATCH_PIECES = 256

# The tokens with which model families mark calls and reasoning inside a reply. This leaves out the tokens
# that open or end a turn, such as Mistral's [TOOL_RESULTS] and Granite's <|tool|>.
_REPLY_MARKER = re.compile(
    r"tool.call|tool.sep|python_tag|think|arg_key|arg_value|^\[ARGS]$|^</?(tools|tool_response)>$"
    r'|^<\|"\|>$|^<\|channel>$|^<channel\|>$',
    re.IGNORECASE,
)


def is_reply_marker(token: str) -> bool:
    return bool(_REPLY_MARKER.search(token))


class ControlTokens:
    def __init__(
        self, tokens: Collection[str], encoder: WindowEncoder, reasoning_markers: Collection[str] = ()
    ) -> None:
        self._encode, self._encode_batch = encoder.encode, encoder.encode_batch
        self._spelling = _starts_of(tokens)
        # A reply's marker stays a token where the model wrote it, or where a system message shows one.
        others = {token for token in tokens if not is_reply_marker(token)}
        self._spelling_in_trusted = _starts_of(others)
        # The template wraps reasoning in its markers, so one inside it would end it early.
        self._spelling_in_reasoning = _starts_of(others | (set(reasoning_markers) & set(tokens)))

    def insert_sentinels(self, conversation: CheckedConversation) -> tuple[CheckedConversation, str]:
        """Returns the new conversation and the sentinel, which is "" if none was needed."""
        parts = [conversation.messages, conversation.tools, conversation.variables]
        count = sum(1 for _ in islice(_spellings(parts, self._spelling), MAX_SPELLINGS + 1))
        if not count:
            return conversation, ""
        if count > MAX_SPELLINGS:
            raise invalid(
                f"chat.messages spell control tokens more often than the limit of {MAX_SPELLINGS:,}"
            )
        # No caller can guess random hex digits, and no template's escaping changes them.
        sentinel = secrets.token_hex(12)
        escaped = replace(
            conversation,
            messages=[self._escaped_message(message, sentinel) for message in conversation.messages],
            tools=_escaped(conversation.tools, self._spelling, sentinel),
            variables=_escaped(conversation.variables, self._spelling, sentinel),
        )
        return escaped, sentinel

    def encode(self, prompt: str, sentinel: str, limit: TokenLimit) -> "array[int]":
        first, *rest = prompt.split(sentinel)
        # SentencePiece puts a space before each text. A newline takes that space, and is then removed.
        ids, newline = self._encode(first, limit), self._encode("\n", limit)
        for batch in _batches(rest):
            texts = list(set(batch))
            after_newline = self._encode_batch(["\n" + text for text in texts], limit, len(ids))
            pieces = {
                text: piece[len(newline) :]
                for text, piece in zip(texts, after_newline, strict=True)
                if piece[: len(newline)] == newline
            }
            merged = [text for text in texts if text not in pieces]  # The newline merged with their start.
            pieces.update(zip(merged, self._encode_batch(merged, limit, len(ids)), strict=True))
            for text in batch:
                ids += pieces[text]
            limit.check(len(ids))
        return ids

    def _escaped_message(self, message: Json, sentinel: str) -> Json:
        escaped: Json = _escaped(message, self._spelling, sentinel)
        if message["role"] in ("system", "developer", "assistant"):
            escaped["content"] = _escaped(message["content"], self._spelling_in_trusted, sentinel)
        if "reasoning_content" in message:
            reasoning = message["reasoning_content"]
            escaped["reasoning_content"] = _escaped(reasoning, self._spelling_in_reasoning, sentinel)
        return escaped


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


def _escaped(value: Any, spelling: re.Pattern[str], sentinel: str) -> Any:
    if isinstance(value, str):
        return spelling.sub(rf"\g<0>{sentinel}", value)
    if isinstance(value, dict):
        return {
            _escaped(key, spelling, sentinel): _escaped(item, spelling, sentinel)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_escaped(item, spelling, sentinel) for item in value]
    return value
