"""Configs that tie the embedding and the head, over files that hold one of the two or both."""

import pytest
import torch
from safetensors.torch import load_file

from shoal.common.errors import SetupError
from tests.checkpoint.test_weights import open_checkpoint
from tests.checkpoints import make_checkpoint, rewrite, spoil
from tests.worker.models.driving import BACKENDS, greedy, open_runner
from tests.worker.models.test_decoder import assert_logits_match_transformers

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PROMPT = [5, 17, 200]


def last_row_doubled(table):
    return torch.cat([table[:-1], 2 * table[-1:]])


# What each case changes in a tied checkpoint, given its embedding.
TIED = {
    "only the embedding": lambda table: {},
    "only the head": lambda table: {EMBEDDING: None, HEAD: table},
    "an equal head": lambda table: {HEAD: table},
    "an equal head of another type": lambda table: {HEAD: table.float()},
}
SEPARATE = {
    "another head": lambda table: {HEAD: table.flip(0)},
    "a head that differs in its last row": lambda table: {HEAD: last_row_doubled(table)},
}


def write(folder, change):
    make_checkpoint(folder, dtype=torch.bfloat16, tie_word_embeddings=True, vocab_size=5000)
    file = folder / "model.safetensors"
    rewrite(file, change(load_file(file)[EMBEDDING]))
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write(tmp_path_factory.mktemp("plain"), TIED["only the embedding"])


@pytest.mark.parametrize("case", TIED | SEPARATE)
def test_logits_match_transformers(tmp_path, case):
    assert_logits_match_transformers(write(tmp_path, (TIED | SEPARATE)[case]))


@pytest.mark.parametrize("case", TIED)
def test_one_table_is_held_once_and_keeps_its_fingerprint(tmp_path, plain, case):
    found, expected = open_checkpoint(write(tmp_path, TIED[case])), open_checkpoint(plain)
    assert found.spec.tied_embeddings
    assert (found.size, found.fingerprint()) == (expected.size, expected.fingerprint())


def test_separate_heads_are_told_apart_and_end_in_the_fingerprint_that_overlooked_them(tmp_path, plain):
    first, second = (
        open_checkpoint(write(tmp_path / case, SEPARATE[case])).fingerprint() for case in SEPARATE
    )
    overlooked = open_checkpoint(plain).fingerprint()
    assert first[32:] == second[32:] == overlooked
    assert len({first[:32], second[:32], overlooked}) == 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_update_may_bring_a_separate_head_and_take_it_away(tmp_path, plain, backend):
    separate = write(tmp_path, SEPARATE["another head"])
    runner, fresh = open_runner(plain, backend), open_runner(separate, backend)
    tied, before = runner.fingerprint, greedy(runner, PROMPT, 8)
    with pytest.raises(SetupError, match="has changed"):
        runner.load(plain, fresh.fingerprint)
    for saved in (runner.check(separate), tied):  # Release 0.1.0 saved the second for this folder too.
        runner.load(separate, saved)
        assert runner.fingerprint == fresh.fingerprint
        assert greedy(runner, PROMPT, 8) == greedy(fresh, PROMPT, 8) != before
        runner.load(plain, tied)
        assert (runner.fingerprint, greedy(runner, PROMPT, 8)) == (tied, before)


def test_a_separate_head_is_checked_like_any_tensor(tmp_path):
    with pytest.raises(SetupError, match=rf"{HEAD} has the shape \[4999, 64\]"):
        open_checkpoint(write(tmp_path, lambda table: {HEAD: table[1:]}))
    with pytest.raises(SetupError, match=f"{HEAD} holds a NaN"):
        open_checkpoint(spoil(write(tmp_path, TIED["an equal head"]), HEAD)).fingerprint()
