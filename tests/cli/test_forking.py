"""On macOS, Python starts a subprocess by `fork`. A `preexec_fn` makes it do so on Linux too."""

import os
import subprocess
import sys

import pytest

COMMAND_THAT_THEN_FORKS = """
import asyncio, contextlib, subprocess
from shoal.cli.main import main

with contextlib.suppress(SystemExit):
    main()

import grpc

async def fork_while_serving():
    server = grpc.aio.server()
    server.add_insecure_port("127.0.0.1:0")
    await server.start()
    for _ in range(5):
        await asyncio.sleep(0.01)
        subprocess.run(["true"], preexec_fn=lambda: None)
    await server.stop(0)

asyncio.run(fork_while_serving())
"""


@pytest.mark.parametrize(
    ("variables", "handlers_run"), [({}, False), ({"GRPC_ENABLE_FORK_SUPPORT": "1"}, True)]
)
def test_grpcs_fork_handlers_run_in_the_commands_processes_only_if_asked_for(variables, handlers_run):
    env = {name: value for name, value in os.environ.items() if not name.startswith("GRPC_")}
    env |= variables | {"GRPC_VERBOSITY": "INFO", "GRPC_TRACE": "fork"}
    command = [sys.executable, "-c", COMMAND_THAT_THEN_FORKS, "--version"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    said = result.stderr.lower().replace("tracers: fork", "")
    assert ("fork" in said) == handlers_run, result.stderr
    assert handlers_run or result.returncode == 0
