import importlib.util
import os

import pytest

from shoal.checkpoint import weights


@pytest.fixture(scope="module", autouse=True)
def nan_weights_load():
    """Activations can overflow whatever the weights. These tests get such rows from a NaN in an embedding."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "is_finite", lambda _: True)
        yield


@pytest.fixture(scope="module", autouse=True)
def checked_interpreter():
    """Triton's interpreter computes as a card does, so `dtype="bfloat16"` works in these tests."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ["TEST_DEVICE"] == "cpu" and importlib.util.find_spec("triton"):
            from tests.worker.kernels.triton.checkers import arithmetic, shortcuts

            shortcuts.install(patch)
            arithmetic.install(patch)
        yield
