"""Lays out an input's tokens as sentence-transformers does: special tokens, token types and truncation.

Texts are encoded without special tokens and laid out here, so that a query is encoded once for all its
documents, and an overlong input's length is known before anything is cut.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from shoal.checkpoint.model_card import PoolingCard
from shoal.common.errors import SetupError
from shoal.tokenizer.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class InputTokens(NamedTuple):
    ids: list[int]
    second_text_tokens: int  # how many of the last ids have token type 1


class InputLayout:
    """An embedder's input is one text. A reranker's is a pair, whose first text is the query."""

    def __init__(self, vocabulary: Vocabulary, card: PoolingCard) -> None:
        self.card = card
        backend, tokenizer = vocabulary.backend, vocabulary.tokenizer
        if card.lower_case:
            _lower_case_first(backend)
        self.keeps_end = tokenizer.truncation_side == "left"
        # A sample shows which special tokens the tokenizer puts before, between and after the texts.
        sample = backend.encode("a", "b" if card.is_reranker else None)
        text_places = [at for at, special in enumerate(sample.special_tokens_mask) if not special]
        first_length = len(backend.encode("a", add_special_tokens=False))
        if len(text_places) < 1 + card.is_reranker:
            raise SetupError(f"the tokenizer of {tokenizer.name_or_path} makes no tokens of a plain letter")
        last_start = text_places[first_length] if card.is_reranker else text_places[0]
        self._before, self._after = sample.ids[: text_places[0]], sample.ids[text_places[-1] + 1 :]
        self._between = sample.ids[text_places[first_length - 1] + 1 : last_start]
        self.special_tokens = len(sample) - len(text_places)
        # transformers gives a model its token types only if the tokenizer lists them.
        typed = card.is_reranker and "token_type_ids" in tokenizer.model_input_names and sample.type_ids[-1]
        self._typed_special_tokens = (
            sum(sample.type_ids) - (text_places[-1] + 1 - last_start) if typed else None
        )
        self.unpooled_tokens = {  # by prompt
            prompt: 0 if card.pools_prompt else _prompt_length(vocabulary, prompt)
            for prompt in ("", *card.prompts.values())
        }

    def single(self, text: Sequence[int], limit: int) -> InputTokens:
        return InputTokens([*self._before, *self._cut(text, limit - self.special_tokens), *self._after], 0)

    def pair(self, first: Sequence[int], second: Sequence[int], limit: int) -> InputTokens:
        """The longer text is cut first. If both must be cut to half, the longer gets the odd token."""
        room = limit - self.special_tokens
        if len(first) + len(second) > room:
            shorter = min(len(first), len(second), room // 2)
            first_length = shorter if len(first) <= len(second) else room - shorter
            first, second = self._cut(first, first_length), self._cut(second, room - first_length)
        typed = 0 if self._typed_special_tokens is None else self._typed_special_tokens + len(second)
        return InputTokens([*self._before, *first, *self._between, *second, *self._after], typed)

    def _cut(self, ids: Sequence[int], most: int) -> Sequence[int]:
        if len(ids) <= most:
            return ids
        return ids[len(ids) - most :] if self.keeps_end else ids[: max(most, 0)]


def _prompt_length(vocabulary: Vocabulary, prompt: str) -> int:
    """Counts the special tokens before the prompt, but not the one that would end it."""
    ids = vocabulary.backend.encode(prompt).ids if prompt else []
    return len(ids) - (ids[-1] in vocabulary.tokenizer.all_special_ids) if ids else 0


def _lower_case_first(backend: "Tokenizer") -> None:
    """Not `str.lower`, which would change special tokens and treat Greek's final sigma differently."""
    from tokenizers import normalizers

    steps = [backend.normalizer] if backend.normalizer else []
    if isinstance(backend.normalizer, normalizers.Sequence):
        steps = [*cast(Iterable[normalizers.Normalizer], backend.normalizer)]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
