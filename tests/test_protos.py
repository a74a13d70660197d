"""The protos, as buf and grpcurl see them.

released_protos.binpb holds the public protos as last released; docs/contributing.md says how to renew it.
"""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BUF = Path(sysconfig.get_path("scripts")) / "buf"
BREAKING = (BUF, "breaking", "--against", ROOT / "tests" / "released_protos.binpb")


def run(*command, cwd=ROOT):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_buf_finds_no_fault_and_no_breaking_change():
    assert run(BUF, "lint") == (0, "")
    assert run(*BREAKING) == (0, "")


@pytest.mark.parametrize(
    ("name", "field"), [("inference", "Sampling sampling = 6"), ("admin", "bool success = 1")]
)
def test_a_renumbered_field_would_be_caught(tmp_path, name, field):
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    proto = shutil.copytree(ROOT / "protos", tmp_path / "protos") / "shoal" / "v1" / f"{name}.proto"
    proto.write_text(proto.read_text().replace(field, field + "00"))
    code, said = run(*BREAKING, cwd=tmp_path)
    assert code != 0
    assert "was deleted" in said


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
def test_grpcurl_needs_only_reflection(cluster):
    def grpcurl(*arguments):
        code, said = run("grpcurl", "-plaintext", *arguments)
        assert code == 0, said
        return said

    assert "shoal.v1.InferenceService" in grpcurl(cluster.address, "list").split()
    request = json.dumps({"text": "Hello", "max_tokens": 3, "stopping": {"ignore_eos": True}})
    answer = json.loads(grpcurl("-d", request, cluster.address, "shoal.v1.InferenceService/Generate"))
    assert answer["usage"]["completion_tokens"] == 3
    assert "STREAM_STATUS_END" in grpcurl(
        "-d", request, cluster.address, "shoal.v1.InferenceService/StreamGenerate"
    )
    status = json.loads(grpcurl(cluster.admin_address, "shoal.v1.AdminService/GetCluster"))
    assert [each["state"] for each in status["workers"]] == ["WORKER_STATE_READY"]
