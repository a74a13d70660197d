"""Whole steps against the reference back end, through the padding and the recordings that a GPU uses."""

import gc
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.common.errors import SetupError
from shoal.worker.engine.step import NO_TOKEN, Draw, Drawn, Sampling
from shoal.worker.kernels.triton import backend
from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import (
    Feed,
    all_logits,
    forward,
    greedy,
    make_step,
    open_runner,
    random_tokens,
)
from tests.worker.models.test_decoder import LLAMA3, ODD

pytestmark = pytest.mark.usefixtures("poisoned_memory")

ONE_LAYER = {"num_hidden_layers": 1}
FEW_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 70}
GROUPED = {"num_experts": 6, "num_experts_per_tok": 2, "n_group": 3, "num_hidden_layers": 2}
VARIANTS = {
    "llama 3": ("llama", {"rope_scaling": LLAMA3}),
    "odd sizes, biases": ("llama", {**ODD, **ONE_LAYER, "attention_bias": True, "mlp_bias": True}),
    "wide rows": (
        "qwen3",
        {**ONE_LAYER, "head_dim": 80, "num_key_value_heads": 1, "intermediate_size": 2100},
    ),
    "experts": ("qwen3_moe", {**ODD, **ONE_LAYER, **FEW_EXPERTS, "norm_topk_prob": False}),
    "blocks, groups of experts": ("llada2_moe", GROUPED),
    "GPT-2": ("gpt2", ONE_LAYER),
    "Gemma 3": ("gemma3_text", {"num_hidden_layers": 2, "sliding_window": 40}),
    "float16": ("qwen2", {**ONE_LAYER, "dtype": torch.float16}),
}


@pytest.fixture
def open_triton(place):
    """Its recordings go up to 32 rows."""
    return lambda folder, **settings: open_runner(
        folder, "triton", **{"device": place, "threads": 1, "max_step_tokens": 32} | settings
    )


def logits_of(runner, *feeds):
    forward(runner, *feeds)
    return runner.logits()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_prefill_decoding_and_short_runs_match_the_reference(tmp_path, open_triton, variant):
    family, sizes = VARIANTS[variant]
    folder, block = make_checkpoint(tmp_path, family, **sizes), 4 if family == "llada2_moe" else 1
    settings = {"block_size": block} if block > 1 else {}
    runners = open_runner(folder, "reference", **settings), open_triton(folder, **settings)
    tokens, pages = random_tokens(200, 320), np.random.default_rng(0).permutation(16).tolist()
    long, short = pages[:10], pages[10:]
    steps = [
        # Too large for a recording: wide tiles beside narrow ones, with few logit rows.
        [Feed(tokens[:8], 0, short, []), Feed(tokens[8:140], 0, long, [0, 70, 130, 131])],
        # The recording of 16 rows, first with several sequences and several logit rows of each.
        [
            Feed(tokens[140:148], 132, long),
            Feed(tokens[148:152], 8, short, [1, 3]),
            Feed([9] * block, 0, [20]),
        ],
        [Feed(tokens[152:164], 12, short, [11])],
        # So few rows that programs split the keys.
        [Feed(tokens[170 : 170 + block], 140, long)],
    ]
    for feeds in steps:
        expected, found = (logits_of(runner, *feeds) for runner in runners)
        np.testing.assert_allclose(found, expected, rtol=0, atol=0.05 if "dtype" in sizes else 2e-4)


@pytest.mark.parametrize(("no_graphs", "replayed", "launched"), [(False, 2, 1), (True, 0, 3)])
@pytest.mark.slow
def test_a_prompt_among_streams_matches_the_reference(tmp_path, open_triton, no_graphs, replayed, launched):
    folder, tokens = make_checkpoint(tmp_path, **ONE_LAYER), random_tokens(200, 320)
    runners = open_runner(folder, "reference"), open_triton(folder, max_step_tokens=64, no_graphs=no_graphs)
    stream, turn = range(10), [0, 1, 2, 3, 4, 5, 10, 11, 12]  # They share a prefix of 6 pages.
    executor = runners[1]._device._executor
    executor.replayed_steps = executor.launched_steps = 0  # The runner has tried a step of its own.
    for feeds in [
        [Feed(tokens[:140], 0, stream, [139])],
        [Feed([5], 140, stream), Feed(tokens[150:190], 96, turn, [39])],
        [Feed([6], 141, stream), Feed([7], 136, turn), Feed([8], 0, [13])],
    ]:
        expected, found = (logits_of(runner, *feeds) for runner in runners)
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4)
    assert (executor.replayed_steps, executor.launched_steps) == (replayed, launched)


def test_experts_are_chosen_by_logits_in_float32(tmp_path, open_triton):
    """What all experts' logits have in common changes no softmax, but would use up 16 bits."""
    sizes = {**ONE_LAYER, **FEW_EXPERTS, "num_experts_per_tok": 5}
    file = make_checkpoint(tmp_path, "qwen3_moe", dtype=torch.float16, **sizes) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.0.mlp.gate.weight"] += 200
    save_file(tensors, file)
    runners, tokens = (open_runner(tmp_path, "reference"), open_triton(tmp_path)), random_tokens(8, 320)
    expected, found = (all_logits(runner, tokens) for runner in runners)
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.05)


def test_steps_feed_each_other_before_any_is_read(tmp_path, open_triton):
    folder = make_checkpoint(tmp_path, **ONE_LAYER)
    runner, reference = open_triton(folder), open_runner(folder, "reference")
    assert runner.overlaps
    prompts, waits = ([5, 17, 200], [3, 9, 40]), []
    runner.forward(make_step(Feed(prompts[0], 0, [0], [2]), Feed(prompts[1], 0, [1], [2])))
    for position in range(3, 7):
        waits.append(runner.sample([Draw(Sampling())] * 2))
        runner.forward(make_step(Feed([-1], position, [0]), Feed([-2], position, [1])))
    made = np.array([wait().tokens for wait in waits]).T.tolist()
    assert made == [greedy(reference, prompt, 4) for prompt in prompts]
    with pytest.raises(ValueError, match="names a draw"):
        runner.forward(make_step(Feed([-3], 0, [2])))


@pytest.mark.parametrize("rows", [3, 40])
def test_a_step_may_want_no_logits(tmp_path, open_triton, rows):
    runner = open_triton(make_checkpoint(tmp_path, **ONE_LAYER))
    runner.forward(make_step(Feed([1] * rows, 0, range(3), [])))
    assert runner.sample([])() == Drawn([], {})


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_sequence_of_nans_harms_no_other(tmp_path, open_triton):
    file = make_checkpoint(tmp_path, "qwen3_moe", **ONE_LAYER, **FEW_EXPERTS) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.embed_tokens.weight"][1] = torch.nan
    save_file(tensors, file)
    runner, expected = open_triton(tmp_path), greedy(open_runner(tmp_path, "reference"), [7], 2)
    runner.forward(make_step(Feed([1, 1, 1], 0, [0], [2]), Feed([7], 0, [1])))
    assert runner.sample([Draw(Sampling())] * 2)().tokens == [NO_TOKEN, expected[0]]
    runner.forward(make_step(Feed([-1], 0, [0]), Feed([-2], 1, [1])))
    tokens = runner.sample([Draw(Sampling())] * 2)().tokens
    assert (tokens[0] != NO_TOKEN, tokens[1]) == (True, expected[1])


def test_release_frees_everything_at_once_and_new_weights_get_new_recordings(
    tmp_path, open_triton, monkeypatch
):
    held, run = [], backend.TritonExecutor.__init__

    def watched(made, device, model, state, most_rows):
        held.extend(map(weakref.ref, (made, model, state)))
        run(made, device, model, state, most_rows)

    monkeypatch.setattr(backend.TritonExecutor, "__init__", watched)
    first, second = (make_checkpoint(tmp_path / str(seed), seed=seed, **ONE_LAYER) for seed in (0, 1))
    runner, reference = open_triton(first), open_runner(second, "reference")
    greedy(runner, [5, 17], 2)
    gc.disable()  # A worker freezes what it made at start-up, so no cycle in it is ever collected.
    try:
        runner.release()
        assert [each() for each in held] == [None] * 3
    finally:
        gc.enable()
    runner.load(second, reference.fingerprint)
    np.testing.assert_allclose(all_logits(runner, [5, 17]), all_logits(reference, [5, 17]), atol=2e-4)


def test_a_cache_that_does_not_fit_is_refused_with_the_numbers(tmp_path, open_triton):
    with pytest.raises(SetupError, match=r"does not fit.* 2,147,483,632 tokens \(1,099,512 MB\)"):
        open_triton(make_checkpoint(tmp_path), kv_cache_tokens=2**31 - 16)


def test_steps_may_be_no_larger_than_those_that_memory_was_set_aside_for(open_triton, tmp_path):
    runner = open_triton(make_checkpoint(tmp_path, **ONE_LAYER), max_step_tokens=24)
    assert runner.most_step_tokens == 24


def test_weights_are_sized_in_the_type_that_the_device_holds(open_triton, tmp_path):
    sizes = {"vocab_size": 20_000, "hidden_size": 256, **ONE_LAYER}  # 21 MB in 16 bits
    runner = open_triton(make_checkpoint(tmp_path / "narrow", dtype=torch.float16, **sizes))
    runner._device.free_memory = lambda: 1 << 20
    assert (
        runner.check(make_checkpoint(tmp_path / "wide", dtype=torch.float32, **sizes)) != runner.fingerprint
    )
