"""Writes the tokenizer.json that a GGUF file's vocabulary stands for.

transformers' `convert_gguf_tokenizer` (5.27) will not do. It cuts words as GPT-2 does for any pre-tokenizer
that it does not know, SmolLM's and DeepSeek's among them, and so gives wrong ids without an error. And the
process that runs grammars would have to import transformers, which takes seconds.
"""

import re

import numpy as np

from shoal.checkpoint.files import Json
from shoal.checkpoint.gguf.vocabulary import PREFIX, SPACE, GgufVocabulary, TokenType

# In characters. SentencePiece trains no longer token, and the search for a token's merges is quadratic.
_LONGEST_PIECE = 512
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def describe_tokenizer(vocabulary: GgufVocabulary) -> Json:
    parts = _sentencepiece(vocabulary) if vocabulary.is_sentencepiece else _byte_level(vocabulary)
    # An added token with spaces matches only if it is normalized, as a text is. Where the normalizer also
    # prepends a space, the token would get that space too, and so would no longer match.
    matches_spaces = vocabulary.is_sentencepiece and not vocabulary.adds_space
    eats_spaces = vocabulary.rules.space_eating_tokens
    added = [
        {
            "id": number,
            "content": token,
            "special": vocabulary.is_special(number),
            "normalized": matches_spaces and SPACE in token,
            "rstrip": bool(eats_spaces and re.fullmatch(eats_spaces, token)),
            **dict.fromkeys(("single_word", "lstrip"), False),
        }
        for token, number in vocabulary.added.items()
    ]
    return {"version": "1.0", "added_tokens": added, "post_processor": _bos_and_eos(vocabulary), **parts}


def _byte_level(vocabulary: GgufVocabulary) -> Json:
    rules, ids, merges = vocabulary.rules, vocabulary.ids, _listed_merges(vocabulary)
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rules.splits
    ]
    return {
        "normalizer": {"type": "NFC"} if vocabulary.flag("normalizer.nfc", rules.normalizes) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": rules.ignores_merges},
        "decoder": _BYTE_LEVEL,
    }


def _sentencepiece(vocabulary: GgufVocabulary) -> Json:
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decoders: list[Json] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if vocabulary.adds_space:  # As in llama.cpp, text after a special token gets one too.
        normalizers.append({"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = vocabulary.token_id("unknown")
    model = {
        "type": "BPE",
        "vocab": vocabulary.ids,
        "merges": _merges_from_scores(vocabulary) if vocabulary.has_scores else _listed_merges(vocabulary),
        "unk_token": None if unknown is None else vocabulary.spelling(unknown),
        "fuse_unk": True,
        "byte_fallback": True,
    }
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": model,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _listed_merges(vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    ids, merges = vocabulary.ids, []
    for merge in vocabulary.merges():
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise ValueError(f"{PREFIX}merges has {merge[:100]!r}, whose tokens are not in the vocabulary")
        merges.append((left, right))
    return merges


def _merges_from_scores(vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score, however it is cut.

    Among equals it takes the leftmost, so a run of spaces grows from its left. Putting the merge with the
    longer left side first does the same.
    """
    ids, scores = vocabulary.ids, vocabulary.per_token("scores", 0)
    normal = np.flatnonzero(vocabulary.types == TokenType.NORMAL)
    if len(np.unique(scores[normal])) <= 1:  # A file that was made from tokenizer.json has no real scores.
        scores = -np.arange(len(scores))
    ranked = []
    for number, score in zip(normal.tolist(), scores[normal].tolist(), strict=True):
        if len(token := vocabulary.tokens[number]) > _LONGEST_PIECE:
            raise ValueError(f"token {number} of {PREFIX}tokens has over {_LONGEST_PIECE} characters")
        for cut in range(1, len(token)):
            if token[:cut] in ids and token[cut:] in ids:
                ranked.append((-score, -cut, token[:cut], token[cut:]))
    return [(left, right) for _, _, left, right in sorted(ranked)]


def _bos_and_eos(vocabulary: GgufVocabulary) -> Json:
    """What is put around a text that is not a chat."""
    special: Json = {}

    def around(role: str, usually: bool) -> list[Json]:
        if not vocabulary.flag(f"add_{role}_token", usually):
            return []
        if (number := vocabulary.token_id(role)) is None:
            raise ValueError(f"{PREFIX}{role}_token_id is missing, and that token is added to every text")
        token = vocabulary.spelling(number)
        special[token] = {"id": token, "ids": [number], "tokens": [token]}
        return [{"SpecialToken": {"id": token, "type_id": 0}}]

    text, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    single = [*around("bos", vocabulary.rules.adds_bos), text, *around("eos", False)]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, second],
        "special_tokens": special,
    }
