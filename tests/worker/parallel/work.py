"""What the tests ask of a runner, on one device and on several."""

import gc
import os
import re
import resource
import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest
from torch import distributed

from shoal.checkpoint.model_config import read_spec
from shoal.common.errors import SetupError
from shoal.worker.engine.step import NO_STATE, Draw, Sampling
from shoal.worker.parallel import process_group
from shoal.worker.parallel.shard import Shard
from tests.quantized import RandomQuantizedWeights
from tests.worker.models.driving import Feed, forward, greedy, make_step, random_tokens

COLLECTIVE = re.compile("all_|broadcast|gather|scatter|reduce$|reduce_scatter|i?send|i?recv")


def three_steps(runner):
    """A chunk without logits, a batch that reads the cache, and a step that is fed a draw by reference."""
    block = 32
    first, second = random_tokens(3 * block, runner.vocab_size), [0, runner.vocab_size - 1] * (block // 2)
    pages = range(-(-4 * block // runner.page_size))

    def run(*feeds):
        step = make_step(*feeds, page=runner.page_size, groups=len(runner.cache_groups))
        runner.forward(_with_states(step, feeds) if runner.state_count else step)
        logits = runner.logits()
        runner.sample([Draw(Sampling(), given=runner.vocab_size - 2)] * len(logits))
        return logits

    run(Feed(first[:block], 0, pages, []))
    batch = run(Feed(first[block:], block, pages), Feed(second, 0, [9, 10], [block - 1]))
    return runner.fingerprint, batch, run(Feed([-1] * block, 3 * block, pages))


def _with_states(step, feeds):
    """Each sequence goes on in a state slot of its own."""
    slots = range(len(feeds))
    sources = [slot if feed.start else NO_STATE for slot, feed in zip(slots, feeds, strict=True)]
    targets = np.full(len(step.tokens), NO_STATE, np.int32)
    targets[np.cumsum([len(feed.tokens) for feed in feeds]) - 1] = slots
    return replace(step, state_sources=np.array(sources, np.int32), state_targets=targets)


def unread_steps(runner):
    """Steps that are each fed the last one's draws, and are all launched before any is read.

    Gives their tokens, the last logits, and how often the host waited for the device during the launches.
    """
    last, waits, launched = runner.vocab_size - 1, [], []
    if runner.overlaps:
        device = runner._device._backend._device
        download = device.download
        device.download = lambda words: partial(_counted, waits, download(words))
    feeds = Feed([5, 17], 0, [0], [1]), Feed([last], 0, [1]), Feed([9], 0, [2])
    # The given tokens are in the first rank's tables and in the last one's. A draw with no choice fails.
    nothing = np.zeros(-(-runner.vocab_size // 32), np.int32)
    for first_draw in (Draw(Sampling(), given=3), Draw(Sampling(), given=last), Draw(Sampling())):
        runner.forward(make_step(*feeds))
        launched.append(runner.sample([first_draw, Draw(Sampling()), Draw(Sampling(), allowed=nothing)]))
        ends = [each.start + len(each.tokens) for each in feeds]
        feeds = [Feed([token], ends[page], [page]) for page, token in enumerate((-2, -1, -3))]
    early_waits = len(waits)
    return [wait().tokens for wait in launched], runner.logits(), early_waits


def _counted(waits, wait):
    waits.append(wait)
    return wait()


def collectives_of_steps_and_of_joining(runner):
    """For each collective that steps call, the sizes in bytes at which ranks on GPUs probe it."""
    names = [name for name in distributed.distributed_c10d.__all__ if COLLECTIVE.match(name)]
    with ExitStack() as spying:
        spy = partial(mock.patch.object, distributed)
        spies = {name: spying.enter_context(spy(name, wraps=getattr(distributed, name))) for name in names}
        greedy(runner, [5, 17], 2)
        used = {name for name, each in spies.items() if each.called}
    with mock.patch.object(process_group, "distributed") as probed:
        process_group._probe_collectives("meta", 2, process_group._LARGEST_PROBE_BYTES)
    sizes = {name: [] for name in used}
    for name, (tensors, *_), _ in probed.mock_calls:
        sizes[name].append(sum(each.nbytes for each in tensors) if name == "all_gather" else tensors.nbytes)
    return sizes, os.environ["NCCL_RUNTIME_CONNECT"]


def three_steps_quantized(folder, runner):
    """With the model's matrices in every quantized form."""
    runner._open = lambda *_: RandomQuantizedWeights(read_spec(folder))
    runner.load(folder, runner.check(folder))
    return three_steps(runner)[1:]


def adapted_step(adapter, runner):
    runner.load_adapter(1, runner.open_adapter(adapter))
    tokens = random_tokens(12, runner.vocab_size)
    forward(runner, Feed(tokens, 0, [0]), Feed(tokens, 0, [1], adapter_slot=1))
    return runner.logits()


def pooled_step(runner):
    forward(runner, Feed(random_tokens(12, runner.vocab_size), 0, [0], [0]), Feed([7, 319], 0, [1], [0]))
    return runner.logits()


def touch_when_freed(file, runner):
    """Leaves the runner in a frozen cycle, as a worker does."""
    runner.cycle = runner, weakref.ref(runner._device._executor, lambda _: file.touch())
    gc.freeze()


def answer_after_loading(folder, runner):
    runner.load(folder, runner.check(folder))
    return runner.fingerprint, greedy(runner, [5, 17], 4)


def refusals(folder, runner):
    """Of a check, and of a load into a released runner."""
    fingerprint = runner.fingerprint
    with pytest.raises(SetupError) as checked:
        runner.check(folder)
    runner.release()
    with pytest.raises(SetupError) as loaded:
        runner.load(folder, fingerprint)
    return str(checked.value), str(loaded.value), runner.fingerprint


def starve_rank_1(folder, cache_bytes, runner):
    """Loads while rank 1 can map no more memory, and then again. Gives the refusal, and what followed."""
    fingerprint, rank = runner.check(folder), runner._device._ranks._processes[0].pid
    (usual,), limits = runner.cache_groups, resource.prlimit(rank, resource.RLIMIT_AS)
    runner._memory.groups = (
        replace(usual, page_count=cache_bytes // runner._device.page_bytes[0] or usual.page_count),
    )
    resource.prlimit(rank, resource.RLIMIT_AS, (psutil.Process(rank).memory_info().vms + 2**24, limits[1]))
    try:
        with pytest.raises(SetupError) as refusal:
            runner.load(folder, fingerprint)
    finally:
        resource.prlimit(rank, resource.RLIMIT_AS, limits)
    left, runner._memory.groups = runner.fingerprint, (usual,)
    return str(refusal.value), left, answer_after_loading(folder, runner)


def progress_of_the_others_alone(folder, runner):
    """Before and after a check in which rank 0 reads nothing."""
    weights, device = runner._open_update(folder), runner._device
    before = runner.progress()
    device._ranks.checks.ask(dict, Shard.digests, weights)
    return before, runner.progress()
