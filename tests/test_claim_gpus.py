import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "deploy/claim-gpus"


@pytest.mark.skipif(sys.platform != "linux", reason="it runs in the worker's image")
def test_each_replica_holds_gpus_of_its_own_until_it_ends(tmp_path):
    (lister := tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU-a\\nGPU-b\\nGPU-c\\n'\n")
    lister.chmod(0o755)
    command = [SCRIPT, tmp_path / "claims", "sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES"; exec cat']
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}

    with ExitStack() as running:

        def start(ranks=""):
            env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SHOAL_TENSOR_PARALLEL": ranks}
            replica = running.enter_context(subprocess.Popen(command, env=env, **pipes))
            return replica, replica.stdout.readline().strip()

        (first, one), (_, another), (refused, reason) = start(), start(), start("2")
        assert (one, another, refused.wait()) == ("GPU-a", "GPU-b", 1)
        assert reason == "this worker needs 2 GPU(s), but only 1 of 3 are unclaimed"
        first.kill()
        first.wait()
        assert start("2")[1] == "GPU-a,GPU-c"
