import pytest
from tokenizers import Tokenizer

from tests.real_model import fetch_real_model
from tests.worker.grammar.walking import Walker


@pytest.fixture(scope="session")
def smol() -> Walker:
    return Walker(fetch_real_model())


@pytest.fixture(scope="session")
def marked(tmp_path_factory: pytest.TempPathFactory) -> Walker:
    """Has markers of both kinds: added tokens that are shown, and special ones that are hidden."""
    tokenizer = Tokenizer.from_file(str(fetch_real_model() / "tokenizer.json"))
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.add_special_tokens(["<think>", "</think>", "<|python_tag|>"])
    folder = tmp_path_factory.mktemp("marked")
    tokenizer.save(str(folder / "tokenizer.json"))
    return Walker(folder)
