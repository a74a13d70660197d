"""A program that tells `placement.py` what some models need of a GPU, and what the cards have free.

It reads the workers' settings and the cards' numbers as JSON, and prints its answer as one line of JSON.
"""

import json
import sys
from dataclasses import replace

from shoal.checkpoint.model_config import read_config_and_spec
from shoal.checkpoint.preview import open_preview
from shoal.cli.commands.up.placement import CardMemory, MemoryNeed
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.host.card_memory import process_bytes
from shoal.worker.inspection import Inspection

# An embedder or a reranker keeps no tokens between steps, so it needs room only for a step or two.
_POOLING_STEP_BYTES = 2 << 30
_POOLING_CONTEXTS = 2


def memory_need(worker: WorkerSettings) -> MemoryNeed:
    with open_preview(worker.source) as preview:
        report = Inspection(preview, worker).report
        _, spec = read_config_and_spec(preview.files, worker)
    least = report.weight_bytes + report.adapter_bytes + process_bytes(with_nccl=worker.tensor_parallel > 1)
    if spec.pooling is None:
        return MemoryNeed(least + _draft_weight_bytes(worker), None)
    context_bytes = report.context_length * sum(group.bytes_per_token for group in report.cache_groups)
    return MemoryNeed(least, _POOLING_STEP_BYTES + _POOLING_CONTEXTS * context_bytes)


def _draft_weight_bytes(worker: WorkerSettings) -> int:
    """The whole draft is on the first rank's card. All ranks have one share, so each must allow for it."""
    if not (draft := worker.for_draft()):
        return 0
    try:
        with open_preview(draft.source) as preview:
            as_stored = Inspection(preview, replace(draft, quantize=None))
            return (as_stored if as_stored.is_quantized else Inspection(preview, draft)).report.weight_bytes
    except SetupError as error:
        raise SetupError(f"--draft-model: {error}") from None


def _card_memory(card: int) -> CardMemory:
    import torch

    if card >= torch.cuda.device_count():
        raise SetupError(f"there is no cuda:{card}: torch finds {torch.cuda.device_count()} GPUs")
    return CardMemory(*torch.cuda.mem_get_info(card))


def _main() -> None:
    question = json.load(sys.stdin)
    try:
        cards = [_card_memory(card) for card in question["cards"]]
        needs = [memory_need(WorkerSettings(**each)) for each in question["workers"]]
        print(json.dumps({"needs": needs, "cards": cards}))
    except SetupError as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    _main()
