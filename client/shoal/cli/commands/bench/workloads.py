"""What `shoal bench` sends: the built-in workloads, and how their prompts and arrival times are drawn."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any

# Prompts are drawn below this id, so that any real vocabulary holds them.
HIGHEST_TOKEN = 20_000

Prompt = list[int] | str | list[dict[str, Any]]

# The answer mostly repeats this prompt, which is the best case for speculation by n-gram lookup.
_EDIT_PROMPT = """Correct the spelling in draft {}:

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
_JSON_PROMPT = "Member {} of our club, as a JSON object with the keys name, city, age and student:\n"
_JSON_SCHEMA = {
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
        Workload(
            name="json", requests=16, concurrency=8, output_tokens=128, text=_JSON_PROMPT, schema=_JSON_SCHEMA
        ),
        Workload(name="edit", requests=2, concurrency=1, output_tokens=285, text=_EDIT_PROMPT),
    )
}
