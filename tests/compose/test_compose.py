"""The real images and docker-compose.yml, on the 135M model. `make test-compose` runs these."""

import os
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shoal.client import Admin, Client
from tests.harness import free_address, is_serving, wait_until

pytestmark = [pytest.mark.compose, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parent.parent.parent
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def output(*command, **options) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


class Compose:
    def __init__(self, model: str) -> None:
        plugin = subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0
        self._command = ["docker", "compose"] if plugin else ["docker-compose"]
        self.address, self.admin_address = free_address(), free_address()
        self._variables = {
            "COMPOSE_PROJECT_NAME": "shoal-test",
            "SHOAL_MODEL": model,
            "SHOAL_PUBLISHED_PORT": self.address.partition(":")[2],
            "SHOAL_PUBLISHED_HTTP_PORT": free_address().partition(":")[2],
            "SHOAL_PUBLISHED_ADMIN_PORT": self.admin_address.partition(":")[2],
        }

    def __call__(self, *arguments: str) -> str:
        return output(*self._command, *arguments, cwd=ROOT, env=os.environ | self._variables)

    def scale(self, workers: int) -> None:
        """Jaeger is left out, which shows that nothing needs it."""
        self("up", "--detach", "--scale", f"worker={workers}", "tokenizer", "scheduler", "worker")

    def inspect(self, template: str) -> list[str]:
        return output("docker", "inspect", "--format", template, *self("ps", "-q").split()).split()


@pytest.fixture(scope="module")
def compose(real_model):
    with tempfile.TemporaryDirectory(dir=ROOT / "models") as folder:
        shutil.copytree(real_model, folder, dirs_exist_ok=True)
        output("chmod", "-R", "a+rX", folder)
        compose = Compose(f"/models/{Path(folder).name}")
        try:
            compose("build")
            compose.scale(1)
            wait_until(lambda: is_serving(compose.address, "shoal.v1.InferenceService"))
            yield compose
        finally:
            print(compose("logs", "--no-color"))
            compose("down", "--volumes")


def test_the_cluster_answers_and_every_container_turns_healthy(compose):
    with Client(compose.address) as client:
        assert "Paris" in client.generate(QUESTION, temperature=0, max_tokens=24).text
    wait_until(lambda: compose.inspect("{{.State.Health.Status}}") == ["healthy"] * 3)


def test_no_service_is_root_and_only_workers_have_torch(compose):
    script = "import importlib.util, os; print(os.getuid() != 0, bool(importlib.util.find_spec('torch')))"
    found = {
        name: compose("exec", "-T", name, "python", "-c", script)
        for name in ("tokenizer", "scheduler", "worker")
    }
    assert found == {"tokenizer": "True False", "scheduler": "True False", "worker": "True True"}


def test_scaling_from_1_to_3_and_back_under_load_changes_no_answer(compose):
    results, enough = [], threading.Event()

    def ask(number):
        return client.stream(f"Story {number}:", temperature=0, max_tokens=32, ignore_eos=True).result()

    def keep_asking(number):
        while not enough.is_set():
            results.append((number, ask(number)))

    def workers_since(start):
        for user in users:
            if user.done():
                user.result()  # Raises what a request failed with.
        return {worker for _, result in results[start:] for worker in result.diagnostics.worker_ids}

    with (
        Client(compose.address) as client,
        Admin(compose.admin_address) as admin,
        ThreadPoolExecutor(6) as pool,
    ):
        expected = [ask(number).token_ids for number in range(6)]
        users = [pool.submit(keep_asking, number) for number in range(6)]
        try:
            compose.scale(3)
            wait_until(lambda: len(workers_since(0)) == 3)
            compose.scale(1)
            wait_until(lambda: len(admin.get_cluster().workers) == 1)
            mark = len(results) + 6  # What is in flight may have begun on a worker that has left.
            wait_until(lambda: workers_since(mark))
        finally:
            enough.set()
        for user in users:
            user.result()
    print(f"{len(results)} requests")
    assert len(workers_since(mark)) == 1
    assert all(result.token_ids == expected[number] for number, result in results)
    assert compose.inspect("{{.RestartCount}}") == ["0"] * 3
