import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.peft.adapter import RankLimits
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.engine.step import Draw, Drawn, Sampling
from shoal.worker.host.threads import prepare_process
from shoal.worker.runner.adapter_layout import AdapterLayout
from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import BACKENDS, Feed, all_logits, greedy, make_step, open_runner

PROMPT = [5, 17, 200, 3]
both_backends = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture
def folder(tmp_path):
    return make_checkpoint(tmp_path / "first")


def test_limits_come_from_settings_or_defaults(folder):
    runner = open_runner(folder, "auto", kv_cache_tokens=None, threads=1)
    assert (runner.vocab_size, runner.context_length) == (320, 512)
    assert (runner.max_running, runner.max_step_tokens) == (64, 256)
    assert runner.cache_tokens == 64 * 512
    assert runner.description.startswith("cpu (")
    runner = open_runner(folder, context_length=99, kv_cache_tokens=100, max_running=3, max_step_tokens=7)
    assert (runner.context_length, runner.cache_tokens) == (99, 96)
    assert (runner.max_running, runner.max_step_tokens) == (3, 7)
    assert runner.most_step_tokens is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device": "tpu"}, "--device tpu: use cpu"),
        ({"device": "cuda:99", "backend": "auto"}, "--device cuda:99: torch finds"),
        ({"device": "cuda", "backend": "cpu"}, "--backend cpu cannot run"),
        ({"device": "auto", "backend": "triton"}, "finds no CUDA device; --device cpu"),
        ({"context_length": 513}, "context is only 512"),
        ({"kv_cache_tokens": 2**31 - 16}, r"does not fit.* 2,147,483,632 tokens \(1,099,512 MB\).* lower"),
    ],
)
def test_unusable_settings_are_refused(folder, settings, cause):
    with pytest.raises(SetupError, match=cause):
        open_runner(folder, **settings)


def test_a_model_that_does_not_fit_is_refused_before_it_is_loaded(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 2**30, "hidden_size": 4096}))
    with pytest.raises(SetupError, match=r"does not fit: its weights \(35,184,3\d\d MB\).* smaller model"):
        open_runner(folder, random_weights=True)


def test_the_room_for_adapters_is_planned_without_memory_for_each_output(folder):
    layout = AdapterLayout(replace(read_spec(folder), vocab_size=2**40), 1, RankLimits(8, 0))
    assert layout.planned_room().matrices[0].outputs == 2**40


@both_backends
def test_progress_changes_within_a_pass_and_not_between_passes(tmp_path, backend):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
    runner, seen = open_runner(make_checkpoint(tmp_path, **sizes), backend, threads=1), set()
    step = make_step(Feed([1] * 512, 0, range(32)))
    with ThreadPoolExecutor(1) as thread:
        for _ in range(100):
            passing, seen = thread.submit(runner.forward, step), set()
            while not passing.done():
                seen.add(runner.progress())
            if len(seen) > 3:
                break
    assert len(seen) > 3
    assert len({runner.progress() for _ in range(1000)}) == 1


@both_backends
def test_a_step_may_want_no_logits(folder, backend):
    runner = open_runner(folder, backend)
    expected = greedy(runner, PROMPT, 1)
    runner.forward(make_step(Feed(PROMPT[:3], 0, [4], [])))
    assert runner.sample([])() == Drawn([], {})
    runner.forward(make_step(Feed(PROMPT[3:], 3, [4])))
    assert runner.sample([Draw(Sampling())])().tokens == expected


@both_backends
def test_negative_tokens_are_the_previous_draws(folder, backend):
    runner = open_runner(folder, backend)
    expected = all_logits(runner, [33, 9, 11])
    runner.sample([Draw(Sampling(), given=token) for token in (11, 22, 33)])()
    np.testing.assert_array_equal(all_logits(runner, [-3, 9, -1]), expected)


@both_backends
def test_loaded_weights_answer_as_a_fresh_runner_does(folder, tmp_path, backend):
    second = make_checkpoint(tmp_path / "second", seed=1, dtype=torch.bfloat16, sharded=True)
    runner, fresh = open_runner(folder, backend), open_runner(second, backend)
    before = greedy(runner, PROMPT, 12)
    with ThreadPoolExecutor(1) as other_thread:
        checked = other_thread.submit(runner.check, second)
        assert greedy(runner, PROMPT, 12) == before
    assert checked.result() == fresh.fingerprint != runner.fingerprint
    runner.load(second, fresh.fingerprint)
    assert runner.fingerprint == fresh.fingerprint
    assert greedy(runner, PROMPT, 12) == greedy(fresh, PROMPT, 12) != before


def test_another_model_fails_the_check(folder, tmp_path):
    with pytest.raises(SetupError, match="another model: its config has layers 3, not 2"):
        open_runner(folder).check(make_checkpoint(tmp_path / "deeper", num_hidden_layers=3))


@both_backends
def test_rewriting_the_files_disturbs_nothing_but_a_load_of_what_was_checked(folder, backend):
    runner = open_runner(folder, backend)
    before, checked = greedy(runner, PROMPT, 12), runner.check(folder)
    os.truncate(folder / "model.safetensors", 0)
    assert greedy(runner, PROMPT, 12) == before
    with pytest.raises(SetupError, match="has changed"):
        runner.load(make_checkpoint(folder, seed=1), checked)
    assert (runner.fingerprint, greedy(runner, PROMPT, 12)) == (checked, before)
    runner.load(make_checkpoint(folder), checked)
    assert greedy(runner, PROMPT, 12) == before


@both_backends
@pytest.mark.slow
def test_memory_holds_one_copy_of_tied_weights_and_only_the_pages_in_use(tmp_path, backend):
    sizes = {"vocab_size": 100_000, "hidden_size": 512, "tie_word_embeddings": True}  # 102 MB
    folder = make_checkpoint(tmp_path, dtype=torch.bfloat16, **sizes)
    # In this process, what earlier tests left in the heap could be freed meanwhile, and count as the weights.
    code = f"""
import pathlib, psutil
from shoal.process.heap import trim_heap
from tests.worker.models.driving import greedy, open_runner
folder = pathlib.Path({str(folder)!r})
runner = open_runner(folder, {backend!r}, kv_cache_tokens=1_000_000)  # 512 MB
before, fingerprint = greedy(runner, {PROMPT}, 2), runner.fingerprint
trim_heap()  # A step's freed temporaries would count too.
loaded = psutil.Process().memory_info().rss
runner.release()
print(loaded - psutil.Process().memory_info().rss)
runner.load(folder, fingerprint)
assert greedy(runner, {PROMPT}, 2) == before
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert 95e6 < int(subprocess.check_output([sys.executable, "-c", code], env=environment)) < 140e6


def test_random_weights_need_no_files_and_are_alike_everywhere(folder):
    real = open_runner(folder).fingerprint
    (folder / "model.safetensors").unlink()
    first, second = (open_runner(folder, backend, random_weights=True) for backend in BACKENDS)
    assert first.fingerprint == second.fingerprint != real
    logits = all_logits(first, PROMPT)
    assert 0.1 < logits.std() < 10
    np.testing.assert_allclose(all_logits(second, PROMPT), logits, atol=1e-4)


@pytest.mark.parametrize(("backend", "name"), [("cpu", "shoal::attend"), ("reference", "aten::linear")])
def test_a_profile_names_the_kernels_and_changes_no_token(folder, tmp_path, backend, name):
    runner, path = open_runner(folder, backend), tmp_path / "trace.json"
    with runner.profile(path):
        profiled = greedy(runner, PROMPT, 3)
    assert profiled == greedy(runner, PROMPT, 3)
    events = json.loads(path.read_text())["traceEvents"]
    assert sum(event["name"] == name and event["dur"] > 0 for event in events) >= 3 * 2
    with (
        pytest.raises(SetupError, match="cannot write the trace"),
        runner.profile(tmp_path / "no" / "t.json"),
    ):
        pass


def test_helper_threads_end_with_their_runner(folder):
    before = set(threading.enumerate())
    runner = open_runner(folder, threads=4)
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 3
    del runner
    assert not any(helper.is_alive() for helper in helpers)


def test_a_process_limits_the_threads_of_the_numerical_libraries(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    prepare_process(WorkerSettings(threads=3))
    assert (os.environ["OMP_NUM_THREADS"], os.environ["GOMP_SPINCOUNT"]) == ("3", "1000")


@both_backends
def test_a_share_of_a_gpu_is_refused_on_a_cpu(folder, backend):
    with pytest.raises(SetupError, match=r"--memory-share 0\.5 is a share of a GPU.* use --kv-cache-tokens"):
        open_runner(folder, backend, memory_share=0.5)
