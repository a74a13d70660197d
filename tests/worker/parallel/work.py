"""What the tests ask of a runner, on one device and on several."""

import gc
import weakref

from shoal.worker.engine.step import Draw, Sampling
from tests.worker.models.driving import Feed, make_step, random_tokens


def three_steps(runner):
    """A chunk without logits, a batch that reads the cache, and a step that is fed a draw by reference."""
    block = 32
    first, second = random_tokens(3 * block, runner.vocab_size), [0, runner.vocab_size - 1] * (block // 2)
    pages = range(-(-4 * block // runner.page_size))

    def run(*feeds):
        step = make_step(*feeds, page=runner.page_size)
        runner.forward(step)
        logits = runner.logits()
        runner.sample([Draw(Sampling(), given=runner.vocab_size - 2)] * len(step.logit_rows))
        return logits

    run(Feed(first[:block], 0, pages, []))
    batch = run(Feed(first[block:], block, pages), Feed(second, 0, [9, 10], [block - 1]))
    return runner.fingerprint, batch, run(Feed([-1] * block, 3 * block, pages))


def touch_when_freed(file, runner):
    """Leaves the runner in a frozen cycle, as a worker does."""
    runner.cycle = runner, weakref.ref(runner._device._executor, lambda _: file.touch())
    gc.freeze()
