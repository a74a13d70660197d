import base64
import json
import shutil

import pytest

from scripts.train_tiny_diffusion import FOLDER
from shoal.checkpoint.tokenizer.loading import load_tokenizer, read_chat_template
from shoal.common.errors import SetupError
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.worker.control.start_up_files import read_start_up_files
from shoal.worker.grammar.sandbox.vocabulary import GrammarVocabulary
from tests.checkpoints import make_checkpoint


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


def write_kimis_files(folder, code="tokenization_kimi.TikTokenTokenizer"):
    """The code that the configs name would raise if it ran."""
    merged = [b"ab", b"abc", b"bC", b"12", b"123", b"34", "鱼".encode()[:2], "鱼".encode(), b"a\xe9"]
    tokens = [bytes([byte]) for byte in range(256)] + merged
    make_checkpoint(folder, "kimi_k2", vocab_size=len(tokens) + 256, auto_map={"AutoConfig": "remote.Config"})
    lines = (f"{base64.b64encode(token).decode()} {number}\n" for number, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {265: {"content": "[EOS]", "special": True}, 270: {"content": "<|call|>", "special": False}}
    config = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": [code, None]}}
    config |= {"added_tokens_decoder": added, "eos_token": "[EOS]", "chat_template": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for module in ("remote", code.partition(".")[0]):
        (folder / f"{module}.py").write_text("raise SystemExit('the code ran')")
    return folder


def test_kimis_tokenizer_loads_without_its_code(tmp_path):
    vocabulary = Vocabulary(write_kimis_files(tmp_path))
    # Words end before a capital, before a Chinese character and after three digits.
    ids = vocabulary.backend.encode("abcbC1234a鱼<|call|>[EOS]<|reserved_token_520|>").ids
    assert ids == [257, *b"bC", 260, *b"4a", 263, 270, 265, 520]
    assert vocabulary.pieces[263] == "鱼".encode()
    assert (vocabulary.card.eos_ids, 270 in vocabulary.special_ids) == ((265,), False)
    assert vocabulary.tokenizer.chat_template == "[EOS]"


def test_another_makers_tiktoken_file_and_a_damaged_one_are_refused(tmp_path):
    with pytest.raises(SetupError, match="own code, which Shoal does not run"):
        Vocabulary(write_kimis_files(tmp_path, "tokenization_other.TikTokenTokenizer"))
    for damage in ("", "not base64!", "YQ== 1"):
        (write_kimis_files(tmp_path) / "tiktoken.model").write_text(damage)
        with pytest.raises(SetupError, match="cannot load the tokenizer"):
            Vocabulary(tmp_path)


def write_tekken(folder, **changes):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    pieces = [*(bytes([byte]) for byte in range(256)), b"12"]
    tekken = {
        "config": {"pattern": r"\d+|\D", "default_vocab_size": 261, "default_num_special_tokens": 4},
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(each).decode()} for n, each in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": n, "token_str": s} for n, s in enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        ],
    }
    (folder / "tekken.json").write_text(json.dumps({k: v for k, v in (tekken | changes).items() if v}))
    return folder


def test_tekken_json_is_converted_alike_for_the_tokenizer_and_the_grammars(tmp_path):
    folder = write_tekken(shutil.copytree(FOLDER, tmp_path / "model"))
    vocabulary = Vocabulary(folder)
    assert vocabulary.backend.encode("[INST]a12").ids == [1, 3, 4 + ord("a"), 260]
    grammars = GrammarVocabulary(folder, 261, [2])
    assert [token.removeprefix(b"\xff") for token in grammars.tokens[:4]] == vocabulary.pieces[:4]
    assert (grammars.tokens[4:], grammars.special_ids["[INST]"]) == (vocabulary.pieces[4:], 3)


@pytest.mark.parametrize(("key", "message"), [("special_tokens", "early version"), ("vocab", "lacks")])
def test_a_tekken_json_that_cannot_be_converted_is_refused_by_name(tmp_path, key, message):
    with pytest.raises(SetupError, match=f"tekken.json.*{message}"):
        load_tokenizer(write_tekken(shutil.copytree(FOLDER, tmp_path / "model"), **{key: None}))


def test_templates_are_found_in_the_subfolder_or_else_in_the_processors_file(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": None}))
    (folder / "chat_template.json").write_text('{"chat_template": "older"}')
    assert load_tokenizer(folder).chat_template == "older"
    assert read_start_up_files(folder)["the chat template"] == {"default": "older"}
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert load_tokenizer(folder).chat_template == {"default": "plain", "tool_use": "tools"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b" ", "is empty"),
        (b"\xff", "not UTF-8"),
        (b"a\n{% if %}", "line 2"),
        (b'{\n  "chat_template": "{{ messages }}"\n}', "is JSON"),
        (b"{{ prompt }}", "never uses the variable `messages`"),
    ],
)
def test_a_bad_chat_template_file_is_refused_by_name(tmp_path, content, message):
    if content:
        (tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(SetupError, match=f"--chat-template .*chat.jinja: .*{message}"):
        read_chat_template(str(tmp_path / "chat.jinja"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_template_file_may_be_saved_on_windows(tmp_path, encoding):
    (path := tmp_path / "chat.jinja").write_text("é\n{{ messages[0].content }}\n", encoding, newline="\r\n")
    template, messages = read_chat_template(str(path)), [{"role": "user", "content": "Hi"}]
    prompt = load_tokenizer(FOLDER).apply_chat_template(messages, chat_template=template, tokenize=False)
    assert prompt == "é\nHi"
