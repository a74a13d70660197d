"""What `shoal bench` sends, and the figures that it makes of the answers."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any

# Prompts are drawn below this id, so that any real vocabulary holds them.
HIGHEST_TOKEN = 20_000

Prompt = list[int] | str | list[dict[str, Any]]

_DRAFT = """Correct the spelling in draft {}:

The harbour wakes before the sun does. By five o'clock the first boats are back, and their crews carry \
boxs of herring and cod up the wet stone steps. A bell rings when the market opens. Buyers from the hotels \
walk betwen the rows, lift the lids, and write their offers on slips of paper. Most of the catch is sold \
within an hour, and the rest goes to the smokehouse at the end of the pier.

Later in the morning the harbour belongs to the repairers. They spread the nets over the sea wall and look \
for holes, while a mecanic goes from boat to boat with a bag of tools. Children on their way to school \
stop to watch the gulls fight over the scraps. The cafe beside the customs house serves soup and strong \
cofee, and its owner knows the name of every skipper on the coast.

In the afternoon the ferry arives from the islands. It brings letters, sheep, and a few visitors with \
heavy packs, and it leaves again with flour, fuel and medicine. When the weather is bad it may stay for \
two or three days, and then the little inn is full.

Toward evening the wind usualy drops. The crews check their lamps, load fresh ice, and listen to the \
forecast on the radio. One after another the boats pass the lighthouse and turn north, and the harbour is \
quiet again until morning."""
_MEMBER = "Member {} of our club, as a JSON object with the keys name, city, age and student:\n"
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "city": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "student": {"type": "boolean"},
    },
    "required": ["name", "city", "age", "student"],
    "additionalProperties": False,
}


def ordinary_ids(vocab_size: int) -> range:
    """The lowest tenth of the ids is left out, because control tokens live there."""
    highest = min(vocab_size, HIGHEST_TOKEN)
    return range(highest // 10, highest)


@dataclass(frozen=True)
class BenchRequest:
    prompt: Prompt
    output_tokens: int
    schema: Mapping[str, Any] | None = None
    cache_salt: str | None = None


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Prompts are random tokens, or `text` with a random number in it. Answers run to `output_tokens`.

    With a schema, that is only a limit, and prompts are in words: after random tokens a model fights
    the schema at every step, which is a slow path in some servers and a rare one in real use.
    """

    name: str
    requests: int
    concurrency: int | None
    rate: float | None = None
    shared_tokens: int = 0
    input_tokens: int = 64
    output_tokens: int = 64
    text: str | None = None
    schema: Mapping[str, Any] | None = None

    def times(self, seed: int) -> Iterator[float] | None:
        """When each request arrives, in seconds. None: each as soon as `concurrency` lets it."""
        if not (rate := self.rate):
            return None
        rng = random.Random(seed)
        return accumulate((rng.expovariate(rate) for _ in count()), initial=0.0)

    def plan(self, seed: int, vocab_size: int) -> Iterator[BenchRequest]:
        rng, ids = random.Random(f"{self.name} {seed}"), ordinary_ids(vocab_size)
        shared = rng.choices(ids, k=self.shared_tokens)
        for _ in range(self.requests):
            if self.text:
                text = self.text.format(rng.randrange(10**6, 10**7))
                chat = [{"role": "user", "content": text}]
                yield BenchRequest(text if self.schema else chat, self.output_tokens, self.schema)
            else:
                yield BenchRequest(shared + rng.choices(ids, k=self.input_tokens), self.output_tokens)


WORKLOADS = {
    each.name: each
    for each in (
        Workload(name="single", requests=4, concurrency=1),
        Workload(name="batch", requests=32, concurrency=32),
        Workload(
            name="prefix", requests=32, concurrency=16, shared_tokens=512, input_tokens=16, output_tokens=32
        ),
        Workload(name="json", requests=16, concurrency=8, output_tokens=128, text=_MEMBER, schema=_PERSON),
        Workload(name="edit", requests=2, concurrency=1, output_tokens=285, text=_DRAFT),
    )
}


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One answered request. Counts are the server's own. Times are seconds from the request's arrival."""

    input_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token: float
    latency: float


def summarize(
    workload: Workload, measurements: Sequence[Measurement], errors: Sequence[str], seconds: float
) -> dict[str, Any]:
    output_tokens = sum(each.output_tokens for each in measurements)
    streams = [each for each in measurements if each.output_tokens > 1]
    gaps = [(each.latency - each.first_token) / (each.output_tokens - 1) for each in streams]
    return {
        "workload": workload.name,
        "requests": workload.requests,
        "concurrency": workload.concurrency,
        "rate": workload.rate,
        "failed": len(errors),
        "errors": dict(Counter(errors)),
        "seconds": seconds,
        "input_tokens": sum(each.input_tokens for each in measurements),
        "cached_tokens": sum(each.cached_tokens for each in measurements),
        "output_tokens": output_tokens,
        "requests_per_second": len(measurements) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "first_token_seconds": _percentiles([each.first_token for each in measurements]),
        "per_token_seconds": _percentiles(gaps),
        "latency_seconds": _percentiles([each.latency for each in measurements]),
    }


def _percentiles(values: list[float]) -> dict[str, float]:
    """Uses the nearest rank, so each figure is one that was measured."""
    ranked = sorted(values)
    return {f"p{p}": ranked[(len(ranked) * p - 1) // 100] for p in (50, 90, 99) if ranked}
