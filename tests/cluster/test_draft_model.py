"""A worker with a draft model, through the real services."""

import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.test_metrics import get
from tests.harness import free_address, wait_until

pytestmark = pytest.mark.slow

EAGER = {"module": "tests.eager_draft"}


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


def test_a_draft_saves_passes_and_changes_no_answer(start_cluster, tiny_model, tmp_path):
    draft = shutil.copytree(tiny_model, tmp_path / "draft")
    cluster = start_cluster(worker={"speculative_tokens": 0})
    wanted = answers(cluster.client)
    cluster.workers["w1"].kill()
    settings = EAGER | {"draft_model": draft, "draft_quantize": "int8", "speculative_tokens": 4}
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


def test_a_draft_loads_at_resume_and_takes_up_a_stream_that_began_without_one(start_cluster, tiny_model):
    cluster = start_cluster()
    assert cluster.admin.pause().success
    assert cluster.admin.release_memory().success
    worker = cluster.add_worker(draft_model=tiny_model, metrics_listen=(metrics := free_address()), **EAGER)
    wait_until(lambda: len(cluster.status().workers) == 2)
    assert "the draft model" not in worker.log
    assert cluster.admin.resume().success
    cluster.wait_ready()
    assert "the draft model" in worker.log

    assert cluster.admin.drain("w2").success
    stream = cluster.start_endless()
    assert cluster.admin.drain("w2", undo=True).success
    cluster.workers["w1"].kill()
    wait_until(lambda: draft_guesses(metrics)[1] > 50, "the draft to take up the stream")
    assert cluster.check_undisturbed(stream).diagnostics.moves >= 1


def test_a_draft_runs_whole_beside_a_model_that_is_split(start_cluster, tiny_model):
    settings = {
        "tensor_parallel": 2,
        "draft_model": tiny_model,
        "metrics_listen": (metrics := free_address()),
    }
    cluster = start_cluster(worker=EAGER | settings)
    reply = cluster.client.generate("Once upon a", max_tokens=40, temperature=0, ignore_eos=True)
    checked, accepted = draft_guesses(metrics)
    assert accepted > checked / 2 > 0
    assert reply.usage.decode_passes <= 40 - accepted
    cluster.wait_idle()
