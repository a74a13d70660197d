"""Files that are damaged, or that hold what Shoal does not compute."""

import random
import tracemalloc

import numpy as np
import pytest
from tokenizers import Tokenizer

from shoal.checkpoint.gguf.header import read_header
from shoal.checkpoint.model_card import read_card
from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.model_files import open_model
from shoal.checkpoint.weights import Checkpoint
from shoal.common.errors import SetupError
from tests.checkpoints import make_checkpoint
from tests.gguf_files import write_file, write_gguf

ONES = np.ones(64, np.float32)
MUTATIONS = 150


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def read_everything(path):
    read_card(path)
    files = open_model(path)
    files.chat_templates()
    Tokenizer.from_str(files.tokenizer_json())
    return Checkpoint(path, read_spec(path)).fingerprint()


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported; these are: .*llama"),
        ({"general.type": "adapter"}, {}, "no model.*'adapter'"),
        ({"llama.logit_scale": 8.0}, {}, "llama.logit_scale is not supported"),
        ({"llama.expert_count": 8}, {}, "llama.expert_used_count is missing"),
        ({"llama.nextn_predict_layers": 1}, {}, "llama.nextn_predict_layers must be"),
        ({"llama.attention.causal": False}, {}, "later tokens"),
        ({"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({"llama.attention.head_count": [4, 2]}, {}, "llama.attention.head_count must be one"),
        ({"llama.attention.value_length": 8}, {}, "value_length must be 16"),
        ({"llama.rope.dimension_count": 8}, {}, "partial_rotary_factor"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope' is not supported"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "tokenizer.ggml.pre 'falcon' is not supported"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer.ggml.model 'bert' is not supported"),
        ({"tokenizer.ggml.eos_token_id": 320}, {}, "eos_token_id must be"),
        ({"tokenizer.ggml.merges": ["a b"]}, {}, "merges has 'a b'"),
        ({}, {"blk.0.attn_sinks.weight": ONES}, "tensor blk.0.attn_sinks.weight is not supported"),
        ({}, {"blk.0.attn_q.bias": ONES}, "tensor blk.0.attn_q.bias is not supported"),
        ({}, {"blk.0.ffn_up.weight": None}, "missing the tensor blk.0.ffn_up.weight"),
        ({}, {"output_norm.weight": ONES[:60]}, r"output_norm.weight has the shape \[60\]"),
        ({}, {"output_norm.weight": ONES * np.nan}, "output_norm.weight holds a NaN"),
        ({}, {"rope_freqs.weight": np.array([1, 5, 1, 5, 1, 5, 1, 5], "f4")}, "rope_freqs.weight is not"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(folder, tmp_path, metadata, tensors, cause):
    with pytest.raises(SetupError, match=f"model.gguf: .*{cause}"):
        read_everything(write_gguf(folder, tmp_path / "model.gguf", metadata=metadata, tensors=tensors))


@pytest.mark.parametrize(
    ("family", "metadata", "tensors", "cause"),
    [
        ("qwen3_5_text", {}, {"blk.0.ssm_a": ONES[:4]}, "blk.0.ssm_a must hold only negative"),
        ("lfm2", {"lfm2.attention.head_count_kv": [0, 2]}, {}, "head_count_kv must have .* each of the 3"),
        ("gemma4_text", {}, {"rope_freqs.weight": ONES[:16] * 2}, "not Gemma 4's proportional rope"),
        ("gemma4_text", {}, {"blk.1.attn_k_norm.bias": ONES}, "blk.1.attn_k_norm.bias is not supported"),
        ("phi3", {}, {"rope_factors_long.weight": ONES[:8]}, "rope_factors_long.weight is not supported"),
        ("kimi_k2", {"deepseek2.expert_gating_func": 1}, {}, "expert_gating_func must be 2"),
        ("kimi_k2", {}, {f"blk.{at}.exp_probs_b.bias": None for at in (1, 2)}, "DeepSeek V2 is not"),
        ("kimi_k2", {}, {"blk.0.attn_v_b.weight": None}, "missing the tensor blk.0.attn_v_b.weight"),
        ("glm4_moe", {}, {"blk.3.attn_norm.weight": ONES}, "blk.3.attn_norm.weight is not supported"),
    ],
)
def test_what_a_family_cannot_compute_is_refused_by_name(tmp_path, family, metadata, tensors, cause):
    folder = make_checkpoint(tmp_path / "model", family)
    with pytest.raises(SetupError, match=f"model.gguf: .*{cause}"):
        read_everything(write_gguf(folder, tmp_path / "model.gguf", metadata=metadata, tensors=tensors))


def test_another_type_is_named_with_its_tensor(tmp_path):
    path = write_file(tmp_path / "a.gguf", "llama", {}, {"some.weight": (np.zeros((2, 66), "u1"), "IQ2_XXS")})
    with pytest.raises(SetupError, match=r"tensor some.weight has the type IQ2_XXS, which is not supported"):
        read_spec(path)


def test_an_infinite_scale_and_a_truncated_file_name_their_tensors(folder, tmp_path):
    path = write_gguf(folder, tmp_path / "model.gguf", "Q4_0")
    contents, stored = bytearray(path.read_bytes()), read_header(path).tensors["blk.0.attn_k.weight"].stored
    contents[stored.start : stored.start + 2] = np.float16("inf").tobytes()
    path.write_bytes(contents)
    with pytest.raises(SetupError, match=r"blk.0.attn_k.weight holds a NaN or an infinity"):
        read_everything(path)
    path.write_bytes(contents[: stored.start + 1])
    with pytest.raises(SetupError, match=r"truncated.*blk.0.attn_k.weight"):
        read_spec(path)


def test_any_part_of_a_split_model_is_the_whole_and_a_missing_or_misplaced_one_is_named(folder, tmp_path):
    whole = read_everything(write_gguf(folder, tmp_path / "whole.gguf", "Q8_0"))
    write_gguf(folder, tmp_path / "split.gguf", "Q8_0", tensors_per_part=5)
    first, second, third = sorted(tmp_path.glob("split-*"))
    assert {read_everything(each) for each in (first, second, third)} == {whole}
    third.replace(second)
    with pytest.raises(SetupError, match=f"{second.name} is part 3 of 3"):
        read_spec(first)
    second.replace(third)
    with pytest.raises(SetupError, match=f"cannot read .*{second.name}"):
        read_spec(first)
    with pytest.raises(SetupError, match="is part 1 of 3"):
        read_spec(first.replace(tmp_path / "renamed.gguf"))


def mutated(contents, header_size, places, draw):
    """Most changes are to a number that follows a name, since a random byte is usually inside a token."""
    contents = bytearray(contents)
    for _ in range(draw.choice((1, 1, 2))):
        at = draw.choice(places) + draw.choice((0, 4, 4, 8, 12, 16, 20, 24))
        at = draw.randrange(header_size) if draw.random() < 0.25 else at
        size = draw.choice((1, 4, 4, 8))
        number = draw.choice((0, 1, 2, draw.randrange(13), 2 ** draw.randrange(64), 2**31 - 1, 2**64 - 1))
        contents[at : at + size] = number.to_bytes(8, "little")[:size]
    return contents[: draw.randrange(header_size)] if draw.random() < 0.03 else contents


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config", "metadata"),
    [
        ("qwen3_moe", {"num_experts": 3}, {"general.sampling.temp": 0.5, "tokenizer.chat_template": "a"}),
        ("gemma4_text", {"num_hidden_layers": 4}, {}),
        ("qwen3_5_text", {"num_hidden_layers": 2}, {}),
        (
            "gemma3_text",
            {"num_hidden_layers": 2},
            {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.0] * 320},
        ),
        (
            "llama",
            {"rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}},
            {
                "general.alignment": 32,
                "tokenizer.ggml.add_bos_token": True,
                "tokenizer.ggml.bos_token_id": 256,
            },
        ),
    ],
)
def test_a_mutated_header_is_read_or_refused_in_one_line(tmp_path, family, config, metadata):
    folder = make_checkpoint(tmp_path / "model", family, **{"num_hidden_layers": 1} | config)
    path = write_gguf(folder, tmp_path / "model.gguf", "Q4_0", metadata=metadata)
    read_everything(path)
    contents, header, draw = path.read_bytes(), read_header(path), random.Random(family)
    header_size = min(each.stored.start for each in header.tensors.values())
    places = [0, *(contents.index(name.encode()) + len(name) for name in (*header.metadata, *header.tensors))]
    messages = []
    for _ in range(MUTATIONS):
        path.write_bytes(mutated(contents, header_size, places, draw))
        try:
            read_everything(path)
        except SetupError as error:
            messages.append(str(error))
    assert MUTATIONS / 2 < len(messages) < MUTATIONS
    assert [each for each in messages if "\n" in each or len(each) > 1500] == []


def test_a_claimed_length_is_not_allocated(folder, tmp_path):
    path = write_gguf(folder, tmp_path / "model.gguf")
    contents = bytearray(path.read_bytes())
    at = contents.index(b"general.architecture") + len("general.architecture") + 4
    contents[at : at + 8] = (90_000_000).to_bytes(8, "little")
    path.write_bytes(contents)
    tracemalloc.start()
    try:
        with pytest.raises(SetupError, match=r"general.architecture does not fit"):
            read_spec(path)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
