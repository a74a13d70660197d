import os
from contextlib import ExitStack

import pytest


@pytest.fixture
def card_of(monkeypatch, tmp_path):
    """Makes a simulated card of so many GiB."""
    if os.environ["TEST_DEVICE"] != "cpu":
        pytest.skip("it stands in for CUDA, in Triton's interpreter")
    from tests.worker.kernels.triton.memory.metered_card import MeteredCard

    with ExitStack() as cards:
        yield lambda gibibytes: cards.enter_context(
            MeteredCard(int(gibibytes * 2**30), monkeypatch, tmp_path)
        )
