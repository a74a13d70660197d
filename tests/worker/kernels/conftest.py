import pytest

from shoal.checkpoint import weights


@pytest.fixture(scope="module", autouse=True)
def nan_weights_load():
    """Activations can overflow whatever the weights. These tests get such rows from a NaN in an embedding."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "is_finite", lambda _: True)
        yield
