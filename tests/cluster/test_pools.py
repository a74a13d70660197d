"""Two pools in one scheduler, through real processes. tests/scheduler has the rules, without sockets."""

import shutil
import urllib.request

import pytest

from shoal.client import ShoalError
from tests.harness import free_address, is_serving, wait_until

pytestmark = pytest.mark.slow


def workers_of(cluster):
    wait_until(lambda: is_serving(cluster.admin_address))
    return {each.worker_id: (each.pool, each.state) for each in cluster.status().workers}


def test_a_cluster_grows_a_second_pool_controls_it_alone_and_retires_it(start_cluster, tiny_model, tmp_path):
    first, second = str(tiny_model), str(shutil.copytree(tiny_model, tmp_path / "copy"))
    cluster = start_cluster(worker={"backend": "reference"}, scheduler={"metrics_listen": free_address()})

    def wait_for(**wanted):
        wait_until(lambda: workers_of(cluster) == wanted, f"the workers to be {wanted}")

    # While there is one model, a copy of it joins that pool. It moves when a tokenizer lists it as a second.
    cluster.add_worker(model=second)
    wait_for(w1=(first, "ready"), w2=(first, "ready"))
    lister = cluster.add_tokenizer(model=[first, second])
    wait_for(w1=(first, "ready"), w2=(second, "ready"))
    wait_until(lambda: [each.name for each in cluster.client.list_models()] == [first, second])

    assert [each.worker_id for each in cluster.admin.pause(model=second).results] == ["w2"]
    waiting = cluster.client.submit("a", model=second, max_tokens=2)
    wait_until(lambda: [each.queued_requests for each in cluster.status().pools] == [0, 1])
    assert cluster.client.generate("a", max_tokens=2).diagnostics.worker_ids == ("w1",)
    with urllib.request.urlopen(f"http://{cluster.scheduler.settings['metrics_listen']}/metrics") as reply:
        metrics = reply.read().decode()
    for line in [
        f'shoal_paused{{model="{first}"}} 0',
        f'shoal_requests_waiting{{model="{second}"}} 1',
        f'shoal_workers{{model="{second}",state="paused"}} 1',
    ]:
        assert line in metrics
    with pytest.raises(ShoalError, match="several models"):
        cluster.admin.update_weights(first)

    cluster.scheduler.kill()
    cluster.scheduler.start()
    wait_for(w1=(first, "ready"), w2=(second, "paused"))
    with cluster.fresh_admin() as admin:
        assert admin.resume().success
        assert waiting.result().diagnostics.worker_ids == ("w2",)

        assert admin.retire_model(second).success
        wait_for(w1=(first, "ready"), w2=("", "refused"))
        assert [each.name for each in cluster.client.list_models()] == [first]
        assert admin.move_name("again", model=second).success
    assert cluster.client.generate("a", model="again", max_tokens=2).diagnostics.worker_ids == ("w2",)
    assert lister.process.poll() is None
