"""Workers and the scheduler are killed, frozen and restarted under load. `make chaos` runs the long form."""

import os
import random
from collections import Counter

import pytest

from tests.harness import wait_until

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
LONG = ["freeze worker", "freeze scheduler"]


def requests_of(count, chance):
    stems = [chance.choices(range(3, 40_000), k=200) for _ in range(4)]
    return [
        {
            "prompt": chance.choice(stems)[: chance.randint(1, 200)],
            "max_tokens": chance.randint(100, 300),
            "seed": number,
            "priority": chance.choice([0, 0, 1]),
            **chance.choice(KINDS),
        }
        for number in range(count)
    ]


def inflict(cluster, fault, chance):
    verb, kind = fault.split()
    busy = [each.worker_id for each in cluster.status().workers if each.running_requests]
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


@pytest.mark.parametrize(
    ("count", "faults"),
    [
        pytest.param(60, SHORT, id="short"),
        pytest.param(
            1008, SHORT * 8 + LONG * 4, id="long", marks=[pytest.mark.chaos, pytest.mark.timeout(1800)]
        ),
    ],
)
def test_no_request_fails_and_every_answer_is_the_undisturbed_one(start_cluster, count, faults):
    chance = random.Random(int(os.environ.get("CHAOS_SEED", "0")))
    cluster = start_cluster(workers=2, worker={"kv_cache_tokens": 2048, "max_running": 8})
    requests, faults = requests_of(count, chance), chance.sample(faults, len(faults))
    answers, hits = [], 0
    for number, fault in enumerate(faults):
        wave = requests[number * count // len(faults) : (number + 1) * count // len(faults)]
        made = cluster.tokens_made() + chance.randint(1, 200)
        calls = [chance.choice([cluster.client.submit, cluster.client.stream])(**each) for each in wave]
        wait_until(lambda made=made: cluster.tokens_made() > made)
        hits += inflict(cluster, fault, chance)
        answers += [each.result() for each in calls]
        cluster.wait_ready(2)
    cluster.wait_idle()

    assert cluster.admin.flush_cache().success
    calm = [each.result() for each in [cluster.client.submit(**each) for each in requests]]
    for answer, wanted in zip(answers, calm, strict=True):
        assert (answer.completions, answer.prompt) == (wanted.completions, wanted.prompt)
    moves = sum(each.diagnostics.moves for each in answers)
    print(f"{count} requests, {moves} moves, {hits} faults that met running work: {dict(Counter(faults))}")
    assert moves > 0
    cluster.wait_idle()
    assert "aborted 0 of its requests, and 0 in the queue" in cluster.admin.abort_requests(all=True).message
