"""The requests that are sent. All are greedy, and their prompts are random tokens."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shoal.cli.commands.bench.workloads import BenchRequest, Workload, ordinary_ids
from shoal.common.page_hashes import PAGE_SIZE


@dataclass(frozen=True, kw_only=True)
class Traffic(Workload):
    concurrency: int | None = None  # By default, all are queued at once.
    is_mixed: bool = False  # If so, `input_tokens` and `output_tokens` are means.
    first_input_tokens: int | None = None  # of the first request, if it differs from the rest
    adapters: int = 0  # The requests take so many in turn.

    def plan(self, seed: int, vocab_size: int) -> Iterator[BenchRequest]:
        rng, ids = random.Random(f"{self.name} {seed}"), ordinary_ids(vocab_size)
        shared = rng.choices(ids, k=self.shared_tokens)
        for inputs, outputs in zip(*self._lengths(), strict=True):
            yield BenchRequest(shared + rng.choices(ids, k=inputs), outputs)

    def prompts(self, vocab_size: int, seed: int = 0) -> list[list[int]]:
        return [each.prompt for each in self.plan(seed, vocab_size)]

    def scaled(self, scale: float) -> "Traffic":
        return replace(self, requests=max(1, round(self.requests * scale)))

    def shrunk(self) -> "Traffic":
        """A few short requests. A shared prefix still fills a page."""
        return replace(
            self,
            requests=2,
            adapters=min(self.adapters, 2),
            input_tokens=4,
            output_tokens=4,
            shared_tokens=min(self.shared_tokens, PAGE_SIZE),
            first_input_tokens=self.first_input_tokens and 2 * PAGE_SIZE,
        )

    def _lengths(self) -> tuple[list[int], list[int]]:
        inputs, outputs = [self.input_tokens] * self.requests, [self.output_tokens] * self.requests
        if self.is_mixed:
            # Prompts have a long tail. Answers have none, or the longest would end the run alone.
            rng = random.Random(0)
            inputs = _with_mean([min(rng.lognormvariate(0, 1), 25) for _ in inputs], self.input_tokens)
            outputs = _with_mean([rng.uniform(0.1, 1.9) for _ in outputs], self.output_tokens)
        return [self.first_input_tokens or inputs[0], *inputs[1:]], outputs


def _with_mean(shares: list[float], mean: int) -> list[int]:
    factor = mean * len(shares) / sum(shares)
    return [max(1, round(share * factor)) for share in shares]


ONE_STREAM = Traffic(name="one stream", requests=3, concurrency=1, input_tokens=128, output_tokens=512)
FEW_STREAMS = Traffic(name="32 streams", requests=64, concurrency=32, input_tokens=128, output_tokens=256)
SHORT = Traffic(name="128/128", requests=3072, input_tokens=128, output_tokens=128)
LONG = Traffic(name="1,000/1,000", requests=1024, input_tokens=1000, output_tokens=1000)
TEXTS = Traffic(name="texts of 256", requests=32_768, input_tokens=256, output_tokens=0)  # to embed

# Each of the pairs below differs in one way.
EVEN = Traffic(name="even lengths", requests=1024, concurrency=256, input_tokens=1000, output_tokens=200)
MIXED = replace(EVEN, name="mixed lengths", is_mixed=True)
# Even turns start and end together. Mixed ones put a short prompt among running streams in many steps.
EVEN_TURNS = Traffic(name="even turns", requests=384, concurrency=32, input_tokens=128, output_tokens=128)
MIXED_TURNS = replace(EVEN_TURNS, name="mixed turns", is_mixed=True)
ALL_SHORT = Traffic(name="65 of 500", requests=65, input_tokens=500, output_tokens=1000)
ONE_LONG = replace(ALL_SHORT, name="32,000 among 64 of 500", first_input_tokens=32_000)
NO_HITS = Traffic(name="no prefix hits", requests=512, concurrency=128, input_tokens=2112, output_tokens=128)
HITS = replace(NO_HITS, name="prefix hits", shared_tokens=2048, input_tokens=64)
