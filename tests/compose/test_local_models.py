"""A GGUF file, an adapter and an embedder from ./models, in the real images."""

import pytest

from shoal.client import Admin, Client
from tests.adapters import make_adapter
from tests.compose.project import QUESTION, in_containers, models_folder, ready_workers, running
from tests.gguf_files import write_gguf
from tests.harness import wait_until

pytestmark = [pytest.mark.compose, pytest.mark.timeout(3600)]


def answer(client, model):
    return client.generate(QUESTION, model=model, temperature=0, max_tokens=16).text


def check_the_adapter(compose, client, source):
    plain = answer(client, "chat")
    assert "Paris" in plain
    compose("exec", "-T", "scheduler", "shoal", "admin", "load-adapter", source, "--name", "pirate")
    assert answer(client, "pirate") != plain
    assert answer(client, "chat") == plain


def check_the_embedder(client):
    herring, fish, tax = client.embed(["a shoal of herring", "a school of fish", "a tax form"]).vectors
    near, far = (sum(a * b for a, b in zip(herring, other, strict=True)) for other in (fish, tax))
    assert near > far + 0.2


def test_a_gguf_file_its_adapter_and_an_embedder_are_served_together(real_model):
    with models_folder() as folder:
        model = write_gguf(real_model, folder / "chat-Q8_0.gguf", "Q8_0")
        adapter = make_adapter(folder / "pirate", real_model)
        with (
            running(folder, model) as compose,
            Client(compose.address) as client,
            Admin(compose.admin_address) as admin,
        ):
            compose("--profile", "embedder", "up", "--detach", "--no-deps", "embedder")
            wait_until(lambda: ready_workers(admin, "embed"))
            wait_until(
                lambda: [each.name for each in client.list_models() if each.ready] == ["chat", "embed"]
            )
            check_the_adapter(compose, client, in_containers(adapter))
            check_the_embedder(client)
