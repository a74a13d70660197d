"""A worker of two ranks, behind the other services. Tests that must start it again are marked as long."""

import json
import re
import resource
from pathlib import Path

import psutil
import pytest

from shoal.client import InvalidRequest
from tests.cli.processes import gone
from tests.cluster.test_structured_output import SLOW
from tests.faulty_worker import HANG_OTHER_RANKS
from tests.harness import wait_until

pytestmark = pytest.mark.slow

PROMPT = list(range(100, 140))
SEEDED = {"max_tokens": 20, "temperature": 1, "seed": 1, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def cluster(start_module_cluster, tmp_path_factory):
    """The ordinary worker w1 is drained, except while a test compares with it or moves a stream to it."""
    return start_module_cluster(worker={"profile_dir": tmp_path_factory.mktemp("profiles")})


@pytest.fixture
def split(cluster):
    """The worker of two ranks. It is started again only after a test that ended it."""
    if "split" not in cluster.workers or cluster.workers["split"].process.poll() is not None:
        cluster.add_worker(
            worker_id="split", tensor_parallel=2, stall_timeout=3, module="tests.faulty_worker"
        )
    worker = cluster.workers["split"]
    if "w1" in states(cluster):
        cluster.admin.drain("w1")

    def ready():
        assert worker.process.poll() is None, worker.log
        return states(cluster).get("split") == "ready"

    wait_until(ready)
    leader = psutil.Process(worker.process.pid)
    worker.ranks = [
        leader,
        *(each for each in leader.children() if "shoal.worker.parallel" in each.cmdline()),
    ]
    assert len(worker.ranks) == 2
    return worker


def states(cluster):
    return {each.worker_id: each.state for each in cluster.status().workers}


def check_like_one_device(cluster, **request):
    answers = []
    for serving, drained in (("w1", "split"), ("split", "w1")):
        cluster.admin.drain(serving, undo=True)
        cluster.admin.drain(drained)
        answers.append(cluster.client.generate(PROMPT, **request or SEEDED))
        assert answers[-1].diagnostics.worker_ids == (serving,)
    for whole, own in zip(*(each.completions for each in answers), strict=True):
        assert own.token_ids == whole.token_ids
        assert own.logprobs == pytest.approx(whole.logprobs, abs=1e-4)
    return answers[0].token_ids


def test_it_is_one_worker_that_listens_only_on_loopback(cluster, split):
    assert cluster.status().workers[0].device.startswith("2 ranks of reference")
    check_like_one_device(cluster, n=3, **SEEDED)
    sockets = [each for rank in split.ranks for each in rank.net_connections()]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}


def test_slow_invalid_and_aborted_grammars_leave_the_ranks_in_step(cluster, split):
    stream = cluster.start_endless()
    slow = cluster.client.submit(PROMPT, json_schema=SLOW, request_id="slow")
    wait_until(lambda: len(split.ranks[0].children()) == 2, "the compile to start")
    with pytest.raises(InvalidRequest, match="unclosed group"):
        cluster.client.generate(PROMPT, regex="(a")
    assert re.fullmatch("[0-9]{9}", cluster.client.generate(PROMPT, regex="[0-9]{9}").text)
    assert (slow.done(), split.ranks[1].children()) == (False, [])
    assert cluster.client.abort("slow")
    assert (slow.result().finish_reason, slow.result().token_ids) == ("aborted", ())
    assert cluster.finish_endless(stream).diagnostics.moves == 0
    check_like_one_device(cluster, regex="[a-z]{30}", temperature=1, seed=2, logprobs=True)
    cluster.wait_idle()


def test_new_weights_reach_all_ranks_or_none(cluster, split, make_tiny_model, tmp_path):
    before, folder = check_like_one_device(cluster), make_tiny_model(tmp_path, seed=1)
    limits = split.ranks[1].rlimit(resource.RLIMIT_NOFILE)

    def failure_without_files(call):
        split.ranks[1].rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        result = call()
        assert not result.success
        assert re.search("rank 1: cannot read .* Too many open files", result.message)
        return result

    assert "nothing changed" in failure_without_files(lambda: cluster.admin.update_weights(folder)).message
    split.ranks[1].rlimit(resource.RLIMIT_NOFILE, limits)
    assert check_like_one_device(cluster) == before

    assert cluster.admin.update_weights(folder).success
    assert (after := check_like_one_device(cluster)) != before

    # A load without a check before it fails on rank 1 alone. The worker serves nothing until all have loaded.
    cluster.admin.pause()
    assert cluster.admin.release_memory().success
    failure_without_files(cluster.admin.resume)
    assert states(cluster)["split"] != "ready"
    split.ranks[1].rlimit(resource.RLIMIT_NOFILE, limits)
    wait_until(lambda: states(cluster)["split"] == "ready")
    assert check_like_one_device(cluster) == after


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("kill", "rank 1 died: Killed"), pytest.param("hang", "made no progress", marks=pytest.mark.chaos)],
)
def test_a_rank_that_is_lost_ends_the_worker_and_its_streams_move(cluster, split, fault, reason):
    stream = cluster.start_endless()
    if fault == "hang":
        trigger = cluster.client.submit([HANG_OTHER_RANKS], max_tokens=1)
    else:
        split.ranks[1].kill()
    assert split.exit_code() == 1
    wait_until(lambda: gone(split.ranks))
    assert reason in split.log
    cluster.admin.drain("w1", undo=True)
    if fault == "hang":
        assert trigger.result().diagnostics.worker_ids == ("w1",)
    assert cluster.finish_endless(stream).diagnostics.worker_ids == ("split", "w1")


@pytest.mark.chaos
def test_a_profile_has_a_trace_of_each_rank(cluster, split):
    cluster.workers["w1"].kill()  # The call would wait for its steps too.
    wait_until(lambda: "w1" not in states(cluster))
    stream = cluster.start_endless()
    (result,) = cluster.admin.profile(2, worker_timeout=100).results
    cluster.finish_endless(stream)
    paths = [Path(each) for each in result.message.partition(" to ")[2].split(", ")]
    assert [each.suffixes[-2] for each in paths] == [".rank0", ".rank1"]
    for path in paths:
        assert "gloo:all_reduce" in {each["name"] for each in json.loads(path.read_text())["traceEvents"]}


@pytest.mark.chaos
def test_sigterm_to_every_rank_lets_the_last_stream_finish(cluster, split):
    stream = cluster.start_endless(max_tokens=40)
    for rank in split.ranks:
        rank.terminate()
    assert (stream.result().finish_reason, split.exit_code()) == ("length", 0)
    assert gone(split.ranks)
    assert "CRITICAL" not in split.log
