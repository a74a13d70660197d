"""The command as a whole: its start, its variables, and its one-line errors."""

import re
import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from shoal.cli.commands.services import SERVICES
from shoal.cli.input.settings_flags import fields_of
from shoal.cli.main import build
from shoal.cli.output.flag_help import TOPICS
from shoal.common.settings import flag_name
from tests.cli.processes import FREE_PORTS, up
from tests.harness import free_address


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "shoal.cli", "up", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"grpc", "aiohttp", "asyncio", "torch", "transformers", "huggingface_hub"}


@pytest.mark.parametrize("service", SERVICES)
def test_every_setting_is_a_flag_and_a_variable_of_its_service_and_of_up(service):
    expected = {(flag_name(each.name), f"SHOAL_{each.name.upper()}") for each in fields(SERVICES[service])}
    for name in (service, "up"):
        assert expected <= {(each.opts[0], each.envvar) for each in build().commands[name].params}


def flags_by_heading(help_text):
    """The sections of a --help that list flags."""
    sections = re.findall(r"^(\w.*):\n((?:  .*\n)+)", help_text, re.MULTILINE)
    return {heading: re.findall(r"^  (--[\w-]+)", body, re.MULTILINE) for heading, body in sections}


def test_every_setting_stands_under_one_heading():
    listed = [name for names in TOPICS.values() for name in names]
    assert sorted(listed) == sorted(fields_of(*SERVICES.values()))


@pytest.mark.parametrize(
    ("command", "main_flags"),
    [
        ("up", {"--model", "--draft-model", "--quantize", "--workers", "--http-listen"}),
        ("worker", {"--model", "--draft-model", "--scheduler"}),
        ("tokenizer", {"--model", "--api-key", "--scheduler"}),
        ("scheduler", {"--scheduler-listen", "--state-dir"}),
    ],
)
def test_help_starts_with_the_main_flags_and_lists_every_flag_once(shoal, command, main_flags):
    sections = flags_by_heading(shoal(command, "--help").stdout)
    heading, first = next(iter(sections.items()))
    assert (heading, main_flags <= set(first), len(first) <= 12) == ("Main options", True, True)
    assert sections.pop("Other options") == ["--help"]
    listed = [flag for flags in sections.values() for flag in flags]
    assert sorted(listed) == sorted(each.opts[0] for each in build().commands[command].params)


def test_the_manual_lists_flags_as_the_help_of_up_does(shoal):
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    tables = re.findall(r"^## (.*)\n\n((?:\|.*\n)+)", page, re.MULTILINE)
    documented = [(heading, re.findall(r"^\| `(--[\w-]+)", rows, re.MULTILINE)) for heading, rows in tables]
    assert documented == list(flags_by_heading(shoal("up", "--help").stdout).items())[:-1]


def test_a_flag_beats_its_variable_and_an_empty_variable_is_unset(shoal, monkeypatch):
    monkeypatch.setenv("SHOAL_MAX_QUEUE", "-1")
    monkeypatch.setenv("SHOAL_WORKER_WAIT", "")
    assert shoal("scheduler").stderr.startswith("error: --max-queue -1: ")
    assert shoal("scheduler", "--max-queue", "-2").stderr.startswith("error: --max-queue -2: ")


@pytest.mark.parametrize(
    ("command", "variable", "value"),
    [("tokenizer", "API_KEY", " "), ("scheduler", "ADMIN_KEY", "\n"), ("up", "CLUSTER_KEY", "\t ")],
)
def test_a_key_of_white_space_does_not_pass_for_no_key(shoal, monkeypatch, command, variable, value):
    monkeypatch.setenv(f"SHOAL_{variable}", value)
    result = shoal(command)
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: SHOAL_{variable} holds only white space")


def test_a_flag_that_takes_one_value_says_when_it_drops_another(shoal):
    warning, error = shoal("scheduler", "--max-queue", "-1", "--max-queue=-2").stderr.splitlines()
    assert warning == "warning: --max-queue is given 2 times, and only the last counts"
    assert error.startswith("error: --max-queue -2: ")


@pytest.mark.slow
def test_every_key_that_is_given_to_up_works(shoal, tiny_model, monkeypatch):
    flags = [f"--{door}-key={door},{number}" for door in ("api", "admin", "cluster") for number in (1, 2)]
    with up("--model", tiny_model, *flags) as cluster:
        generate = ("generate", "a", "--max-tokens", "1", "--address", cluster.address)
        status = ("admin", "get-cluster", "--admin-address", cluster.admin_address)
        for number, code in ((1, 0), (2, 0), (3, 1)):
            assert shoal(*generate, "--api-key", f"api,{number}").returncode == code
            assert shoal(*status, "--admin-key", f"admin,{number}").returncode == code
        monkeypatch.setenv("SHOAL_API_KEY", "api,2 api,1")
        assert shoal(*generate).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["batch", "/no/such.jsonl", "-o", "-"], "cannot read /no/such.jsonl: No such file"),
        (["worker", "--model", ""], "--model is empty"),
        (["up", "--api-key", ""], "--api-key is empty"),
        (["up", "--api-key", "a", "--api-key", ""], "--api-key is empty"),
        (["tokenizer", "--api-key", "two words"], "--api-key: a key is printable"),
        (["tokenizer", "--allowed-origins", "https://a.example/"], "write an origin as"),
        (["up", "--draft-model", ""], "--draft-model is empty"),
        (["up", "--draft-quantize", "int8", *FREE_PORTS], "--draft-quantize int8: it needs --draft-model"),
        (["up", "--threads", "0", *FREE_PORTS], "--threads 0"),
        (["tokenizer", "--listen", "0.0.0.0:0"], "needs --api-key or --trust-network"),
        (["fetch", "--model", "/no/such/folder"], "is not a folder"),
        (["generate", "x", "--raw", "--system", "y"], "--system needs the chat template"),
        (["generate", "x", "--address", "nowhere"], "address must be HOST:PORT"),
        (["health", "--address", "nowhere"], "HOST:PORT"),
        (["bench", "--workload", "huge"], "--workload huge: choose one of"),
        (["bench", "--rate", "0"], "--rate 0: must be between 0.0001 and 1,000,000"),
        (["bench", "--speed", "2"], "need --trace"),
        (["bench", "--trace", __file__], "line 1: not valid JSON"),
        (["bench", "--prompts", __file__, "--workload", "json"], "choose one source of prompts"),
        (["bench", "--plot", "figure.doc"], "must end in one of"),
        (["bench", "--url", "localhost:8000"], "write a URL such as"),
    ],
)
def test_a_mistake_gets_one_line(shoal, arguments, message):
    result = shoal(*arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["generate", "x", "--address={}"],
        ["admin", "get-cluster", "--admin-address={}"],
        ["chat", "--address={}"],
        ["batch", str(Path(__file__).parents[2] / "constraints.txt"), "-o", "-", "--address={}"],
        ["top", "--admin-address={}"],
        ["bench", "--address={}"],
        ["bench", "--url=http://{}"],
        ["health", "--address={}"],
    ],
)
def test_a_cluster_that_is_down_gets_one_line(shoal, arguments):
    address = free_address()
    result = shoal(*(each.format(address) for each in arguments))
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert address in result.stderr


def test_up_names_a_port_in_use_before_it_starts_anything(shoal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = shoal("up", "--listen", address, "--admin-listen", "127.0.0.1:0")
    assert result.stderr == f"error: --listen {address}: cannot listen there: Address already in use\n"


def test_health_tells_liveness_readiness_and_unknown_names_apart(shoal, cluster):
    for service in ("", "shoal.v1.InferenceService"):
        assert shoal("health", "--address", cluster.address, "--service", service).returncode == 0
    result = shoal("health", "--address", cluster.address, "--service", "shoal.v1.Other")
    assert (result.returncode, "no service named shoal.v1.Other" in result.stderr) == (1, True)
