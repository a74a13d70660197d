import openai
import pytest


@pytest.fixture(scope="module")
def api(cluster):
    """OpenAI's own client."""
    url = f"http://{cluster.tokenizer.settings['http_listen']}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def model(cluster):
    return str(cluster.model)
