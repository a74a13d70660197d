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
    """Triton's interpreter computes as a card does, and fails any launch that is out of bounds or has a race.

    So `dtype="bfloat16"` works in these tests. The value is the `Watcher`, or None on a card.
    """
    if os.environ["TEST_DEVICE"] != "cpu" or not importlib.util.find_spec("triton"):
        yield None
        return
    from tests.worker.kernels.triton.checkers import arithmetic, shortcuts, watching

    watcher = watching.Watcher()
    with pytest.MonkeyPatch.context() as patch:
        for each in (shortcuts, arithmetic, watcher):
            each.install(patch)
        yield watcher
