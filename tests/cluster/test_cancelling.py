"""Hanging up, aborting, deadlines and request ids."""

import grpc
import pytest

from shoal.client import Client, InvalidRequest, Timeout
from tests.harness import ENDLESS, is_serving, wait_until


@pytest.fixture(scope="module")
def small(start_module_cluster):
    """Two requests run at once, and the rest queue. There are two tokenizers."""
    cluster = start_module_cluster(worker={"max_running": 2})
    address = cluster.add_tokenizer().settings["listen"]
    wait_until(lambda: is_serving(address, "shoal.v1.InferenceService"))
    with Client(address) as cluster.other:
        yield cluster


def running(cluster, request_id, client=None):
    stream = (client or cluster.client).stream("a", request_id=request_id, **ENDLESS)
    next(stream)
    return stream


def made(cluster):
    return cluster.status().workers[0].generated_tokens


@pytest.mark.parametrize("streamed", [False, True])
def test_hanging_up_in_mid_answer_stops_the_work_and_frees_the_id(small, streamed):
    before = made(small)
    call = (small.client.stream if streamed else small.client.submit)("a", request_id="r", **ENDLESS)
    small.busy_worker()
    call.close() if streamed else call.cancel()
    small.wait_idle()
    assert made(small) - before < ENDLESS["max_tokens"] / 10
    assert small.other.generate("a", request_id="r", max_tokens=1).token_ids


@pytest.mark.parametrize("how", ["cancel", "close", "abort", "expire"])
def test_a_request_that_goes_while_queued_never_starts(small, how):
    prompt = list(range(1000, 1100))
    with running(small, "a"), running(small, "b"):
        fields = {"request_id": "queued", "cache_salt": how, "timeout": 1 if how == "expire" else None}
        call = (small.client.stream if how == "close" else small.client.submit)(prompt, **fields)
        if how == "expire":
            with pytest.raises(Timeout):
                call.result()
        else:
            wait_until(lambda: small.status().queued_requests == 1)
        if how == "abort":
            assert small.other.abort("queued")
            assert (call.result().finish_reason, call.result().token_ids) == ("aborted", ())
        elif how != "expire":
            getattr(call, how)()
        wait_until(lambda: small.status().queued_requests == 0)
    small.wait_idle()
    again = small.client.generate(prompt, request_id="queued", cache_salt=how, max_tokens=1)
    assert again.usage.cached_tokens == 0


@pytest.mark.parametrize("through", ["client", "other"])
def test_abort_ends_exactly_that_id_whichever_replica_took_it(small, through):
    client = getattr(small, through)
    with running(small, "r1") as first, running(small, "r10") as second:
        assert client.abort("r1")
        answer = first.result()
        assert (answer.finish_reason, answer.usage.completion_tokens) == ("aborted", len(answer.token_ids))
        wait_until(lambda: small.status().workers[0].running_requests == 1)
        assert [client.abort("r1"), client.abort("r"), client.abort("r10")] == [False, False, True]
        assert second.result().finish_reason == "aborted"
    with pytest.raises(InvalidRequest, match="request_id is empty"):
        client.abort("")
    small.wait_idle()


@pytest.mark.parametrize("through", ["client", "other"])
def test_a_second_live_request_with_one_id_is_refused_and_the_first_goes_on(small, through):
    with running(small, "twin") as first:
        with pytest.raises(InvalidRequest, match="'twin' is still running") as refusal:
            getattr(small, through).generate("b", request_id="twin", max_tokens=1)
        assert refusal.value.code == grpc.StatusCode.ALREADY_EXISTS
        assert small.other.abort("twin")
        tokens = first.result().token_ids
    assert tokens == small.client.generate("a", **ENDLESS | {"max_tokens": len(tokens)}).token_ids


@pytest.mark.slow
def test_large_inputs_hold_up_only_each_other_and_can_be_aborted_while_they_wait(small):
    large = [small.client.tokenize.submit("1234 " * 100_000) for _ in range(3)]
    assert small.client.generate("a", max_tokens=1).token_ids
    waiting = small.client.submit(" information" * 8_000, request_id="early")
    wait_until(lambda: small.client.abort("early"))
    assert not all(each.done() for each in large)
    assert (waiting.result().finish_reason, waiting.result().diagnostics.worker_ids) == ("aborted", ())
    assert [len(each.result()) for each in large] == [500_000] * 3


def test_an_id_can_be_used_again_at_once(small):
    for _ in range(50):
        assert small.client.generate("a", request_id="again", max_tokens=1).request_id == "again"


def test_a_deadline_in_mid_answer_stops_the_work(small):
    with pytest.raises(Timeout):
        small.client.generate("a", timeout=0.2, **ENDLESS)
    small.wait_idle()


@pytest.mark.slow
def test_a_reader_that_stalls_holds_up_nobody_and_loses_nothing(small):
    fields = {"max_tokens": 1500, "top_logprobs": 20, "ignore_eos": True, "seed": 1}
    stalled = small.client.stream("a", **fields)
    next(stalled)
    assert small.client.generate("a", **fields).completions == stalled.result().completions


def test_a_dead_tokenizers_requests_are_cancelled_everywhere(small):
    with running(small, "orphan", small.other):
        small.services[-1].kill()
        small.wait_idle()
    assert small.client.generate("a", request_id="orphan", max_tokens=1).token_ids
