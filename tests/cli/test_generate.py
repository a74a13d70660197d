import io
import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from grpc import StatusCode

from shoal.v1 import inference_pb2 as pb
from tests.cli.processes import SHOAL
from tests.client.stand_in import HANG, PATIENCE, Failure, chunks

SCHEMA = '{\n  "const": "café"\n}\n'
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(autouse=True)
def _answering(server, monkeypatch):
    server.script = chunks("Hel", "lo")
    monkeypatch.setenv("SHOAL_ADDRESS", server.address)


def test_a_prompt_goes_through_the_chat_template_with_its_flags(shoal, server):
    flags = [
        "--system",
        "Be brief",
        "--temperature",
        "0",
        "--stop",
        "a b",
        "--stop",
        "c",
        "--choice",
        "Hello",
    ]
    result = shoal("generate", "Hi", *flags)
    assert (result.returncode, result.stdout, result.stderr) == (0, "Hello\n", "")
    assert server.received().request == pb.GenerateRequest(
        chat={"messages": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]},
        sampling={"temperature": 0},
        stopping={"strings": ["a b", "c"]},
        constraint={"choices": {"texts": ["Hello"]}},
    )


def test_a_raw_prompt_comes_from_standard_input(shoal, server, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é\r\n".encode("utf-16"))))
    assert json.loads(shoal("generate", "-", "--raw", "--json").stdout)["completions"][0]["text"] == "Hello"
    assert server.received().request.text == "é\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_are_read_however_they_were_saved(shoal, server, tmp_path, encoding):
    path = tmp_path / "saved: copy"
    path.write_text(SCHEMA, encoding=encoding, newline="\r\n")
    for field in ("json_schema", "structural_tag", "ebnf"):
        for value in (path, SCHEMA):
            shoal("generate", "x", "--" + field.replace("_", "-"), value)
            assert getattr(server.received().request.constraint, field) == SCHEMA


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b'{\n"a": 1,}', "line 2"),
        (b'{"a": "caf\xe9"}', "not UTF-8"),
        (b"", "not valid JSON"),
    ],
)
def test_a_bad_schema_file_is_named(shoal, tmp_path, content, message):
    path = tmp_path / "schema.json"
    if content is not None:
        path.write_bytes(content)
    result = shoal("generate", "x", "--json-schema", path)
    assert result.returncode == 1
    assert str(path) in result.stderr
    assert message in result.stderr


@pytest.mark.parametrize(
    ("script", "flags", "code", "message"),
    [
        (chunks("a", finish=pb.FINISH_REASON_LENGTH), [], 0, ""),
        (chunks("a", finish=pb.FINISH_REASON_LENGTH), ["--regex", "ab"], 1, "cut the answer off"),
        (chunks("a", finish=pb.FINISH_REASON_ABORTED), [], 1, "aborted"),
        ([*chunks("a", finish=None), Failure(StatusCode.UNAVAILABLE, "gone\x1b")], [], 1, "broke: gone\\x1b"),
    ],
)
def test_the_exit_status_tells_whether_the_answer_is_whole(shoal, server, script, flags, code, message):
    server.script = script
    result = shoal("generate", "x", *flags)
    assert (result.returncode, result.stdout) == (code, "a\n")
    assert message in result.stderr


def test_a_model_cannot_drive_a_terminal_but_a_pipe_gets_every_byte(shoal, server):
    server.script = chunks("a\x1b", "[2J\x9b\x07\r\tb")
    assert shoal("generate", "x").stdout == "a\x1b[2J\x9b\x07\r\tb\n"
    screen, terminal = pty.openpty()
    subprocess.run([*SHOAL, "generate", "x"], stdout=terminal, check=True)
    shown = b""
    while not shown.endswith(b"\n"):
        shown += os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)
    assert shown == b"a\\x1b[2J\\x9b\\x07\tb\r\n"


def test_ctrl_c_is_quiet_and_stops_the_work(server):
    server.script = [*chunks("a\n", finish=None), HANG]
    with subprocess.Popen([*SHOAL, "generate", "x"], **PIPES) as process:
        assert process.stdout.readline() == b"a\n"
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    assert server.received().ended.wait(PATIENCE)


def test_a_closed_pipe_is_quiet(server):
    server.script = [*chunks("a", finish=None), HANG]
    with subprocess.Popen([*SHOAL, "generate", "x"], **PIPES) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
