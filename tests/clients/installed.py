"""Runs the clients that `make test-clients` has installed."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.harness import PATIENCE

INSTALLED = Path(__file__).parents[2] / ".venv-clients"
NODE_MODULES = INSTALLED / "agents/node_modules"


def bare_environment(home):
    """Nothing is inherited, so that no client finds a real key, address or setting."""
    return {"HOME": str(home), "PATH": f"{Path(shutil.which('node')).parent}:{os.defpath}"}


class ProgramError(Exception):
    """What a program raised. `types` names its class and all of that class's bases."""

    def __init__(self, error_types, traceback):
        super().__init__(traceback)
        self.types = error_types


class Program:
    """One of `programs/`, in a process of its own."""

    def __init__(self, name, home, env):
        command = [INSTALLED / "frameworks/bin/python", Path(__file__).parent / "programs/main.py", name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(command, cwd=home, env=bare_environment(home) | env, **pipes)

    def ask(self, **arguments):
        print(json.dumps(arguments), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, "the program ended"
        if "value" in (reply := json.loads(line)):
            return reply["value"]
        raise ProgramError(**reply)

    def close(self):
        with self._process:
            self._process.kill()


def run_agent(command, folder, home, env):
    """Runs a command-line agent to its end, and returns the JSON lines that it printed."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    env = bare_environment(home) | env
    with subprocess.Popen(command, cwd=folder, env=env, process_group=0, **pipes) as agent:
        try:
            output, _ = agent.communicate(timeout=PATIENCE)
        finally:
            with suppress(ProcessLookupError):  # The command is a launcher, and the agent is its child.
                os.killpg(agent.pid, signal.SIGKILL)
    return [json.loads(line) for line in output.splitlines()]
