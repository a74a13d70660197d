"""What the checks cover, and the process that they run in."""

import ctypes
import math
import os
import sys
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from shoal.checkpoint.model_config import read_spec
from shoal.common.settings import WorkerSettings
from shoal.worker.doctor.check_process import CallFailedError, CheckProcess
from shoal.worker.doctor.checks import all_checks, start_up_checks
from shoal.worker.doctor.comparisons import build_model
from shoal.worker.doctor.outcome import Status
from shoal.worker.doctor.tolerances import worst_error
from shoal.worker.doctor.trial_weights import TrialWeights
from shoal.worker.doctor.trials import OPERATIONS, TRIALS
from shoal.worker.kernels.cpu.backend import CpuExecutor
from shoal.worker.kernels.operations import Operations
from shoal.worker.kernels.reference.operations import ReferenceOperations
from tests.checkpoints import make_checkpoint
from tests.embedders import make_embedder, make_reranker

ON_A_CARD = {"backend": "triton", "device": "cuda:0"}


def test_every_operation_is_checked():
    ops = Mock(Operations)
    for trial in {each.trial for each in all_checks(WorkerSettings(**ON_A_CARD))}:
        build_model(TRIALS[trial], Mock()).forward(ops)
    unused = {name for name in vars(Operations) if name[0] != "_"} - {name for name, *_ in ops.method_calls}
    assert unused == {"all_reduce", "all_gather"}  # The next test has these.


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="tensor parallelism needs Linux")
def test_the_check_of_several_ranks_starts_them():
    settings = WorkerSettings(backend="reference", device="cpu", threads=1, tensor_parallel=2)
    with CheckProcess(settings.stall_timeout) as process:
        outcome = process.run(all_checks(settings)[-1], settings)
    assert outcome.status is Status.OK, outcome
    assert outcome.share_of_tolerance > 0  # The ranks sum in another order than one device does.


def test_every_kind_of_cache_is_checked():
    choices = WorkerSettings.__dataclass_fields__["kv_cache_dtype"].metadata["choices"]
    checks = all_checks(WorkerSettings(**ON_A_CARD))
    assert {each.flags.get("kv_cache_dtype") for each in checks} == {*choices, None}


@pytest.mark.parametrize("name", [name for name, each in OPERATIONS.items() if "experts" in name])
def test_no_row_is_near_enough_to_a_tie_for_a_card_to_choose_other_experts(name, monkeypatch):
    """A card sums a router's products in float32 too, but in another order."""
    settings, project = (
        WorkerSettings(backend="reference", device="cpu", threads=1),
        ReferenceOperations.project,
    )
    (check,) = (each for each in all_checks(settings) if each.name == name)
    count, chance = TRIALS[name].spec.layers[0].feed_forward.count, np.random.default_rng(0)

    def shaken(self, x, matrix, onto=None):
        y = project(self, x, matrix, onto)
        return y + y.new_tensor(chance.uniform(-2e-5, 2e-5, y.shape)) * (matrix.outputs == count)

    monkeypatch.setattr(ReferenceOperations, "project", shaken)
    assert all(check.run(settings).status is Status.OK for _ in range(3))


def test_weights_lose_nothing_in_bfloat16():
    for trial in OPERATIONS.values():
        weights = TrialWeights(trial.spec)
        for values in map(weights.read, weights._parameters):
            assert values.dtype == np.uint16 or not (values.view(np.uint32) & 0xFFFF).any()


def test_one_wrong_row_among_many_counts_in_full():
    expected = np.ones((500, 4), np.float32)
    found = expected.copy()
    found[7, 0] = 2
    assert worst_error(found, expected) == 0.5
    found[7, 0] = np.nan
    assert worst_error(found, expected) == worst_error(expected[1:], expected) == math.inf


@pytest.mark.parametrize(
    ("family", "weight_format", "wanted"),
    [
        ("llama", "BF16", {"attention"}),
        ("llama", "Q4_K", {"attention", "4-bit MLP"}),
        ("qwen3_5_text", "gptq in 8 bits", {"attention", "Gated DeltaNet", "8-bit MLP"}),
        (
            "deepseek_v3",
            "fp8 in 8 bits",
            {"latent attention", "FP8 MLP", "FP8 experts", "block FP8 MLP", "block FP8 experts"},
        ),
        ("gpt_oss", "BF16", {"attention with a window and sinks", "experts"}),
    ],
)
def test_a_worker_checks_only_what_its_model_needs(tmp_path, family, weight_format, wanted):
    weights = SimpleNamespace(format=weight_format, is_quantized=weight_format != "BF16")
    checks = start_up_checks(
        read_spec(make_checkpoint(tmp_path, family)), WorkerSettings(**ON_A_CARD), weights
    )
    assert {each.trial for each in checks} == wanted | {"tiny model", "dense product"} <= set(TRIALS)


def test_a_worker_checks_its_encoder_and_its_adapters_too(tmp_path):
    def trials(folder, **settings):
        weights = SimpleNamespace(format="BF16", is_quantized=False)
        checks = start_up_checks(read_spec(folder), WorkerSettings(**ON_A_CARD, **settings), weights)
        return {each.trial for each in checks}

    assert trials(make_embedder(tmp_path / "embedder"), adapter_slots=2) == {"mean pooling"}
    assert trials(make_reranker(tmp_path / "reranker")) == {
        "first pooling",
        "MLP with tanh",
    }
    llama = make_checkpoint(tmp_path / "llama")
    assert trials(llama, adapter_slots=2) - trials(llama) == {"adapters"}
    assert "adapters on 4 bits" in trials(llama, adapter_slots=2, quantize="int4")
    mixtral = make_checkpoint(tmp_path / "mixtral", "mixtral")
    with_room = trials(mixtral, adapter_slots=2, max_expert_rank=8)
    assert with_room - trials(mixtral, adapter_slots=2) == {"adapters on experts"}


@pytest.mark.parametrize(("name", "field"), [("adapters", "adapter_slots"), ("mean pooling", "token_types")])
def test_a_back_end_that_drops_adapters_or_token_types_fails(monkeypatch, name, field):
    settings, real = WorkerSettings(backend="cpu", device="cpu", threads=1), CpuExecutor.forward
    (check,) = (each for each in all_checks(settings) if each.name == name)
    assert check.run(settings).status is Status.OK
    monkeypatch.setattr(
        CpuExecutor, "forward", lambda self, step: real(self, replace(step, **{field: step.tokens[:0]}))
    )
    assert check.run(settings).share_of_tolerance > 1000


def test_quantizing_to_fp8_is_checked_with_a_scale_for_each_output(tmp_path):
    spec, weights = read_spec(make_checkpoint(tmp_path, "qwen3_moe")), SimpleNamespace(is_quantized=False)
    checks = start_up_checks(spec, WorkerSettings(**ON_A_CARD, quantize="fp8"), weights)
    assert {TRIALS[each.trial].form.group_size for each in checks if TRIALS[each.trial].form} == {None}


@pytest.mark.parametrize("no_tuning", [False, True])
def test_attention_is_checked_in_the_tiles_that_a_worker_would_use(no_tuning):
    settings = WorkerSettings(**ON_A_CARD, no_tuning=no_tuning)
    checks = [each for each in all_checks(settings) if "attention" in each.trial or "model" in each.trial]
    assert {each.own_settings(settings).no_tuning for each in checks} == {no_tuning}


@pytest.mark.slow
def test_an_error_a_crash_and_a_hang_each_end_in_an_outcome_and_a_new_process():
    def failure(*call):
        ids.append(process.call(os.getpid))
        with pytest.raises(CallFailedError) as raised:
            process.call(*call, timeout_factor=1)
        return raised.value.outcome

    ids = []
    with CheckProcess(stall_timeout=2) as process:
        error, crash, hang = failure(int, "x"), failure(ctypes.string_at, 0), failure(time.sleep, 600)
        assert failure(bytes, 1 << 60).status is Status.REFUSED  # A lack of memory is no kernel's fault.
    assert (error.status, crash.status, hang.status) == (Status.ERROR, Status.CRASHED, Status.HUNG)
    assert error.detail.startswith("ValueError: invalid literal")
    assert "Segmentation fault" in crash.detail
    assert "in string_at" in crash.trace
    assert "in serve" in hang.trace
    assert len(set(ids)) == 4
    for each in ids:
        with pytest.raises(ProcessLookupError):
            os.kill(each, 0)
