import os
import shutil
import signal
from contextlib import ExitStack

import pytest

from shoal.checkpoint import hub
from tests.harness import Cluster

# Only `make test-gpu` uses a card. Triton fixes its mode on import, which transformers may do first.
if os.environ.setdefault("TEST_DEVICE", "cpu") == "cpu":
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

# A shell starts a background job with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def real_model():
    return hub.fetch(REAL_MODEL, weights=True)


@pytest.fixture(scope="session")
def make_tiny_model(real_model):
    """Writes seeded random weights into a folder, beside the real model's tokenizer and chat template."""
    import torch

    from tests.checkpoints import make_checkpoint

    def make(folder, seed=0, **config):
        sizes = {"vocab_size": 49152, "max_position_embeddings": 32768, "hidden_size": 32}
        rest = {"bos_token_id": 1, "eos_token_id": 2, "dtype": torch.bfloat16}
        make_checkpoint(folder, seed=seed, **sizes | rest | config)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(real_model / name, folder / name)
        return folder

    return make


@pytest.fixture(scope="session")
def tiny_model(make_tiny_model, tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def cluster(tiny_model, tmp_path_factory):
    """One worker on the tiny model. It is shared, so a test leaves it as it found it."""
    yield from _running(Cluster(tmp_path_factory.mktemp("cluster"), tiny_model))


@pytest.fixture(scope="session")
def real_cluster(real_model, tmp_path_factory):
    """The same on the real model."""
    yield from _running(Cluster(tmp_path_factory.mktemp("real"), REAL_MODEL, worker={"threads": 2}))


@pytest.fixture
def start_cluster(tiny_model, tmp_path_factory):
    """Starts a cluster of the test's own, with `Cluster`'s arguments, and waits until it is ready."""
    yield from _starter(tiny_model, tmp_path_factory)


@pytest.fixture(scope="module")
def start_module_cluster(tiny_model, tmp_path_factory):
    """The same for a cluster that a module's tests share."""
    yield from _starter(tiny_model, tmp_path_factory)


def _running(cluster):
    try:
        yield cluster.wait_ready()
    finally:
        cluster.close()


def _starter(tiny_model, tmp_path_factory):
    with ExitStack() as stack:

        def start(workers=1, model=tiny_model, **settings):
            cluster = Cluster(tmp_path_factory.mktemp("cluster"), model, workers, **settings)
            stack.callback(cluster.close)
            return cluster.wait_ready()

        yield start
