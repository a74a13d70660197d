import gc
import os
import random
import shutil
import signal
from collections import defaultdict
from contextlib import ExitStack

import pytest

from tests.harness import Cluster
from tests.real_model import REAL_MODEL, fetch_real_model

# Only `make test-gpu` uses a card. Triton fixes its mode on import, which transformers may do first.
if os.environ.setdefault("TEST_DEVICE", "cpu") == "cpu":
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

# A shell starts a background job with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SLOW_FIXTURES = {"start_cluster", "start_module_cluster", "real_cluster"}
QUICK_CASES = 5


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking torch and the other libraries again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Marks as slow each test that uses a slow fixture, and all but a fixed sample of a test's many cases."""
    cases_by_test = defaultdict(list)
    for item in items:
        cases_by_test[item.parent, item.originalname].append(item)
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
    for cases in cases_by_test.values():
        for item in random.Random(0).sample(cases, len(cases))[QUICK_CASES:]:
            item.add_marker("slow")


@pytest.fixture(scope="session")
def real_model():
    return fetch_real_model()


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
