import pytest

from tests.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub(tmp_path / "home") as hub:
        hub.serve_this_process(monkeypatch)
        yield hub
