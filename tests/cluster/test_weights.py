"""UpdateWeights, and the desired state that outlives workers and the scheduler."""

import itertools
import json
import os
import re
import runpy
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness import is_serving, wait_until

pytestmark = pytest.mark.slow

PROMPT = list(range(100, 140))
FIELDS = {"max_tokens": 40, "seed": 1, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def models(tiny_model, make_tiny_model, tmp_path_factory):
    return {"a": tiny_model} | {
        name: make_tiny_model(tmp_path_factory.mktemp(name), seed) for seed, name in enumerate("bc", 1)
    }


@pytest.fixture(scope="module")
def fresh(models, start_module_cluster):
    """What a cluster that was started from each model answers."""
    cluster, answers = start_module_cluster(workers=0), {}
    for name, folder in models.items():
        worker = cluster.add_worker(model=folder)
        answers[name] = bits(cluster.wait_ready().client.generate(PROMPT, **FIELDS))
        worker.kill()
        wait_until(lambda: not cluster.status().workers)
    assert len(set(answers.values())) == len(models)
    return answers


@pytest.fixture(scope="module")
def pair(start_module_cluster):
    return start_module_cluster(workers=2)


def bits(answer):
    return answer.token_ids, answer.completions[0].logprobs


def versions(answer):
    return [each.version for each in answer.completions[0].weights]


def serves(cluster, version, expected):
    status, answer = cluster.status(), cluster.client.generate(PROMPT, **FIELDS)
    assert {status.weights_version, *(each.weights_version for each in status.workers)} == {version}
    assert (versions(answer), bits(answer)) == ([version], expected)
    return answer


def test_twenty_updates_under_eight_streams_fail_nothing_and_each_answer_is_its_versions(pair, models, fresh):
    assert pair.admin.update_weights(models["a"], version="a0").success
    done, answers = threading.Event(), []

    def keep_streaming():
        while not done.is_set():
            answers.append(pair.client.stream(PROMPT, **FIELDS).result())

    with ThreadPoolExecutor(8) as threads:
        streams = [threads.submit(keep_streaming) for _ in range(8)]
        try:
            for number, name in zip(range(1, 21), itertools.cycle("bca"), strict=False):
                result = pair.admin.update_weights(models[name], version=(version := f"{name}{number}"))
                assert (result.success, len(result.results)) == (True, 2)
                wait_until(lambda version=version: [version] in map(versions, answers))
        finally:
            done.set()
    assert [each.result() for each in streams] == [None] * 8
    for answer in answers:
        [version] = versions(answer)
        assert bits(answer) == fresh[version[0]]


def test_no_cache_survives_an_update_and_a_rewritten_folder_is_read_again(pair, models, fresh, tmp_path):
    labels = []
    for name in "bc":
        shutil.copytree(models[name], tmp_path, dirs_exist_ok=True)
        assert pair.admin.update_weights(tmp_path).success
        labels.append(pair.status().weights_version)
        assert serves(pair, labels[-1], fresh[name]).usage.cached_tokens == 0
    assert labels[0] != labels[1]
    os.truncate(tmp_path / "model.safetensors", 0)
    serves(pair, labels[-1], fresh["c"])


@pytest.mark.parametrize("fault", ["missing", "truncated", "shapes", "pickle", "vocabulary"])
def test_a_checkpoint_that_cannot_be_used_changes_nothing(
    pair, models, fresh, make_tiny_model, tmp_path, fault
):
    pair.admin.update_weights(models["b"], version="good")
    folder = make_tiny_model(tmp_path / "new", 5, **({"intermediate_size": 48} if fault == "shapes" else {}))
    weights, tokenizer = folder / "model.safetensors", folder / "tokenizer.json"
    match fault:
        case "missing":
            shutil.rmtree(folder)
        case "truncated":
            os.truncate(weights, weights.stat().st_size - 100)
        case "pickle":
            weights.rename(folder / "pytorch_model.bin")
        case "vocabulary":
            tokenizer.write_text(tokenizer.read_text().replace("<reponame>", "<other>"))
    result = pair.admin.update_weights(folder, version="bad")
    cause = {"missing": "not a folder", "shapes": "another model", "pickle": "safetensors"}.get(fault, fault)
    assert (result.success, len(result.results)) == (False, 2)
    assert cause in result.message.replace(str(tmp_path), "")
    assert "nothing changed" in result.message
    serves(pair, "good", fresh["b"])


def test_one_worker_that_cannot_check_stops_the_update_for_all(pair, models, fresh):
    pair.admin.update_weights(models["b"], version="good")
    pair.workers["w2"].freeze()
    try:
        result = pair.admin.update_weights(models["c"], worker_timeout=1)
    finally:
        pair.workers["w2"].thaw()
    assert (result.success, [each.success for each in result.results]) == (False, [True, False])
    serves(pair, "good", fresh["b"])


@pytest.mark.parametrize("why", ["timeout", "pause", "release"])
def test_a_stream_that_must_go_on_with_new_weights_says_where(pair, models, why):
    pair.admin.update_weights(models["a"], version="old")
    stream = pair.start_endless()
    if why != "timeout":
        pair.admin.pause()
    if why == "release":
        pair.admin.release_memory()
    assert pair.admin.update_weights(models["b"], version="new", worker_timeout=1.5).success
    assert pair.admin.resume().success
    answer = pair.finish_endless(stream)
    assert versions(answer) == ["old", "new"]
    cut = answer.completions[0].weights[1].first_token
    fields = FIELDS | {"output_prefix": answer.token_ids[:cut], "max_tokens": len(answer.token_ids)}
    assert pair.client.generate("a", **fields).token_ids == answer.token_ids[cut:]


def test_an_update_waits_for_a_running_stream_while_the_rest_serve_and_outlives_its_caller(
    pair, models, fresh
):
    pair.admin.update_weights(models["a"], version="old")
    stream = pair.start_endless()
    call = pair.admin.update_weights.submit(models["b"], version="new")
    states = [("ready", "new"), ("updating", "old")]
    wait_until(lambda: sorted((each.state, each.weights_version) for each in pair.status().workers) == states)
    call.cancel()
    assert bits(pair.client.generate(PROMPT, **FIELDS)) == fresh["b"]
    assert pair.admin.abort_requests(all=True).success
    assert versions(stream.result()) == ["old"]
    assert pair.admin.flush_cache().success  # It queues behind the update.
    serves(pair, "new", fresh["b"])


def test_a_folder_that_changes_after_its_check_costs_no_worker_its_weights(pair, models, fresh, tmp_path):
    pair.admin.update_weights(models["a"], version="old")
    shutil.copytree(models["b"], tmp_path, dirs_exist_ok=True)
    streams = [pair.start_endless(), pair.start_endless()]
    call = pair.admin.update_weights.submit(tmp_path, version="new")
    wait_until(lambda: pair.status().weights_version == "new")
    shutil.copytree(models["c"], tmp_path, dirs_exist_ok=True)
    loads = [each.log.count("loading weights") for each in pair.workers.values()]
    for stream in streams:
        stream.close()
    assert [each.success for each in call.result().results] == [False, False]
    assert "has changed" in call.result().message
    assert [each.log.count("loading weights") for each in pair.workers.values()] == loads
    serves(pair.wait_ready(), "old", fresh["a"])


def test_a_result_names_the_template_and_the_defaults_that_an_update_does_not_apply(pair, models, tmp_path):
    shutil.copytree(models["b"], tmp_path, dirs_exist_ok=True)
    template = json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"]
    (tmp_path / "chat_template.jinja").write_text(template)
    (tmp_path / "generation_config.json").write_text('{"transformers_version": "9"}')
    assert "not applied" not in pair.admin.update_weights(tmp_path).message
    (tmp_path / "chat_template.jinja").write_text(template + "!")
    (tmp_path / "generation_config.json").write_text('{"top_k": 3, "suppress_tokens": [5]}')
    result = pair.admin.update_weights(tmp_path)
    assert result.success
    changed = "suppress_tokens in generation_config.json, the chat template, top_k in generation_config.json"
    assert re.search(f"not applied.*: {changed}$", result.message)


def test_a_label_that_is_used_again_for_other_contents_is_pointed_out_and_fingerprints_differ(pair, models):
    assert "used before" not in pair.admin.update_weights(models["a"], version="latest").message
    assert "used before" not in pair.admin.update_weights(models["a"], version="latest").message
    first, stream = pair.status().weights_fingerprint, pair.start_endless()
    result = pair.admin.update_weights(models["b"], version="latest", worker_timeout=1.5)
    assert result.success
    assert f"the label latest was used before for other weights ({first[:12]})" in result.message
    status = pair.status()
    assert {each.weights_fingerprint for each in status.workers} == {status.weights_fingerprint} != {first}
    spans = pair.finish_endless(stream).completions[0].weights
    assert [(each.version, each.fingerprint) for each in spans] == [
        ("latest", first),
        ("latest", status.weights_fingerprint),
    ]


def test_a_worker_that_dies_before_its_swap_is_a_failed_result_and_comes_back_updated(pair, models, fresh):
    stream = pair.start_endless()
    victim = pair.workers[pair.busy_worker()]
    call = pair.admin.update_weights.submit(models["c"], version="newer")
    wait_until(lambda: "newer" in [each.weights_version for each in pair.status().workers])
    victim.kill()
    assert (sorted(each.success for each in call.result().results), "was lost" in call.result().message) == (
        [False, True],
        True,
    )
    stream.close()
    victim.start()
    serves(pair.wait_ready(2), "newer", fresh["c"])


def test_desired_state_survives_a_restart_in_mid_update_and_one_of_the_whole_cluster(
    start_cluster, models, fresh
):
    cluster = start_cluster(workers=2)
    cluster.admin.configure(max_running=5, max_batch_size=3)
    stream = cluster.start_endless()
    old, holder = cluster.status().weights_version, cluster.workers[cluster.busy_worker()]
    cluster.admin.update_weights(models["b"], version="new", no_wait=True)
    wait_until(lambda: "new" in [each.weights_version for each in cluster.status().workers])
    cluster.scheduler.kill()
    holder.freeze()  # So that the worker with the new weights is back first.
    cluster.scheduler.start()
    wait_until(lambda: is_serving(cluster.admin_address) and cluster.status().workers)
    wait_until(lambda: cluster.status().queued_requests)
    holder.thaw()
    assert versions(cluster.finish_endless(stream)) == [old]
    wait_until(lambda: {each.weights_version for each in cluster.status().workers} == {"new"})
    serves(cluster.wait_ready(), "new", fresh["b"])

    cluster.admin.pause()
    for service in (everything := [cluster.scheduler, *cluster.workers.values()]):
        service.kill()
    for service in everything:
        service.start()
    status = cluster.wait_ready(state="paused").status()
    assert (status.paused, status.batching.max_running, status.batching.max_batch_size) == (True, 5, 3)
    cluster.admin.resume()
    serves(cluster, "new", fresh["b"])

    # The saved weights belong to the model that the cluster was started from.
    for worker in cluster.workers.values():
        worker.kill()
    cluster.add_worker(model=models["c"])
    assert bits(cluster.wait_ready().client.generate(PROMPT, **FIELDS)) == fresh["c"]

    cluster.scheduler.kill()
    (cluster.folder / "state" / "state.json").write_text('{"format": 1, "check')
    cluster.scheduler.start()
    assert cluster.scheduler.exit_code() == 1
    assert "state.json is damaged" in cluster.scheduler.log.splitlines()[-1]


def test_a_scheduler_without_its_state_warns_that_live_workers_go_back_to_their_own_weights(
    pair, models, fresh
):
    assert pair.admin.update_weights(models["a"]).success
    own = pair.status().weights_version
    assert pair.admin.update_weights(models["b"], version="trained").success
    pair.scheduler.kill()
    shutil.rmtree(pair.folder / "state")
    pair.scheduler.start()
    serves(pair.wait_ready(), own, fresh["a"])
    assert re.search(rf"WARNING w1 has the weights trained .* goes back to {own}", pair.scheduler.log)


def test_a_state_that_release_0_1_0_wrote_brings_a_new_cluster_to_its_weights(start_cluster, tmp_path):
    trained = shutil.copytree("examples/tiny-diffusion", tmp_path / "step-7")
    contents = (trained / "model.safetensors").read_bytes()
    (trained / "model.safetensors").write_bytes(contents[:-2] + bytes(2))
    saved = Path(__file__).with_name("released_state.json").read_text()
    (tmp_path / "state.json").write_text(saved.replace("/tmp/models/step-7", str(trained)))
    cluster = start_cluster(model="examples/tiny-diffusion", scheduler={"state_dir": tmp_path})
    assert versions(cluster.client.generate([5], max_tokens=4)) == ["step-7"]
    assert cluster.status().batching.max_running == 5


def test_the_rollout_example_runs(pair, models, monkeypatch, capsys):
    pair.admin.update_weights(models["a"])
    monkeypatch.setenv("SHOAL_ADDRESS", pair.address)
    monkeypatch.setenv("SHOAL_ADMIN_ADDRESS", pair.admin_address)
    monkeypatch.setattr(sys, "argv", ["rollout_loop.py", "--rounds", "2"])
    runpy.run_path("examples/rollout_loop.py", run_name="__main__")
    assert "weights round-1" in capsys.readouterr().out
    assert pair.status().weights_version == "round-2"
