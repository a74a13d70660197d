"""What the three services cost against the bare engine, and what tracing every request adds.

    python -m benchmarks.overheads [OTHER_CHECKOUT] [--rounds N] [--http]

The sides take turns, with the same prompts. Speculation is off. The client shares the machine's cores.
With another checkout, its bare engine and its cluster take turns too, in place of the traced cluster.
Each checkout has a process of its own, which holds its bare engine and its client.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from pathlib import Path

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from benchmarks.bare_engine import BareEngine, WorkerSettings
from benchmarks.clusters import running_cluster, worker_settings
from shoal.checkpoint import hub
from shoal.cli.commands.bench import load
from shoal.cli.commands.bench.workloads import WORKLOADS, Workload

THIS_CHECKOUT = Path(__file__).resolve().parents[1]
FIRST_TOKEN = Workload(name="first token", requests=1, concurrency=1, input_tokens=4, output_tokens=2)
# Each workload, and how often a round runs it on each side.
ROUND = [(FIRST_TOKEN, 60), (replace(WORKLOADS["single"], requests=1), 8), (WORKLOADS["batch"], 1)]
BASELINES = {"cluster": "engine", "traced": "cluster"}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    spans = 0

    def Export(self, request, context):
        self.spans += sum(len(scope.spans) for each in request.resource_spans for scope in each.scope_spans)
        return trace_service_pb2.ExportTraceServiceResponse()


def time_alone(bare: BareEngine, workload: Workload, seed: int) -> float:
    prompts = [each.prompt for each in workload.plan(seed, bare.runner.vocab_size)]
    began = time.perf_counter()
    steps = [time.perf_counter() for _ in bare.serve(prompts, workload.output_tokens, workload.concurrency)]
    return steps[0 if workload is FIRST_TOKEN else -1] - began


async def time_served(target: load.Target, workload: Workload, seed: int) -> float:
    report = await load.measure(target, workload, seed)
    assert not report["failed"], report["errors"]
    return report["first_token_seconds"]["p50"] if workload is FIRST_TOKEN else report["seconds"]


async def serve_turns(model: str, http: bool, clusters: dict[str, dict[str, str]]) -> None:
    """For each turn that a line of stdin names, prints its seconds. `clusters` has each one's variables."""
    async with AsyncExitStack() as stack:
        targets = {}
        for side, env in clusters.items():
            cluster = stack.enter_context(running_cluster(model, worker=worker_settings(), env=env))
            address = f"http://{cluster.tokenizer.settings['http_listen']}" if http else cluster.address
            connection = load.connect(address, key=None, model=None, timeout=600)
            targets[side] = await stack.enter_async_context(connection)
        bare = BareEngine(hub.fetch(model, weights=True), WorkerSettings(speculative_tokens=0))
        print("ready", flush=True)
        for line in sys.stdin:
            side, number, seed = json.loads(line)
            workload = ROUND[number][0]
            if side == "engine":
                print(time_alone(bare, workload, seed), flush=True)
            else:
                print(await time_served(targets[side], workload, seed), flush=True)


def start_child(checkout: Path, arguments: list) -> subprocess.Popen:
    """This checkout comes last on the path, for the benchmarks' helpers that another may lack."""
    path = os.pathsep.join(map(str, [checkout / "client", checkout / "services", checkout, THIS_CHECKOUT]))
    command = [sys.executable, "-P", __file__, "--child", json.dumps(arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    return subprocess.Popen(command, cwd=checkout, env=os.environ | {"PYTHONPATH": path}, **pipes)


def compare(children: dict[Path, subprocess.Popen], sides: list[str], rounds: int) -> None:
    for number, (workload, repeats) in enumerate(ROUND):
        times = {(checkout, side): [] for checkout in children for side in sides}
        for _ in range(rounds * repeats):
            seed = random.getrandbits(64)
            for checkout, side in random.sample(list(times), len(times)):
                print(json.dumps([side, number, seed]), file=children[checkout].stdin)
                times[checkout, side].append(float(children[checkout].stdout.readline()))
        print(f"{workload.name}, {rounds * repeats} times:")
        for checkout in children:
            print(
                f"  {checkout}: the engine takes {statistics.median(times[checkout, 'engine']) * 1e3:.1f} ms"
            )
            for side in sides[1:]:
                pairs = list(zip(times[checkout, side], times[checkout, BASELINES[side]], strict=True))
                more = statistics.median(a - b for a, b in pairs)
                share = statistics.median(a / b for a, b in pairs) - 1
                print(f"    {side} against {BASELINES[side]}: {more * 1e3:+.1f} ms, {share:+.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", nargs="?", type=Path, help="another checkout, whose figures come second")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--http", action="store_true", help="call the clusters over HTTP, and not gRPC")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.child:
        asyncio.run(serve_turns(*flags.child))
        return
    if flags.other and not (flags.other / "services" / "shoal").is_dir():
        parser.error(f"{flags.other} is not a checkout of Shoal")
    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector := Collector(), server)
    exporting = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"}
    server.start()
    checkouts = dict.fromkeys([THIS_CHECKOUT, *([flags.other.resolve()] if flags.other else [])])
    clusters = {"cluster": {}} if flags.other else {"cluster": {}, "traced": exporting}
    model = str(Path(flags.model).resolve()) if Path(flags.model).exists() else flags.model
    with ExitStack() as stack:
        children = {
            each: stack.enter_context(start_child(each, [model, flags.http, clusters])) for each in checkouts
        }
        for child in children.values():
            assert child.stdout.readline() == "ready\n"
        compare(children, ["engine", *clusters], flags.rounds)
    if "traced" in clusters:
        print(f"{collector.spans:,} spans were exported")


if __name__ == "__main__":
    main()
