"""A model folder that cannot be used is refused in one clear line, by every service alike."""

import json
import os
import shutil
from functools import partial

import pytest

from scripts.train_tiny_diffusion import FOLDER as TINY_DIFFUSION
from shoal.checkpoint import hub
from shoal.checkpoint.model_card import read_card
from shoal.checkpoint.model_config import read_spec
from shoal.common.errors import SetupError
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.worker.grammar.sandbox.vocabulary import GrammarVocabulary
from tests.worker.models.driving import open_runner


@pytest.mark.parametrize("name", ["", "/no/such/folder", "./missing", "a/b/c", __file__])
def test_a_path_that_is_no_folder_is_not_looked_up_on_the_hub(name):
    with pytest.raises(SetupError, match="is not a folder"):
        hub.fetch(name, weights=True)


def test_a_cached_model_needs_no_hub(caplog):
    folder = hub.fetch("openai-community/gpt2", weights=False)
    caplog.set_level("INFO", "shoal")
    caplog.clear()
    assert hub.fetch("openai-community/gpt2", weights=False) == folder
    assert "fetching" not in caplog.text


def test_a_card_gathers_every_stop_token(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "copy")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 0]}))
    assert read_card(folder).eos_ids == (0, 2, 7)


@pytest.fixture
def small_model(tmp_path):
    """With an index of its weights and a chat template, so that it has a file of each kind."""
    folder = shutil.copytree(TINY_DIFFUSION, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"all": "shard.safetensors"}}')
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


def read_as_a_tokenizer(folder):
    vocabulary = Vocabulary(folder)
    return vocabulary.card, vocabulary.pieces, vocabulary.special, vocabulary.tokenizer.chat_template


def read_as_a_worker(folder):
    card, runner = read_card(folder), open_runner(folder, "reference")
    return card, runner.fingerprint, GrammarVocabulary(folder, card.vocab_size, card.eos_ids).tokens


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_service_reads_json_files_as_editors_save_them(small_model, encoding):
    expected = read_as_a_tokenizer(small_model), read_as_a_worker(small_model)
    for file in small_model.glob("*.json"):
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert (read_as_a_tokenizer(small_model), read_as_a_worker(small_model)) == expected


@pytest.mark.parametrize("read", [read_as_a_tokenizer, read_as_a_worker, read_spec])
@pytest.mark.parametrize("contents", ["{", "[" * 100_000], ids=["cut off", "too deep"])
def test_every_service_refuses_a_damaged_config_alike(small_model, read, contents):
    (small_model / "config.json").write_text(contents)
    with pytest.raises(SetupError, match=r"cannot read .*config\.json: it is not valid JSON"):
        read(small_model)


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (read_spec, "config.json"),
        (read_as_a_worker, "generation_config.json"),
        (read_as_a_worker, "tokenizer.json"),
        (read_as_a_worker, "model.safetensors.index.json"),
        (read_as_a_worker, "shard.safetensors"),
        (read_as_a_tokenizer, "chat_template.jinja"),
    ],
)
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, partial(os.symlink, os.devnull)])
def test_a_file_that_is_not_regular_is_refused_and_not_waited_for(small_model, read, name, make):
    (small_model / name).unlink()
    make(small_model / name)
    with pytest.raises(SetupError, match=f"{name}: it is not a regular file"):
        read(small_model)


def test_a_json_file_of_gigabytes_is_not_read(small_model):
    os.truncate(small_model / "config.json", 1 << 32)
    with pytest.raises(SetupError, match="it has 4,294,967,296 bytes, and the limit is 500,000,000"):
        read_spec(small_model)
