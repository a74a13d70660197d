"""What one scheduler process carries, from stand-in workers at a GPU's pace.

python -m benchmarks.scheduler_load
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import uvloop

from benchmarks.clusters import cpu_seconds
from benchmarks.stand_ins import StandInTokenizer, StandInWorker
from shoal.client import AsyncAdmin
from tests.harness import Service, free_address, is_serving, wait_until

SLOTS, STEP_SECONDS, OUTPUT_TOKENS = 160, 0.02, 256


@asynccontextmanager
async def scheduler_with(workers: int):
    with tempfile.TemporaryDirectory() as folder:
        inner, outer = free_address(), free_address()
        settings = {"scheduler_listen": inner, "admin_listen": outer, "state_dir": folder, "max_queue": 10**5}
        service = Service("scheduler", Path(folder, "log"), settings, {})
        try:
            wait_until(lambda: is_serving(outer))
            async with asyncio.TaskGroup() as group, AsyncAdmin(outer) as admin:
                tokenizer = StandInTokenizer(OUTPUT_TOKENS)
                parts = [tokenizer, *(StandInWorker(f"w{n}", SLOTS, STEP_SECONDS) for n in range(workers))]
                tasks = [group.create_task(each.serve(inner)) for each in parts]
                while sum(each.state == "ready" for each in (await admin.get_cluster()).workers) < workers:
                    await asyncio.sleep(0.1)
                yield service, admin, tokenizer
                for task in tasks:
                    task.cancel()
        finally:
            service.kill()


async def control_calls() -> None:
    async with scheduler_with(64) as (_, admin, _):
        for name in ("flush_cache", "get_cluster", "resume"):
            seconds = []
            for _ in range(30):
                began = time.perf_counter()
                await getattr(admin, name)()
                seconds.append(time.perf_counter() - began)
            median, worst = statistics.median(seconds) * 1e3, max(seconds) * 1e3
            print(f"{name} to 64 workers: median {median:.0f} ms, worst {worst:.0f} ms of 30 calls")


async def listing() -> None:
    """One worker's streams get a frame in every step, so a longer gap is a pause."""
    async with scheduler_with(1) as (service, _, tokenizer):
        address = service.settings["admin_listen"]
        command = ["-m", "shoal.cli", "admin", "list-requests", "--admin-address", address]
        for requests in (10_000, 50_000):
            for part in range(requests // 10, requests, 1_000):
                tokenizer.keep_open(part)
                await asyncio.sleep(0.2)
            tokenizer.keep_open(requests)
            await asyncio.sleep(2)
            gaps, seconds = [], []
            for _ in range(5 if requests == 10_000 else 1):
                began, tokenizer.longest_gap = time.perf_counter(), 0.0
                lister = await asyncio.create_subprocess_exec(
                    sys.executable, *command, stdout=asyncio.subprocess.PIPE
                )
                lines = (await lister.communicate())[0].count(b"\n")
                gaps.append(tokenizer.longest_gap)
                seconds.append(time.perf_counter() - began)
            tokenizer.longest_gap = 0.0
            await asyncio.sleep(sum(seconds))
            print(
                f"listing {lines - 1:,} requests: {statistics.median(seconds):.1f} s; the longest gap in a"
                f" stream was {max(gaps) * 1e3:.0f} ms, and {tokenizer.longest_gap * 1e3:.0f} ms in as long"
                " without a listing",
                flush=True,
            )


async def throughput() -> None:
    async with scheduler_with(32) as (service, _, tokenizer):
        process = psutil.Process(service.process.pid)
        print(f"32 workers that can make {32 * SLOTS / STEP_SECONDS:,.0f} tokens/s in all")
        print("queued  tokens/s  requests/s  cores  CPU us/request  RSS MB  requests so far")
        while tokenizer.finished < 100_000:
            for queued in (1_000, 10_000):
                tokenizer.keep_open(32 * SLOTS + queued)
                await asyncio.sleep(10)  # Going down, the queue takes this long to shrink.

                def reading():
                    return (
                        time.perf_counter(),
                        cpu_seconds(process),
                        tokenizer.tokens,
                        tokenizer.finished,
                    )

                before = reading()
                await asyncio.sleep(8)
                seconds, cpu, tokens, requests = (b - a for a, b in zip(before, reading(), strict=True))
                print(
                    f"{queued:6,}  {tokens / seconds:8,.0f}  {requests / seconds:10,.0f}"
                    f"  {cpu / seconds:5.2f}"
                    f"  {cpu / requests * 1e6:14,.0f}  {process.memory_info().rss / 1e6:6.0f}"
                    f"  {tokenizer.finished:15,}",
                    flush=True,
                )


async def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    await control_calls()
    await listing()
    await throughput()


if __name__ == "__main__":
    uvloop.run(main())
