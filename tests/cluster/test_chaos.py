"""Under load and beside hostile requests, services are killed, frozen and added, and updates fail.

`make chaos` runs the long form.
"""

import itertools
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from shoal.client import Client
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
    before = cluster.status().weights_version
    source = spoil(folder, "kills" if how == "kills" else "fails")
    # A short timeout makes running requests move. On a busy machine, it can also end the check before a load.
    for seconds in (1, 4, 16, 64):
        call = cluster.admin.update_weights.submit(source, version="bad", worker_timeout=seconds)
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
    name = chance.choice(busy or sorted(cluster.workers))
    victim = cluster.scheduler if kind == "scheduler" else cluster.workers[name]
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
        # Only the loss of a tokenizer needs retries. That client begins at the one that will be killed.
        client = Client(cluster.address)
        if fault == "kill tokenizer":
            wait_until(lambda: is_serving(spare.settings["listen"], "ready"))
            client = Client(f"ipv4:{spare.settings['listen']},{cluster.address}", retries=2)
        with client, ThreadPoolExecutor() as threads:
            made = cluster.tokens_made() + chance.randint(1, 200)
            calls = [chance.choice([client.submit, client.stream])(**each) for each in wave]
            wait_until(lambda made=made: cluster.tokens_made() > made)
            sent = [
                threads.submit(send_hostile, next(hostile), *addresses, 3) for _ in range(1 + (count > 100))
            ]
            hits += inflict(cluster, fault, chance, other_weights, spare)
            answers += [each.result() for each in calls]
        outcomes.update(each.result() for each in sent)
        if added := cluster.workers.pop("added", None):
            added.terminate()
            assert added.exit_code() == 0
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
