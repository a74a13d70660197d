import pytest

from shoal.worker.engine.speculation import strategy


@pytest.fixture
def few_are_a_large_batch(seed, monkeypatch):
    """For a third of the seeds, so that plain decodes and guesses meet among a handful of sequences."""
    if seed % 3 == 0:
        monkeypatch.setattr(strategy, "_LOOKUPS_PER_STEP", 2)
        monkeypatch.setattr(strategy, "_SAMPLE_SIZE", 1)
