"""Which workers count as alike."""

import pytest

from shoal.common.settings import WorkerSettings
from shoal.worker.comparability import answer_settings, device_kind
from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import open_runner


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_threads_change_the_speed_and_not_the_answers(tmp_path, backend):
    one, two = (open_runner(make_checkpoint(tmp_path), backend, threads=each).description for each in (2, 1))
    assert device_kind(one) != device_kind(two)
    assert answer_settings(WorkerSettings(), one) == answer_settings(WorkerSettings(), two)
    assert answer_settings(WorkerSettings(), one) != answer_settings(
        WorkerSettings(diffusion_threshold=0.5), one
    )


def test_rounding_the_weights_or_the_cache_changes_the_answers(tmp_path):
    folder, types = make_checkpoint(tmp_path), ("float32", "float16", "bfloat16", "int8", "fp8")
    descriptions = [open_runner(folder, kv_cache_dtype=each).description for each in types]
    flags = [WorkerSettings(quantize=each) for each in (None, "int8", "int4", "fp8")]
    assert len({answer_settings(settings, each) for settings in flags for each in descriptions}) == 20


def test_a_gpus_number_changes_nothing_and_its_model_may_change_the_answers():
    first, second, other = (f"triton (cuda:{each}, bfloat16)" for each in ("0, H100", "1, H100", "0, A100"))
    assert device_kind(first) == device_kind(second)
    assert answer_settings(WorkerSettings(), first) != answer_settings(WorkerSettings(), other)
