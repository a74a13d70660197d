"""Programs for release 0.1.0, with that release's client from git's history, and with this one."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.cluster.test_upgrade import old

__all__ = ["old"]

PROGRAM = Path(__file__).parents[1] / "released_program.py"
# Prints each public attribute, with the name, kind and default of each parameter if it is a function.
LIST_SURFACE = """
import inspect, json, shoal.client
surface = {}
for name in shoal.client.__all__:
    value = getattr(shoal.client, name)
    owner = value() if name.endswith(("Client", "Admin")) else value
    constructor = [] if name.endswith("Stream") else ["__init__"]  # Only a client makes a stream.
    for attribute in constructor + [each for each in dir(owner) if each[0] != "_"]:
        member = getattr(owner, attribute)
        parameters = inspect.signature(member).parameters.values() if inspect.isfunction(
            inspect.unwrap(getattr(member, "__func__", member))) else []
        surface[f"{name}.{attribute}"] = [(p.name, p.kind.name, repr(p.default)) for p in parameters]
print(json.dumps(surface))
"""
REQUIRED = "<class 'inspect._empty'>"


def run_python(*arguments, env):
    return json.loads(subprocess.check_output([sys.executable, *arguments], env=os.environ | env))


def test_a_program_gets_the_same_from_this_cluster_with_either_client(cluster, old):
    addresses = {"SHOAL_ADDRESS": cluster.address, "SHOAL_ADMIN_ADDRESS": cluster.admin_address}
    found = run_python(PROGRAM, env=addresses | old)
    assert found == run_python(PROGRAM, env=addresses)
    assert found["tools"] == ["tool_calls", [["time", "{}"]]]
    assert found["abort"] == [True, "aborted"]
    assert found["too long"] == [["InvalidRequest", "INVALID_ARGUMENT"]]
    assert found["async"] == [*found["stream"] * 2, True]


def test_the_client_takes_every_call_that_the_released_one_took(old):
    released, current = (run_python("-c", LIST_SURFACE, env=env) for env in (old, {}))
    assert "Client.embed" in current.keys() - released.keys()
    assert ["max_tokens", "KEYWORD_ONLY", "None"] in released["Client.generate"]
    assert released.keys() <= current.keys()
    for name, parameters in released.items():
        positional = [each for each in parameters if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert current[name][: len(positional)] == positional, name
        assert [each for each in parameters if each not in current[name]] == [], name
        added = [each for each in current[name] if each not in parameters and "VAR_" not in each[1]]
        assert [each for each in added if each[2] == REQUIRED] == [], name
