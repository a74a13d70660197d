"""Runs docker-compose.yml as a project of its own, on free ports, with models from under ./models."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.embedders import MINILM, fetch_embedder
from tests.harness import free_address, is_serving, wait_until

ROOT = Path(__file__).parent.parent.parent
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def output(*command, **options) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


def in_containers(path: Path) -> str:
    return f"/{path.relative_to(ROOT)}"


def ready_workers(admin, pool):
    return [each for each in admin.get_cluster().workers if (each.pool, each.state) == (pool, "ready")]


class Compose:
    def __init__(self, model: str, embedder: str) -> None:
        plugin = subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0
        self._command = ["docker", "compose"] if plugin else ["docker-compose"]
        self.address, self.admin_address = free_address(), free_address()
        self._variables = {
            "COMPOSE_PROJECT_NAME": "shoal-test",
            "SHOAL_MODEL": model,
            "SHOAL_SERVED_MODEL_NAME": "chat",
            "SHOAL_EMBEDDER": embedder,
            "SHOAL_NEXT_MODEL": model,
            "SHOAL_NEXT_POOL": "v2",
            "SHOAL_THREADS": "1",
            "SHOAL_KV_CACHE_TOKENS": "32768",  # Three dozen streams must fit until a new worker starts.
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


@contextmanager
def models_folder():
    with tempfile.TemporaryDirectory(dir=ROOT / "models") as folder:
        yield Path(folder)


@contextmanager
def running(folder: Path, model: Path):
    """One worker serves `model`, which is in `folder`. MiniLM is put there too, for the embedder."""
    embedder = shutil.copytree(fetch_embedder(MINILM), folder / "embedder")
    output("chmod", "-R", "a+rX", folder)
    compose = Compose(in_containers(model), in_containers(embedder))
    try:
        compose("build")
        compose.scale(1)
        wait_until(lambda: is_serving(compose.address, "shoal.v1.InferenceService"))
        yield compose
    finally:
        print(compose("logs", "--no-color"))
        compose("--profile", "embedder", "--profile", "next-model", "down", "--volumes")
