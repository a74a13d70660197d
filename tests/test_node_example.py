"""examples/node, installed in a copy so that the checkout stays clean."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from grpc import StatusCode

from tests.client.stand_in import Failure, StandIn, chunks
from tests.harness import PATIENCE, wait_until

ROOT = Path(__file__).parent.parent

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("node") and shutil.which("npm")), reason="node and npm are not on PATH"
    ),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("node")
    shutil.copytree(ROOT / "protos", root / "protos")
    folder = root / "examples" / "node"
    shutil.copytree(ROOT / "examples" / "node", folder, ignore=shutil.ignore_patterns("node_modules"))
    install = ["npm", "install", "--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run(install, cwd=folder, check=True, timeout=PATIENCE)

    def run(address, **variables):
        env = {"PATH": os.environ["PATH"], "SHOAL_ADDRESS": address, **variables}
        command = ["node", folder / "generate.js", "Hello"]
        return subprocess.run(command, env=env, capture_output=True, timeout=PATIENCE)

    return run


def test_it_prints_the_answer_and_a_trace_id_that_the_cluster_logs(run, cluster):
    done = run(cluster.address)
    assert done.returncode == 0, done.stderr
    wanted = cluster.client.generate([{"role": "user", "content": "Hello"}], max_tokens=64)
    assert done.stdout.decode() == wanted.text + "\n"
    trace_id = done.stderr.decode().partition("trace id: ")[2][:32]
    assert len(trace_id) == 32
    wait_until(lambda: trace_id in cluster.tokenizer.log, "the trace id in the log")


def test_it_retries_under_one_deadline_and_trace_and_reports_a_final_error(run):
    refusals = [Failure(StatusCode.RESOURCE_EXHAUSTED, "full"), Failure(StatusCode.UNAVAILABLE, "gone")]
    scripts = iter([*([each] for each in refusals), chunks("fine"), [Failure(StatusCode.NOT_FOUND, "who?")]])
    server = StandIn(script=lambda _: next(scripts))
    traceparent = f"00-{'ab' * 16}-{'cd' * 8}-01"
    try:
        assert run(server.address, TRACEPARENT=traceparent).stdout == b"fine\n"
        for attempt in [server.received() for _ in range(3)]:
            assert (attempt.metadata["traceparent"], attempt.time_remaining < 70) == (traceparent, True)
        failed = run(server.address)
    finally:
        server.stop()
    assert (failed.returncode, failed.stderr.splitlines()[-1]) == (1, b"NOT_FOUND: who?")
