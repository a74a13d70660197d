"""A service's standard error: what its lines hold, and what happens when it is read late, or never."""

import json
import os
import pty
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from shoal.common.errors import invalid
from shoal.telemetry.logs import error_fields
from shoal.telemetry.lossy_output import BACKLOG_BYTES
from tests.harness import PATIENCE

LINES = 3 * BACKLOG_BYTES // 1000
# It runs each line of its input, and answers with the number of lines dropped so far.
SERVICE = f"""
import logging, os, sys, warnings
from shoal.process import lifecycle
from shoal.telemetry import logs

logging.getLogger("early").addHandler(logging.StreamHandler())
logs.configure("test", "info", "json")
log = logging.getLogger("shoal.test")

def flood():
    for number in range({LINES}):
        log.info("x" * 1000, extra={{"number": number}})

for line in sys.stdin:
    exec(line)
    print(logs.dropped_lines(), flush=True)
"""
KINDS = {
    "pipe": os.pipe,
    "socket": lambda: [each.detach() for each in socket.socketpair()],  # as under systemd
    "terminal": pty.openpty,
}


@contextmanager
def service(stderr):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen([sys.executable, "-c", SERVICE], text=True, bufsize=1, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def run(process, code):
    print(code, file=process.stdin)
    return int(process.stdout.readline())


@pytest.fixture(params=KINDS)
def ends(request):
    """The reading end as a file, and the writing end as a descriptor."""
    reading, writing = KINDS[request.param]()
    with os.fdopen(reading) as reader:
        yield reader, writing
    os.close(writing)


def test_each_line_is_either_written_whole_or_counted_where_it_is_missing(ends):
    reader, writing = ends
    with service(writing) as process:
        dropped = run(process, "flood()")
        expected = reported = 0
        while expected < LINES:
            line = json.loads(reader.readline())
            if "dropped_lines" in line:
                assert line["message"].startswith(f"{line['dropped_lines']} log lines were dropped")
                reported += line["dropped_lines"]
                expected += line["dropped_lines"]
            else:
                assert line["number"] == expected
                expected += 1
        assert reported == dropped > 0
        assert os.get_blocking(writing), "other processes that share it would see their writes refused"


def test_a_dying_services_last_line_reaches_a_reader(ends):
    reader, writing = ends
    with service(writing) as process:
        print("lifecycle.die('stuck for %d s', 7)", file=process.stdin)
        assert process.wait(PATIENCE) == 1
        assert json.loads(reader.readline())["message"] == "stuck for 7 s"


@pytest.mark.parametrize(("ending", "status"), [("lifecycle.die('stuck')", 1), ("sys.exit()", 0)])
@pytest.mark.slow
def test_nothing_waits_for_a_reader_that_never_comes(ends, ending, status):
    with service(ends[1]) as process:
        run(process, "flood(); warnings.warn('a warning'); print('a bar', end='\\r', file=sys.stderr)")
        print(ending, file=process.stdin)
        assert process.wait(PATIENCE) == status


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can open a pipe again")
def test_grpcs_own_messages_do_not_wait_for_a_full_pipe(monkeypatch):
    monkeypatch.setenv("GRPC_TRACE", "api")
    monkeypatch.setenv("GRPC_VERBOSITY", "INFO")
    with service(subprocess.PIPE) as process:
        run(process, "import grpc; [grpc.insecure_channel('127.0.0.1:1').close() for _ in range(1000)]")
        process.kill()
        assert 0 < process.stderr.read().count("grpc_channel_destroy") < 1000


def test_under_json_whatever_python_code_writes_is_one_json_line(tmp_path):
    writings = {
        "logging.getLogger('early').error('one\\ntwo')": ("error", "one\ntwo"),
        "import huggingface_hub.utils; logging.getLogger('huggingface_hub.a').error('hub')": ("error", "hub"),
        "own = logging.getLogger('own'); own.propagate = False; own.addHandler(logging.StreamHandler());"
        " own.error('as torch does')": ("error", "as torch does"),
        "warnings.warn('old')": ("warning", "<string>:1: UserWarning: old\n"),
        "print('a', 'print', file=sys.stderr)": ("warning", "a print"),
        "print('error: no model', file=sys.stderr)": ("error", "error: no model"),
        "import threading; thread = threading.Thread(target=lambda: 1 / 0); thread.start(); thread.join()": (
            "error",
            "an exception ended a thread",
        ),
        "1 / 0": ("error", "an exception ended the process"),
    }
    with (tmp_path / "log").open("w") as log, service(log) as process:
        process.communicate("\n".join(writings), PATIENCE)
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [(line["level"], line["message"]) for line in lines] == list(writings.values())
    assert "ZeroDivisionError" in lines[-1]["exception"]


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ("n (300) must be between 1 and 256", "n (300) must be between 1 and 256"),
        ("chat.messages[0].role is 'secret'; use one of user", "chat.messages[0].role is ..."),
        ('chat.tools[1].name repeats "it\'s secret"', "chat.tools[1].name repeats ..."),
        (
            "the model's template refused chat.messages: secret",
            "the model's template refused chat.messages ...",
        ),
        ("prompt must be a string, not 1234", "prompt must be a string ..."),
        ("type is [1234]", "type is ..."),
        ("a" * 300, "a" * 200 + " ..."),
    ],
)
def test_an_errors_message_is_logged_up_to_where_it_may_quote_the_request(message, problem):
    assert error_fields(invalid(message)) == {"reason": "INVALID_ARGUMENT", "problem": problem}


def test_lines_that_a_full_disk_or_a_closed_pipe_refuses_are_counted():
    reading, writing = os.pipe()
    os.close(reading)
    descriptors = [writing]
    with suppress(FileNotFoundError):
        descriptors.append(os.open("/dev/full", os.O_WRONLY))
    for descriptor in descriptors:
        with service(descriptor) as process:
            assert run(process, "log.info('one'); log.critical('two')") == 2
        os.close(descriptor)


def test_a_callers_text_in_a_message_cannot_begin_a_line():
    script = "import logging; from shoal.telemetry import logs; logs.configure('test', 'info', 'text')"
    script += "; logging.getLogger('shoal.test').info('loading weights %s', 'v1\\r\\n00:00:00 test ERROR')"
    [line] = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    ).stderr.splitlines()
    assert line.endswith(r"loading weights v1\r\n00:00:00 test ERROR")
