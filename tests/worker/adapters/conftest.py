import tempfile

import pytest

from tests.adapter_copies import keep_copies_in


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Where this test's workers keep their copies."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return keep_copies_in(tmp_path / "cache", monkeypatch)


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    from tests.checkpoints import make_checkpoint

    make_checkpoint(folder := tmp_path_factory.mktemp("base"))
    return folder
