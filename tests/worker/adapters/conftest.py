import tempfile

import pytest


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Where this test's workers keep their copies."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "cache/shoal/adapters"


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    from tests.checkpoints import make_checkpoint

    make_checkpoint(folder := tmp_path_factory.mktemp("base"))
    return folder
