"""How each byte-level BPE tokenizer cuts a text into words. GGUF gives only a name: `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    splits: tuple[str, ...]  # regular expressions. Each cuts the pieces that the one before it left.
    normalizes: bool = False  # whether the text is put in Unicode's form NFC first
    ignores_merges: bool = False  # whether a word that is a token stays whole, whatever the merges would do
    adds_bos: bool = False  # where the file does not say
    # GGUF has room for one end-of-sequence token. These are the ones that the makers' own configs list.
    stop_tokens: tuple[str, ...] = ()
    # Whether the makers' tokenizer.json lists the added tokens at the end among its ordinary ones too.
    lists_last_tokens: bool = False


_SPACES = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_SPACES}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_LINES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n]*|{_LINES}"
_BAILING = rf"{_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_LINES}"

_DEEPSEEK_IDEOGRAPHS = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
# DeepSeek lists the letters that have a case, but for a few scripts and the mathematical alphabets.
_DEEPSEEK_LETTERS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}\x{2D00}-\x{2D2F}"
    r"\x{A790}-\x{AB6F}\x{10570}-\x{105BF}\x{10D00}-\x{10DFF}\x{16E40}-\x{1DFFF}]]+"
)
_DEEPSEEK_PUNCTUATION = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+"

_LLAMA3_STOPS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
_FOR_LLAMA3 = PreTokenizer((_LLAMA3,), ignores_merges=True, adds_bos=True, stop_tokens=_LLAMA3_STOPS)
_FOR_BAILING = PreTokenizer((_BAILING,))

PRE_TOKENIZERS = {
    "bailingmoe": _FOR_BAILING,
    "bailingmoe2": _FOR_BAILING,
    "dbrx": PreTokenizer((_LLAMA3,)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_IDEOGRAPHS, r"\p{N}")),
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_IDEOGRAPHS, r"\p{N}+")
    ),
    "deepseek-r1-qwen": PreTokenizer((_QWEN2,), normalizes=True),
    "gpt-2": PreTokenizer((_GPT2,), lists_last_tokens=True),
    "llama-bpe": _FOR_LLAMA3,
    "llama-v3": _FOR_LLAMA3,
    "llama3": _FOR_LLAMA3,
    "qwen2": PreTokenizer((_QWEN2,), normalizes=True, stop_tokens=("<|endoftext|>", "<|im_end|>")),
    "smaug-bpe": PreTokenizer((_LLAMA3,)),  # SmolLM3's files have this name too.
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
    "tekken": PreTokenizer((_TEKKEN,), ignores_merges=True, adds_bos=True),
}
# SentencePiece cuts no words. The stop tokens are Gemma's.
SENTENCEPIECE = PreTokenizer(
    (), adds_bos=True, stop_tokens=("<eos>", "<end_of_turn>"), lists_last_tokens=True
)
