"""`python -m benchmarks.gpu`, which must not need mending once it is on a card."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import traffic
from benchmarks.gpu.engine import report_kernels
from benchmarks.gpu.models import ENCODER, LLAMA, MIXTURE
from benchmarks.gpu.parts import PARTS, plan_runs
from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.weights import RandomWeights

ROOT = Path(__file__).parents[4]


def run_tiny(device, *parts):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--device", device, *parts]
    return subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def check_table(finished, parts):
    """Each comparison has a row, which ends in a ratio and perhaps a goal."""
    assert finished.returncode == 0, finished.stdout
    rows = finished.stdout.partition("H100 goal\n")[2].splitlines()
    assert [row.split()[0] for row in rows] == [part for part in parts for _ in PARTS[part]]
    assert all(re.search(r"\d%( +[\d,%]+)?$", row) for row in rows), rows


@pytest.mark.slow
def test_a_part_runs_alone(place):
    finished = run_tiny(place, "prefix")
    check_table(finished, ["prefix"])
    assert re.search(r"^  prefix hits: .* 40% of the prompts cached", finished.stdout, re.MULTILINE)
    assert re.search(r"^  no prefix hits: .* 0% of the prompts cached", finished.stdout, re.MULTILINE)


@pytest.mark.gpu
@pytest.mark.timeout(3600)  # It starts a dozen contenders in turn.
def test_every_part_runs(place):
    finished = run_tiny(place)
    check_table(finished, PARTS)
    for sign_of_a_flag in ("weights (fp8)", "weights (int4)", "fp8 KV cache", ", deterministic"):
        assert sign_of_a_flag in finished.stdout


@pytest.mark.parametrize(("model", "billions"), [(LLAMA, 8.03), (MIXTURE, 30.53), (ENCODER, 0.33)])
def test_the_models_have_their_namesakes_sizes(tmp_path, model, billions):
    model.write(tmp_path)
    assert round(RandomWeights(read_spec(tmp_path)).size / 2e9, 2) == billions


@pytest.mark.parametrize("part", PARTS)
def test_the_docs_list_each_part(part):
    assert f"\n| `{part}` |" in (ROOT / "docs/gpu.md").read_text()


def test_parts_that_run_together_share_their_workers_and_their_figures():
    runs = plan_runs(PARTS["fp8"] + PARTS["int4"] + PARTS["prefix"])
    assert [each.name for each in runs] == ["fp8", "int4", "bfloat16"]
    assert [len(kinds) for kinds in runs.values()] == [3, 3, 5]


def test_mixed_traffic_has_as_many_tokens_as_its_even_baseline():
    mixed, even = (list(each.plan(0, 1000)) for each in (traffic.MIXED_TURNS, traffic.EVEN_TURNS))
    for length in (lambda request: len(request.prompt), lambda request: request.output_tokens):
        assert sum(map(length, mixed)) == pytest.approx(sum(map(length, even)), rel=0.002)
        assert max(map(length, mixed)) > 10 * min(map(length, mixed))


def test_kernels_are_reported_as_shares_of_the_time_that_they_span(capsys):
    """Only a card's trace has any."""
    kernels = [("warming", 0, 5), ("product", 100, 30), ("attend", 130, 10), ("product", 150, 30)]
    events = [{"cat": "kernel", "name": name, "ts": at, "dur": taken} for name, at, taken in kernels]
    report_kernels([*events, {"cat": "kernel", "name": "attend", "ts": 190, "dur": 10}, {"name": "host"}])
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert lines == ["80.0% the GPU is busy", "60.0% product", "20.0% attend"]
