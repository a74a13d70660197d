from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.scripted_model import start_scripted


@pytest.fixture(scope="module")
def api(cluster):
    """OpenAI's own client."""
    url = f"http://{cluster.tokenizer.settings['http_listen']}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def model(cluster):
    return str(cluster.model)


@pytest.fixture(scope="module")
def scripted(start_module_cluster, make_tiny_model, tmp_path_factory):
    """A cluster whose model follows a script, with each vendor's own client on its default settings."""
    cluster, script = start_scripted(
        start_module_cluster, make_tiny_model, tmp_path_factory.mktemp("scripted")
    )
    url = f"http://{cluster.tokenizer.settings['http_listen']}"
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key="none") as openai_client,
        anthropic.Anthropic(base_url=url, api_key="none") as anthropic_client,
    ):
        yield SimpleNamespace(
            cluster=cluster, script=script, openai=openai_client, anthropic=anthropic_client
        )


@pytest.fixture
def script(scripted):
    scripted.script.clear()
    return scripted.script
