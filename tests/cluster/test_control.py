"""Admin calls on two real workers, some of them dead or frozen."""

import json
from pathlib import Path

import grpc
import psutil
import pytest

from shoal.client import InvalidRequest, Timeout
from tests.harness import ENDLESS, wait_until


@pytest.fixture(scope="module")
def pair(start_module_cluster, tmp_path_factory):
    return start_module_cluster(workers=2, worker={"profile_dir": tmp_path_factory.mktemp("profiles")})


@pytest.fixture(autouse=True)
def _left_as_found(request):
    yield
    if "pair" in request.fixturenames:
        request.getfixturevalue("pair").wait_ready().wait_idle()


def test_a_call_before_any_request_merges_every_workers_result(pair):
    result = pair.admin.flush_cache()
    assert (result.success, result.done, [each.worker_id for each in result.results]) == (
        True,
        True,
        ["w1", "w2"],
    )
    assert result.message == " | ".join(each.message for each in result.results)
    assert pair.admin.get_operation(result.operation_id) == result
    status = pair.status()
    assert {each.weights_version for each in status.workers} == {status.weights_version} != {""}
    assert all(each.kv_capacity_tokens and each.hostname and each.device for each in status.workers)


def test_a_frozen_worker_is_a_failed_result_and_its_late_reply_counts_for_no_other_call(pair):
    pair.workers["w2"].freeze()
    try:
        for limit in ({"worker_timeout": 0.3}, {"timeout": 1}):
            result = pair.admin.flush_cache(**limit)
            assert (result.success, [each.success for each in result.results]) == (False, [True, False])
            assert "w2 did not answer" in result.message
        assert [each.state for each in pair.admin.get_cluster(timeout=1).workers] == ["ready", "unresponsive"]
        following = pair.admin.configure.submit()
    finally:
        pair.workers["w2"].thaw()
    assert following.result().success
    assert "flushed" not in following.result().message


def test_changes_queue_in_order_while_status_and_aborts_go_past_them(pair):
    pair.workers["w2"].freeze()
    try:
        begun = pair.admin.configure.submit(max_running=3)
        wait_until(lambda: pair.admin.get_cluster(timeout=0.3).batching.max_running == 3)
        begun.cancel()
        with pytest.raises(Timeout):
            pair.admin.configure(max_batch_size=7, timeout=0.1)
        queued = [pair.admin.configure(max_step_tokens=size, no_wait=True) for size in (30, 20, 10)]
        assert pair.admin.abort_requests(all=True, worker_timeout=0.3).results[0].success
        assert not any(pair.admin.get_operation(each.operation_id).done for each in queued)
    finally:
        pair.workers["w2"].thaw()
    wait_until(lambda: pair.admin.get_operation(queued[-1].operation_id).done)
    assert all(pair.admin.get_operation(each.operation_id).success for each in queued)
    limits = pair.status().batching
    assert (limits.max_running, limits.max_batch_size, limits.max_step_tokens) == (3, 32, 10)
    assert pair.admin.configure(reset=True).success
    assert pair.status().batching.max_running == 64


def test_a_worker_that_dies_in_a_call_fails_it_and_one_that_joins_gets_the_change(start_cluster):
    cluster = start_cluster(workers=2)
    cluster.workers["w2"].freeze()
    call = cluster.admin.pause.submit()
    wait_until(lambda: cluster.admin.get_cluster(timeout=0.3).paused)
    cluster.workers["w2"].kill()
    assert [(each.worker_id, each.success) for each in call.result().results] == [("w1", True), ("w2", False)]
    assert "w2" in call.result().results[1].message

    cluster.admin.configure(max_running=1)
    cluster.admin.drain("w1")
    futures = [cluster.client.submit("a", **ENDLESS) for _ in range(3)]
    cluster.add_worker()
    wait_until(lambda: [each.state for each in cluster.status().workers] == ["drained", "paused"])
    assert cluster.status().queued_requests == len(futures)
    assert cluster.admin.resume().success
    assert cluster.busy_worker() == "w3"
    assert cluster.status().queued_requests == 2


@pytest.mark.parametrize(("mode", "queued", "holds_cache"), [("freeze", 1, True), ("requeue", 2, False)])
def test_a_pause_stops_generation_and_the_answer_is_the_same_after_it(pair, mode, queued, holds_cache):
    stream = pair.start_endless()
    assert pair.admin.pause(mode).success
    late = pair.client.submit("b", max_tokens=1)
    wait_until(lambda: pair.status().queued_requests == queued)
    wait_until(lambda: any(each.kv_used_tokens for each in pair.status().workers) == holds_cache)
    made = pair.tokens_made()
    assert pair.admin.flush_cache().success
    assert ([each.state for each in pair.status().workers], pair.tokens_made()) == (["paused"] * 2, made)
    assert pair.admin.resume().success
    assert late.result().token_ids
    pair.check_undisturbed(stream)


def test_a_pause_that_aborts_ends_running_requests(pair):
    stream = pair.start_endless()
    assert pair.admin.pause("abort").success
    assert stream.result().finish_reason == "aborted"
    assert pair.admin.resume().success


def test_abort_requests_ends_a_prefix_or_all_whether_queued_or_running(pair):
    running = [pair.start_endless(request_id=name) for name in ("job/1", "other")]
    pair.admin.pause()
    queued = [pair.client.submit("a", request_id=name) for name in ("job/2", "my job/3")]
    wait_until(lambda: pair.status().queued_requests == 2)
    result = pair.admin.abort_requests("job/")
    assert (result.success, "aborted 1 of its requests, and 1 in the queue" in result.message) == (True, True)
    assert [running[0].result().finish_reason, queued[0].result().finish_reason] == ["aborted"] * 2
    assert pair.status().queued_requests == 1
    wait_until(lambda: sum(each.running_requests for each in pair.status().workers) == 1)
    assert pair.admin.abort_requests(all=True).success
    assert [running[1].result().finish_reason, queued[1].result().finish_reason] == ["aborted"] * 2
    pair.admin.resume()


def test_a_drain_moves_a_workers_streams_and_can_be_undone(pair):
    stream = pair.start_endless()
    result = pair.admin.drain(first := pair.busy_worker())
    assert (result.success, [each.worker_id for each in result.results]) == (True, [first])
    assert {each.worker_id: each.state for each in pair.status().workers}[first] == "drained"
    assert first not in pair.client.generate("a", max_tokens=1).diagnostics.worker_ids
    times = pair.check_undisturbed(stream).diagnostics
    assert (times.moves, times.worker_ids[0], len(times.worker_ids)) == (1, first, 2)
    assert pair.admin.drain(first, undo=True).success


def test_control_reaches_saturated_workers_and_new_limits_take_hold(pair):
    futures = [pair.client.submit("a", **ENDLESS) for _ in range(12)]
    wait_until(lambda: sum(each.running_requests for each in pair.status().workers) == 12)
    assert pair.admin.flush_cache().success
    assert pair.admin.configure(max_running=2, batch_wait_timeout=0.5).success
    wait_until(lambda: [each.running_requests for each in pair.status().workers] == [2, 2])
    assert pair.status().batching.batch_wait_timeout == 0.5
    assert all(each.cancel() for each in futures)
    pair.admin.configure(reset=True)


def test_a_step_larger_than_a_worker_set_memory_aside_for_is_refused_with_the_limit(start_cluster):
    cluster = start_cluster(workers=0)
    assert "kept for those that join" in cluster.admin.configure(max_step_tokens=64).message
    cluster.add_worker(
        backend="triton", device="cpu", max_step_tokens=32, kv_cache_tokens=64, stall_timeout=60
    )
    cluster.wait_ready()
    assert "w1 has memory for a max_step_tokens of 32, not 64" in cluster.scheduler.log
    with pytest.raises(InvalidRequest, match=r"max_step_tokens \(33\) is over the 32 that w1"):
        cluster.admin.configure(max_step_tokens=33)
    assert cluster.admin.configure(max_step_tokens=32).success


@pytest.mark.slow
def test_a_profile_is_a_trace_of_that_many_steps_and_an_idle_worker_says_that_it_has_none(pair):
    with pair.start_endless():
        busy = pair.busy_worker()
        call = pair.admin.profile.submit(3, worker_timeout=60)
        wait_until(lambda: list(pair.workers[busy].settings["profile_dir"].glob(f"{busy}-*")))
        with pair.start_endless():
            result = call.result()
    assert result.success
    for each in result.results:
        assert "wrote 3 steps" in each.message
        events = json.loads(Path(each.message.split(" to ")[1]).read_text())["traceEvents"]
        assert any("shoal::attend" in event["name"] and event["dur"] > 0 for event in events)
    pair.wait_idle()
    idle = pair.admin.profile(1, worker_timeout=1)
    assert (idle.success, "no step ran" in idle.message) == (False, True)


@pytest.mark.parametrize(
    ("call", "code", "named"),
    [
        (lambda admin: admin.release_memory(), "FAILED_PRECONDITION", "Pause"),
        (lambda admin: admin.drain(["w1", "nobody"]), "NOT_FOUND", "nobody"),
        (lambda admin: admin.drain([]), "INVALID_ARGUMENT", "worker_ids"),
        (lambda admin: admin.get_operation("forgotten"), "NOT_FOUND", "forgotten"),
        (lambda admin: admin.abort_requests(""), "INVALID_ARGUMENT", "id_prefix"),
        (lambda admin: admin.abort_requests("a", all=True), "INVALID_ARGUMENT", "exactly one"),
        (
            lambda admin: admin.configure(max_running=2, max_batch_size=0),
            "INVALID_ARGUMENT",
            "max_batch_size",
        ),
        (lambda admin: admin.configure(batch_wait_timeout=1e6), "INVALID_ARGUMENT", "batch_wait_timeout"),
        (lambda admin: admin.update_weights(""), "INVALID_ARGUMENT", "source"),
        (lambda admin: admin.profile(0), "INVALID_ARGUMENT", "steps"),
        (lambda admin: admin.pause(worker_timeout=1e6), "INVALID_ARGUMENT", "options.timeout"),
    ],
)
def test_a_wrong_call_is_a_status_and_changes_nothing(pair, call, code, named):
    before = pair.status()
    with pytest.raises(InvalidRequest, match=named) as refusal:
        call(pair.admin)
    assert (refusal.value.code, pair.status()) == (grpc.StatusCode[code], before)
    assert len(refusal.value.trace_id) == 32
    assert "RequestError" in refusal.value.remote_traceback


def test_the_inference_port_shows_no_traceback(pair):
    with pytest.raises(InvalidRequest) as refusal:
        pair.client.generate("a", n=0)
    assert refusal.value.remote_traceback == ""


def test_a_call_that_fails_after_no_wait_says_so_in_its_operation(pair):
    operation_id = pair.admin.release_memory(no_wait=True).operation_id
    wait_until(lambda: pair.admin.get_operation(operation_id).done)
    result = pair.admin.get_operation(operation_id)
    assert (result.success, "call Pause first" in result.message) == (False, True)


def test_released_memory_really_returns_and_a_frozen_stream_goes_on_after_resume(real_cluster):
    process = psutil.Process(real_cluster.workers["w1"].process.pid)
    fields = {"max_tokens": 40, "seed": 1, "ignore_eos": True, "logprobs": True}
    stream = real_cluster.client.stream("Once upon a time", **fields)
    next(stream)
    real_cluster.admin.pause()
    before = process.memory_info().rss
    assert real_cluster.admin.release_memory().success
    assert before - process.memory_info().rss > 250e6  # The weights are 269 MB.
    assert real_cluster.status().workers[0].state == "released"
    assert real_cluster.admin.resume().success
    assert (
        stream.result().completions == real_cluster.client.generate("Once upon a time", **fields).completions
    )
