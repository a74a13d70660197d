"""LoRA adapters, through the real services."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import openai
import pytest

from shoal.client import ShoalError
from tests.adapter_copies import keep_copies_in
from tests.adapters import PeftOracle, make_adapter, train_adapter
from tests.cluster.test_metrics import get
from tests.gguf_files import write_gguf
from tests.harness import ENDLESS, free_address, wait_until

PROMPT = list(range(100, 140))
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def small(start_module_cluster, tmp_path_factory):
    """One worker with 8 slots."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        keep_copies_in(tmp_path_factory.mktemp("cache"), monkeypatch)
        return start_module_cluster(worker={"adapter_slots": 8, "metrics_listen": free_address()})


def load(cluster, source, name):
    result = cluster.admin.load_adapter(source, name)
    assert result.success, result.message


def answer(cluster, model=None, prompt=PROMPT, **fields):
    return cluster.client.generate(prompt, model=model, **GREEDY | fields).completions


def adapters_of(cluster):
    return {each.name: each for each in cluster.status().pools[0].adapters}


def metric(cluster, series):
    """The sum of the first worker's series whose names and labels match."""
    text = get(cluster.workers["w1"].settings["metrics_listen"], "/metrics")[1]
    return sum(float(line.split()[-1]) for line in text.splitlines() if re.match(series, line))


def test_adapters_that_peft_trained_give_its_tokens_and_the_same_bits_alone_and_mixed(
    real_cluster, real_model, tmp_path
):
    client, wanted = real_cluster.client, {}
    prompt = client.tokenize("The best fish in the sea is")
    lessons = {
        "herring": (" the herring, say the gulls of Bergen.", {}),
        "eel": (" an eel called Margaret, by far.", {"r": 16, "target_modules": ["q_proj", "v_proj"]}),
    }
    for seed, (name, (text, config)) in enumerate(lessons.items()):
        tokens = [*prompt, *client.tokenize(text)]
        folder = train_adapter(tmp_path / name, real_model, seed, tokens=tokens, **config)
        wanted[name] = PeftOracle(real_model, folder).greedy(prompt, GREEDY["max_tokens"])
        load(real_cluster, folder, name)
    alone = {name: answer(real_cluster, name, prompt) for name in (*lessons, None)}
    assert {name: list(alone[name][0].token_ids) for name in lessons} == wanted
    assert len({tuple(each[0].token_ids) for each in alone.values()}) == 3

    mixed = [(name, client.submit(prompt, model=name, **GREEDY)) for name in [*alone] * 3]
    assert all(call.result().completions == alone[name] for name, call in mixed)
    assert all(real_cluster.admin.unload_adapter(name).success for name in lessons)


def test_200_adapters_are_served_through_8_slots(small, tiny_model, tmp_path):
    names = [f"customer-{seed}" for seed in range(200)]
    for seed, name in enumerate(names):
        load(small, make_adapter(tmp_path / name, tiny_model, seed, rank=1 + seed % 8), name)
    shutil.rmtree(tmp_path)
    swaps, alone = metric(small, "shoal_adapter_swaps_total"), [answer(small, name) for name in names]
    assert metric(small, "shoal_adapter_swaps_total") == swaps + 200
    assert len({tuple(each[0].logprobs) for each in alone}) == 200
    slotted = {name for name, each in adapters_of(small).items() if each.slotted_worker_ids}
    assert slotted == set(names[-8:])

    assert small.admin.flush_cache().success
    together = [small.client.submit(PROMPT, model=name, **GREEDY) for name in names]
    assert [each.result().completions for each in together] == alone
    small.wait_idle()
    assert metric(small, 'shoal_adapter_slots.*use="idle"') == metric(small, "shoal_adapter_slots") == 8
    assert metric(small, "shoal_adapter_waiting_requests") == 0


def test_loads_under_traffic_fail_no_request_and_mix_no_contents(small, tiny_model, tmp_path):
    allowed, seen, done = {None: [answer(small)], "trained": []}, [], Event()
    for seed in range(6):
        load(small, make_adapter(tmp_path, tiny_model, 1000 + seed), "trained")
        allowed["trained"].append(answer(small, "trained"))

    def keep_asking(model):
        while not done.is_set():
            seen.append(got := answer(small, model))
            assert got in allowed[model]

    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(keep_asking, model) for model in [*allowed] * 2]
        try:
            for seed, wanted in enumerate(allowed["trained"]):
                seen.clear()
                load(small, make_adapter(tmp_path, tiny_model, 1000 + seed), "trained")
                assert answer(small, "trained") == wanted
                wait_until(lambda wanted=wanted: wanted in seen or any(each.done() for each in callers))
        finally:
            done.set()
    assert [each.result() for each in callers] == [None] * 4


def test_adapters_outlast_new_weights_and_a_release(small, make_tiny_model, tiny_model, tmp_path):
    load(small, make_adapter(tmp_path / "adapter", tiny_model, 2000), "lasting")
    before = answer(small, "lasting")
    assert small.admin.update_weights(make_tiny_model(tmp_path / "weights", 1)).success
    assert answer(small, "lasting") not in (before, answer(small))
    assert small.admin.update_weights(tiny_model).success
    stream = small.start_endless(model="lasting")
    assert small.admin.pause().success
    assert small.admin.release_memory().success
    assert small.admin.resume().success
    small.check_undisturbed(stream, model="lasting")
    assert answer(small, "lasting") == before


def test_an_adapter_is_a_model_over_http_until_it_is_unloaded(small, tiny_model, tmp_path):
    load(small, make_adapter(tmp_path, tiny_model, 3000), "pirate")
    url, chat = f"http://{small.tokenizer.settings['http_listen']}/v1", [{"role": "user", "content": "Ahoy"}]
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as api:
        assert "pirate" in [each.id for each in api.models.list()]
        reply = api.chat.completions.create(model="pirate", messages=chat, temperature=0, max_tokens=8)
        assert (reply.model, reply.choices[0].message.content) == (
            "pirate",
            answer(small, "pirate", chat)[0].text,
        )
        assert reply.choices[0].message.content != answer(small, None, chat)[0].text
        assert small.admin.unload_adapter("pirate").success
        assert "pirate" not in [each.id for each in api.models.list()]
        with pytest.raises(openai.NotFoundError):
            api.chat.completions.create(model="pirate", messages=chat, max_tokens=1)


def test_a_stream_ends_on_the_contents_that_it_began_with_though_its_workers_are_killed(
    start_cluster, tiny_model, tmp_path, monkeypatch
):
    cluster, folder = start_cluster(0), tmp_path / "latest"
    for host in ("w1", "w2"):
        keep_copies_in(tmp_path / host, monkeypatch)
        cluster.add_worker()
    cluster.wait_ready()
    load(cluster, make_adapter(folder, tiny_model, 0), "policy")
    old = answer(cluster, "policy")
    assert cluster.client.generate(PROMPT, model="policy", **GREEDY).usage.cached_tokens > 0
    stream = cluster.start_endless(model="policy")

    load(cluster, make_adapter(folder, tiny_model, 1), "policy")
    new = cluster.client.generate(PROMPT, model="policy", **GREEDY)
    assert new.usage.cached_tokens == 0
    assert new.completions != old
    cluster.workers.pop(cluster.busy_worker()).kill()
    cluster.wait_ready()
    ((host, last),) = cluster.workers.items()
    assert cluster.busy_worker() == host
    last.kill()  # What it leaves on its disk is all that remains of the old contents.
    keep_copies_in(tmp_path / host, monkeypatch)
    last.start()
    cluster.wait_ready()

    got = cluster.finish_endless(stream)
    assert set(got.diagnostics.worker_ids) == {"w1", "w2"}
    load(cluster, make_adapter(tmp_path / "first", tiny_model, 0), "first")
    length = {"max_tokens": len(got.token_ids)}
    (wanted,) = cluster.client.generate("a", model="first", logprobs=True, **ENDLESS | length).completions
    assert (got.token_ids, got.completions[0].logprobs) == (wanted.token_ids, wanted.logprobs)
    assert cluster.admin.flush_cache().success
    assert answer(cluster, "policy") == new.completions
    last.terminate()
    assert last.exit_code() == 0
    assert list((tmp_path / host / "shoal/adapters").iterdir()) == []


def test_a_load_reaches_all_workers_or_none_and_then_late_joiners_and_restarts(
    start_cluster, tiny_model, tmp_path, monkeypatch
):
    keep_copies_in(tmp_path / "w1", monkeypatch)
    cluster = start_cluster()
    for seed, name in enumerate(["kept", "moved"]):
        load(cluster, make_adapter(tmp_path / name, tiny_model, seed), name)
    wanted = {name: answer(cluster, name) for name in ("kept", "moved")}
    (tmp_path / "moved").rename(tmp_path / "elsewhere")
    keep_copies_in(tmp_path / "w2", monkeypatch)
    cluster.add_worker(max_adapter_rank=4)
    cluster.wait_ready()
    wait_until(lambda: "moved" in adapters_of(cluster)["moved"].problems.get("w2", ""))
    calls = [cluster.client.submit(PROMPT, model="moved", **GREEDY) for _ in range(8)]
    assert {tuple(each.result().diagnostics.worker_ids) for each in calls} == {("w1",)}

    for name in ("kept", "wide"):
        refused = cluster.admin.load_adapter(make_adapter(tmp_path / "wide", tiny_model, 2, rank=8), name)
        assert not refused.success
        assert "--max-adapter-rank is 4" in refused.message
    assert adapters_of(cluster).keys() == wanted.keys()

    for service in (cluster.workers.pop("w1"), cluster.scheduler):
        service.kill()
    cluster.scheduler.start()
    cluster.wait_ready()
    assert answer(cluster, "kept") == wanted["kept"]
    with pytest.raises(ShoalError, match=re.escape(str(tmp_path / "moved"))):
        answer(cluster, "moved")
    (tmp_path / "elsewhere").rename(tmp_path / "moved")
    wait_until(lambda: not adapters_of(cluster)["moved"].problems)
    assert answer(cluster, "moved") == wanted["moved"]


def test_requests_avoid_a_worker_that_has_lost_its_copy(start_cluster, tiny_model, tmp_path, monkeypatch):
    keep_copies_in(tmp_path / "w1", monkeypatch)
    cluster = start_cluster()
    keep_copies_in(tmp_path / "w2", monkeypatch)
    cluster.add_worker()
    cluster.wait_ready()
    load(cluster, make_adapter(source := tmp_path / "tuned", tiny_model), "tuned")
    source.rename(tmp_path / "elsewhere")
    for copy in (tmp_path / "w1").rglob("adapter_model.safetensors"):
        copy.unlink()
    calls = [cluster.client.submit(PROMPT, model="tuned", **GREEDY) for _ in range(32)]
    assert {tuple(each.result().diagnostics.worker_ids) for each in calls} == {("w2",)}
    assert str(source) in adapters_of(cluster)["tuned"].problems["w1"]
    (tmp_path / "elsewhere").rename(source)
    wait_until(lambda: not adapters_of(cluster)["tuned"].problems)


def test_an_adapter_moves_a_quantized_base_as_it_moves_the_full_one(
    small, start_cluster, tiny_model, tmp_path, monkeypatch
):
    keep_copies_in(tmp_path / "cache", monkeypatch)
    quantized = start_cluster(1, write_gguf(tiny_model, tmp_path / "model.gguf", "Q8_0"))
    for cluster in (small, quantized):
        load(cluster, make_adapter(tmp_path / "adapter", tiny_model, 4000), "tuned")

    def scores(cluster, model):
        return cluster.client.generate(
            PROMPT, model=model, max_tokens=0, prompt_logprobs=True
        ).prompt.logprobs

    def distance(first, second):
        return sum(abs(a - b) for a, b in zip(first, second, strict=True))

    wanted = scores(small, "tuned")
    assert distance(scores(quantized, "tuned"), wanted) < distance(scores(quantized, None), wanted) / 10
