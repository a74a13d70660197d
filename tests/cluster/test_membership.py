"""What operators and load balancers are told about workers that are absent, refused, failed or released."""

import shutil
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.harness import free_address, is_serving, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(tokenizer={"metrics_listen": free_address()})


@pytest.fixture(scope="module")
def other_model(make_tiny_model, tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


def status_of(cluster, worker_id, state):
    def found():
        return [
            each for each in cluster.status().workers if (each.worker_id, each.state) == (worker_id, state)
        ]

    return wait_until(found, f"{worker_id} to be {state}")[0]


def is_ok(address, path):
    with closing(HTTPConnection(address)) as connection:
        connection.request("GET", path)
        return {200: True, 503: False}[connection.getresponse().status]


def test_ready_is_false_while_nothing_can_serve_and_health_stays_true(cluster):
    http, metrics = (cluster.tokenizer.settings[each] for each in ("http_listen", "metrics_listen"))

    def probes():
        return {is_ok(http, "/ready"), is_ok(metrics, "/ready"), is_serving(cluster.address, "ready")}

    def wait_for(ready):
        wait_until(lambda: probes() == {ready}, f"ready to be {ready}")
        assert is_ok(http, "/health")
        assert is_serving(cluster.address, "shoal.v1.InferenceService")

    worker, admin = cluster.workers["w1"], cluster.admin
    for cause, cure in [
        (admin.pause, admin.resume),
        (lambda: admin.drain("w1"), lambda: admin.drain("w1", undo=True)),
        (worker.kill, worker.start),
        (cluster.scheduler.kill, cluster.scheduler.start),
    ]:
        wait_for(True)
        cause()
        wait_for(False)
        cure()
    wait_for(True)
    cluster.admin = cluster.fresh_admin()
    admin.close()


def test_a_worker_of_another_model_is_listed_as_refused_and_logged_once(cluster, other_model):
    stranger = cluster.add_worker(worker_id="stranger", model=other_model)
    status = status_of(cluster, "stranger", "refused")
    assert "check --model" in status.problem
    assert [each.worker_id for each in cluster.admin.flush_cache().results] == ["w1"]
    assert cluster.scheduler.log.count("is refused: this worker's checkpoint") == 1
    stranger.kill()


def test_a_tokenizer_of_another_model_with_the_same_vocabulary_warns_and_names_both(
    cluster, tiny_model, other_model
):
    tokenizer = cluster.add_tokenizer(model=other_model, metrics_listen=free_address())
    wait_until(lambda: is_serving(tokenizer.settings["listen"], "ready"))
    warning = f"WARNING this tokenizer has the model {other_model}, and the workers have {tiny_model};"
    wait_until(lambda: warning in tokenizer.log)
    assert "this tokenizer has the model" not in cluster.tokenizer.log
    tokenizer.kill()


def test_a_worker_joins_a_released_cluster_without_loading_and_serves_after_resume(cluster):
    wanted = cluster.client.generate("a", max_tokens=20, seed=1, ignore_eos=True).token_ids
    assert cluster.admin.pause().success
    assert cluster.admin.release_memory().success
    cluster.workers["w1"].kill()
    # With a cache that fits nowhere, a worker that loaded would exit as it does beside a trainer.
    crowded = cluster.add_worker(worker_id="crowded", kv_cache_tokens=2**31 - 1)
    late = cluster.add_worker(worker_id="late")
    assert [status_of(cluster, each, "released").kv_capacity_tokens for each in ("crowded", "late")] == [0, 0]
    queued = cluster.client.submit("a", max_tokens=20, seed=1, ignore_eos=True)
    wait_until(lambda: cluster.status().queued_requests == 1)

    results = {each.worker_id: each.success for each in cluster.admin.resume().results}
    assert (results, queued.result().token_ids) == ({"crowded": False, "late": True}, wanted)
    assert status_of(cluster, "late", "ready").kv_capacity_tokens > 0
    assert "does not fit" in status_of(cluster, "crowded", "failed").problem
    cluster.wait_idle()
    for worker in (crowded, late):
        worker.kill()
    cluster.workers["w1"].start()
    status_of(cluster, "w1", "ready")


def test_a_worker_that_cannot_load_the_clusters_weights_is_listed_as_failed_until_it_can(
    cluster, other_model, tmp_path
):
    folder = shutil.copytree(other_model, tmp_path / "weights")
    assert cluster.admin.update_weights(str(folder)).success
    folder.rename(tmp_path / "away")
    cluster.add_worker(worker_id="newcomer")
    assert "is not a folder" in status_of(cluster, "newcomer", "failed").problem
    (tmp_path / "away").rename(folder)
    assert status_of(cluster, "newcomer", "ready").problem == ""
