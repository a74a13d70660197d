"""A worker with a draft model, through the real services."""

import shutil

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file

from tests.checkpoints import rewrite
from tests.cluster.test_metrics import get
from tests.harness import free_address, wait_until

pytestmark = pytest.mark.slow

LAYERS = 48


@pytest.fixture(scope="module")
def pair(make_tiny_model, tmp_path_factory):
    """A model whose later layers add nothing. Its first layer alone is a quick draft that agrees with it."""
    folder, sizes = tmp_path_factory.mktemp("pair"), {"intermediate_size": 4096}
    model = make_tiny_model(folder / "model", num_hidden_layers=LAYERS, **sizes)
    draft = make_tiny_model(folder / "draft", num_hidden_layers=1, **sizes)
    tensors, in_draft = load_file(model / "model.safetensors"), load_file(draft / "model.safetensors")
    silent = [name for name in tensors.keys() - in_draft if "o_proj" in name or "down_proj" in name]
    rewrite(model / "model.safetensors", {name: torch.zeros_like(tensors[name]) for name in silent})
    rewrite(draft / "model.safetensors", {name: tensors[name] for name in in_draft})
    return model, draft


def draft_guesses(address):
    """Those that were checked, and those that were accepted."""
    families = text_string_to_metric_families(get(address, "/metrics")[1])
    found = {
        each.name: each.value
        for family in families
        for each in family.samples
        if each.labels.get("proposer") == "draft"
    }
    return found["shoal_guesses_total"], found["shoal_accepted_guesses_total"]


def answers(client):
    requests = [
        {"temperature": 0},
        {"temperature": 0.9, "seed": 3, "n": 2},
        {"temperature": 0.9, "seed": 4, "top_k": 5, "frequency_penalty": 0.5},
        {"temperature": 0, "regex": "[a-z ]{300}"},
    ]
    replies = [client.generate("Once upon a", max_tokens=60, logprobs=True, **each) for each in requests]
    return [(each.token_ids, each.logprobs) for reply in replies for each in reply.completions]


def test_a_draft_saves_passes_and_changes_no_answer(start_cluster, pair, tmp_path):
    model, draft = pair[0], shutil.copytree(pair[1], tmp_path / "draft")
    cluster = start_cluster(1, model, worker={"speculative_tokens": 0})
    wanted = answers(cluster.client)
    cluster.workers["w1"].kill()
    settings = {"draft_model": draft, "draft_quantize": "int8", "speculative_tokens": 4}
    worker = cluster.add_worker(metrics_listen=(metrics := free_address()), **settings)
    wait_until(lambda: [each.worker_id for each in cluster.status().workers] == ["w2"])
    cluster.wait_ready()
    assert f"the draft model {draft} has a KV cache" in worker.log
    assert "(int8)" in worker.log

    assert answers(cluster.client) == wanted
    # With noise of its own, the draft would hardly ever draw the model's token out of so many likely ones.
    before = draft_guesses(metrics)
    sampled = cluster.client.generate("Once", max_tokens=200, ignore_eos=True, temperature=1.5, seed=9)
    checked, accepted = (now - then for now, then in zip(draft_guesses(metrics), before, strict=True))
    assert accepted > checked / 2 > 0
    assert sampled.usage.decode_passes <= 200 - accepted

    def release_and_resume(meanwhile=lambda: None):
        assert cluster.admin.pause().success
        assert cluster.admin.release_memory().success
        meanwhile()
        assert cluster.admin.resume().success
        before = draft_guesses(metrics)
        assert answers(cluster.wait_ready().client) == wanted
        return draft_guesses(metrics) != before

    assert release_and_resume()
    assert not release_and_resume(meanwhile=(draft / "model.safetensors").unlink)
    assert f"serving without the draft model {draft}" in worker.log
    cluster.wait_idle()


def test_a_worker_that_joins_a_released_cluster_loads_its_draft_at_resume(start_cluster, pair):
    cluster = start_cluster(1, pair[0])
    assert cluster.admin.pause().success
    assert cluster.admin.release_memory().success
    worker = cluster.add_worker(draft_model=pair[1], metrics_listen=(metrics := free_address()))
    wait_until(lambda: len(cluster.status().workers) == 2)
    assert "the draft model" not in worker.log
    assert cluster.admin.resume().success
    cluster.wait_ready()
    assert "the draft model" in worker.log

    # The stream moves between a worker with a draft and one without, in one direction or the other.
    assert cluster.stream_through_a_killed_worker().diagnostics.moves == 1
    assert worker.process.poll() is not None or draft_guesses(metrics)[1] > 0
