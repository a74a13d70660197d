"""Workloads that come from a file: a trace of real traffic, or a set of prompts."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, TypeVar

from shoal.cli.commands.bench.workloads import BenchRequest, Prompt, Workload, ordinary_ids
from shoal.cli.input.records import open_records
from shoal.cli.output.terminal import CommandError

T = TypeVar("T")

TRACE_BLOCK = 512


@dataclass(frozen=True)
class Arrival:
    milliseconds: float
    input_length: int
    output_length: int
    hash_ids: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Trace(Workload):
    """Mooncake's format. Each hash id stands for a block of the prompt, and equal ids for equal tokens."""

    arrivals: Sequence[Arrival]
    block_tokens: int
    speed: float
    fixed_output: bool

    def times(self, seed: int) -> Iterator[float] | None:
        if self.rate:
            return super().times(seed)
        start = self.arrivals[0].milliseconds
        return ((each.milliseconds - start) / 1000 / self.speed for each in self.arrivals)

    def plan(self, seed: int, vocab_size: int) -> Iterator[BenchRequest]:
        ids, scale = ordinary_ids(vocab_size), self.block_tokens / TRACE_BLOCK
        for number, each in enumerate(self.arrivals):
            length = math.ceil(each.input_length * scale)
            blocks = each.hash_ids or (f"{number} {block}" for block in count())
            prompt: list[int] = []
            for block in islice(blocks, math.ceil(length / self.block_tokens)):
                prompt += random.Random(f"{self.name} {seed} {block}").choices(ids, k=self.block_tokens)
            output = self.output_tokens if self.fixed_output else math.ceil(each.output_length * scale)
            yield BenchRequest(prompt[:length], max(1, output))


@dataclass(frozen=True, kw_only=True)
class Prompts(Workload):
    prompts: Sequence[Prompt]

    def plan(self, seed: int, vocab_size: int) -> Iterator[BenchRequest]:
        """The prompts are the same in every run, so a cache salt keeps a run from hitting earlier ones."""
        salt = f"{self.name} {seed}"
        return (BenchRequest(each, self.output_tokens, cache_salt=salt) for each in self.prompts)


def read_trace(path: str, limit: int | None) -> list[Arrival]:
    return sorted(_read(path, limit, _arrival), key=lambda each: each.milliseconds)


def read_prompts(path: str, limit: int | None) -> list[Prompt]:
    return _read(path, limit, _prompt)


def _read(path: str, limit: int | None, convert: Callable[[Any], T]) -> list[T]:
    found = []
    with open_records(path) as records:
        for record in islice(records, limit):
            try:
                if record.problem:
                    raise ValueError(record.problem)
                found.append(convert(record.value))
            except ValueError as error:
                raise CommandError(f"{records.name}, line {record.line}: {error}") from None
    if len(found) < (limit or 1):
        raise CommandError(f"{records.name} holds {len(found):,} requests, and {limit or 1:,} are needed")
    return found


def _arrival(line: Any) -> Arrival:
    def number(name: str, least: int, most: int) -> float:
        value = line.get(name) if isinstance(line, dict) else None
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
            raise ValueError(f"a line of a trace needs {name}, a number from {least} to {most:,}")
        return value

    time = number("timestamp", 0, 10**15)
    tokens_in, tokens_out = int(number("input_length", 1, 10**7)), int(number("output_length", 0, 10**7))
    hashes = line.get("hash_ids") or []
    if not isinstance(hashes, list) or (hashes and len(hashes) != math.ceil(tokens_in / TRACE_BLOCK)):
        raise ValueError(f"hash_ids must be a list, with one id for each {TRACE_BLOCK} tokens of the input")
    return Arrival(time, tokens_in, tokens_out, hashes)


def _prompt(line: Any) -> Prompt:
    match line:
        case str(text) | {"prompt": str(text)} if text:
            return text
        case {"turns": [str(text), *_]}:
            return [{"role": "user", "content": text}]
        case {"messages": [dict(), *_] as messages}:
            return list(messages)
    raise ValueError("a prompt is a text, or an object with prompt, messages or turns")
