"""A real runner under the real engine, with no service around them."""

from array import array
from itertools import count

from shoal.worker.engine.decoding import NextToken
from shoal.worker.engine.kv_cache import KvCache
from shoal.worker.engine.loop import Engine
from shoal.worker.engine.planner import Planner
from shoal.worker.engine.sequence import Request, Sequence
from shoal.worker.engine.step import Scoring


class Worker:
    def __init__(self, runner, decoding=None):
        decoding, self.cache = decoding or NextToken(), KvCache(runner.cache_groups, runner.state_count)
        self.planner = Planner(self.cache, decoding, runner.max_running, runner.max_step_tokens)
        self.engine = Engine(runner, self.planner, decoding)
        self.outputs, self._keys = {}, count()

    def add(self, prompt, max_tokens, output=(), top=3, guide=None, **fields):
        """Each token is scored, with the `top` likeliest beside it."""
        key = next(self._keys)
        request = Request(key, array("i", prompt), max_tokens, arrival=key, scoring=Scoring(top), **fields)
        self.engine.add(sequence := Sequence(request, 0, output, guide=guide))
        self.outputs[sequence] = self.outputs[key] = []
        return sequence

    def step(self):
        def take(outputs, _):
            for output in outputs:
                assert not output.error
                self.outputs[output.key] += zip(output.tokens, output.scores, strict=True)

        return self.engine.run_once(take)

    def run(self, until=lambda: False):
        while not until() and self.step():
            pass

    def is_empty(self):
        has_all_pages = all(pool.available == pool.page_count for pool in self.cache.pools)
        return has_all_pages and not self.cache.states.held
