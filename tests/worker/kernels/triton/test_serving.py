"""The triton back end behind all three services, with the engine planning ahead of it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.adapters import PeftOracle, make_adapter
from tests.embedders import make_embedder
from tests.worker.models.driving import greedy, open_runner

TINY_DIFFUSION = Path(__file__).parents[4] / "examples/tiny-diffusion"


def start(start_cluster, place, model, **worker):
    wrong = {"TRITON_INTERPRET": "0" if place == "cpu" else "1"}  # The worker must see to that itself.
    worker = {"backend": "triton", "device": place, "kv_cache_tokens": 1024} | worker
    return start_cluster(model=model, worker=worker, env=wrong)


def test_a_cluster_answers_and_takes_new_weights(start_cluster, make_tiny_model, tmp_path, place):
    first, second = (
        make_tiny_model(tmp_path / str(seed), seed, dtype=torch.float32, num_hidden_layers=1)
        for seed in (0, 1)
    )
    cluster, prompts = start(start_cluster, place, first), ([5, 17, 200], [9] * 20)
    assert cluster.status().workers[0].device.startswith(f"triton ({place}")

    def check(folder):
        answers = [cluster.client.submit(each, max_tokens=3, temperature=0) for each in prompts]
        reference = open_runner(folder, "reference")
        for prompt, answer in zip(prompts, answers, strict=True):
            assert list(answer.result().completions[0].token_ids) == greedy(reference, prompt, 3)

    check(first)
    assert cluster.client.generate("a", regex="yes|no", max_tokens=4, temperature=0).text in ("yes", "no")
    admin = cluster.admin
    results = admin.pause(), admin.release_memory(), admin.update_weights(str(second)), admin.resume()
    assert all(each.success for each in results), results
    check(second)
    cluster.wait_idle()


@pytest.mark.gpu
def test_a_diffusion_model_fills_blocks_as_on_the_cpu(start_cluster, tmp_path, place):
    for file in TINY_DIFFUSION.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    clusters = start(start_cluster, place, tmp_path), start_cluster(model=tmp_path, worker={"device": "cpu"})
    found, expected = (each.client.generate("The", max_tokens=12, temperature=0).text for each in clusters)
    assert found == expected != ""


@pytest.mark.gpu
def test_a_hybrid_model_goes_on_from_the_state_of_an_earlier_prompt(
    start_cluster, make_tiny_model, tmp_path, place
):
    folder = make_tiny_model(tmp_path, family="qwen3_5_text", dtype=torch.float32, num_hidden_layers=2)
    client, reference = start(start_cluster, place, folder).client, open_runner(folder, "reference")
    first = list(range(5, 45))
    for prompt in (first, [*first, 7, 8, 9]):
        result = client.generate(prompt, max_tokens=3, temperature=0)
        assert list(result.completions[0].token_ids) == greedy(reference, prompt, 3)
    assert result.usage.cached_tokens >= 16


@pytest.mark.gpu
def test_two_ranks_answer_as_one(start_cluster, make_tiny_model, tmp_path, place):
    if place != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("it needs two cards")
    folder, prompt = make_tiny_model(tmp_path, dtype=torch.float32), [5, 17, 200]
    client = start(start_cluster, place, folder, tensor_parallel=2).client
    found = client.generate(prompt, max_tokens=4, temperature=0).completions[0].token_ids
    assert list(found) == greedy(open_runner(folder, "reference"), prompt, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_adapters_take_turns_in_one_slot(start_cluster, make_tiny_model, tmp_path, place, ranks):
    if place != "cpu" and torch.cuda.device_count() < ranks:
        pytest.skip("it needs two cards")
    base, prompt = make_tiny_model(tmp_path / "base", dtype=torch.float32, num_hidden_layers=1), [5, 17, 200]
    cluster = start(start_cluster, place, base, adapter_slots=1, max_adapter_rank=4, tensor_parallel=ranks)
    expected = {None: greedy(open_runner(base, "reference"), prompt, 3)}
    for seed, name in enumerate(("first", "second")):
        folder = make_adapter(tmp_path / name, base, seed, targets=[""], strength=2)
        assert cluster.admin.load_adapter(folder, name).success
        expected[name] = PeftOracle(base, folder).greedy(prompt, 3)
    answers = {
        name: cluster.client.submit(prompt, model=name, max_tokens=3, temperature=0) for name in expected
    }
    assert {name: list(each.result().completions[0].token_ids) for name, each in answers.items()} == expected
    assert len(set(map(tuple, expected.values()))) == 3


@pytest.mark.gpu
def test_an_embedder_answers_as_on_the_cpu(start_cluster, tmp_path, place):
    folder, texts = make_embedder(tmp_path), ["the fish swim in the sea", "rain", "a cat, " * 12]
    clusters = start(start_cluster, place, folder), start_cluster(model=folder, worker={"device": "cpu"})
    found, expected = (each.client.embed(texts).vectors for each in clusters)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
