import psutil
import pytest

from tests.clients.served import API_KEY, MODEL, Served
from tests.scripted_model import start_scripted


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    """The clients are other people's programs, and some call home whatever their settings say."""
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        pytest.fail("these tests need a network with only loopback: run `make test-clients`", pytrace=False)


@pytest.fixture(scope="module")
def module_served(start_module_cluster, make_tiny_model, tmp_path_factory):
    settings = {
        "tokenizer": {"api_key": API_KEY, "log_format": "json"},
        "env": {"SHOAL_SERVED_MODEL_NAME": MODEL},
    }
    folder = tmp_path_factory.mktemp("model")
    return Served(*start_scripted(start_module_cluster, make_tiny_model, folder, **settings))


@pytest.fixture
def served(module_served):
    """Fails a test that made the tokenizer warn, as it does of each field named in `shoal-ignored`."""
    module_served.forget()
    yield module_served
    assert module_served.warnings() == []


@pytest.fixture
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def project(tmp_path_factory):
    """The folder in which an agent works."""
    return tmp_path_factory.mktemp("project")
