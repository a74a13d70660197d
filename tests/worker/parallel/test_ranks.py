"""Real ranks over gloo give what one device gives."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from itertools import pairwise

import numpy as np
import psutil
import pytest
import torch
from tokenizers import Tokenizer

from shoal.common.errors import SetupError
from tests.adapters import make_adapter
from tests.checkpoints import make_checkpoint, rewrite, spoil
from tests.cli.processes import gone
from tests.embedders import make_embedder, make_reranker
from tests.gguf_files import write_gguf
from tests.harness import wait_until
from tests.worker.models.driving import greedy, open_runner
from tests.worker.parallel import rank_zero, work
from tests.worker.parallel.work import three_steps, touch_when_freed

pytestmark = pytest.mark.slow

BIASED = {"attention_bias": True, "mlp_bias": True}
# All have 2 KV heads unless they say otherwise, which 4 ranks must replicate.
MODELS = {
    "dense with biases": ("llama", BIASED),
    "tied, with an odd vocabulary": ("qwen2", {"tie_word_embeddings": True, "vocab_size": 261}),
    "many heads": ("qwen3", {"num_attention_heads": 16, "num_key_value_heads": 8}),
    "rows longer than a disk's page": ("llama", {"intermediate_size": 2400}),
    "experts": ("qwen3_moe", {}),
    "GPT-2": ("gpt2", {"vocab_size": 261}),
    "Gemma 3": ("gemma3_text", {}),
    "diffusion": ("sdar", {}),
    "diffusion, fused QKV, shared experts": ("llada2_moe", {"use_qkv_bias": True, "use_bias": True}),
}
# Each kind of layer, and each way of storing one. Two ranks run them all.
LAYER_KINDS = {
    "DeltaNet, gated attention": ("qwen3_5_text", {}),
    "DeltaNet stored by key heads, a gated shared MLP": ("qwen3_next", {}),
    "convolutions with biases": ("lfm2_moe", {"conv_bias": True}),
    "latent attention": ("deepseek_v3", {}),
    "latent attention with plain queries": ("kimi_k2", {"q_lora_rank": None}),
    "sinks, biased experts": ("gpt_oss", {}),
    "per-layer inputs, shared KV": ("gemma4_text", {}),
    "K as V, normed experts": ("gemma4", {}),
    "fused QKV and gates": ("phi3", {}),
    "growing queries": ("ministral3", {}),
    "Mixtral": ("mixtral", {}),
    "GLM-4 MoE": ("glm4_moe", {}),
}


class Group:
    """Rank 0 is a child of this process, because it ends when a rank is lost."""

    def __init__(self, count, backend="auto"):
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._run = partial(rank_zero.run, count, backend)

    def run(self, folder, work):
        return self._process.submit(self._run, folder, work).result()

    def processes(self, folder):
        self.run(make_checkpoint(folder), bool)
        leader = psutil.Process(self._process.submit(os.getpid).result())
        return [leader, *leader.children()]

    def close(self):
        self._process.shutdown()


def check_logits(group, folder, model):
    family, config = (MODELS | LAYER_KINDS)[model]
    check_source(group, make_checkpoint(folder, family, dtype=torch.bfloat16, sharded=True, **config))


def check_source(group, source):
    # The shared ranks keep their float32 cache, where one device would give a quantized model 16 bits.
    fingerprint, *wanted = three_steps(open_runner(source, "reference", kv_cache_dtype="float32"))
    got = group.run(source, three_steps)
    assert got[0] == fingerprint
    for own, whole in zip(got[1:], wanted, strict=True):
        np.testing.assert_allclose(own, whole, rtol=0, atol=1e-4, strict=True)


def check_quantized_logits(group, folder, model):
    family, config = (MODELS | LAYER_KINDS)[model]
    steps = partial(work.three_steps_quantized, make_checkpoint(folder, family, **config))
    wanted = steps(open_runner(folder, "reference"))
    for own, whole in zip(group.run(folder, steps), wanted, strict=True):
        np.testing.assert_allclose(own, whole, rtol=0, atol=1e-4, strict=True)


def check_adapter(group, folder, model):
    family, config = (MODELS | LAYER_KINDS)[model]
    base = make_checkpoint(folder / "base", family, **config)
    step = partial(work.adapted_step, make_adapter(folder / "adapter", base, targets=[""], strength=0.3))
    np.testing.assert_allclose(group.run(base, step), step(open_runner(base, "reference")), rtol=0, atol=2e-4)


class SharedRanks:
    """Each subclass ends its ranks in its own test, which comes last."""

    @pytest.fixture(scope="class")
    @classmethod
    def group(cls):
        with closing(Group(cls.count)) as group:
            yield group

    @pytest.mark.parametrize("model", MODELS)
    def test_logits_and_the_fingerprint_match_one_device(self, group, tmp_path, model):
        check_logits(group, tmp_path, model)

    @pytest.mark.parametrize(
        "model", ["tied, with an odd vocabulary", "diffusion, fused QKV, shared experts"]
    )
    def test_quantized_weights_match_one_device(self, group, tmp_path, model):
        check_quantized_logits(group, tmp_path, model)

    def test_an_adapter_matches_one_device(self, group, tmp_path):
        check_adapter(group, tmp_path, "tied, with an odd vocabulary")


class TestTwoRanks(SharedRanks):
    count = 2

    @pytest.mark.parametrize("model", LAYER_KINDS)
    def test_each_kind_of_layer_matches_one_device(self, group, tmp_path, model):
        check_logits(group, tmp_path, model)

    @pytest.mark.parametrize("model", ["GPT-2", *list(LAYER_KINDS)[:9]])
    def test_an_adapter_of_each_kind_of_layer_matches_one_device(self, group, tmp_path, model):
        check_adapter(group, tmp_path, model)

    @pytest.mark.parametrize("make", [make_embedder, make_reranker])
    def test_an_encoder_matches_one_device(self, group, tmp_path, make):
        wanted = work.pooled_step(open_runner(make(tmp_path, "xlm-roberta"), "reference"))
        np.testing.assert_allclose(
            group.run(tmp_path, work.pooled_step), wanted, rtol=0, atol=1e-4, strict=True
        )

    def test_rearranged_matrices_may_have_any_quantized_form(self, group, tmp_path):
        check_quantized_logits(group, tmp_path, "latent attention")

    @pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "gpt_oss", "gemma4_text"])
    def test_a_quantized_gguf_file_matches_one_device(self, group, tmp_path, family):
        folder = make_checkpoint(tmp_path / "model", family)
        check_source(group, write_gguf(folder, tmp_path / "model.gguf", "Q8_0"))

    # The ranks share out the tensors by size, so each of these two is checked by another.
    @pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"])
    def test_a_nan_is_refused_by_whichever_rank_finds_it(self, group, tmp_path, name):
        good, bad = make_checkpoint(tmp_path / "good"), spoil(make_checkpoint(tmp_path / "bad"), name)
        with pytest.raises(SetupError, match=f"{name} holds a NaN"):
            group.run(bad, bool)
        checked, loaded, fingerprint = group.run(good, partial(work.refusals, bad))
        assert (checked.endswith(f"{name} holds a NaN"), loaded, fingerprint) == (True, checked, None)

    def test_a_separate_head_may_come_and_go(self, group, tmp_path):
        tied, separate = (make_checkpoint(tmp_path / name, tie_word_embeddings=True) for name in "ab")
        head = torch.randn(320, 64, generator=torch.Generator().manual_seed(0))
        rewrite(separate / "model.safetensors", {"lm_head.weight": head})
        for first, second in ((tied, separate), (separate, tied)):
            update = partial(work.answer_after_loading, second)
            assert group.run(first, update) == update(open_runner(second, "reference"))

    # A rank's matrix must exceed the 64 MB of addresses that malloc has reserved for each reading thread.
    @pytest.mark.parametrize(("width", "cache_bytes", "cause"), [(600_000, 0, "ran out"), (112, 2**30, "KV")])
    def test_a_rank_that_runs_out_of_memory_loads_later(self, group, tmp_path, width, cache_bytes, cause):
        sizes = {"intermediate_size": width, "num_hidden_layers": 1, "hidden_size": 32}
        small = make_checkpoint(tmp_path / "small", dtype=torch.float16, **sizes)
        large = make_checkpoint(tmp_path / "large", **sizes)
        refusal, left, later = group.run(small, partial(work.starve_rank_1, large, cache_bytes))
        assert (refusal.startswith("rank 1: "), cause in refusal, left) == (True, True, None), refusal
        assert later == work.answer_after_loading(large, open_runner(large, "reference"))

    def test_progress_counts_what_any_rank_reads(self, group, tmp_path):
        folder = make_checkpoint(tmp_path)
        before, after = group.run(folder, partial(work.progress_of_the_others_alone, folder))
        assert before != after

    def test_not_even_a_frozen_rank_outlives_a_killed_rank_0(self, group, tmp_path):
        leader, follower = group.processes(tmp_path)
        follower.suspend()
        wait_until(lambda: follower.status() == psutil.STATUS_STOPPED)
        leader.kill()
        wait_until(lambda: gone([follower]))


class TestFourRanks(SharedRanks):
    count = 4

    def test_an_idle_rank_that_freezes_ends_them_all(self, group, tmp_path):
        processes = group.processes(tmp_path)
        assert len(processes) == 4
        processes[2].suspend()
        wait_until(lambda: gone(processes))


class TestTwoRanksOfTriton:
    @pytest.fixture(scope="class")
    @classmethod
    def group(cls):
        with closing(Group(2, "triton")) as group:
            yield group

    @pytest.mark.parametrize("model", ["diffusion, fused QKV, shared experts", "GPT-2", "Gemma 3"])
    def test_logits_match_one_device_of_the_reference(self, group, tmp_path, model):
        check_logits(group, tmp_path, model)

    def test_every_rank_launches_a_step_before_the_last_one_is_read(self, group, tmp_path):
        folder = make_checkpoint(tmp_path, num_hidden_layers=1)
        wanted_tokens, wanted_logits, _ = work.unread_steps(open_runner(folder, "reference"))
        tokens, logits, early_waits = group.run(folder, work.unread_steps)
        assert (tokens, early_waits) == (wanted_tokens, 0)
        np.testing.assert_allclose(logits, wanted_logits, rtol=0, atol=1e-4)

    def test_nccl_is_made_to_allocate_for_every_collective_as_the_ranks_join(self, group, tmp_path):
        folder = make_checkpoint(tmp_path, num_hidden_layers=1)
        sizes, connects_late = group.run(folder, work.collectives_of_steps_and_of_joining)
        assert (sizes.keys(), connects_late) == ({"all_reduce", "all_gather", "broadcast"}, "0")
        for probed in sizes.values():
            assert (probed[0] <= 8, probed[-1] >= 32 << 20) == (True, True)
            assert all(larger <= 4 * smaller for smaller, larger in pairwise(probed))

    def test_a_rank_0_that_freezes_is_ended_by_the_others(self, group, tmp_path):
        processes = group.processes(tmp_path)
        processes[0].suspend()
        wait_until(lambda: gone(processes))


class TestThreeRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def group(cls):
        with closing(Group(3)) as group:
            yield group

    def test_the_real_model_gives_the_same_greedy_answer(self, group, real_model):
        tokenizer = Tokenizer.from_file(str(real_model / "tokenizer.json"))
        chat = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
        answer = partial(greedy, prompt=tokenizer.encode(chat).ids, count=8)
        got = group.run(real_model, answer)
        assert got == answer(open_runner(real_model))
        assert "Paris" in tokenizer.decode(got)

    def test_rank_0_drops_its_graphs_before_it_exits(self, group, tmp_path):
        make_checkpoint(tmp_path, num_attention_heads=3, num_key_value_heads=1, intermediate_size=96)
        group.run(tmp_path, partial(touch_when_freed, freed := tmp_path / "freed"))
        assert not freed.exists()
        group.close()
        assert freed.exists()
