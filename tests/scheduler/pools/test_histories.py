"""Seeded histories of services that come and go, control calls and restarts, with several pools."""

import asyncio
import logging
import random

import pytest

from tests.scheduler.several_models import Refused, Tokenizer, Worker, on_a_site

MODELS, POOLS, NAMES = ["a", "b", "c"], ["a", "b", "c", "v2", "chat"], ["a", "chat", "sql", "law"]


def any_call(chance):
    pool, name = chance.choice(["", *POOLS]), chance.choice(NAMES)
    return chance.choice(
        [
            *[("MoveName", pool, {"name": name}), ("RetireModel", pool, {})] * 3,
            ("LoadAdapter", pool, {"name": name, "source": chance.choice(["/1", "/2"])}),
            ("UnloadAdapter", "", {"name": name}),
            ("UpdateWeights", pool, {"source": "trained"}),
            *((method, pool, {}) for method in ("Pause", "Resume", "Resume", "ReleaseMemory", "GetCluster")),
        ]
    )


@pytest.mark.parametrize("seed", range(25))
@on_a_site
async def test_every_history_ends_in_a_saved_state_that_the_tokenizers_can_serve(site, seed, caplog):
    chance, workers, tokenizers, calls = random.Random(seed), [], [], []
    site.adapters.update({"/1": "f1", "/2": "f2"})
    for number in range(40):
        event = chance.choices(["worker", "tokenizer", "stop", "restart", "call"], [3, 1, 1, 1, 8])[0]
        if event == "worker":
            flags = {"pool": chance.choice(["", "", "v2", "b"])}
            workers.append(Worker(site, f"w{number}", chance.choice(MODELS), flags))
        elif event == "tokenizer":
            listed = {each: each for each in chance.sample(MODELS, chance.randint(1, 2))}
            tokenizers.append(
                Tokenizer(site, listed | {next(iter(listed)): "chat"} if number % 2 else listed)
            )
        elif event == "stop":
            await asyncio.sleep(2)
            group = chance.choice([workers, tokenizers])
            if group:
                await group.pop(chance.randrange(len(group))).stop()
        elif event == "restart":
            site.restart()
        else:
            method, pool, fields = any_call(chance)
            calls.append(site.start(method, pool, **fields))
        await asyncio.sleep(chance.choice([0.001, 0.2, 1, 8]))
    await asyncio.sleep(60)

    assert all(call.done() for call in calls)
    refusals = [call.exception() for call in calls if not call.cancelled() and call.exception()]
    assert all(isinstance(each, Refused) and not str(each).startswith("INTERNAL") for each in refusals)
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]
    assert site.read() == site.cluster.state
    assert not any(pool.retiring for pool in site.cluster.pools.values())
    for tokenizer in tokenizers:
        pools = [each.name for each in tokenizer.catalog.pools]
        assert len({site.cluster.pool_for_exchange(each) for each in pools} - {None}) == len(pools)
        assert set(tokenizer.names.values()) <= set(pools)
        assert not tokenizer.names.keys() & tokenizer.adapters.keys()
    for worker in filter(lambda each: each.pool, workers):
        desired = worker.pool.fleet.desired
        assert (worker.desired.paused, worker.desired.checkpoint) == (desired.paused, desired.checkpoint)
        assert {each.fingerprint for each in desired.named_adapters.values()} <= worker.handle.adapters
