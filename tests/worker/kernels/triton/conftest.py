import os
import sys

import pytest
import torch

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # Triton has wheels for no other system.


@pytest.fixture(scope="session")
def place():
    return os.environ["TEST_DEVICE"]


@pytest.fixture
def poisoned_memory():
    """Every new tensor starts as NaNs or huge integers, so reading padding or an unwritten page shows."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)
