"""A long text is encoded in windows, to the very ids that the tokenizer gives for it whole."""

import random
from pydoc_data.topics import topics

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from shoal.common.errors import Code, RequestError
from shoal.tokenizer.text import windows
from shoal.tokenizer.text.windows import TokenLimit, WindowEncoder

PROSE = topics["execmodel"]
RUNS = ["a", " ", "1", "\n", "ab", "#", "魚", "🐟", "e\u0301", "<|im_end|>", "\u06611", " \n"]
# Digits go in threes from the start of their run, and white space depends on what follows it.
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.fixture(scope="module", params=["smol", "regex", "sentencepiece"])
def backend(request, real_model):
    if request.param == "smol":
        return Tokenizer.from_file(str(real_model / "tokenizer.json"))
    made = Tokenizer(models.BPE())
    if request.param == "regex":
        split = pre_tokenizers.Split(Regex(WORDS), "isolated")
        made.normalizer = normalizers.NFC()
        made.pre_tokenizer = pre_tokenizers.Sequence(
            [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
    else:  # The whole text is one word, with a space put before it.
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "<|im_end|>"], max_token_length=16)
    made.train_from_iterator([*PROSE.split("\n"), *(run * 64 for run in RUNS * 20)], trainer)
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return made


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    sizes = {"WINDOW": 4_096, "_LARGEST_WINDOW": 16_384, "_MARGIN": 128, "_ONE_PIECE_BYTES": 0}
    for name, value in sizes.items():
        monkeypatch.setattr(windows, name, value)


def mixture(seed):
    chance, parts = random.Random(seed), []
    for _ in range(40):
        start = chance.randrange(len(PROSE))
        parts += [PROSE[start : start + chance.choice([1, 50, 900])]]
        parts += [chance.choice(RUNS) * chance.randrange(chance.choice([5, 400]))]
    return "".join(parts)


def test_windows_join_to_the_encoding_of_the_whole(backend):
    encoder = WindowEncoder(backend)
    for text in [*map(mixture, range(8)), *("x" + run * (12_000 // len(run)) for run in RUNS)]:
        assert len(text) > 2 * windows.WINDOW
        ids = encoder.with_special_tokens(encoder.encode(text, TokenLimit()))
        assert list(ids) == backend.encode(text).ids, text[:30]


class Counting:
    """Stands before a tokenizer, and counts the characters that it is given."""

    def __init__(self, backend, after_each=lambda: None):
        self._backend, self._after_each, self.characters = backend, after_each, 0

    def encode_batch(self, texts, **options):
        self.characters += sum(map(len, texts))
        self._after_each()
        return self._backend.encode_batch(texts, **options)


def test_encoding_stops_once_it_is_past_the_limit(backend):
    counting = Counting(backend)
    with pytest.raises(RequestError, match="too long"):
        WindowEncoder(counting).encode(PROSE * 200, TokenLimit(100, "too long"))
    assert counting.characters < 4 * windows.WINDOW


def test_encoding_stops_once_its_caller_is_gone(backend):
    limit = TokenLimit()
    counting = Counting(backend, lambda: setattr(limit, "abandoned", True))
    with pytest.raises(RequestError) as stop:
        WindowEncoder(counting).encode(PROSE * 200, limit)
    assert (stop.value.code, counting.characters < 4 * windows.WINDOW) == (Code.CANCELLED, True)
