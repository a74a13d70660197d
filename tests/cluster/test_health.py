"""Services that hang while their ports still answer, and requests that kill workers."""

import grpc
import pytest

from shoal.client import Client, ShoalError
from tests.faulty_tokenizer import HANG_SIGNAL, WAKE_SIGNAL
from tests.faulty_worker import CRASH, HANG, HANG_HOLDING_THE_GIL, SLOW
from tests.harness import ENDLESS, is_serving, wait_until

pytestmark = pytest.mark.slow

FAULTY = {"module": "tests.faulty_worker"}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(workers=0)


@pytest.fixture(autouse=True)
def _no_worker_is_left(cluster):
    yield
    for worker in cluster.workers.values():
        worker.kill()
    cluster.wait_ready(0)


@pytest.mark.parametrize("token", [HANG, HANG_HOLDING_THE_GIL])
def test_a_worker_whose_step_hangs_is_taken_out_and_its_streams_move(cluster, token):
    faulty = cluster.add_worker(**FAULTY, stall_timeout=3)
    address = cluster.wait_ready().status().workers[0].address
    stream = cluster.start_endless()
    trigger = cluster.client.submit([token], max_tokens=2)
    if token == HANG:
        wait_until(lambda: cluster.status().workers[0].running_requests == 2)
        assert is_serving(address)
    healthy = cluster.add_worker().settings["worker_id"]
    assert trigger.result().diagnostics.worker_ids == (healthy,)
    assert cluster.check_undisturbed(stream).diagnostics.moves == 1
    why = "a step has made no progress for 3 s" if token == HANG else "the interpreter hangs"
    assert (faulty.exit_code(), why in faulty.log) == (1, True)


def test_a_tokenizer_that_hangs_with_the_gil_held_has_its_work_cancelled_and_goes_on_when_it_wakes(cluster):
    cluster.add_worker()
    tokenizer = cluster.add_tokenizer(module="tests.faulty_tokenizer")
    wait_until(lambda: is_serving(tokenizer.settings["listen"], "shoal.v1.InferenceService"))
    bystander = cluster.wait_ready().start_endless()
    with Client(tokenizer.settings["listen"]) as client:
        stream = client.stream("a", logprobs=True, **ENDLESS)
        next(stream)
        assert cluster.admin.pause().success  # So that neither stream reaches its end meanwhile.
        tokenizer.process.send_signal(HANG_SIGNAL)
        wait_until(lambda: "has been silent for 8 s" in cluster.scheduler.log)
        assert cluster.admin.resume().success
        wait_until(lambda: _held(cluster) == 1)
        tokenizer.process.send_signal(WAKE_SIGNAL)
        wait_until(lambda: _held(cluster) == 2)
        cluster.check_undisturbed(stream)
    bystander.close()
    assert cluster.scheduler.log.count("the tokenizer at") == 1
    tokenizer.kill()


def _held(cluster):
    return sum(each.running_requests + each.waiting_requests for each in cluster.status().workers)


def test_a_slow_step_is_not_a_hang(cluster):
    worker = cluster.add_worker(**FAULTY, stall_timeout=1)
    answer = cluster.wait_ready().client.generate([SLOW], max_tokens=2)
    assert (answer.diagnostics.prefill_seconds > 3, answer.diagnostics.moves, worker.process.poll()) == (
        True,
        0,
        None,
    )


def test_a_request_that_kills_workers_is_isolated_and_failed_and_its_neighbours_finish(cluster):
    cluster.admin.pause()
    prompts = [[5], [CRASH], [6]]
    futures = [cluster.client.submit(each, max_tokens=20, seed=1) for each in prompts]
    wait_until(lambda: cluster.status().queued_requests == 3)
    cluster.admin.resume()
    worker, deaths = cluster.add_worker(**FAULTY), 0
    while deaths < 3:
        assert worker.exit_code() == 3
        deaths += 1
        worker.start()
    with pytest.raises(ShoalError, match="3 workers died") as failure:
        futures[1].result()
    assert (failure.value.code, failure.value.reason) == (grpc.StatusCode.INTERNAL, "KILLS_WORKERS")
    for number in (0, 2):
        assert (
            futures[number].result().text
            == cluster.client.generate(prompts[number], max_tokens=20, seed=1).text
        )
    assert worker.process.poll() is None
