"""What each rank gets, without starting any."""

import os
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.quantized_matrix import as_tensor
from shoal.checkpoint.tensors import widen
from shoal.checkpoint.weights import RandomWeights
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.parallel import placement
from shoal.worker.parallel.shard import Shard
from shoal.worker.parallel.sharding import RankShare, ShardReader
from shoal.worker.runner.device import Device
from tests.checkpoint.test_weights import open_checkpoint
from tests.checkpoints import make_checkpoint
from tests.quantized import RandomQuantizedWeights


def open_device(folder, **settings):
    return placement.open_device(read_spec(folder), WorkerSettings(device="cpu", **settings))


@pytest.mark.parametrize(
    ("family", "config", "ranks", "message"),
    [
        ("llama", {}, 3, "3 does not divide the model's 4 attention heads; use one of 1, 2, 4$"),
        ("llama", {}, 8, "4 attention heads"),
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3}, 2, "3 KV heads; use one of 1$"),
        ("llama", {"intermediate_size": 110}, 4, r"MLPs \(110\); use one of 1, 2$"),
        ("qwen3_moe", {"moe_intermediate_size": 6, "intermediate_size": 7}, 4, r"experts \(6\).* 1, 2$"),
        ("qwen3_5_text", {}, 4, "the 2 key heads of the model's DeltaNet layers; use one of 1, 2$"),
        ("qwen3_next", {"shared_expert_intermediate_size": 9}, 2, r"shared MLPs \(9\); use one of 1$"),
        ("lfm2", {"num_attention_heads": 6, "num_key_value_heads": 6}, 3, "the 64 channels .* 1, 2$"),
        ("deepseek_v3", {}, 3, "4 attention heads; use one of 1, 2, 4$"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(tmp_path, family, config, ranks, message):
    with pytest.raises(SetupError, match=message):
        open_device(make_checkpoint(tmp_path, family, **config), tensor_parallel=ranks)


def test_the_cpu_back_end_serves_one_rank_and_refuses_more(tmp_path):
    folder = make_checkpoint(tmp_path)
    assert type(open_device(folder, backend="cpu", threads=1)) is Device
    with pytest.raises(SetupError, match=r"--backend cpu cannot run with --tensor-parallel 2; .* reference"):
        open_device(folder, backend="cpu", tensor_parallel=2)


def test_ranks_share_the_threads_and_take_consecutive_gpus(monkeypatch):
    def places(**settings):
        every = placement.place_ranks(WorkerSettings(tensor_parallel=2, threads=5, **settings))
        return [(each.device, each.backend, each.threads) for each in every]

    assert places(device="cpu") == [("cpu", "reference", 2)] * 2
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_90"])
    monkeypatch.setattr("ctypes.CDLL", lambda _: object())
    assert places() == [("cuda:0", "auto", 2), ("cuda:1", "auto", 2)]
    assert places(device="cuda:2") == [("cuda:2", "auto", 2), ("cuda:3", "auto", 2)]
    with pytest.raises(SetupError, match="needs cuda:3 to cuda:4, but torch finds 4 GPU"):
        places(device="cuda:3")


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rank_reads_and_holds_only_its_share(tmp_path, ranks):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 64}
    folder = make_checkpoint(tmp_path, intermediate_size=2048, num_hidden_layers=1, **heads)
    weights, share = open_checkpoint(folder), RankShare(read_spec(folder), ranks - 1, ranks)
    slices, before = ShardReader(weights, share), psutil.Process().io_counters().read_chars
    tensors = {name: slices.read(name) for name in share.shapes}
    read = psutil.Process().io_counters().read_chars - before
    assert {name: each.shape for name, each in tensors.items()} == share.shapes
    held = sum(each.nbytes for each in tensors.values())
    assert held == round(share.fraction * weights.size)
    assert [held, read] == pytest.approx([weights.size / ranks] * 2, rel=0.02)


@pytest.mark.parametrize(("family", "cache_share"), [("qwen3_next", 0.5), ("lfm2", 0.5), ("deepseek_v3", 1)])
def test_ranks_divide_the_recurrent_state_and_the_cache_but_not_a_latent(tmp_path, family, cache_share):
    spec, settings = read_spec(make_checkpoint(tmp_path, family)), {"device": "cpu", "backend": "reference"}
    whole = Device(spec, WorkerSettings(threads=1, **settings))
    rank = Shard(spec, 1, WorkerSettings(threads=1, tensor_parallel=2, **settings))
    assert rank.page_bytes == [size * cache_share for size in whole.page_bytes]
    assert 2 * rank.state_bytes == whole.state_bytes


def test_random_weights_are_slices_of_one_devices(tmp_path):
    config, name = read_spec(make_checkpoint(tmp_path)), "model.layers.0.mlp.down_proj.weight"
    weights = RandomWeights(config)
    assert (ShardReader(weights, RankShare(config, 1, 2)).read(name) == weights.read(name)[:, 56:]).all()


@pytest.mark.parametrize("form", ["Q4_K", "FP8 by channel", "GPTQ, act-order"])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"intermediate_size": 1100, "vocab_size": 9}),  # The last rank has no token.
        ("llada2_moe", {"num_hidden_layers": 2, "num_experts": 8}),
        ("gpt2", {"vocab_size": 261}),
    ],
)
def test_a_share_of_quantized_weights_is_that_share_of_their_values(tmp_path, family, config, form):
    spec = read_spec(make_checkpoint(tmp_path, family, **{"num_hidden_layers": 1} | config))
    weights = RandomQuantizedWeights(spec, [form])
    values = SimpleNamespace(read_cut=lambda name, cut: cut.of(as_tensor(weights.read(name))))
    for share in (RankShare(spec, 1, 4), RankShare(spec, 3, 4)):
        own, own_values = ShardReader(weights, share), ShardReader(values, share)
        for name in share.shapes:
            weight = own.read(name)
            np.testing.assert_array_equal(as_tensor(weight), own_values.read(name), name, strict=True)
            assert spec.names.transposed or type(weight) is type(weights.read(name)), name


@pytest.mark.slow
def test_a_rank_rounds_its_share_as_one_device_rounds_the_whole(tmp_path):
    weights = RandomWeights(read_spec(make_checkpoint(tmp_path, intermediate_size=128)))
    settings = {"device": "cpu", "backend": "reference", "threads": 1, "quantize": "int4"}
    device = Device(weights.spec, WorkerSettings(**settings))
    rank = Shard(weights.spec, 1, WorkerSettings(tensor_parallel=2, **settings))
    device.read(weights)
    rank.read_slices(weights)
    layers = [each._model.weights.layers[0] for each in (device, rank)]
    (whole,), (own,) = (layer.feed_forward.mlp.down.parts for layer in layers)
    assert torch.equal(own.decode(slice(None)), whole.decode(slice(None))[:, 64:])


@pytest.mark.slow
def test_in_fp8_a_rank_scales_its_share_of_each_row_by_itself(tmp_path):
    weights = RandomWeights(read_spec(make_checkpoint(tmp_path, intermediate_size=128)))
    settings = WorkerSettings(device="cpu", backend="reference", threads=1, quantize="fp8", tensor_parallel=2)
    rank = Shard(weights.spec, 1, settings)
    rank.read_slices(weights)
    (own,) = rank._model.weights.layers[0].feed_forward.mlp.down.parts
    share = widen(weights.read("model.layers.0.mlp.down_proj.weight"))[:, 64:]
    np.testing.assert_allclose(own.decode(slice(None)), share, rtol=2**-4)
    np.testing.assert_allclose(own.scales.values[:, 0] * 448, abs(share).max(1), rtol=1e-6)


def test_digests_do_not_vouch_for_slices_of_a_file_that_was_rewritten_meanwhile(tmp_path):
    os.utime(make_checkpoint(tmp_path) / "model.safetensors", (0, 0))
    weights = open_checkpoint(tmp_path)
    assert weights.fingerprint(weights.digests(0, 2) | weights.digests(1, 2)) == weights.fingerprint()
    make_checkpoint(tmp_path, seed=1)
    with pytest.raises(SetupError, match="has changed while it was being read"):
        weights.fingerprint(weights.digests(0, 1))
