"""Ctrl-C, at every point of a blocking call where Python could deliver it."""

import itertools
import subprocess
import sys
import threading
from concurrent.futures import Future

import pytest

from shoal.client import Client
from shoal.v1.inference_pb2 import GenerateRequest
from tests.client.stand_in import HANG, PATIENCE, answer, chunks


def interrupted_at(point, action):
    """Runs `action`, and returns whether it got as far as that point.

    Python runs signal handlers as a function starts, and after a built-in one returns.
    """
    passed = itertools.count()
    reached = False

    def interrupt(frame, event, argument):
        nonlocal reached
        # Python drops what a finalizer raises, so Ctrl-C there does not reach the program.
        if event in ("call", "c_return") and not in_finalizer(frame) and next(passed) == point:
            reached = True
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    assert not reached, "the interrupt was swallowed"
    return False


def in_finalizer(frame):
    return frame is not None and (frame.f_code.co_name == "__del__" or in_finalizer(frame.f_back))


def from_another_thread(function):
    """The main thread could take a lock again that it had failed to release."""
    outcome = Future()
    threading.Thread(target=lambda: outcome.set_result(function()), daemon=True).start()
    return outcome.result(PATIENCE)


def close_unfinished_stream(client):
    with client.stream("endless") as stream:
        next(stream)


@pytest.mark.parametrize(
    "action",
    [
        lambda client: client.get_model(),
        lambda client: client.stream("x").result(),
        close_unfinished_stream,
        lambda client: client.submit("x"),
    ],
    ids=["blocking", "stream", "closed stream", "future"],
)
def test_a_client_works_after_ctrl_c_at_any_point(server, action):
    def script(request):
        if "endless" in str(request):
            return [*chunks("a", finish=None), HANG]
        return chunks("b") if isinstance(request, GenerateRequest) else []

    server.script = script
    client = Client(server.address)  # Not closed on failure, as closing a hung channel hangs too.
    action(client)  # The first call also imports modules and fills caches.
    point = 0
    while interrupted_at(point, lambda: action(client)):
        assert from_another_thread(lambda: client.stream("x").result().text) == "b"
        point += 1
    assert point > 20
    client.close()


def test_calls_work_while_the_program_exits(server):
    server.script = answer("blocking", "bye")
    program = f"""
import atexit
from shoal.client import Client
client = Client({server.address!r})
atexit.register(client.close)
atexit.register(lambda: print(client.generate("x").text))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE)
    assert (result.stdout, result.stderr) == ("bye\n", "")
