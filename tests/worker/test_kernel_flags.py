"""--dtype, --no-graphs and --no-tuning."""

import sys

import pytest
import torch

from shoal.checkpoint.model_config import read_spec
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings, flag_name
from shoal.worker.comparability import answer_settings
from shoal.worker.runner.backends import open_backend, with_cache_type
from tests.checkpoints import make_checkpoint

FLAGS = {"dtype": "float16", "no_graphs": True, "no_tuning": True}
INTERPRETED = {"backend": "triton", "device": "cpu", "threads": 1}
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels for no other system")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), dtype=torch.float32)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_another_back_end_refuses_each_by_name(folder, backend):
    for name, value in FLAGS.items():
        with pytest.raises(SetupError, match=f"{flag_name(name)} is only for the triton back end"):
            open_backend(read_spec(folder), WorkerSettings(device="cpu", backend=backend, **{name: value}))


@needs_triton
def test_each_shows_in_the_description_and_counts_as_other_answers(folder):
    every = [WorkerSettings(**INTERPRETED | dict(each)) for each in ([], *([each] for each in FLAGS.items()))]
    descriptions = [open_backend(read_spec(folder), each).description for each in every]
    endings = [each.rpartition(", ")[2] for each in descriptions]
    assert endings == ["float32)", "float16)", "no graphs)", "no tuning)"]
    assert len(set(map(answer_settings, every, descriptions))) == len(every)


@needs_triton
def test_a_quantized_models_cache_follows_the_type(folder):
    def cache_type(**flags):
        return with_cache_type(read_spec(folder), WorkerSettings(**INTERPRETED | flags), True).kv_cache_dtype

    assert (cache_type(), cache_type(dtype="float16")) == ("bfloat16", "float16")
