"""Grammars that cost a worker far too much, through all three services."""

import json
from contextlib import suppress

import psutil
import pytest

from shoal.client import InvalidRequest, Overloaded
from tests.harness import wait_until
from tests.hostile.grammars import HOSTILE_GRAMMARS

pytestmark = pytest.mark.slow

SLOTS, QUEUE = 8, 6
# The slowest to fail, and those that may succeed, are left to the chaos test and to the benchmark.
FAILING = [
    "ambiguous_prefix",
    "arithmetic_prefix",
    "ambiguous_answer",
    "forced_text",
    "regex_repetition",
    "backtracking_check",
    "reference_check",
]


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(worker={"max_running": SLOTS}, scheduler={"max_queue": QUEUE})


def grammar_processes(cluster):
    return psutil.Process(cluster.workers["w1"].process.pid).children(recursive=True)


def freeze_compile(cluster, schema, **fields):
    """Starts a request whose grammar will not finish compiling."""
    cluster.admin.prepare_grammar(regex="a")  # starts the fork server
    before = set(grammar_processes(cluster))
    request = cluster.client.submit("a", json_schema=schema, max_tokens=1, **fields)

    def slow_compile():
        for process in set(grammar_processes(cluster)) - before:
            # A request that was cancelled a moment ago can still get its process, which ends at once.
            with suppress(psutil.NoSuchProcess):
                if sum(process.cpu_times()[:2]) > 0.2:
                    return process
        return None

    wait_until(slow_compile, "the compile to turn out slow").suspend()
    return request


def slow_schema(name):
    alternatives = [{"const": name}, *({"const": str(number)} for number in range(22_000))]
    return json.dumps({"oneOf": alternatives}, separators=",:")


def held(cluster):
    status = cluster.status()
    return status.workers[0].waiting_requests, status.queued_requests


@pytest.mark.parametrize("name", FAILING)
def test_a_costly_grammar_fails_alone_with_its_reason(cluster, name):
    ordinary = {"regex": "[0-9]{20}", "temperature": 1, "seed": 2}
    alone = cluster.client.generate("a", **ordinary).text
    hostile = cluster.client.submit(**HOSTILE_GRAMMARS[name](cluster.client))
    assert cluster.client.generate("a", **ordinary).text == alone
    with pytest.raises(InvalidRequest) as failure:
        hostile.result()
    assert failure.value.reason == "GRAMMAR_TOO_COSTLY"
    cluster.wait_idle()


def test_a_sequence_whose_mask_never_comes_holds_up_no_other_and_goes_on_unchanged(cluster):
    options = {"regex": "[0-9]{1500}", "temperature": 1, "seed": 2}
    cluster.admin.prepare_grammar(regex="a")
    before = set(grammar_processes(cluster))
    plain, guided = cluster.start_endless(), cluster.client.stream("a", **options)
    next(guided)
    (process,) = set(grammar_processes(cluster)) - before
    process.suspend()
    try:
        assert cluster.client.generate("a", choices=["beside it"]).text == "beside it"
        cluster.check_undisturbed(plain)
        assert cluster.status().workers[0].running_requests == 1
    finally:
        process.resume()
    assert guided.result().text == cluster.client.generate("a", **options).text


def test_requests_that_wait_for_a_grammar_fill_the_worker_and_then_the_queue(cluster):
    schema = slow_schema("fill")
    first = freeze_compile(cluster, schema)
    requests = []
    try:
        for count in range(2, SLOTS + QUEUE + 1):
            requests.append(cluster.client.submit("a", json_schema=schema, max_tokens=1))
            wait_until(lambda count=count: held(cluster) == (min(count, SLOTS), max(0, count - SLOTS)))
        with pytest.raises(Overloaded, match="queue is full"):
            cluster.client.generate("a", json_schema=schema, max_tokens=1)
        assert not any(each.done() for each in (first, *requests))
    finally:
        for each in (first, *requests):
            each.cancel()
    cluster.wait_idle()


def test_one_request_for_many_completions_that_waits_for_its_grammar_leaves_room_for_others(cluster):
    many = freeze_compile(cluster, slow_schema("many"), n=4 * SLOTS)
    assert cluster.client.generate("a", choices=["beside it"]).text == "beside it"
    assert many.cancel()
    cluster.wait_idle()


def test_a_higher_priority_passes_requests_that_wait_for_a_grammar(cluster):
    schema = slow_schema("pass")
    first = freeze_compile(cluster, schema)
    requests = [cluster.client.submit("a", json_schema=schema, max_tokens=1) for _ in range(SLOTS)]
    try:
        assert cluster.client.generate("a", choices=["urgent"], priority=1).text == "urgent"
        assert not first.done()
    finally:
        for each in (first, *requests):
            each.cancel()
    cluster.wait_idle()


def test_grammars_processes_end_with_their_worker_even_in_mid_compile(cluster):
    request = freeze_compile(cluster, slow_schema("orphan"))
    processes = grammar_processes(cluster)
    cluster.workers["w1"].kill()
    request.cancel()

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, processes)), "the grammars' processes to end")
