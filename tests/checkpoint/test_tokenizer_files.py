import json
import shutil

from scripts.train_tiny_diffusion import FOLDER
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.worker.grammar.vocabulary import GrammarVocabulary


def write_older_files(folder):
    """With a tokenizer_config.json that names code of its own, which must not be needed."""
    whole = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(whole["model"]["vocab"]))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {token.pop("id"): token for token in whole["added_tokens"]}
    config["tokenizer_class"] = "Qwen2Tokenizer"
    config["auto_map"] = {"AutoTokenizer": ["tokenization_qwen2.Qwen2Tokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_vocab_json_and_merges_txt_read_like_tokenizer_json(tmp_path):
    write_older_files(folder := shutil.copytree(FOLDER, tmp_path / "model"))
    older, newer = Vocabulary(folder), Vocabulary(FOLDER)
    assert (older.card, older.pieces, older.special) == (newer.card, newer.pieces, newer.special)
    assert older.backend.encode("sort 12=").ids == newer.backend.encode("sort 12=").ids
    assert GrammarVocabulary(folder, 261, [259]).tokens == GrammarVocabulary(FOLDER, 261, [259]).tokens
