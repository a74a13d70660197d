"""A prompt that is cut at many sentinels is encoded in few calls, with the ids of one call for each piece."""

import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from shoal.common.errors import RequestError
from shoal.tokenizer.chat.prompt.control_tokens import ControlTokens
from shoal.tokenizer.text.windows import WINDOW, TokenLimit, WindowEncoder


@pytest.fixture
def backend(real_model):
    return Tokenizer.from_file(str(real_model / "tokenizer.json"))


@pytest.fixture
def counted(backend):
    """The encoder, and the size of each batch that it gives the tokenizer."""
    batches = []

    def encode_batch_fast(texts, **options):
        batches.append(len(texts))
        return backend.encode_batch_fast(texts, **options)

    counting = SimpleNamespace(encode_batch_fast=encode_batch_fast)
    return ControlTokens(["<|im_end|>"], WindowEncoder(counting)), batches


def test_many_pieces_take_few_calls_and_keep_their_ids(backend, counted):
    control, batches = counted
    choose = random.Random(0).choice
    pieces = [choose(["", "\n", "\n\n", " ", "|im_end|>"]) + choose(["", str(n)]) for n in range(5_000)]
    pieces[100] = "fish " * (WINDOW // 4)
    wanted = [backend.encode(piece, add_special_tokens=False).ids for piece in pieces]
    ids = control.encode("SENTINEL".join(pieces), "SENTINEL", TokenLimit())
    assert list(ids) == [token for piece in wanted for token in piece]
    assert len(batches) < 50


def test_the_limit_is_checked_between_batches(counted):
    control, batches = counted
    with pytest.raises(RequestError, match="too long"):
        control.encode("SENTINEL".join(map(str, range(100_000))), "SENTINEL", TokenLimit(1_000, "too long"))
    assert sum(batches) < 1_000
