"""One request, one answer: whatever features meet, the cpu back end gives the undisturbed answer's bits.

Each feature that could change an answer joins the draw here.
"""

import random
from functools import cache
from pathlib import Path

import pytest
import torch

from shoal.checkpoint.model_config import read_spec
from shoal.common.page_hashes import salt_for
from shoal.common.settings import WorkerSettings
from shoal.models.families import FAMILIES
from shoal.worker.engine.adapter_slots import AdapterAssignment
from shoal.worker.engine.step import Sampling
from shoal.worker.engine.step_times import StepTimes
from shoal.worker.engine.strategies import choose_decoding
from tests.adapters import make_adapter
from tests.checkpoints import make_checkpoint
from tests.gguf_files import write_gguf
from tests.worker.engine.fake_draft import FreeDraft
from tests.worker.engine.fake_guides import Counting
from tests.worker.models.driving import open_runner
from tests.worker.models.serving import Worker

VOCABULARY = 24  # So few tokens repeat often, which gives speculation something to guess.
OPTIONS = {
    "mistral": {"sliding_window": 40},
    "qwen3": {"use_sliding_window": True, "sliding_window": 130, "max_window_layers": 1},
    "gemma4_text": {"vocab_size_per_layer_input": VOCABULARY},
}
FORMATS = ("floats", "rounded at load", "quantized file")
# The text models of these are made wholly of the layers of other families here.
WRAPPERS = {"kimi_k25", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"}
WRAPPERS |= {"gemma4_unified", "gemma4_unified_text", "glm4v_moe", "lfm2_vl"}
# To save time, a family that only combines the parts of others runs in one format.
ONE_FORMAT = {
    "gemma4": "rounded at load",
    "glm4_moe": "floats",
    "kimi_k2": "floats",
    "lfm2": "floats",
    "lfm2_moe": "rounded at load",
    "ministral3": "floats",
    "mixtral": "quantized file",
    "phi3": "quantized file",
    "qwen3_5_moe_text": "floats",
    "qwen3_next": "rounded at load",
}
CASES = [
    (family, weights)
    for family in FAMILIES
    for weights in FORMATS
    if family not in WRAPPERS and ONE_FORMAT.get(family, weights) == weights
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def make(family, dtype, gguf_type):
        folder = tmp_path_factory.mktemp(family)
        options = OPTIONS.get(family, {})
        if gguf_type and "sliding_window" in options:  # GGUF has no place for these windows.
            options = {}
        make_checkpoint(folder, family, 0, dtype, vocab_size=VOCABULARY, **options)
        return write_gguf(folder, folder / "model.gguf", gguf_type) if gguf_type else folder

    return make


class WorkerWithAdapters(Worker):
    """An adapter is known by its folder, and is in its slot a step after the engine has asked for it."""

    def __init__(self, runner, decoding):
        super().__init__(runner, decoding)
        self._runner, self.planner.adapters = runner, AdapterAssignment(runner.adapter_slots)

    def add(self, adapter, **fields):
        return super().add(adapter=adapter, salt=salt_for("", adapter), **fields)

    def step(self):
        for adapter, slot in list(self.planner.adapters.claimed.items()):
            self._runner.load_adapter(slot, self._runner.open_adapter(Path(adapter)))
            self.planner.adapters.fill(adapter)
        return super().step() or bool(self.planner.adapters.claimed)


def start_worker(folder, blocks, guesses, draft=None, **settings):
    decoding = choose_decoding(blocks, WorkerSettings(speculative_tokens=None if blocks else guesses), draft)
    runner = open_runner(folder, **settings)
    if draft:
        runner.step_times = StepTimes.linear(1000)  # Rows are free, so that every guess is checked.
    return WorkerWithAdapters(runner, decoding)


def open_draft(folder, chance):
    """The served model's own weights, rounded, so that guesses are right and wrong by turns."""
    draft = FreeDraft(VOCABULARY)
    limits = {"kv_cache_tokens": chance.choice([384, 4096]), "max_step_tokens": chance.choice([64, 512])}
    draft.use_runner(open_runner(folder, quantize="int4", speculative_tokens=0, **limits))
    return draft


def draw_request(chance, stems, adapters, is_diffusion):
    prompt = [*chance.choice(stems)[: chance.choice([5, 70, 200, 300])], chance.randrange(VOCABULARY)]
    sampling = Sampling(chance.choice([0, 0.8]), seed=chance.randrange(99))
    guided = not is_diffusion and chance.random() < 0.2
    return {
        "prompt": prompt,
        "max_tokens": 20 if guided else chance.randint(1, 70),
        "sampling": sampling,
        "priority": chance.choice([0, 0, 1]),
        "guide": Counting() if guided else None,
        "adapter": chance.choice(["", "", *adapters]),
    }


def next_turns(request, answer):
    """A chat's next turn as two kinds of template write it: with the answer, and without the prompt's end."""
    histories = request["prompt"] + [token for token, _ in answer], request["prompt"][:-3]
    return [request | {"prompt": [*history, 1, 2, 3], "max_tokens": 4} for history in histories]


@pytest.mark.parametrize(("family", "weights"), CASES)
def test_no_bit_of_an_answer_depends_on_what_happens_around_it(checkpoint, tmp_path, family, weights):
    chance = random.Random(f"{family} {FORMATS.index(weights)}")
    dtype = chance.choice([torch.bfloat16, torch.float16, torch.float32])
    blocks = read_spec(base := checkpoint(family, dtype, None)).blocks
    folder = checkpoint(
        family,
        dtype,
        chance.choice(["Q8_0", "Q4_0", "Q5_1", "MXFP4"]) if weights == "quantized file" else None,
    )
    formats = {
        "quantize": chance.choice(["int8", "int4", "fp8"]) if weights == "rounded at load" else None,
        "kv_cache_dtype": chance.choice([None, None, "bfloat16", "int8", "fp8"]),
    }
    if blocks:
        formats |= {"block_size": blocks.size, "mask_token_id": blocks.mask_id}
    stems = [chance.choices(range(8, VOCABULARY), k=300) for _ in range(2)]
    adapters = [str(make_adapter(tmp_path / str(rank), base, rank, rank)) for rank in (1, 4, 19)]
    requests = [draw_request(chance, stems, adapters, bool(blocks)) for _ in range(8)]

    alone = start_worker(folder, blocks, 0, threads=1, max_step_tokens=512, **formats)

    def undisturbed(request):
        sequence = alone.add(**request)
        alone.run()
        alone.cache.forget()
        return alone.outputs[sequence]

    expected = [undisturbed(request) for request in requests]

    def draw_worker(draft=None):
        limits = {
            "kv_cache_tokens": chance.choice([384, 640, 4096]),
            "max_step_tokens": chance.choice([64, 200] if blocks else [7, 64, 200]),
            "threads": chance.randint(1, 2),
            "adapter_slots": chance.choice([1, 2, 8]),
        }
        return start_worker(folder, blocks, 5 if draft else chance.choice([0, 5]), draft, **limits, **formats)

    draft = None if blocks else open_draft(base, chance)
    drafts = chance.sample([None, draft], 2)
    first, second = map(draw_worker, drafts)
    sequences = []
    for request in requests:
        sequences.append(first.add(**request))
        for _ in range(chance.randrange(12)):
            first.step()
    for sequence in sequences:
        first.engine.drop(sequence.request.key)
    first.run()
    begun = [first.outputs[each] for each in sequences]
    moved = [
        second.add(**request, output=[token for token, _ in output])
        for request, output in zip(requests, begun, strict=True)
    ]
    second.run()
    assert [output + second.outputs[each] for output, each in zip(begun, moved, strict=True)] == expected

    chat = requests[0] | {"prompt": chance.choices(range(8, VOCABULARY), k=67), "max_tokens": 20}
    opening = second.add(**chat)
    second.run()
    for request in next_turns(chat, second.outputs[opening]):
        turn = second.add(**request)
        second.run()
        assert second.outputs[turn] == undisturbed(request)
        assert turn.cached_tokens > len(chat["prompt"]) - 2 * second.cache.page_size
    assert first.is_empty()
    assert second.is_empty()
    if drafts[1]:  # The first worker may have stopped before any answer began.
        assert draft.costs.seconds > 0, "the draft model never ran"
    if draft:
        assert not draft.passes.cache.used_tokens
