import os
import sys
import threading

import pytest

from shoal.worker.kernels.cpu.affinity import HelperAffinity

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)


@pytest.fixture
def start_helpers():
    done = threading.Event()

    def start(count):
        helpers = [threading.Thread(target=done.wait) for _ in range(count)]
        for helper in helpers:
            helper.start()
        return helpers

    yield start
    done.set()


def test_a_helper_keeps_off_the_callers_core_as_it_moves(start_helpers, monkeypatch):
    cores, [helper] = os.sched_getaffinity(0), start_helpers(1)
    affinity = HelperAffinity([helper])
    for core in cores:
        monkeypatch.setattr(affinity._libc, "sched_getcpu", lambda core=core: core)
        affinity.avoid_callers_core()
        assert os.sched_getaffinity(helper.native_id) == cores - {core}
    assert os.sched_getaffinity(0) == cores


@pytest.mark.parametrize("spare", [1, 0])
def test_a_core_is_set_aside_only_if_each_helper_still_has_one(start_helpers, spare):
    cores = os.sched_getaffinity(0)
    helpers = start_helpers(len(cores) - spare)
    HelperAffinity(helpers).avoid_callers_core()
    assert {len(cores - os.sched_getaffinity(helper.native_id)) for helper in helpers} == {spare}
