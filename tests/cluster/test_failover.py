"""Streams go on, with the same bits, whatever happens to a worker or the scheduler."""

import grpc
import pytest

from shoal.client import Client, StreamBroken, Unavailable
from tests.harness import ENDLESS, is_serving, wait_until


@pytest.fixture(scope="module")
def pair(start_module_cluster):
    return start_module_cluster(workers=2)


@pytest.mark.parametrize(
    "fault", ["kill", *(pytest.param(each, marks=pytest.mark.slow) for each in ("terminate", "freeze"))]
)
def test_a_stream_moves_off_a_worker_that_goes(pair, fault):
    stream = pair.start_endless()
    worker = pair.workers[first := pair.busy_worker()]
    getattr(worker, fault)()
    wait_until(lambda: first not in [each.worker_id for each in pair.status().workers])
    if fault == "freeze":
        worker.thaw()  # It still has the request, and output for it.
    else:
        assert worker.exit_code() == (0 if fault == "terminate" else -9)
        worker.start()
    assert pair.check_undisturbed(stream).diagnostics.moves == 1
    pair.wait_ready(2).wait_idle()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "terminate"])
def test_streams_and_new_requests_wait_out_a_restart_of_the_scheduler(pair, fault):
    stream = pair.start_endless()
    getattr(pair.scheduler, fault)()
    assert pair.scheduler.exit_code() == (0 if fault == "terminate" else -9)
    late = pair.client.submit("b", max_tokens=3, n=2)
    assert is_serving(pair.address, "shoal.v1.InferenceService")
    pair.scheduler.start()
    assert late.result().usage.completion_tokens == 6
    pair.wait_ready().check_undisturbed(stream)
    pair.wait_idle()


def test_the_wait_for_an_absent_scheduler_has_an_end(start_cluster):
    cluster = start_cluster(workers=0, tokenizer={"scheduler_wait": 0.1})
    cluster.scheduler.kill()
    with pytest.raises(Unavailable, match=r"scheduler .* was away"):
        cluster.client.generate("a")


@pytest.mark.slow
def test_a_draining_tokenizer_sends_its_callers_to_another_replica(pair):
    leaving = pair.add_tokenizer()
    wait_until(lambda: is_serving(leaving.settings["listen"], "shoal.v1.InferenceService"))
    with Client(f"ipv4:{leaving.settings['listen']},{pair.address}") as client:
        stream = client.stream("a", logprobs=True, **ENDLESS)
        next(stream)
        leaving.terminate()
        wait_until(lambda: not is_serving(leaving.settings["listen"]))
        for _ in range(50):
            request_id = client.generate("a", max_tokens=1).request_id
        wait_until(lambda: request_id in pair.tokenizer.log)
        pair.check_undisturbed(stream)
    assert leaving.exit_code() == 0
    # A request is logged when it ends, by the replica that served it.
    assert (stream.request_id in leaving.log, stream.request_id in pair.tokenizer.log) == (True, False)


def test_the_last_worker_and_the_tokenizer_finish_what_they_can_and_end_the_rest_explicitly(start_cluster):
    cluster = start_cluster(tokenizer={"drain_timeout": 1})
    stream = cluster.start_endless(max_tokens=1500)
    (worker := cluster.workers["w1"]).terminate()
    assert (stream.result().finish_reason, worker.exit_code()) == ("length", 0)

    worker.start()
    stream = cluster.wait_ready().start_endless()
    cluster.tokenizer.terminate()
    with pytest.raises(StreamBroken, match="shutting down") as broken:
        stream.result()
    assert (broken.value.code, bool(broken.value.partial.token_ids)) == (grpc.StatusCode.UNAVAILABLE, True)
    assert cluster.tokenizer.exit_code() == 0
    cluster.wait_idle()
