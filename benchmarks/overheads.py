"""What the three services cost against the bare engine, and what tracing every request adds.

    python -m benchmarks.overheads [--rounds N]

The three sides take turns, with the same prompts. Speculation is off. The client shares the machine's cores.
"""

import argparse
import asyncio
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from benchmarks.bare_engine import BareEngine
from benchmarks.clusters import running_cluster, worker_settings
from shoal.checkpoint import hub
from shoal.cli.commands.bench import load
from shoal.cli.commands.bench.workloads import WORKLOADS, Workload
from shoal.common.settings import WorkerSettings

FIRST_TOKEN = Workload(name="first token", requests=1, concurrency=1, input_tokens=4, output_tokens=2)


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    spans = 0

    def Export(self, request, context):
        self.spans += sum(len(scope.spans) for each in request.resource_spans for scope in each.scope_spans)
        return trace_service_pb2.ExportTraceServiceResponse()


async def compare(bare: BareEngine, addresses: list[str], rounds: int) -> None:
    async def alone(workload: Workload, seed: int) -> float:
        prompts = [each.prompt for each in workload.plan(seed, bare.runner.vocab_size)]
        began = time.perf_counter()
        steps = [
            time.perf_counter() for _ in bare.serve(prompts, workload.output_tokens, workload.concurrency)
        ]
        return steps[0 if workload is FIRST_TOKEN else -1] - began

    def through(target: load.Target):
        async def served(workload: Workload, seed: int) -> float:
            report = await load.measure(target, workload, seed)
            assert not report["failed"], report["errors"]
            return report["first_token_seconds"]["p50"] if workload is FIRST_TOKEN else report["seconds"]

        return served

    async with (
        load.connect(addresses[0], key=None, model=None, timeout=600) as plain,
        load.connect(addresses[1], key=None, model=None, timeout=600) as traced,
    ):
        sides = {"engine": alone, "cluster": through(plain), "traced": through(traced)}
        single = replace(WORKLOADS["single"], requests=1)
        for workload, count in (
            (FIRST_TOKEN, 40 * rounds),
            (single, 3 * rounds),
            (WORKLOADS["batch"], rounds),
        ):
            times: dict[str, list[float]] = {name: [] for name in sides}
            for _ in range(count):
                seed = random.getrandbits(64)
                for name in random.sample(list(sides), len(sides)):
                    times[name].append(await sides[name](workload, seed))
            alone_ms = statistics.median(times["engine"]) * 1e3
            print(f"{workload.name}, {count} rounds: the engine takes {alone_ms:.1f} ms")
            for name, base in (("cluster", "engine"), ("traced", "cluster")):
                pairs = list(zip(times[name], times[base], strict=True))
                more, ratio = (
                    statistics.median(a - b for a, b in pairs),
                    statistics.median(a / b for a, b in pairs),
                )
                print(f"  {name} against {base}: {more * 1e3:+.1f} ms, {ratio - 1:+.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector := Collector(), server)
    exporting = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"}
    server.start()
    with ExitStack() as stack:
        clusters = [
            stack.enter_context(running_cluster(arguments.model, worker=worker_settings(), env=env))
            for env in ({}, exporting)
        ]
        bare = BareEngine(hub.fetch(arguments.model, weights=True), WorkerSettings(speculative_tokens=0))
        asyncio.run(compare(bare, [each.address for each in clusters], arguments.rounds))
    print(f"{collector.spans:,} spans were exported")


if __name__ == "__main__":
    main()
