"""What GGUF leaves unsaid about each tokenizer, above all how it cuts a text into words.

For a byte-level BPE tokenizer, a file gives only a name: `tokenizer.ggml.pre`. For one of the SentencePiece
kind it gives not even that, so those are told apart by the model's architecture.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TokenizerRules:
    splits: tuple[str, ...]  # regular expressions. Each cuts the pieces that the one before it left.
    normalizes: bool = False  # whether the text is put in Unicode's form NFC first
    ignores_merges: bool = False  # whether a word that is a token stays whole, whatever the merges would do
    adds_bos: bool = False  # where the file does not say
    # GGUF has room for one end-of-sequence token. These are the ones that the makers' own configs list.
    stop_tokens: tuple[str, ...] = ()
    # Whether the makers' tokenizer.json lists the added tokens at the end among its ordinary ones too.
    lists_last_tokens: bool = False
    adds_space: bool = False  # whether a space is put before a text, where the file does not say
    special_tokens: tuple[str, ...] = ()  # These are special to the makers, whatever type a file gives them.
    space_eating_tokens: str | None = None  # a pattern of the added tokens that take the spaces after them


_SPACES = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_SPACES}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_words(upper: str, lower: str, ending: str = "") -> str:
    """A capital starts a new word, as in camelCase."""
    return rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_LINES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n]*|{_LINES}"
_BAILING = rf"{_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]|{_SPACES}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_LINES}"
_TEKKEN = rf"{_cased_words(_UPPER, _LOWER)}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_LINES}"
_GPT4O = rf"{_cased_words(_UPPER, _LOWER, _CONTRACTION + '?')}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_LINES}"
_KIMI_WORDS = _cased_words(rf"[{_UPPER}&&\P{{Han}}]", rf"[{_LOWER}&&\P{{Han}}]", _CONTRACTION + "?")
_KIMI = rf"\p{{Han}}+|{_KIMI_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_LINES}"

_DEEPSEEK_IDEOGRAPHS = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
# DeepSeek lists the letters that have a case, but for a few scripts and the mathematical alphabets.
_DEEPSEEK_LETTERS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}\x{2D00}-\x{2D2F}"
    r"\x{A790}-\x{AB6F}\x{10570}-\x{105BF}\x{10D00}-\x{10DFF}\x{16E40}-\x{1DFFF}]]+"
)
_DEEPSEEK_PUNCTUATION = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",  # Chinese characters and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _LINES,
)

_QWEN_STOPS = ("<|endoftext|>", "<|im_end|>")
_LLAMA3_STOPS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
_FOR_LLAMA3 = TokenizerRules((_LLAMA3,), ignores_merges=True, adds_bos=True, stop_tokens=_LLAMA3_STOPS)
_FOR_BAILING = TokenizerRules((_BAILING,))
_FOR_TEKKEN = TokenizerRules((_TEKKEN,), ignores_merges=True, adds_bos=True)

PRE_TOKENIZERS = {
    "bailingmoe": _FOR_BAILING,
    "bailingmoe2": _FOR_BAILING,
    "dbrx": TokenizerRules((_LLAMA3,)),
    "deepseek-coder": TokenizerRules((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_IDEOGRAPHS, r"\p{N}")),
    "deepseek-llm": TokenizerRules(
        (r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_IDEOGRAPHS, r"\p{N}+")
    ),
    "deepseek-r1-qwen": TokenizerRules((_QWEN2,), normalizes=True),
    "deepseek-v3": TokenizerRules(_DEEPSEEK_V3),
    "glm4": TokenizerRules(
        (_LLAMA3,), ignores_merges=True, stop_tokens=("<|endoftext|>", "<|user|>", "<|observation|>")
    ),
    "gpt-2": TokenizerRules((_GPT2,), lists_last_tokens=True),
    # In gpt-oss, <|end|> ends one message, and the answer goes on with the next.
    "gpt-4o": TokenizerRules(
        (_GPT4O,), ignores_merges=True, stop_tokens=("<|endoftext|>", "<|return|>", "<|call|>")
    ),
    "kimi-k2": TokenizerRules((_KIMI,), ignores_merges=True, stop_tokens=("[EOS]", "<|im_end|>")),
    "lfm2": replace(_FOR_LLAMA3, stop_tokens=("<|im_end|>",)),
    "llama-bpe": _FOR_LLAMA3,
    "llama-v3": _FOR_LLAMA3,
    "llama3": _FOR_LLAMA3,
    "pixtral": _FOR_TEKKEN,
    "qwen2": TokenizerRules((_QWEN2,), normalizes=True, stop_tokens=_QWEN_STOPS),
    "qwen35": TokenizerRules((_QWEN35,), normalizes=True, stop_tokens=_QWEN_STOPS),
    "smaug-bpe": TokenizerRules((_LLAMA3,)),  # SmolLM3's files have this name too.
    "smollm": TokenizerRules((r"\p{N}", _GPT2)),
    "tekken": _FOR_TEKKEN,
}

# SentencePiece cuts no words. The stop tokens are Gemma's.
SENTENCEPIECE = TokenizerRules(
    (), adds_bos=True, stop_tokens=("<eos>", "<end_of_turn>"), lists_last_tokens=True, adds_space=True
)
# The SentencePiece tokenizers that differ from those rules, by architecture.
SENTENCEPIECE_VARIANTS = {
    # Google's own files leave out what llama.cpp's converter says of this tokenizer.
    "gemma3": replace(SENTENCEPIECE, adds_space=False, special_tokens=("<start_of_turn>", "<end_of_turn>")),
    "gemma4": replace(
        SENTENCEPIECE,
        adds_space=False,
        stop_tokens=("<eos>", "<turn|>", "<|tool_response>"),
        # The converter makes these visible, for llama.cpp's parser of tool calls.
        special_tokens=(
            *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
            *("<|tool_response>", "<tool_response|>", '<|"|>'),
        ),
    ),
    "phi3": replace(
        SENTENCEPIECE,
        stop_tokens=("<|assistant|>",),
        lists_last_tokens=False,
        space_eating_tokens=r"</s>|<\|(?!endoftext\|).+",
    ),
}
# Further stop tokens, by architecture. Phi borrows other makers' tokenizers, and ends a turn in its own way.
OWN_STOP_TOKENS = {"phi3": ("<|endoftext|>", "<|end|>", "<|im_end|>")}
