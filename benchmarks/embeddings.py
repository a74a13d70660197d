"""Embedding speed through a cluster, against sentence-transformers and ONNX Runtime on the same cores.

python -m benchmarks.embeddings wikitext2_test.txt

Each line of the file is a paragraph, except WikiText's headings. Every contender starts from the texts and
ends with normalised vectors, and they take turns. The peers sort their batches by length, and first try out
their batch sizes. ONNX Runtime also tries one batch on each core against one batch on all of them. It needs
the packages onnxruntime and onnx.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.clusters import running_cluster, worker_settings
from benchmarks.machine import describe_machine
from shoal.process.cores import usable_cores
from tests.embedders import MINILM, fetch_embedder

Embed = Callable[[list[str]], np.ndarray]

ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
LONGEST_INPUT = 256  # the model's max_seq_length
BATCH_SIZES = (1, 2, 4, 8, 32)
TRIAL_TEXTS, REQUEST_TEXTS = 64, 512
ORACLE = "sentence-transformers"


def read_paragraphs(path: Path) -> list[str]:
    lines = (line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines())
    return [line for line in lines if line and not (line.startswith("=") and line.endswith("="))]


def through_cluster(cluster, texts: list[str]) -> np.ndarray:
    parts = (texts[at : at + REQUEST_TEXTS] for at in range(0, len(texts), REQUEST_TEXTS))
    replies = [cluster.client.embed(part, truncate=True) for part in parts]
    return np.array([each.values for reply in replies for each in reply.embeddings], np.float32)


def sentence_transformers_settings(folder: Path) -> dict[str, Embed]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(usable_cores())
    model = SentenceTransformer(str(folder), device="cpu")
    return {f"batches of {size}": partial(model.encode, batch_size=size) for size in BATCH_SIZES}


def onnx_settings(tokenizer: Tokenizer, file: str) -> dict[str, Embed]:
    """With the session's own optimisations, and also after those of the optimiser for transformers."""
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    graphs = {"as published": file, "fused": optimize_model(file, "bert").model.SerializeToString()}
    settings, cores = {}, usable_cores()
    for (graph, model), threads in product(graphs.items(), sorted({1, cores})):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        for size in BATCH_SIZES:
            name = f"batches of {size}, {cores // threads} at a time, on the graph {graph}"
            settings[name] = partial(through_onnx, tokenizer, session, size, cores // threads)
    return settings


def through_onnx(
    tokenizer: Tokenizer, session, batch_size: int, at_once: int, texts: list[str]
) -> np.ndarray:
    inputs = [each.ids for each in tokenizer.encode_batch_fast(texts)]
    order = sorted(range(len(inputs)), key=lambda place: -len(inputs[place]))

    def run(first: int) -> np.ndarray:
        batch = [inputs[place] for place in order[first : first + batch_size]]
        ids, mask, types = np.zeros((3, len(batch), len(batch[0])), np.int64)
        for row, tokens in enumerate(batch):
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        rows = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})[0]
        return (mask[:, None].astype(np.float32) @ rows)[:, 0]

    with ThreadPoolExecutor(at_once) as threads:
        sums = np.concatenate(list(threads.map(run, range(0, len(order), batch_size))))
    return (sums / np.linalg.norm(sums, axis=1, keepdims=True))[np.argsort(order)]


def timed(embed: Embed, texts: list[str]) -> float:
    time.sleep(0.3)  # The last contender's threads spin for a while after their work.
    began = time.perf_counter()
    embed(texts)
    return time.perf_counter() - began


def fastest(name: str, settings: dict[str, Embed], texts: list[str]) -> Embed:
    """The three that lead after one trial on some of the texts then run all of them."""
    sample = texts[:: max(1, len(texts) // TRIAL_TEXTS)]
    leaders = sorted(settings, key=lambda each: timed(settings[each], sample))[:3]
    best = min(leaders, key=lambda each: timed(settings[each], texts))
    print(f"{name} is fastest with {best}", flush=True)
    return settings[best]


def compare(contenders: dict[str, Embed], texts: list[str], tokens: int, rounds: int) -> None:
    vectors = {name: embed(texts) for name, embed in contenders.items()}
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, embed in contenders.items():
            seconds[name].append(timed(embed, texts))
    peer = min(ORACLE, "ONNX Runtime, float32", key=lambda name: statistics.median(seconds[name]))
    print(f"\nMedians of {rounds} rounds. A ratio is to {peer} in the same round.\n")
    print("| | Paragraphs/s | Tokens/s | Ratio | Range of ratios | Least cosine |\n|---|---|---|---|---|---|")
    for name, own in seconds.items():
        ratios, median = np.divide(seconds[peer], own), statistics.median(own)
        cosine = (vectors[name] * vectors[ORACLE]).sum(1).min()
        print(
            f"| {name} | {len(texts) / median:.0f} | {tokens / median:,.0f} | {np.median(ratios):.2f}"
            f" | {ratios.min():.2f} to {ratios.max():.2f} | {cosine:.4f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    texts, folder = read_paragraphs(arguments.text), fetch_embedder(MINILM)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST_INPUT)
    tokens = sum(map(len, tokenizer.encode_batch_fast(texts)))
    print(f"{MINILM} on {describe_machine()}: {len(texts):,} paragraphs, {tokens:,} tokens", flush=True)
    peers = {ORACLE: sentence_transformers_settings(folder)}
    for form, file in ONNX_FILES.items():
        peers[f"ONNX Runtime, {form}"] = onnx_settings(tokenizer, hf_hub_download(ONNX_MODEL, file))
    contenders = {name: fastest(name, settings, texts) for name, settings in peers.items()}
    with ExitStack() as clusters:
        for form, worker in (("float32", {}), ("int8", {"quantize": "int8"})):
            cluster = clusters.enter_context(running_cluster(folder, worker=worker_settings(**worker)))
            contenders[f"Shoal, {form}"] = partial(through_cluster, cluster)
        compare(contenders, texts, tokens, arguments.rounds)


if __name__ == "__main__":
    main()
