"""Under load and beside hostile requests, services are killed, frozen and added, and updates fail.

A second test does the same to a generator and an embedder, while adapters change. `make chaos` runs the long
forms.
"""

import itertools
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import pytest

from shoal.client import Client, ShoalError
from tests.adapter_copies import keep_copies_in
from tests.adapters import make_adapter
from tests.embedders import make_embedder
from tests.faulty_worker import spoil
from tests.harness import is_serving, wait_until
from tests.hostile.sending import NAMES, send_hostile

SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 40}
KINDS = [
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "top_logprobs": 2, "prompt_logprobs": True},
    {"n": 3, "stop": ["the", "ing "]},
    {"json_schema": SCHEMA},
    {"regex": "([a-z]{1,8} ){100}", "n": 2},
]
# A short freeze goes unnoticed. A long one lasts until the others have given the frozen one up.
SHORT = ["kill worker", "kill scheduler", "stop worker", "stop scheduler", "blink worker", "blink scheduler"]
SHORT += ["fails update", "kill tokenizer"]
LONG = ["freeze worker", "freeze scheduler", "kills update", "interrupted update", "add worker"]
OF_EMBEDDERS = ["kill embedder", "stop embedder", "blink embedder", "freeze embedder"]


def call_in_the_default_mode(client):
    """The model is left one likely token short of a call, so the grammar starts while the request runs."""
    (head,) = client.tokenize('{"')
    return {
        "prompt": [{"role": "user", "content": "Add some numbers."}],
        "tools": [{"name": "add", "parameters": {"properties": {"terms": SCHEMA}, "required": ["terms"]}}],
        "output_prefix": client.tokenize("<tool_call>"),
        "logit_bias": {head: 100},
        "logprobs": True,
    }


def without_call_ids(answer):
    """They are random."""
    return [
        replace(each, tool_calls=[replace(call, id="") for call in each.tool_calls])
        for each in answer.completions
    ]


def requests_of(count, chance, kinds):
    stems = [chance.choices(range(3, 40_000), k=200) for _ in range(4)]
    return [
        {
            "prompt": chance.choice(stems)[: chance.randint(1, 200)],
            "max_tokens": chance.randint(100, 300),
            "seed": number,
            "priority": chance.choice([0, 0, 1]),
            **chance.choice(kinds),
        }
        for number in range(count)
    ]


def long_requests(number):
    """They outlast a worker's start, and soon outgrow the caches together, so that some wait to be moved."""
    return [
        {"prompt": [5 + each], "max_tokens": 1_900, "ignore_eos": True, "seed": number} for each in range(8)
    ]


def fail_an_update(cluster, how, folder):
    """The load fails, or kills its worker. An interrupted one fails too, and the scheduler dies meanwhile."""
    before, pool = cluster.status().weights_version, str(cluster.model) if cluster.models[1:] else None
    source = spoil(folder, "kills" if how == "kills" else "fails")
    # A short timeout makes running requests move. On a busy machine, it can also end the check before a load.
    for seconds in (1, 4, 16, 64):
        call = cluster.admin.update_weights.submit(source, version="bad", worker_timeout=seconds, model=pool)
        wait_until(lambda call=call: call.done() or cluster.status().weights_version == "bad")
        if not (call.done() and f"within {seconds} s; nothing changed" in call.result().message):
            break
    if how == "interrupted":
        cluster.scheduler.kill()
        cluster.scheduler.start()
    else:
        assert "could not load bad" in call.result().message
    for worker in cluster.workers.values():
        if worker.process.poll() is not None:
            worker.start()
    wait_until(lambda: is_serving(cluster.admin_address) and cluster.status().weights_version == before)


def inflict(cluster, fault, chance, other_weights, spare_tokenizer):
    verb, kind = fault.split()
    busy = [each.worker_id for each in cluster.status().workers if each.running_requests]
    if kind == "update":
        fail_an_update(cluster, verb, other_weights)
        return bool(busy)
    if verb == "add":
        cluster.add_worker(worker_id="added")
        return bool(busy)
    if kind == "tokenizer":
        spare_tokenizer.kill()
        spare_tokenizer.start()
        return bool(busy)
    model = cluster.models[kind == "embedder"]
    own = {name for name, worker in cluster.workers.items() if worker.settings["model"] == model}
    name = chance.choice(sorted(own.intersection(busy) or own))
    victim = cluster.scheduler if kind == "scheduler" else cluster.workers[name]
    if fault == "kill embedder":  # Its jobs are over so soon that it must be held to be caught with some.
        victim.freeze()
        wait_until(lambda: name in [each.worker_id for each in cluster.admin.list_requests().requests])
    if verb in ("kill", "stop"):
        victim.kill() if verb == "kill" else victim.terminate()
        assert victim.exit_code() == (-9 if verb == "kill" else 0)
        victim.start()
        return bool(busy)
    witness, words = (
        (cluster.tokenizer, "waiting for") if kind == "scheduler" else (cluster.scheduler, "was lost")
    )
    before = witness.log.count(words)
    victim.freeze()
    if verb == "freeze":
        wait_until(lambda: witness.log.count(words) > before, "the freeze to be noticed")
    else:
        assert cluster.client.tokenize("a")
    victim.thaw()
    return bool(busy)


def client_for(cluster, fault, spare_tokenizer):
    """Only the loss of a tokenizer needs retries. That client begins at the one that will be killed."""
    if fault != "kill tokenizer":
        return Client(cluster.address)
    wait_until(lambda: is_serving(spare_tokenizer.settings["listen"], "ready"))
    return Client(f"ipv4:{spare_tokenizer.settings['listen']},{cluster.address}", retries=2)


def remove_added_worker(cluster):
    if added := cluster.workers.pop("added", None):
        added.terminate()
        assert added.exit_code() == 0


ONLY_IN_MAKE_CHAOS = [pytest.mark.chaos, pytest.mark.timeout(1800)]


@pytest.mark.parametrize(
    ("family", "count", "faults"),
    [
        pytest.param("llama", 60, SHORT, id="short"),
        pytest.param("llama", 1008, SHORT * 8 + LONG * 4, id="long", marks=ONLY_IN_MAKE_CHAOS),
        pytest.param("qwen3_5_text", 252, SHORT * 2 + LONG, id="hybrid", marks=ONLY_IN_MAKE_CHAOS),
    ],
)
def test_no_request_fails_and_every_answer_is_the_undisturbed_one(
    start_cluster, make_tiny_model, tmp_path, family, count, faults
):
    chance = random.Random(int(os.environ.get("CHAOS_SEED", "0")))
    model, other_weights = (make_tiny_model(tmp_path / str(seed), seed, family=family) for seed in (0, 1))
    worker = {"module": "tests.faulty_worker", "kv_cache_tokens": 2048, "max_running": 8}
    cluster = start_cluster(2, model, worker=worker)
    hostile = itertools.cycle(chance.sample(NAMES, len(NAMES)))
    addresses = cluster.address, cluster.tokenizer.settings["http_listen"]
    spare = cluster.add_tokenizer()
    kinds = [*KINDS, call_in_the_default_mode(cluster.client)]
    usual, faults = requests_of(count, chance, kinds), chance.sample(faults, len(faults))
    requests, answers, hits, outcomes = [], [], 0, Counter()
    for number, fault in enumerate(faults):
        wave = usual[number * count // len(faults) : (number + 1) * count // len(faults)]
        wave += long_requests(number) if fault == "add worker" else []
        requests += wave
        with client_for(cluster, fault, spare) as client, ThreadPoolExecutor() as threads:
            made = cluster.tokens_made() + chance.randint(1, 200)
            calls = [chance.choice([client.submit, client.stream])(**each) for each in wave]
            wait_until(lambda made=made: cluster.tokens_made() > made)
            sent = [
                threads.submit(send_hostile, next(hostile), *addresses, 3) for _ in range(1 + (count > 100))
            ]
            hits += inflict(cluster, fault, chance, other_weights, spare)
            answers += [each.result() for each in calls]
        outcomes.update(each.result() for each in sent)
        remove_added_worker(cluster)
        cluster.wait_ready(2)
    cluster.wait_idle()

    assert cluster.admin.flush_cache().success
    calm = [each.result() for each in [cluster.client.submit(**each) for each in requests]]
    for answer, wanted in zip(answers, calm, strict=True):
        assert (without_call_ids(answer), answer.prompt) == (without_call_ids(wanted), wanted.prompt)
    assert any(each.tool_calls for each in answers)
    moves = sum(each.diagnostics.moves for each in answers)
    taken_over = sum("added" in each.diagnostics.worker_ids[1:] for each in answers)
    print(f"{len(requests)} requests, {moves} moves, {taken_over} requests taken over by added workers")
    print(f"{hits} faults that met running work: {dict(Counter(faults))}")
    print(f"{outcomes.total()} hostile requests: {dict(outcomes)}")
    assert moves > 0
    assert bool(taken_over) == ("add worker" in faults)
    assert not outcomes.keys() & {"KILLS_WORKERS", "INTERNAL", "500"}
    cluster.wait_idle()
    assert "aborted 0 of its requests, and 0 in the queue" in cluster.admin.abort_requests(all=True).message


def change_adapter(cluster, source, name):
    """Loads, or without a source unloads. A call that a fault breaks is made again, as an operator would."""

    def is_done():
        try:
            with cluster.fresh_admin() as admin:
                if source:
                    return admin.load_adapter(source, name, model=str(cluster.model)).success
                loaded = [each.name for each in admin.get_cluster().pools[0].adapters]
                return name not in loaded or admin.unload_adapter(name).success
        except ShoalError:
            return False

    wait_until(is_done, f"the change of {name}")


def keep_embedding(client, texts, wanted, done):
    """Returns how many calls it made."""
    calls = 0
    while not (calls and done.is_set()):
        assert client.embed(texts).vectors == wanted
        calls += 1
    return calls


@pytest.mark.parametrize(
    ("count", "faults"),
    [
        pytest.param(4, ["kill worker", "kill embedder", "kill scheduler"], id="short"),
        pytest.param(12, (SHORT * 2 + LONG + OF_EMBEDDERS) * 2, id="long", marks=ONLY_IN_MAKE_CHAOS),
    ],
)
def test_two_models_and_changing_adapters_fail_no_request_and_change_no_answer(
    start_cluster, tiny_model, make_tiny_model, tmp_path, monkeypatch, count, faults
):
    chance = random.Random(int(os.environ.get("CHAOS_SEED", "0")))
    keep_copies_in(tmp_path / "cache", monkeypatch)
    embedder, other_weights = make_embedder(tmp_path / "embedder"), make_tiny_model(tmp_path / "other", 1)
    worker = {"module": "tests.faulty_worker", "kv_cache_tokens": 2048, "max_running": 8, "adapter_slots": 2}
    cluster = start_cluster(2, [tiny_model, embedder], worker=worker)
    spare = cluster.add_tokenizer()
    texts = [
        " ".join(chance.choices(["fish", "swim", "sea", "42"], k=chance.randint(1, 60))) for _ in range(200)
    ]
    vectors = cluster.client.embed(texts).vectors

    def load_for_good(seed):
        change_adapter(cluster, make_adapter(tmp_path / str(seed), tiny_model, seed), f"seed-{seed}")
        return f"seed-{seed}"

    # "latest" is loaded, replaced from the same folder, unloaded, and so on: one change beside each fault.
    steady, latest = [None, *map(load_for_good, range(3))], 3
    change_adapter(cluster, make_adapter(tmp_path / "latest", tiny_model, latest), "latest")
    requests, answers, versions, embedded = [], [], set(), 0
    for number, fault in enumerate(chance.sample(faults, len(faults))):
        wave = [each | {"model": chance.choice(steady)} for each in requests_of(count, chance, KINDS)]
        on_latest = [
            each | {"max_tokens": 600} for each in requests_of(2 if latest else 0, chance, KINDS[:1])
        ]
        requests += [each | {"model": f"seed-{latest}"} for each in on_latest] + wave
        versions |= {latest} - {None}
        done = Event()
        with client_for(cluster, fault, spare) as client, ThreadPoolExecutor() as threads:
            calls = [client.stream(**each, model="latest") for each in on_latest]
            for stream in calls:
                next(stream)
            calls += [chance.choice([client.submit, client.stream])(**each) for each in wave]
            embedding = [threads.submit(keep_embedding, client, texts, vectors, done) for _ in range(2)]
            try:
                latest = None if number % 3 == 1 else 4 + number
                source = latest and make_adapter(tmp_path / "latest", tiny_model, latest)
                change = threads.submit(change_adapter, cluster, source, "latest")
                inflict(cluster, fault, chance, other_weights, spare)
            finally:
                done.set()
            answers += [each.result() for each in calls]
            change.result()
        embedded += sum(each.result() for each in embedding)
        remove_added_worker(cluster)
        cluster.wait_ready(4)
    cluster.wait_idle()

    for seed in versions:  # Only now, or the contents that "latest" lost would have kept a name.
        load_for_good(seed)
    assert cluster.admin.flush_cache().success
    calm = [each.result() for each in [cluster.client.submit(**each) for each in requests]]
    for answer, wanted in zip(answers, calm, strict=True):
        assert (answer.completions, answer.prompt) == (wanted.completions, wanted.prompt)
    moves = sum(each.diagnostics.moves for each in answers)
    print(f"{len(requests)} requests with {moves} moves; {len(faults)} faults and changes of an adapter")
    print(f"{embedded} calls to embed {len(texts)} texts")
    assert moves > 0
    cluster.wait_idle()
