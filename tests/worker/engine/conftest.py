import pytest

from shoal.worker.engine import speculation


@pytest.fixture
def few_are_a_large_batch(seed, monkeypatch):
    """For a third of the seeds, so that plain decodes and guesses meet among a handful of sequences."""
    if seed % 3 == 0:
        monkeypatch.setattr(speculation, "_LOOKUPS_PER_STEP", 2)
        monkeypatch.setattr(speculation, "_SAMPLE_SIZE", 1)
