"""Measures what a draft model gains, against the same model without guesses and against running peers.

    python -m benchmarks.drafts mt_bench.jsonl --model BIG --draft-model SMALL --workload 16 1 0 256

A workload is so many of the file's prompts, evenly spread over it, with so many at once. Answers end where
the model ends them, since text that is forced on past its end repeats itself and is easy to guess. The
servers take turns at each group of prompts, over HTTP. The run fails if the draft changes any answer.
"""

import argparse
import asyncio
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from openai import AsyncOpenAI

from benchmarks.clusters import running_cluster, worker_settings
from shoal.cli.commands.bench.replays import read_prompts
from shoal.cli.output.terminal import note, print_table


class DraftWorkload(NamedTuple):
    prompts: int
    at_once: int
    temperature: float
    max_tokens: int


@dataclass
class Tally:
    """Of one server in one workload."""

    texts: list[str] = field(default_factory=list)
    tokens: int = 0
    seconds: float = 0.0
    decoding_seconds: float = 0.0  # from a group's first token to its last

    def rates(self) -> tuple[float, float]:
        return self.tokens / self.seconds, (self.tokens - len(self.texts)) / self.decoding_seconds


async def ask(server: AsyncOpenAI, prompt: Any, workload: DraftWorkload, seed: int) -> tuple[str, int, float]:
    """Gives the text, its tokens and the time of its first token."""
    stream = await server.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt,
        max_tokens=workload.max_tokens,
        temperature=workload.temperature,
        seed=seed,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"cache_salt": str(workload)},  # Workloads share prompts, and must not share their cache.
    )
    text, tokens, first = "", 0, None
    async for chunk in stream:
        if chunk.choices and (piece := chunk.choices[0].delta.content):
            text, first = text + piece, first or time.perf_counter()
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return text, tokens, first or time.perf_counter()


async def race(urls: dict[str, str], prompts: list[Any], workload: DraftWorkload) -> dict[str, Tally]:
    chosen = [
        prompts[(2 * at + 1) * len(prompts) // (2 * workload.prompts)] for at in range(workload.prompts)
    ]
    tallies, names = {name: Tally() for name in urls}, list(urls)
    for turn, start in enumerate(range(0, len(chosen), workload.at_once)):
        group = list(enumerate(chosen[start : start + workload.at_once], start))
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            async with AsyncOpenAI(base_url=f"{urls[name]}/v1", api_key="unused", max_retries=0) as server:
                began = time.perf_counter()
                answers = await asyncio.gather(*(ask(server, each, workload, seed) for seed, each in group))
                ended = time.perf_counter()
            texts, tokens, firsts = zip(*answers, strict=True)
            tally = tallies[name]
            tally.texts += texts
            tally.tokens += sum(tokens)
            tally.seconds += ended - began
            tally.decoding_seconds += ended - min(firsts)
            note(f"prompt {start + 1}, {name}: {sum(tokens)} tokens in {ended - began:.2f} s")
    return tallies


def report(workload: DraftWorkload, tallies: dict[str, Tally]) -> None:
    whole, decoding = tallies["draft"].rates()
    rows = []
    for name, tally in tallies.items():
        own_whole, own_decoding = tally.rates()
        figures = own_whole, whole / own_whole, own_decoding, decoding / own_decoding
        rows.append([name, str(tally.tokens), *(f"{each:.2f}" for each in figures)])
    print(workload)
    print_table(["server", "tokens", "tokens/s", "draft's ratio", "after the first token", "ratio"], rows)
    sys.stdout.flush()
    if tallies["draft"].texts != tallies["no guesses"].texts:
        sys.exit("error: the draft model changed an answer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", help="a file as for shoal bench --prompts")
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", required=True)
    parser.add_argument("--draft-quantize")
    parser.add_argument("--peer", action="append", default=[], help="the URL of a server with the same model")
    sizes = ("PROMPTS", "AT_ONCE", "TEMPERATURE", "MAX_TOKENS")
    parser.add_argument("--workload", action="append", nargs=4, type=float, metavar=sizes, required=True)
    arguments = parser.parse_args()
    prompts = read_prompts(arguments.prompts, None)
    drafting = {"speculative_tokens": 7, "draft_model": arguments.draft_model}
    if arguments.draft_quantize:
        drafting["draft_quantize"] = arguments.draft_quantize

    with ExitStack() as stack:
        urls = {}
        for name, flags in (("draft", drafting), ("no guesses", {})):
            options = {"worker": worker_settings(**flags), "tokenizer": {"served_model_name": "m"}}
            cluster = stack.enter_context(running_cluster(arguments.model, **options))
            cluster.client.generate("A first request pays for what is done only once.", max_tokens=4)
            urls[name] = f"http://{cluster.tokenizer.settings['http_listen']}"
            timings = [line for line in cluster.workers["w1"].log.splitlines() if "milliseconds" in line]
            print(*timings, sep="\n", flush=True)
        urls |= {url: url for url in arguments.peer}
        for count, at_once, temperature, max_tokens in arguments.workload:
            workload = DraftWorkload(int(count), int(at_once), temperature, int(max_tokens))
            report(workload, asyncio.run(race(urls, prompts, workload)))


if __name__ == "__main__":
    main()
