"""Updates that pass their check and then fail to load. The simulation covers the orders of events."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from shoal.client import Unavailable
from tests.faulty_worker import spoil
from tests.harness import is_serving, wait_until

pytestmark = pytest.mark.slow

FAULTY = {"module": "tests.faulty_worker"}
FIELDS = {"max_tokens": 20, "seed": 1, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def trio(start_module_cluster):
    return start_module_cluster(workers=3, worker=FAULTY)


@pytest.fixture
def new(make_tiny_model, tmp_path):
    return make_tiny_model(tmp_path / "new", seed=1)


@contextmanager
def under_load(cluster):
    """Yields the answers, which keep coming. A request that fails raises at the end."""
    done, answers = threading.Event(), []

    def keep_asking():
        while not done.is_set():
            answers.append(cluster.client.stream("a", **FIELDS).result().completions[0])

    with ThreadPoolExecutor(2) as threads:
        callers = [threads.submit(keep_asking) for _ in range(2)]
        try:
            yield answers
        finally:
            done.set()
    assert [each.result() for each in callers] == [None, None]


def weights_of(cluster):
    return {each.worker_id: each.weights_version for each in cluster.status().workers}


def restarted(cluster):
    for worker in cluster.workers.values():
        if worker.process.poll() is not None:
            worker.start()
    return cluster.wait_ready(len(cluster.workers))


def loads_of(cluster, version):
    return sum(f"loading weights {version} " in each.log for each in cluster.workers.values())


@pytest.mark.parametrize("fault", ["fails", "kills"])
def test_an_update_stops_at_the_first_worker_that_cannot_load_it(trio, tiny_model, new, fault):
    assert trio.admin.update_weights(tiny_model, version="old").success
    expected = trio.client.generate("a", **FIELDS).completions[0]
    with under_load(trio) as answers:
        result = trio.admin.update_weights(spoil(new, fault), version=fault)
    assert (result.success, loads_of(trio, fault)) == (False, 1)
    assert result.message.count(f"could not load {fault}") == 1
    assert ("out of memory" if fault == "fails" else "it was lost") in result.message
    assert (trio.status().weights_version, set(weights_of(trio).values())) == ("old", {"old"})
    assert set(answers) == {expected}
    assert list(weights_of(restarted(trio)).values()) == ["old"] * 3


def test_workers_that_have_swapped_go_back_when_a_later_one_fails(trio, tiny_model, new):
    assert trio.admin.update_weights(tiny_model, version="old").success
    expected = trio.client.generate("a", **FIELDS).completions
    with trio.start_endless():  # The worker that has a stream swaps last.
        last = trio.busy_worker()
        call = trio.admin.update_weights.submit(spoil(new, "fails", last), version="new")
        wait_until(lambda: list(weights_of(trio).values()).count("new") == 2)
    result = call.result()
    assert (result.success, result.message.count(f"the update stopped at {last}")) == (False, 2)
    assert list(weights_of(trio.wait_ready(3)).values()) == ["old"] * 3
    assert {each.result().completions for each in [trio.client.submit("a", **FIELDS) for _ in range(6)]} == {
        expected
    }


def test_when_the_old_files_are_gone_each_worker_keeps_what_works_even_across_a_restart(
    trio, tiny_model, new, tmp_path
):
    folder = shutil.copytree(tiny_model, tmp_path / "trainer")
    assert trio.admin.update_weights(folder, version="old").success
    shutil.copytree(new, folder, dirs_exist_ok=True)
    first, failing, last = sorted(trio.workers, key=lambda name: trio.scheduler.log.rindex(f"{name} joined"))
    result = trio.admin.update_weights(spoil(folder, "fails", failing), version="new")  # in that order
    assert (result.success, "has been overwritten" in result.message) == (False, True)
    held = {first: "new", failing: "", last: "old"}
    assert weights_of(trio) == held
    for each in result.results:
        named = f"has the weights {held[each.worker_id]}" if held[each.worker_id] else "has no weights"
        assert named in each.message
    assert trio.client.generate("a", max_tokens=1).token_ids

    trio.scheduler.kill()
    trio.scheduler.start()
    wait_until(lambda: is_serving(trio.admin_address) and weights_of(trio) == held)
    wait_until(lambda: [each.state for each in trio.status().workers].count("ready") == 2)
    assert weights_of(trio) == held
    assert trio.admin.update_weights(new, version="good").success
    assert list(weights_of(trio.wait_ready(3)).values()) == ["good"] * 3


@pytest.mark.parametrize("fault", ["fails", "kills"])
def test_an_update_of_a_released_cluster_that_fails_at_resume_is_undone(trio, tiny_model, new, fault):
    assert trio.admin.update_weights(tiny_model, version="old").success
    stream, version = trio.start_endless(), f"{fault}-at-resume"
    assert trio.admin.pause().success
    assert trio.admin.release_memory().success
    assert trio.admin.update_weights(spoil(new, fault), version=version).success
    result = trio.admin.resume()
    assert (result.success, f"could not load {version}" in result.message) == (False, True)
    assert loads_of(trio, version) == 1
    assert list(weights_of(restarted(trio)).values()) == ["old"] * 3
    trio.check_undisturbed(stream)


def test_a_load_that_hangs_is_no_worker_and_is_given_up(start_cluster, tiny_model, new):
    cluster = start_cluster(worker=FAULTY | {"stall_timeout": 1}, scheduler={"worker_wait": 0.5})
    worker, old = cluster.workers["w1"], cluster.status().weights_version

    # A reader that hangs is left behind, and the worker is none the worse.
    result = cluster.admin.update_weights(spoil(new, "mount stalls"), worker_timeout=0.5)
    assert (result.success, "nothing changed" in result.message) == (False, True)
    assert cluster.client.generate("a", max_tokens=1).token_ids

    hangs = spoil(shutil.copytree(new, new.with_name("other")), "hangs")
    call = cluster.admin.update_weights.submit(hangs, version="new")
    wait_until(lambda: "loading weights new" in worker.log)
    with pytest.raises(Unavailable, match="w1: its load of weights is getting nowhere") as failure:
        cluster.client.generate("a")
    assert (failure.value.reason, worker.process.poll()) == ("NO_WORKER", None)
    assert (worker.exit_code(), "a load of weights has made no progress" in worker.log) == (1, True)
    worker.start()
    assert not call.result().success
    assert weights_of(cluster.wait_ready()) == {"w1": old}


def test_a_newcomer_gives_up_on_files_that_hang_and_a_good_update_rescues_it(start_cluster, new):
    cluster = start_cluster(worker=FAULTY | {"stall_timeout": 1}, scheduler={"worker_wait": 0.5})
    assert cluster.admin.update_weights(new, version="new").success
    cluster.workers["w1"].kill()
    spoil(new, "mount stalls")
    cluster.add_worker()
    cluster.wait_ready(1, state="starting")
    with pytest.raises(Unavailable, match="no worker"):
        cluster.client.generate("a")
    wait_until(lambda: "reading the weights has made no progress" in cluster.scheduler.log)
    (new / "fault").unlink()  # The mount is back, but its old readers hang for good.
    assert cluster.admin.update_weights(new, version="good").success
    assert cluster.client.generate("a", max_tokens=1).completions[0].weights[0].version == "good"
