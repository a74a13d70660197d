"""The manual's steps for a change of model, under load, to a model with another vocabulary."""

import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from shoal.client import Client, InvalidRequest
from tests.checkpoints import make_checkpoint
from tests.embedders import make_embedder
from tests.harness import ENDLESS, is_serving, wait_until

pytestmark = pytest.mark.slow

PROMPT = "Fish swim in the sea"
SHORT = {"max_tokens": 6, "temperature": 0}


class Load:
    """Callers that never retry, on gRPC and on HTTP at each tokenizer. Any failure is raised on leaving."""

    def __init__(self, tokenizers):
        self.answers = [[] for _ in range(2 * len(tokenizers))]  # for each caller: (phase, text)
        self.phase, self._stop = "before", threading.Event()
        self._threads = ThreadPoolExecutor(len(self.answers))
        callers = [(call, each.settings) for each in tokenizers for call in (self._by_grpc, self._by_http)]
        self._futures = [
            self._threads.submit(*pair, kept) for pair, kept in zip(callers, self.answers, strict=True)
        ]

    def enter(self, phase):
        """Returns once every caller has been answered in the new phase."""
        self.phase = phase
        wait_until(
            lambda: (
                all(each and each[-1][0] == phase for each in self.answers)
                or any(each.done() for each in self._futures)
            )
        )

    def texts(self, phase):
        return Counter(text for each in self.answers for when, text in each if when == phase)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._threads.shutdown()
        for future in self._futures:
            future.result()

    def _by_grpc(self, settings, kept):
        with Client(settings["listen"], retries=0) as client:
            self._repeat(lambda: client.stream(PROMPT, **SHORT).result().text, kept)

    def _by_http(self, settings, kept):
        with openai.OpenAI(
            base_url=f"http://{settings['http_listen']}/v1", api_key="-", max_retries=0
        ) as api:
            self._repeat(
                lambda: api.completions.create(model="chat", prompt=PROMPT, **SHORT).choices[0].text, kept
            )

    def _repeat(self, ask, kept):
        while not self._stop.wait(0.01):
            kept.append((self.phase, ask()))  # The phase is read before the request is sent.


@pytest.fixture
def new_model(tmp_path):
    """Its tokens are single bytes."""
    folder, donor = (
        make_checkpoint(tmp_path / "new", vocab_size=257),
        make_embedder(tmp_path / "donor", "qwen3"),
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(donor / name, folder / name)
    return folder


def test_a_model_is_replaced_with_no_failed_request_and_streams_end_on_the_one_they_began_with(
    start_cluster, new_model
):
    cluster = start_cluster(2, tokenizer={"served_model_name": "chat"})
    client, admin, old_pool = cluster.client, cluster.admin, str(cluster.model)
    tokenizers = [cluster.tokenizer, cluster.add_tokenizer()]
    wait_until(lambda: is_serving(tokenizers[1].settings["listen"], "ready"))
    old_text = client.generate(PROMPT, **SHORT).text

    with Load(tokenizers) as load:
        load.enter("starting")
        cluster.add_worker(model=new_model, pool="v2")
        cluster.wait_ready()
        wait_until(lambda: "v2" in [each.name for each in client.list_models()])
        new_text = client.generate(PROMPT, model="v2", **SHORT).text
        stream = cluster.start_endless()

        load.enter("moving")
        assert admin.move_name("chat", model="v2").success
        load.enter("moved")
        assert client.get_model("chat").vocab_size == 257

        # The stream survives its worker on the old model, and a caller can resume it there too.
        holder = next(each.worker_id for each in admin.list_requests(model=old_pool).requests)
        cluster.workers[holder].kill()
        load.enter("lost a worker")
        begun = cluster.check_undisturbed(stream, pinned_model=stream.pinned_model).completions[0].token_ids
        assert max(begun) >= 257
        last = client.stream("a", **ENDLESS, pinned_model=stream.pinned_model, output_prefix=begun[:3])
        next(last)

        retiring = admin.retire_model(old_pool, no_wait=True)
        load.enter("retiring")
        assert not admin.get_operation(retiring.operation_id).done
        ended = cluster.finish_endless(last).completions[0].token_ids
        assert ended[: len(begun) - 3] == begun[3 : 3 + len(ended)]
        assert wait_until(lambda: (each := admin.get_operation(retiring.operation_id)).done and each).success

        for worker in list(cluster.workers.values())[:2]:
            worker.terminate()
            worker.exit_code()
        load.enter("done")

    assert old_text != new_text
    assert set(load.texts("starting")) == {old_text}
    assert set(load.texts("moving")) <= {old_text, new_text}
    for phase in ("moved", "lost a worker", "retiring", "done"):
        assert set(load.texts(phase)) == {new_text}
    assert {(each.name, each.pool) for each in client.list_models()} == {("chat", "v2"), ("v2", "v2")}
    with pytest.raises(InvalidRequest, match="no longer served"):
        client.generate("a", pinned_model=stream.pinned_model)

    # A tokenizer that starts with the old flags follows the move as well.
    tokenizers[1].kill()
    tokenizers[1].start()
    wait_until(lambda: is_serving(tokenizers[1].settings["listen"], "ready"))
    with Client(tokenizers[1].settings["listen"]) as restarted:
        assert restarted.generate(PROMPT, model="chat", **SHORT).text == new_text
    assert cluster.tokenizer.log.count("listening on") == 1
