"""Requests that move between real workers of the same cluster, and the answers that they then give."""

import urllib.request

import pytest

from tests.harness import ENDLESS, free_address, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(start_module_cluster):
    env = {"OTEL_TRACES_EXPORTER": "console", "OTEL_BSP_SCHEDULE_DELAY": "100"}
    scheduler = {"metrics_listen": free_address()}
    return start_module_cluster(workers=2, worker={"kv_cache_tokens": 131_072}, scheduler=scheduler, env=env)


@pytest.fixture(scope="module")
def uneven(start_module_cluster):
    cluster = start_module_cluster(workers=0)
    cluster.add_worker(worker_id="small", kv_cache_tokens=128)
    cluster.add_worker(worker_id="large", kv_cache_tokens=8_192)
    return cluster.wait_ready()


def held_by(cluster, worker_id):
    [status] = [each for each in cluster.status().workers if each.worker_id == worker_id]
    return status.running_requests, status.waiting_requests


def finish_and_compare(cluster, streams, requests):
    """Ends the streams, and returns the answers of those that moved, which must be the undisturbed ones."""
    assert cluster.admin.abort_requests(all=True).success
    answers = [each.result() for each in streams]
    moved = [pair for pair in zip(answers, requests, strict=True) if pair[0].diagnostics.moves]
    again = [cluster.client.submit(**request | {"max_tokens": len(got.token_ids)}) for got, request in moved]
    for (got, _), future in zip(moved, again, strict=True):
        ours, wanted = got.completions[0], future.result().completions[0]
        assert (ours.token_ids, ours.text, ours.logprobs) == (wanted.token_ids, wanted.text, wanted.logprobs)
    cluster.wait_idle()
    return [got for got, _ in moved]


def wait_for_tokens_at(cluster, worker_id):
    def made():
        return next(each.generated_tokens for each in cluster.status().workers if each.worker_id == worker_id)

    before = made()
    wait_until(lambda: made() > before + 200, f"{worker_id} to make tokens")


def moves_counted(cluster, reason):
    with urllib.request.urlopen(f"http://{cluster.scheduler.settings['metrics_listen']}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    moved = [each for each in lines if each.startswith("shoal_requests_moved_total{")]
    [line] = [each for each in moved if f'reason="{reason}"' in each]
    return float(line.split()[-1])


def test_running_streams_spread_to_an_idle_worker_and_traces_and_metrics_say_why(pair):
    assert pair.admin.drain("w2").success
    requests = [ENDLESS | {"prompt": [5 + number], "seed": number, "logprobs": True} for number in range(16)]
    streams = [pair.client.stream(**each) for each in requests]
    wait_until(lambda: held_by(pair, "w1") == (16, 0))
    assert pair.admin.drain("w2", undo=True).success
    wait_until(lambda: held_by(pair, "w2")[0] >= 4, "the streams to spread")
    wait_for_tokens_at(pair, "w2")
    moved = finish_and_compare(pair, streams, requests)
    assert {(each.diagnostics.worker_ids, each.diagnostics.moves) for each in moved} == {(("w1", "w2"), 1)}
    assert moves_counted(pair, "faster") >= len(moved)
    for service in (pair.scheduler, pair.tokenizer):
        wait_until(lambda service=service: '"shoal.move.reason": "faster"' in service.log, "the spans")


def test_requests_that_their_workers_cache_has_no_room_for_go_on_at_a_worker_that_has(pair):
    assert pair.admin.drain(["w1", "w2"]).success
    tight = pair.add_worker(worker_id="tight", kv_cache_tokens=8_192)
    wait_until(lambda: [each.state for each in pair.status().workers] == ["ready", "drained", "drained"])
    options = ENDLESS | {"max_tokens": 7_500, "logprobs": True}
    requests = [options | {"prompt": [5 + number] * 480} for number in range(16)]
    streams = [pair.client.stream(**each) for each in requests]
    wait_until(lambda: held_by(pair, "tight")[1] >= 6 and pair.status().workers[0].preemptions >= 6)
    assert pair.admin.drain("w1", undo=True).success
    wait_until(lambda: held_by(pair, "w1")[0] >= 6, "the waiting requests to move")
    wait_for_tokens_at(pair, "w1")
    assert finish_and_compare(pair, streams, requests)
    assert moves_counted(pair, "waiting") >= 6

    # The same for the completions of one request, of which only some wait.
    assert pair.admin.drain("w1").success
    stream = pair.client.stream("a", n=16, **options)
    next(stream)
    wait_until(lambda: pair.status().workers[0].kv_used_tokens > 7_000)
    assert pair.admin.drain("w1", undo=True).success
    wait_for_tokens_at(pair, "w1")
    assert pair.client.abort(stream.request_id)
    assert stream.result().diagnostics.worker_ids == ("tight", "w1")
    tight.kill()
    assert pair.admin.drain("w2", undo=True).success


@pytest.mark.parametrize("n", [1, 2])
def test_without_max_tokens_the_answer_is_the_same_on_every_route(uneven, n):
    by_route, prompt = {}, [7] * 40

    def ask(number):
        # A stop string ends the answer past the small worker's cache, and long before the large one's.
        answer = uneven.client.generate(
            prompt, ignore_eos=True, seed=1, n=n, logprobs=True, stop=stop, cache_salt=str(number)
        )
        by_route[answer.diagnostics.worker_ids] = answer.completions
        return len(by_route) == 2

    start = uneven.client.generate(prompt, ignore_eos=True, seed=1, n=n, max_tokens=300).completions
    stop = [each.text[-30:] for each in start]
    assert any(map(ask, range(20)))
    assert by_route["small", "large"] == by_route[("large",)]
    assert all(len(each.token_ids) > 128 for each in by_route[("large",)])
    uneven.wait_idle()


def test_a_drained_worker_finishes_what_no_other_can_hold_and_says_so(uneven):
    stream = uneven.start_endless(max_tokens=8_000)
    assert uneven.admin.pause().success
    assert "it finishes 1 request(s) that no other worker can hold" in uneven.admin.drain("large").message
    assert uneven.admin.resume().success
    assert uneven.finish_endless(stream).diagnostics.worker_ids == ("large",)
    assert uneven.admin.drain("large", undo=True).success


def test_a_worker_that_is_told_to_stop_finishes_what_no_other_can_hold(uneven):
    options = {"max_tokens": 3_000, "ignore_eos": True, "seed": 1}
    wanted = uneven.client.generate("a", **options)
    stream = uneven.client.stream("a", **options)
    next(stream)
    uneven.workers["large"].terminate()
    answer = stream.result()
    assert (answer.token_ids, answer.diagnostics.worker_ids) == (wanted.token_ids, ("large",))
    assert uneven.workers["large"].exit_code() == 0
    uneven.workers["large"].start()
    uneven.wait_ready()
