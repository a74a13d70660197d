"""Gives workers a place of their own for copies of adapters, as another host would."""

from pathlib import Path

from huggingface_hub.constants import HF_HOME

from shoal.worker.host.threads import kernel_cache_folder


def keep_copies_in(cache: Path, monkeypatch) -> Path:
    """For the workers that start from now on. Gives the folder that has a subfolder for each of them."""
    monkeypatch.setenv(
        "NUMBA_CACHE_DIR", str(kernel_cache_folder())
    )  # Kernels and models stay where they are.
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    return cache / "shoal/adapters"
