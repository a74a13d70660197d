"""A rolling upgrade from release 0.1.0 and back, with that release's own code from git's history."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from shoal.client import ShoalError
from shoal.common.release import THIS_RELEASE
from tests.harness import ENDLESS, is_serving, wait_until

FIRST_RELEASE_COMMIT = "5588d19"
NEW = THIS_RELEASE.version


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The variables with which a service runs that release."""
    command = ["git", "archive", FIRST_RELEASE_COMMIT, "client", "services"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("this clone lacks the history of release 0.1.0")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": os.pathsep.join(str(folder / each) for each in ("client", "services"))}


def replace(service, env):
    service.terminate()
    assert service.exit_code() == 0
    service.env = env
    service.start()


def test_a_stream_outlives_an_upgrade_and_the_way_back(start_cluster, old, tiny_model):
    # The reference back end compiles nothing, and each release would compile kernels of its own.
    cluster = start_cluster(env=old, worker={"backend": "reference"})
    cluster.env = {}
    options = ENDLESS | {"temperature": 0}
    stream = cluster.client.stream("a", **options)
    next(stream)

    def goes_on_at(*versions):
        wait_until(lambda: is_serving(cluster.admin_address))
        wait_until(lambda: [each.shoal_version for each in cluster.status().workers] == list(versions))
        made = cluster.tokens_made()
        wait_until(lambda: cluster.tokens_made() > made + 20, "more tokens")

    # In the wrong order, the new services name both releases and wait.
    new_worker, new_tokenizer = cluster.add_worker(), cluster.add_tokenizer()
    refusal = f"is Shoal 0.1.0, and this service is {NEW}; upgrade the scheduler first"
    wait_until(lambda: refusal in new_worker.log and refusal in new_tokenizer.log)
    goes_on_at("")

    replace(cluster.scheduler, {})
    goes_on_at("0.1.0", NEW)
    wait_until(lambda: is_serving(new_tokenizer.settings["listen"], "ready"))
    with cluster.fresh_admin() as admin:
        assert admin.drain("w2").success  # So that the old worker has the stream, whichever joined first.
        assert admin.pause().success
        assert admin.release_memory().success
        assert admin.resume().success
        goes_on_at("0.1.0", NEW)
        assert admin.drain("w2", undo=True).success
        with pytest.raises(ShoalError, match=r"w1 .*0\.1\.0"):
            admin.update_weights(str(tiny_model))
        assert "w1, of Shoal 0.1.0: it has no slots" in admin.load_adapter(str(tiny_model), "tuned").message
        with pytest.raises(ShoalError, match="finish the upgrade"):
            admin.move_name("chat", model=str(tiny_model))
    cluster.workers["w1"].terminate()
    goes_on_at(NEW)
    assert "has been silent" not in cluster.scheduler.log

    new_tokenizer.kill()
    cluster.workers["w1"].exit_code()
    cluster.workers["w1"].start()
    goes_on_at("0.1.0", NEW)
    new_worker.terminate()
    goes_on_at("0.1.0")
    cluster.scheduler.terminate()
    assert cluster.scheduler.exit_code() == 0
    (cluster.folder / "state" / "state.format-1.json").replace(cluster.folder / "state" / "state.json")
    cluster.scheduler.env = old
    cluster.scheduler.start()
    goes_on_at("")

    answer = cluster.finish_endless(stream)
    assert set(answer.diagnostics.worker_ids) == {"w1", "w2"}
    wanted = cluster.client.generate("a", **options | {"max_tokens": min(500, len(answer.token_ids))})
    assert answer.token_ids[:500] == wanted.token_ids
