"""What each hostile request, sent four at a time to two workers, does to the streams beside it.

python -m benchmarks.hostile [--model NAME_OR_FOLDER] [NAME ...]
"""

import argparse
import multiprocessing
import random
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from benchmarks.clusters import resident_megabytes, running_cluster, worker_settings
from tests.hostile.sending import NAMES, send_hostile
from tests.real_model import REAL_MODEL

AT_ONCE = 4
CACHE_TOKENS = 8_192
HANG_UP_SECONDS = 30  # for those that are served, slowly
AFTERMATH_SECONDS = 1.5  # Work that a hang-up failed to stop would show here.


def send_several(name: str, grpc_address: str, http_address: str) -> Counter[str]:
    with ThreadPoolExecutor(AT_ONCE) as threads:
        arguments = name, grpc_address, http_address, HANG_UP_SECONDS
        return Counter(threads.map(lambda _: send_hostile(*arguments), range(AT_ONCE)))


def warm_up(cluster) -> None:
    """Fills the KV caches, so that they do not count as growth, and has each worker compile a grammar."""
    while any(each.kv_cached_tokens < 0.95 * CACHE_TOKENS for each in cluster.status().workers):
        prompts = [random.choices(range(2_000, 20_000), k=256) for _ in range(8)]
        for call in [cluster.client.submit(each, max_tokens=1) for each in prompts]:
            call.result()
    assert cluster.admin.prepare_grammar(regex="a").success


def longest_gap(stream, done: threading.Event) -> float:
    longest, last = 0.0, time.perf_counter()
    while not done.is_set():
        next(stream)
        longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
    stream.close()
    return longest


def measure(cluster, name: str) -> tuple[Counter[str], float, float, list[float]]:
    """Returns the outcomes, their time, the plain streams' longest gap, and each service's peak size."""
    addresses = cluster.address, cluster.tokenizer.settings["http_listen"]
    done, peaks = threading.Event(), resident_megabytes(cluster)
    # The senders get a process of their own, where they cannot hold the GIL of the streams' readers.
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as sender,
        ThreadPoolExecutor() as threads,
    ):
        sender.submit(len, "").result()  # Its start is no part of the measurement.
        streams = [cluster.start_endless(max_tokens=4_000, seed=seed) for seed in range(2)]
        gaps = [threads.submit(longest_gap, each, done) for each in streams]
        began, sending = time.perf_counter(), sender.submit(send_several, name, *addresses)
        ended = None
        while ended is None or time.perf_counter() < ended + AFTERMATH_SECONDS:
            time.sleep(0.1)
            peaks = list(map(max, peaks, resident_megabytes(cluster)))
            ended = ended or (time.perf_counter() if sending.done() else None)
        done.set()
        return sending.result(), ended - began, max(each.result() for each in gaps), peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("names", nargs="*", default=NAMES)
    arguments = parser.parse_args()
    worker = worker_settings(threads=1, kv_cache_tokens=CACHE_TOKENS, speculative_tokens=7)
    with running_cluster(arguments.model, 2, worker=worker) as cluster:
        warm_up(cluster)
        at_first, worst_gap, worst_growth = resident_megabytes(cluster), 0.0, Counter()
        for name in arguments.names:
            outcomes, seconds, gap, peaks = measure(cluster, name)
            cluster.wait_idle()
            growth = Counter()
            for service, before, peak in zip(cluster.services, at_first, peaks, strict=True):
                growth[service.kind] = max(growth[service.kind], round(peak - before))
            worst_gap, worst_growth = max(worst_gap, gap), worst_growth | growth
            print(
                f"{name}: {dict(outcomes)} in {seconds:.1f} s; gap {gap:.2f} s; MB {dict(growth)}", flush=True
            )
        lost = cluster.scheduler.log.count("was lost")
        print(f"{len(arguments.names)} kinds: the longest gap is {worst_gap:.2f} s; workers lost: {lost}")
        print(f"the most MB that a service grew by since the first: {dict(worst_growth)}")


if __name__ == "__main__":
    main()
