"""On the cpu back end, a sequence's logits have the same bits however they are computed."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.checkpoint.model_config import read_spec
from shoal.worker.engine.step import NO_TOKEN, Draw, PageTables, Sampling, Scoring
from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import (
    BACKENDS,
    PAGE,
    Feed,
    all_logits,
    forward,
    make_step,
    open_runner,
    random_tokens,
)

VOCABULARY = 333
POISON = VOCABULARY - 1  # its embedding is NaN
LENGTHS = (1, 16, 17, 90, 129, 300, 420)
SHAPES = {
    "llama": (torch.bfloat16, {"hidden_size": 69, "num_attention_heads": 3, "num_key_value_heads": 1}),
    "mistral": (torch.float16, {"num_key_value_heads": 4, "head_dim": 48, "sliding_window": 21}),
    "gemma3_text": (torch.bfloat16, {"sliding_window": 270, "hidden_size": 69, "num_hidden_layers": 2}),
    "gpt2": (torch.float16, {"hidden_size": 69, "num_attention_heads": 3, "tie_word_embeddings": False}),
    "qwen2": (torch.float32, {"num_attention_heads": 14, "intermediate_size": 1500}),
    "qwen3": (torch.bfloat16, {"head_dim": 70}),
    "qwen3_moe": (torch.bfloat16, {"hidden_size": 69, "moe_intermediate_size": 21}),
}


@pytest.fixture(scope="module", params=SHAPES)
def folder(request, tmp_path_factory):
    return poisoned_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


def poisoned_checkpoint(folder, family):
    dtype, sizes = SHAPES[family]
    file = make_checkpoint(folder, family, 3, dtype, vocab_size=VOCABULARY, **sizes) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[f"{read_spec(folder).names.embedding}.weight"][POISON] = torch.nan
    save_file(tensors, file)
    return folder


def page_count(runner):
    return min(group.page_count for group in runner.cache_groups)


def draw_at(position):
    sampling = Sampling(temperature=0.9, top_p=0.9, top_k=100, seed=5)
    return Draw(sampling, position=position + 1, scoring=Scoring(3, as_sampled=position % 2 == 0))


def alone(runner, tokens):
    logits = all_logits(runner, tokens)
    return logits, runner.sample([draw_at(position) for position in range(len(tokens))])()


def in_random_steps(runner, sequences, rng):
    """Yields (sequence, position, logits, token, score), over random batches, chunks and pages."""
    free = iter(rng.permutation(page_count(runner)).tolist())
    pages = [[next(free) for _ in range(0, len(tokens), PAGE)] for tokens in sequences]
    done = [0] * len(sequences)
    while open_ones := [number for number, tokens in enumerate(sequences) if done[number] < len(tokens)]:
        feeds, places = [], []
        for number in rng.permutation(open_ones)[: rng.integers(1, len(open_ones) + 1)]:
            start = done[number]
            tokens = sequences[number][start : start + rng.choice([1, 1, 1, 2, 3, 5, 19, 70])]
            wanted = np.flatnonzero(rng.random(len(tokens)) < rng.choice([0, 0.3, 1, 1])).tolist()
            feeds.append(Feed(tokens, start, pages[number], wanted))
            places += [(number, start + at) for at in wanted]
            done[number] += len(tokens)
        forward(runner, *feeds)
        logits, drawn = runner.logits(), runner.sample([draw_at(position) for _, position in places])()
        for row, place in enumerate(places):
            yield *place, logits[row], drawn.tokens[row], drawn.scores[row]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_no_bit_depends_on_batch_chunks_pages_threads_or_stale_nans(folder, threads):
    check_random_steps(folder, threads, "float32")


@pytest.mark.parametrize("cache_type", ["float16", "bfloat16", "int8", "fp8"])
@pytest.mark.parametrize("family", ["mistral", "qwen3"])
@pytest.mark.slow
def test_nor_does_any_bit_in_a_narrow_cache(tmp_path, family, cache_type):
    check_random_steps(poisoned_checkpoint(tmp_path, family), 2, cache_type)


def check_random_steps(folder, threads, cache_type):
    sequences = [random_tokens(length, POISON, seed=length) for length in LENGTHS]
    lone = open_runner(folder, threads=1, kv_cache_dtype=cache_type)
    expected = [alone(lone, tokens) for tokens in sequences]

    runner = open_runner(folder, threads=threads, kv_cache_tokens=1200, kv_cache_dtype=cache_type)
    forward(runner, *(Feed([POISON] * PAGE, 0, [page]) for page in range(page_count(runner))))
    assert np.isnan(runner.logits()).all()
    compared = 0
    for number, position, logits, token, score in in_random_steps(
        runner, [*sequences, [POISON] * 40], np.random.default_rng(threads)
    ):
        if number == len(sequences):
            assert token == NO_TOKEN
            continue
        all_expected, drawn = expected[number]
        assert logits.tobytes() == all_expected[position].tobytes(), (number, position)
        assert (token, score) == (drawn.tokens[position], drawn.scores[position])
        compared += 1
    assert compared > 300


@pytest.mark.parametrize("cache_type", ["float32", "int8"])
def test_a_nan_harms_no_earlier_row_of_its_own_sequence(folder, cache_type):
    runner, tokens = open_runner(folder, kv_cache_dtype=cache_type), random_tokens(37, POISON)
    logits = all_logits(runner, [*tokens, POISON, 1, 2])
    assert np.isnan(logits[37:]).all()
    assert logits[:37].tobytes() == all_logits(runner, tokens).tobytes()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sequence_reads_pages_that_a_later_one_fills_in_the_same_step(folder, backend):
    runner, tokens = open_runner(folder, backend), random_tokens(40, POISON)
    expected = all_logits(runner, tokens)[[35, 39]]
    forward(runner, Feed(tokens[32:], 32, [9, 7, 8], [3, 7]), Feed(tokens[:32], 0, [9, 7], []))
    np.testing.assert_allclose(runner.logits(), expected, rtol=0, atol=0 if backend == "cpu" else 1e-4)


@pytest.mark.parametrize(
    ("field", "values", "cause"),
    [
        ("tokens", [1, 320], "token outside"),
        ("slots", [[0, 4096]], "slot outside"),
        ("slots", [[0]], "disagree"),
        ("positions", [15, 16], "position outside"),
        ("positions", [1, 0], "consecutive"),
        ("page_tables", [[[-1]]], "page outside"),
        ("starts", [0, 3], "starts"),
        ("logit_rows", [2], "logit rows"),
        ("logit_rows", [1, 0], "logit rows"),
    ],
)
def test_a_faulty_step_never_reaches_the_kernels(tmp_path, field, values, cause):
    values = np.array(values, np.int32)
    faulty = PageTables.whole(values) if field == "page_tables" else values
    step = replace(make_step(Feed([1, 2], 0, [0])), **{field: faulty})
    with pytest.raises(ValueError, match=cause):
        open_runner(make_checkpoint(tmp_path)).forward(step)


def test_a_new_process_gives_the_same_bits_from_cached_kernels_and_without_torch(tmp_path):
    folder = make_checkpoint(tmp_path)
    expected = all_logits(open_runner(folder), range(50)).tobytes()
    code = f"""
import pathlib, sys
from shoal.worker.kernels.cpu.operations.linear import Project
from tests.worker.models.driving import all_logits, open_runner
sys.stdout.buffer.write(all_logits(open_runner(pathlib.Path({str(folder)!r})), range(50)).tobytes())
assert not Project.run.signatures, "compiled again"
assert "torch" not in sys.modules
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == expected
