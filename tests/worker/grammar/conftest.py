import pytest
from tokenizers import Tokenizer

from tests.worker.grammar.walking import Walker, smol_folder


@pytest.fixture(scope="session")
def smol() -> Walker:
    return Walker(smol_folder())


@pytest.fixture(scope="session")
def marked(tmp_path_factory: pytest.TempPathFactory) -> Walker:
    """Has markers of both kinds: added tokens that are shown, and special ones that are hidden."""
    tokenizer = Tokenizer.from_file(str(smol_folder() / "tokenizer.json"))
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.add_special_tokens(["<think>", "</think>", "<|python_tag|>"])
    folder = tmp_path_factory.mktemp("marked")
    tokenizer.save(str(folder / "tokenizer.json"))
    return Walker(folder)
