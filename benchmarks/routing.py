"""Replays a production trace through real clusters of tiny models, and counts prefix cache hits.

    python -m benchmarks.routing conversation_trace.jsonl

The trace is in the format of kvcache-ai/Mooncake. Each of its 512-token blocks becomes one page of 16
tokens, answers shrink by the same factor, and time runs faster.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.clusters import running_cluster
from shoal.checkpoint import hub
from shoal.common.page_hashes import PAGE_SIZE
from tests.checkpoints import make_checkpoint
from tests.harness import Cluster
from tests.real_model import REAL_MODEL

BLOCKS_PER_WORKER = 4_000


def replay(cluster: Cluster, trace: list[dict], speed: float) -> tuple[int, float, float, int]:
    """The blocks found cached, the busiest worker's requests and computed tokens over the mean, and moves."""
    began, futures = time.monotonic(), []
    for entry in trace:
        blocks = (random.Random(each).choices(range(3, 40_000), k=PAGE_SIZE) for each in entry["hash_ids"])
        prompt = [token for block in blocks for token in block] + [3]
        time.sleep(max(0, began + entry["timestamp"] / 1000 / speed - time.monotonic()))
        length = max(1, entry["output_length"] * PAGE_SIZE // 512)
        futures.append(cluster.client.submit(prompt, max_tokens=length, temperature=0, ignore_eos=True))
    answers = [each.result() for each in futures]
    requests, tokens = dict.fromkeys(cluster.workers, 0), dict.fromkeys(cluster.workers, 0)
    for answer in answers:
        usage, worker = answer.usage, answer.diagnostics.worker_ids[-1]
        requests[worker] += 1
        tokens[worker] += usage.prompt_tokens - usage.cached_tokens + usage.completion_tokens
    skews = [max(counts.values()) * len(counts) / sum(counts.values()) for counts in (requests, tokens)]
    moves = sum(each.diagnostics.moves for each in answers)
    return sum(each.usage.cached_tokens for each in answers) // PAGE_SIZE, *skews, moves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--speed", type=float, default=20)
    arguments = parser.parse_args()
    trace = [json.loads(line) for line in arguments.trace.read_text("utf-8-sig").splitlines() if line.strip()]
    source, best = hub.fetch(REAL_MODEL, weights=False), None
    print("cluster                      cached blocks  share  busiest: requests  computed tokens  moves")
    with tempfile.TemporaryDirectory() as name:
        heads = {
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "hidden_size": 16,
        }
        model = make_checkpoint(Path(name, "model"), vocab_size=49152, max_position_embeddings=32768, **heads)
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(source / file, model / file)
        for label, workers, routing in [
            ("1 worker with all the cache", 1, "cache"),
            ("4 workers, by cache", 4, "cache"),
            ("4 workers, least loaded", 4, "load"),
        ]:
            worker = {"kv_cache_tokens": 4 * BLOCKS_PER_WORKER * PAGE_SIZE // workers}
            with running_cluster(model, workers, worker=worker, scheduler={"routing": routing}) as cluster:
                hits, requests, tokens, moves = replay(cluster, trace, arguments.speed)
            best = best or hits
            skews = f"{requests:17.2f}x {tokens:15.2f}x"
            print(f"{label:28} {hits:13,} {hits / best:6.1%} {skews} {moves:6}", flush=True)


if __name__ == "__main__":
    main()
