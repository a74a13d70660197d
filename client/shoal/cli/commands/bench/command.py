"""`shoal bench`: throughput and latency, of Shoal or of any OpenAI-style server."""

import random
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

from typer import Option

from shoal.cli.commands.bench import plot, replays
from shoal.cli.commands.bench.workloads import WORKLOADS, Workload
from shoal.cli.input.flags import AsJson, InferenceFlags
from shoal.cli.input.signatures import grouped
from shoal.cli.output.terminal import CommandError, note, print_json, print_table


@dataclass(frozen=True)
class SizeFlags:
    requests: Annotated[int | None, Option(min=1, metavar="N", help="How many requests.")] = None
    concurrency: Annotated[int | None, Option(min=1, metavar="N", help="How many at once.")] = None
    shared_tokens: Annotated[int | None, Option(min=0, metavar="N", help="The prefix that all share.")] = None
    input_tokens: Annotated[int | None, Option(min=1, metavar="N", help="Each one's own tokens.")] = None
    output_tokens: Annotated[int | None, Option(min=1, metavar="N", help="Each answer's length.")] = None


@dataclass(frozen=True)
class FileFlags:
    prompts: Annotated[str | None, Option(metavar="FILE", help="JSON Lines: prompt, messages or turns.")] = (
        None
    )
    trace: Annotated[str | None, Option(metavar="FILE", help="A trace in Mooncake's format.")] = None
    block_tokens: Annotated[
        int | None,
        Option(min=1, max=2**16, metavar="N", help="Scale a trace: tokens for each 512 of its own."),
    ] = None
    speed: Annotated[float | None, Option(metavar="X", help="Replay a trace this many times as fast.")] = None


@grouped
def bench(
    *,
    workload: Annotated[
        list[str] | None,
        Option(metavar="|".join(WORKLOADS), help="Repeat it. Unset: single, batch and prefix."),
    ] = None,
    sizes: SizeFlags,
    rate: Annotated[
        list[float] | None,
        Option(metavar="X", help="Requests a second, at random times. Repeat it to sweep."),
    ] = None,
    files: FileFlags,
    server: InferenceFlags,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="An OpenAI-style server, in place of --address.")
    ] = None,
    model: Annotated[
        str | None, Option("--served-model-name", "--model", metavar="NAME", help="Unset: ask the server.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Unset: new prompts, so caches are cold.")] = None,
    timeout: Annotated[float, Option(min=0.001, max=1e6, metavar="SECONDS", help="For each request.")] = 600,
    as_json: AsJson = False,
    picture: Annotated[
        str | None, Option("--plot", metavar="FILE", help="Also draw a PNG, SVG or PDF.")
    ] = None,
) -> None:
    """Measure throughput and latency. Size flags change the named workloads or, alone, make a custom one."""
    import asyncio

    from shoal.cli.commands.bench import load

    model = model and model.split("\n")[0]  # The variable may list a tokenizer's several names.
    if url is not None and not url.startswith(("http://", "https://")):
        raise CommandError(f"--url {url}: write a URL such as http://127.0.0.1:8000")
    if picture is not None:
        plot.check(picture)
    for flag, value in (("--speed", files.speed), *(("--rate", each) for each in rate or ())):
        if value is not None and not 0.0001 <= value <= 1e6:
            raise CommandError(f"{flag} {value:g}: must be between 0.0001 and 1,000,000")
    if files.speed and rate:
        raise CommandError("--rate replaces a trace's own times, so there is nothing for --speed to change")
    given = {name: size for name, size in asdict(sizes).items() if size is not None}
    workloads = [_from_file(files, workload, given)] if files != FileFlags() else _choose(workload, given)
    if rate:
        workloads = [
            replace(each, name=f"{each.name} at {pace:g}/s", rate=pace, concurrency=sizes.concurrency)
            for each in workloads
            for pace in rate
        ]
    prompts_seed = random.getrandbits(64) if seed is None else seed

    async def run() -> list[dict[str, Any]]:
        async with load.connect(url or server.address, server.api_key, model, timeout, server) as target:
            await load.warm_up(target)
            reports = []
            for each in workloads:
                limit = f", up to {each.concurrency} at once" if each.concurrency else ""
                note(f"{each.name}: {each.requests} requests{limit}")
                reports.append(await load.measure(target, each, prompts_seed))
            return reports

    reports = asyncio.run(run())
    if as_json:
        print_json(reports)
    else:
        _show(reports)
    if picture is not None:
        plot.draw(reports, picture)
    for report in reports:
        for error, count in list(report["errors"].items())[:5]:
            note(f"{report['workload']}: {count} failed: {error}")
    if failed := sum(report["failed"] for report in reports):
        raise CommandError(f"{failed} of {sum(each.requests for each in workloads)} requests failed")


def _choose(names: list[str] | None, sizes: dict[str, Any]) -> list[Workload]:
    if not names and sizes:
        return [replace(WORKLOADS["batch"], name="custom", **sizes)]
    names = list(dict.fromkeys(names or ["single", "batch", "prefix"]))
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise CommandError(f"--workload {unknown[0]}: choose one of {', '.join(WORKLOADS)}")
    worded = [name for name in names if WORKLOADS[name].text]
    if worded and sizes.keys() & {"input_tokens", "shared_tokens"}:
        raise CommandError(
            f"--workload {worded[0]} has its own prompts, so no --input-tokens and --shared-tokens"
        )
    return [replace(WORKLOADS[name], **sizes) for name in names]


def _from_file(files: FileFlags, names: list[str] | None, sizes: dict[str, Any]) -> Workload:
    if files.trace is None and (files.block_tokens or files.speed):
        raise CommandError("--block-tokens and --speed need --trace")
    if names or sizes.keys() & {"input_tokens", "shared_tokens"} or None not in (files.trace, files.prompts):
        raise CommandError("choose one source of prompts: --trace, --prompts, or --workload and its sizes")
    if files.trace is None:
        prompts = replays.read_prompts(files.prompts or "", sizes.get("requests"))
        sizes = {"requests": len(prompts), "concurrency": WORKLOADS["batch"].concurrency} | sizes
        return replays.Prompts(name="prompts", prompts=prompts, **sizes)
    arrivals = replays.read_trace(files.trace, sizes.get("requests"))
    sizes = {"requests": len(arrivals), "concurrency": None} | sizes
    return replays.Trace(
        name="trace",
        arrivals=arrivals,
        block_tokens=files.block_tokens or replays.TRACE_BLOCK,
        speed=files.speed or 1,
        fixed_output="output_tokens" in sizes,
        **sizes,
    )


def _show(reports: list[dict[str, Any]]) -> None:
    def milliseconds(percentiles: dict[str, float]) -> str:
        times = [1000 * each for each in percentiles.values()]
        return " / ".join(f"{each:.1f}" if each < 100 else f"{each:.0f}" for each in times) or "-"

    rows = {
        "output tokens/s": [f"{each['output_tokens_per_second']:.1f}" for each in reports],
        "requests/s": [f"{each['requests_per_second']:.2f}" for each in reports],
        "seconds": [f"{each['seconds']:.2f}" for each in reports],
        "requests, failed": [f"{each['requests']}, {each['failed']}" for each in reports],
        "tokens in, cached": [f"{each['input_tokens']}, {each['cached_tokens']}" for each in reports],
        "tokens out": [each["output_tokens"] for each in reports],
        "first token": [milliseconds(each["first_token_seconds"]) for each in reports],
        "each later token": [milliseconds(each["per_token_seconds"]) for each in reports],
        "whole request": [milliseconds(each["latency_seconds"]) for each in reports],
    }
    print_table(["", *(each["workload"] for each in reports)], [[name, *row] for name, row in rows.items()])
    print("Times per request are in ms: p50 / p90 / p99.")
