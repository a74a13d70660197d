"""The real images and docker-compose.yml, on the 135M model. `make test-compose` runs these."""

import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.client import Admin, Client
from tests.compose.project import QUESTION, models_folder, output, ready_workers, running
from tests.harness import wait_until

pytestmark = [pytest.mark.compose, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def compose(real_model):
    with models_folder() as folder:
        model = shutil.copytree(real_model, folder / "chat")
        with running(folder, model) as compose:
            yield compose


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


def test_every_containers_log_is_rotated(compose):
    assert compose.inspect('{{index .HostConfig.LogConfig.Config "max-size"}}') == ["20m"] * 3


class Load:
    """Six users who ask the same again and again. None may fail, or get another answer than at first."""

    def __init__(self, client: Client, pool: ThreadPoolExecutor) -> None:
        self._client, self.enough, self.results = client, threading.Event(), []
        undisturbed = [self._ask(number).token_ids for number in range(6)]
        self.users = [pool.submit(self._keep_asking, *each) for each in enumerate(undisturbed)]

    def _ask(self, number):
        return self._client.stream(f"Story {number}:", temperature=0, max_tokens=32, ignore_eos=True).result()

    def _keep_asking(self, number, expected):
        while not self.enough.is_set():
            sent, result = time.monotonic(), self._ask(number)
            self.results.append((sent, result))
            assert result.token_ids == expected

    def fresh_answers(self, condition=bool):
        """Waits until the answers to requests that were sent from now on meet the condition."""
        now = time.monotonic()

        def met():
            for user in self.users:
                if user.done():
                    user.result()  # Raises what a request failed with.
            return condition([result for sent, result in self.results if sent > now])

        wait_until(met)


def workers_of(results):
    return {worker for result in results for worker in result.diagnostics.worker_ids}


@pytest.fixture
def load(compose):
    with Client(compose.address) as client, ThreadPoolExecutor(6) as pool:
        load = Load(client, pool)
        yield load
        load.enough.set()
        for user in load.users:
            user.result()
    print(f"{len(load.results)} requests, {sum(each.diagnostics.moves for _, each in load.results)} moves")


@pytest.fixture
def admin(compose):
    with Admin(compose.admin_address) as admin:
        yield admin


def test_scaling_from_1_to_3_and_back_under_load_changes_no_answer(compose, admin, load):
    compose.scale(3)
    load.fresh_answers(lambda results: len(workers_of(results)) == 3)
    compose.scale(1)
    wait_until(lambda: len(admin.get_cluster().workers) == 1)
    load.fresh_answers(lambda results: len(workers_of(results)) == 1)
    assert compose.inspect("{{.RestartCount}}") == ["0"] * 3


def test_running_streams_spread_to_a_new_worker_and_no_answer_changes(compose, admin):
    def ready():
        return [each for each in admin.get_cluster().workers if each.state == "ready"]

    compose.scale(1)
    wait_until(lambda: len(admin.get_cluster().workers) == len(ready()) == 1)
    [old] = ready()
    prompts, options = [f"Story {number}:" for number in range(36)], {"seed": 1, "ignore_eos": True}
    with Client(compose.address) as client:
        streams = [client.stream(prompt, max_tokens=8000, **options) for prompt in prompts]
        for stream in streams:
            next(stream)
        compose.scale(2)
        [new] = wait_until(lambda: [each for each in ready() if each.worker_id != old.worker_id])
        wait_until(lambda: min(each.running_requests for each in ready()) >= 12, "the streams to spread")
        made = {each.worker_id: each.generated_tokens for each in ready()}
        wait_until(lambda: all(each.generated_tokens > made[each.worker_id] + 360 for each in ready()))
        assert all(client.abort(stream.request_id) for stream in streams)
        results = [stream.result() for stream in streams]
        again = [
            client.submit(prompt, max_tokens=len(result.token_ids), **options)
            for prompt, result in zip(prompts, results, strict=True)
        ]
        assert [each.token_ids for each in results] == [each.result().token_ids for each in again]
    routes = Counter((each.diagnostics.worker_ids, each.diagnostics.moves) for each in results)
    assert routes.keys() == {((old.worker_id,), 0), ((old.worker_id, new.worker_id), 1)}
    assert min(routes.values()) >= 12
    assert not any(each.diagnostics.preemptions for each in results), "they moved for want of room"


def test_a_killed_workers_streams_go_on_at_another(compose, admin, load):
    compose.scale(2)
    load.fresh_answers(lambda results: len(workers_of(results)) == 2)
    options = {"temperature": 0, "max_tokens": 200, "ignore_eos": True}
    with Client(compose.address) as client:
        expected = client.generate("Once", **options).token_ids
        # With the other worker drained, the witness is sure to be on the one that is killed.
        victim, survivor = admin.get_cluster().workers
        assert admin.drain([survivor.worker_id]).success
        stream = client.stream("Once", **options)
        next(stream)
        assert admin.drain([survivor.worker_id], undo=True).success
        output("docker", "kill", "--signal", "KILL", victim.hostname)
        result = stream.result()
    assert result.diagnostics.worker_ids == (victim.worker_id, survivor.worker_id)
    assert result.token_ids == expected
    load.fresh_answers()


def test_a_rolling_restart_of_workers_and_scheduler_fails_nothing(compose, load):
    compose.scale(2)
    for service in ("worker", "scheduler"):
        for container in compose("ps", "-q", service).split():
            load.fresh_answers(lambda results: len(workers_of(results)) == 2)
            output("docker", "stop", container)
            assert output("docker", "inspect", "--format", "{{.State.ExitCode}}", container) == "0"
            output("docker", "start", container)
    load.fresh_answers(lambda results: len(workers_of(results)) == 2)


def test_an_embedder_joins_and_scales_beside_the_chat_model(compose, admin, load):
    def scale(count):
        compose(
            "--profile", "embedder", "up", "--detach", "--no-deps", "--scale", f"embedder={count}", "embedder"
        )
        wait_until(lambda: len(ready_workers(admin, "embed")) == count)

    with Client(compose.address) as client:
        scale(2)
        wait_until(lambda: [each.name for each in client.list_models() if each.ready] == ["chat", "embed"])
        vectors = client.embed(["a fish", "a shoal"], model="embed").vectors
        scale(1)
        assert client.embed(["a fish", "a shoal"]).vectors == vectors
    assert [len(each) for each in vectors] == [384, 384]
    load.fresh_answers()


def test_the_manuals_change_of_model_fails_no_request(compose, admin, load):
    """It comes last, as it retires the first pool. The next model is the same, and so are answers."""
    [old] = admin.get_cluster(model="chat").pools
    compose("--profile", "next-model", "up", "--detach", "--no-deps", "next-worker")
    [new] = wait_until(lambda: ready_workers(admin, "v2"))
    compose("exec", "-T", "scheduler", "shoal", "admin", "move-name", "chat", "--model", "v2")
    compose("exec", "-T", "scheduler", "shoal", "admin", "retire-model", old.name)
    compose("stop", "worker")
    load.fresh_answers(lambda results: workers_of(results) == {new.worker_id})
