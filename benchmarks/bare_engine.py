"""A worker's engine and runner in this process, with no service around them."""

import itertools
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from shoal.common.settings import WorkerSettings
from shoal.worker.host.threads import prepare_process


class BareEngine:
    def __init__(self, folder: Path, settings: WorkerSettings) -> None:
        prepare_process(settings)
        from shoal.worker.engine.kv_cache import KvCache
        from shoal.worker.engine.loop import Engine
        from shoal.worker.engine.planner import Planner
        from shoal.worker.engine.strategies import choose_decoding
        from shoal.worker.runner.model_runner import ModelRunner

        self.runner = runner = ModelRunner(folder, settings)
        limits, decoding = (runner.max_running, runner.max_step_tokens), choose_decoding(None, settings)
        self.planner = Planner(KvCache(runner.cache_groups, runner.state_count), decoding, *limits)
        self.made = 0
        self._engine, self._keys = Engine(runner, self.planner, decoding), itertools.count()

    def serve(self, prompts: Iterable[list[int]], max_tokens: int, at_once: int | None) -> Iterator[None]:
        """Yields after every step. As a scheduler does, it lets in only those that have a slot."""
        from shoal.worker.engine.sequence import Request, Sequence

        waiting = list(prompts)[::-1]
        while True:
            while waiting and len(self.planner.sequences) < (at_once or self.planner.slots):
                self._engine.add(Sequence(Request(next(self._keys), array("i", waiting.pop()), max_tokens)))
            if not self._engine.run_once(self._take) and not waiting:
                return
            yield

    def _take(self, outputs, _) -> None:
        if errors := [each.error for each in outputs if each.error]:
            raise errors[0]
        self.made += sum(len(each.tokens) for each in outputs)
