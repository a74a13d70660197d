"""The tokenizer, the chat templates and the sampling defaults that a GGUF file carries."""

import json

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer

from shoal.checkpoint.gguf.header import Strings
from shoal.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from shoal.checkpoint.gguf.vocabulary import GgufVocabulary
from shoal.checkpoint.model_card import read_card
from shoal.checkpoint.model_files import open_model
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.worker.control.start_up_files import read_start_up_files
from shoal.worker.grammar.sandbox.vocabulary import GrammarVocabulary
from tests.gguf_files import write_file, write_gguf
from tests.real_model import fetch_real_model

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SIZES = {"context_length": 64, "block_count": 1, "embedding_length": 32, "feed_forward_length": 32}
SIZES |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5}
BYTES = [(letter, NORMAL) for letter in gguf.vocab.bytes_to_unicode().values()]


def write_vocabulary(tmp_path, tokens, others=None, architecture="llama", **keys):
    """A file without tensors. Each token comes with its type."""
    keys |= {"tokens": [each[0] for each in tokens], "token_type": [each[1] for each in tokens]}
    metadata = {f"{architecture}.{key}": value for key, value in SIZES.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return write_file(tmp_path / "vocabulary.gguf", architecture, metadata | (others or {}), {})


def sentencepiece(tmp_path, added=(), **keys):
    scores = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -1, "▁a": -2, "▁abc": -4, "▁b": -5}
    tokens = [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL), *added]
    tokens += [(f"<0x{byte:02X}>", BYTE) for byte in range(256)] + [(each, NORMAL) for each in scores]
    listed = [float(scores.get(token, 0)) for token, _ in tokens]
    return write_vocabulary(tmp_path, tokens, model="llama", scores=listed, **keys)


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    vocabulary = Vocabulary(path := sentencepiece(tmp_path))
    encoding = vocabulary.backend.encode("abc cabcé</s>b")
    assert encoding.tokens == ["<s>", "▁abc", "▁", "c", "a", "bc", "<0xC3>", "<0xA9>", "</s>", "▁b"]
    assert vocabulary.backend.decode(encoding.ids[:8]) == "abc cabcé"
    assert (vocabulary.card.bos_id, vocabulary.card.eos_ids, vocabulary.drops_leading_space) == (
        1,
        (2,),
        True,
    )
    grammar = GrammarVocabulary(path, vocabulary.card.vocab_size, [2])
    assert b"".join(map(grammar.text, encoding.ids)) == " abc cabcé b".encode()


def test_gemmas_runs_of_spaces_stay_whole_and_its_turns_end(tmp_path):
    added = [("  ", USER_DEFINED), ("   ", USER_DEFINED), ("<end_of_turn>", CONTROL)]
    vocabulary = Vocabulary(sentencepiece(tmp_path, added, add_space_prefix=False, add_bos_token=False))
    encoding = vocabulary.backend.encode("a    b  a")
    assert [vocabulary.pieces[each] for each in encoding.ids] == [b"a", b"   ", b" b", b"  ", b"a"]
    assert vocabulary.backend.decode(encoding.ids) == "a    b  a"
    assert (vocabulary.card.eos_ids, vocabulary.drops_leading_space) == ((2, 5), False)


def test_googles_own_gemma_files_need_not_say_what_the_converter_does():
    tokens = ["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"]
    spelled = Strings(
        len(tokens), b"".join(len(each).to_bytes(8, "little") + each.encode() for each in tokens)
    )
    keys = {"model": "llama", "tokens": spelled, "eos_token_id": 1}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    vocabulary = GgufVocabulary(metadata | {"general.architecture": "gemma3"})
    assert (vocabulary.adds_space, list(vocabulary.added), vocabulary.stop_ids()) == (
        False,
        tokens[3:],
        [1, 4],
    )


def open_tokenizer(path):
    """The tokenizer, and the spellings of its stop tokens."""
    tokenizer = Tokenizer.from_str(open_model(path).tokenizer_json())
    stop_ids = np.atleast_1d(open_model(path).generation_config()["eos_token_id"]).tolist()
    return tokenizer, {tokenizer.id_to_token(each) for each in stop_ids}


def test_gemma4_follows_its_listed_merges_and_its_markers_are_special(tmp_path):
    tokens = [(each, CONTROL) for each in ("<pad>", "<eos>", "<bos>", "<turn|>")]
    tokens += [("<|tool_response>", USER_DEFINED), *((f"<0x{byte:02X}>", BYTE) for byte in range(256))]
    tokens += [(each, NORMAL) for each in ("▁", "\n", "a", "b", "c", "ab", "bc", "▁a", "\n\n")]
    keys = {"model": "gemma4", "merges": ["b c", "a b", "▁ a", "\n \n"], "bos_token_id": 2, "eos_token_id": 1}
    tokenizer, stops = open_tokenizer(write_vocabulary(tmp_path, tokens, architecture="gemma4", **keys))
    encoding = tokenizer.encode("abc a\n\né<|tool_response>")
    assert encoding.tokens == ["<bos>", "a", "bc", "▁a", "\n\n", "<0xC3>", "<0xA9>", "<|tool_response>"]
    assert tokenizer.decode(encoding.ids, skip_special_tokens=True) == "abc a\n\né"
    assert stops == {"<eos>", "<turn|>", "<|tool_response>"}


def test_phi3s_turns_take_the_spaces_after_them(tmp_path):
    added = [(each, CONTROL) for each in ("<|endoftext|>", "<|user|>", "<|end|>")]
    tokenizer, stops = open_tokenizer(sentencepiece(tmp_path, added, architecture="phi3", eos_token_id=3))
    ids = tokenizer.encode("<|user|>\na<|end|>\n<|endoftext|>\n", add_special_tokens=False).ids
    assert "".join(map(tokenizer.id_to_token, ids)) == "<|user|>▁a<|end|><|endoftext|>▁<0x0A>"
    assert stops == {"<|endoftext|>", "<|end|>"}


@pytest.mark.parametrize(
    ("architecture", "pre", "stops"),
    [
        ("gpt-oss", "gpt-4o", "<|endoftext|> <|return|> <|call|>"),
        ("phi3", "gpt-4o", "<|endoftext|> <|return|> <|call|> <|end|> <|im_end|>"),
        ("qwen35", "qwen35", "<|endoftext|> <|im_end|>"),
        ("glm4moe", "glm4", "<|endoftext|> <|user|> <|observation|>"),
        ("deepseek2", "kimi-k2", "[EOS] <|im_end|>"),
    ],
)
def test_a_tokenizer_has_the_stop_tokens_that_its_makers_list(tmp_path, architecture, pre, stops):
    added = "<|endoftext|> <|return|> <|call|> <|end|> <|im_end|> <|user|> <|observation|> [EOS]"
    tokens = [*BYTES, *((each, CONTROL) for each in added.split())]
    path = write_vocabulary(tmp_path, tokens, architecture=architecture, model="gpt2", pre=pre)
    assert open_tokenizer(path)[1] == set(stops.split())


WORDS = {
    "gpt-2": "It|'|S| myWord| 12345|!|\n\n| 中文",
    "smollm": "It|'|S| myWord| |1|2|3|4|5|!|\n\n| 中文",
    "llama-bpe": "It|'S| myWord| |123|45|!\n\n| 中文",
    "qwen2": "It|'S| myWord| |1|2|3|4|5|!\n\n| 中文",
    "bailingmoe2": "It|'S| myWord| |1|2|3|4|5|!\n\n| 中文",
    "tekken": "It|'S| my|Word| |1|2|3|4|5|!\n\n| 中文",
    "qwen35": "It|'S| myWord| |1|2|3|4|5|!\n\n| 中文",
    "gpt-4o": "It'S| my|Word| |123|45|!\n\n| 中文",
    "kimi-k2": "It'S| my|Word| |123|45|!\n\n| |中文",
    "deepseek-v3": "It|'S| myWord| |123|45|!\n\n| |中文",
    "deepseek-llm": "It|'|S| myWord| |12345|!|\n|\n| |中文",
    "deepseek-coder": "It|'|S| myWord| |1|2|3|4|5|!|\n|\n| |中文",
}


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_cuts_its_own_words(tmp_path, name):
    path = write_vocabulary(tmp_path, BYTES, model="gpt2", pre=name, bos_token_id=0)
    cutter = Tokenizer.from_str(open_model(path).tokenizer_json()).pre_tokenizer
    text = WORDS["gpt-2"].replace("|", "")
    [expected] = {WORDS[each] for each in WORDS if PRE_TOKENIZERS[each].splits == PRE_TOKENIZERS[name].splits}
    assert "|".join(text[start:end] for _, (start, end) in cutter.pre_tokenize_str(text)) == expected


@pytest.mark.parametrize(("name", "words"), [("qwen2", 3), ("qwen35", 1)])
def test_qwen35_keeps_combining_marks_in_their_words(tmp_path, name, words):
    path = write_vocabulary(tmp_path, BYTES, model="gpt2", pre=name)
    assert len(open_tokenizer(path)[0].pre_tokenizer.pre_tokenize_str("नमस्ते")) == words


@pytest.mark.parametrize(("name", "tokens"), [("llama-bpe", ["abc"]), ("gpt-2", ["ab", "c"])])
def test_llama3_keeps_a_word_that_is_a_token_whole(tmp_path, name, tokens):
    vocabulary = [*BYTES, ("ab", NORMAL), ("abc", NORMAL)]
    path = write_vocabulary(tmp_path, vocabulary, model="gpt2", pre=name, merges=["a b"], add_bos_token=False)
    assert Tokenizer.from_str(open_model(path).tokenizer_json()).encode("abc").tokens == tokens


def test_roles_templates_and_sampling_defaults_are_read(tmp_path):
    added = [("<|begin|>", CONTROL), ("<|end|>", CONTROL), ("<|eot_id|>", CONTROL), ("<think>", USER_DEFINED)]
    others = {
        "tokenizer.chat_template": "{{ bos_token }}plain",
        "tokenizer.chat_template.tool_use": "with tools{{ eos_token }}",
        "tokenizer.chat_templates": ["tool_use"],
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "tokenizer.ggml.suppress_tokens": [260, 7, 99_999],
    }
    tokens = [*BYTES, ("ab", NORMAL), *added, ("[PAD261]", UNUSED)]
    keys = {"model": "gpt2", "pre": "llama-bpe", "merges": ["a b"], "bos_token_id": 257, "eos_token_id": 258}
    vocabulary = Vocabulary(write_vocabulary(tmp_path, tokens, others, **keys))
    assert vocabulary.backend.encode("ab<think><|eot_id|>").ids == [257, 256, 260, 259]
    assert (vocabulary.special_ids, vocabulary.pieces[260:]) == ({257, 258, 259}, [b"<think>", b""])
    card, render = vocabulary.card, vocabulary.tokenizer.apply_chat_template
    assert (card.eos_ids, card.generation["temperature"], card.generation["top_k"]) == ((258, 259), 0.6, 20)
    assert card.suppressed_ids == (7, 260)
    prompts = [render([{"role": "user"}], tools=tools, tokenize=False) for tools in (None, [{}])]
    assert prompts == ["<|begin|>plain", "with tools<|end|>"]

    # Llama 3's and Qwen's own files list the added tokens only as such.
    (folder := tmp_path / "folder").mkdir()
    ordinary = {token: number for number, (token, _) in enumerate(tokens[:257])}
    listed = [{"content": token, "id": 257 + number} for number, (token, _) in enumerate(added)]
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": ordinary}, "added_tokens": listed}))
    (folder / "config.json").write_text(json.dumps(open_model(tmp_path / "vocabulary.gguf").config(False)))
    assert read_card(folder).vocabulary == card.vocabulary


@pytest.mark.slow
def test_the_real_models_tokenizer_survives_conversion(tmp_path):
    folder = tmp_path / "small files"
    folder.mkdir()
    for file in fetch_real_model().glob("*.json"):
        (folder / file.name).symlink_to(file)
    path = write_gguf(folder, tmp_path / "model.gguf")
    new, old = read_card(path), read_card(folder)
    assert (new.vocabulary, new.bos_id, new.eos_ids) == (old.vocabulary, old.bos_id, old.eos_ids)
    assert read_start_up_files(path) == read_start_up_files(folder)
    text = "<|im_start|>user\nIt's  2024:\n\n\tcafé 中文 🦙 ...   x<|im_end|>"
    ours, theirs = (Tokenizer.from_str(open_model(each).tokenizer_json()) for each in (path, folder))
    assert ours.encode(text).ids == theirs.encode(text).ids
