"""The block-diffusion families against transformers' classes under a block mask."""

from array import array

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.common.errors import SetupError
from shoal.worker.engine.diffusion import Diffusion, Filling
from shoal.worker.engine.kv_cache import KvCache
from shoal.worker.engine.loop import Engine
from shoal.worker.engine.planner import Planner
from shoal.worker.engine.sequence import Request, Sequence
from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import BACKENDS, all_logits, open_runner, random_tokens
from tests.worker.models.oracle import Oracle

SIZES = {"sdar": 4, "sdar_moe": 4, "llada2_moe": 32}
FILLINGS = [{}, {"threshold": 0.1}, {"threshold": 0.12, "edit_threshold": 0.05, "max_edit_passes": 2}]


@pytest.fixture(scope="module", params=SIZES)
def model(request, tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp(request.param), request.param, 2, torch.bfloat16)
    return folder, Oracle(folder, SIZES[request.param])


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_match_transformers(model, backend):
    (folder, oracle), tokens = model, random_tokens(160, 320)
    runner = open_runner(folder, backend)
    np.testing.assert_allclose(all_logits(runner, tokens), oracle.logits(tokens), rtol=0, atol=3e-4)


def test_tokens_match_a_cacheless_loop_for_prompts_of_any_length(model):
    folder, oracle = model
    size, mask_id = oracle.size, oracle.mask_id
    prompts = [[11], random_tokens(size, 320), [*random_tokens(2 * size + 1, 320), mask_id, 11]]
    cases = [(prompt, filling) for prompt in prompts for filling in FILLINGS[size == 32 :]]
    wanted = [oracle.denoise(prompt, size + 6, **filling) for prompt, filling in cases]
    assert len(set(map(tuple, wanted))) > len(prompts), "the ways of filling should matter"
    for backend in BACKENDS:
        runner, decoding = open_runner(folder, backend), Diffusion(DiffusionBlocks(size, mask_id), Filling())
        engine = Engine(runner, Planner(KvCache(runner.cache_groups), decoding, 4, 6 * size), decoding)
        sequences = [
            Sequence(Request(key, array("i", prompt), size + 6, filling=filling))
            for key, (prompt, filling) in enumerate(cases)
        ]
        for sequence in sequences:
            engine.add(sequence)
        while engine.run_once(lambda *_: None):
            pass
        assert [each.tokens[-each.made :].tolist() for each in sequences] == wanted, backend


def test_a_step_that_ends_in_mid_block_never_reaches_the_kernels(model):
    with pytest.raises(ValueError, match="mid-block"):
        all_logits(open_runner(model[0]), [1, 2, 3])


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_expert_that_no_row_chose_is_not_read(tmp_path, backend, monkeypatch):
    monkeypatch.setattr("shoal.checkpoint.weights.is_finite", lambda _: True)  # A NaN shows any read.
    file, tokens = make_checkpoint(tmp_path, "llada2_moe") / "model.safetensors", random_tokens(64, 320)
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.gate.expert_bias"][:3] = -10
    save_file(tensors, file)
    wanted = all_logits(open_runner(tmp_path, backend), tokens)
    tensors["model.layers.1.mlp.experts.1.down_proj.weight"][:] = torch.nan
    # An expert may also have a type of its own.
    tensors["model.layers.1.mlp.experts.0.down_proj.weight"] = torch.ones(64, 40, dtype=torch.bfloat16)
    save_file(tensors, file)
    assert np.array_equal(all_logits(open_runner(tmp_path, backend), tokens), wanted)


def test_limits_are_in_whole_blocks(tmp_path):
    folder = make_checkpoint(tmp_path, "llada2_moe")
    runner = open_runner(folder, context_length=100, kv_cache_tokens=100)
    assert (runner.context_length, runner.page_size, runner.cache_tokens) == (96, 32, 96)
    assert (runner.max_running, runner.max_step_tokens) == (32, 2048)
    assert open_runner(folder, max_running=40).max_step_tokens == 40 * 64
    assert open_runner(folder, block_size=8).fingerprint != runner.fingerprint
    for limit in ("context_length", "kv_cache_tokens", "max_step_tokens"):
        with pytest.raises(SetupError, match=r"32|64"):
            open_runner(folder, **{limit: 20})
