"""One request, one answer: whatever features meet, the cpu back end gives the undisturbed answer's bits.

Each feature that could change an answer joins the draw here.
"""

import random
from functools import cache

import pytest
import torch

from shoal.checkpoint.model_config import read_spec
from shoal.common.settings import WorkerSettings
from shoal.models.families import FAMILIES
from shoal.worker.engine.step import Sampling
from shoal.worker.engine.strategies import choose_decoding
from tests.checkpoints import make_checkpoint
from tests.gguf_files import write_gguf
from tests.worker.engine.fake_guides import Counting
from tests.worker.models.driving import open_runner
from tests.worker.models.serving import Worker

VOCABULARY = 24  # So few tokens repeat often, which gives speculation something to guess.
OPTIONS = {
    "mistral": {"sliding_window": 40},
    "qwen3": {"use_sliding_window": True, "sliding_window": 130, "max_window_layers": 1},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def make(family, dtype, gguf_type):
        folder = tmp_path_factory.mktemp(family)
        options = {} if gguf_type else OPTIONS.get(family, {})  # GGUF has no place for these windows.
        make_checkpoint(folder, family, 0, dtype, vocab_size=VOCABULARY, **options)
        return write_gguf(folder, folder / "model.gguf", gguf_type) if gguf_type else folder

    return make


def start_worker(folder, blocks, guesses, **settings):
    decoding = choose_decoding(blocks, WorkerSettings(speculative_tokens=None if blocks else guesses))
    return Worker(open_runner(folder, **settings), decoding)


def draw_request(chance, stems, is_diffusion):
    prompt = [*chance.choice(stems)[: chance.choice([5, 70, 200, 300])], chance.randrange(VOCABULARY)]
    sampling = Sampling(chance.choice([0, 0.8]), seed=chance.randrange(99))
    guided = not is_diffusion and chance.random() < 0.2
    return {
        "prompt": prompt,
        "max_tokens": 20 if guided else chance.randint(1, 70),
        "sampling": sampling,
        "priority": chance.choice([0, 0, 1]),
        "guide": Counting() if guided else None,
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", FAMILIES)
def test_no_bit_of_an_answer_depends_on_what_happens_around_it(checkpoint, family, seed):
    chance = random.Random(f"{family} {seed}")
    dtype = chance.choice([torch.bfloat16, torch.float16, torch.float32])
    blocks = read_spec(checkpoint(family, dtype, None)).blocks
    # Each family runs with its own floats, rounded at load, and from a quantized file.
    folder = checkpoint(
        family, dtype, chance.choice(["Q8_0", "Q4_0", "Q5_1", "MXFP4"]) if seed == 2 else None
    )
    formats = {
        "quantize": chance.choice(["int8", "int4"]) if seed == 1 else None,
        "kv_cache_dtype": chance.choice([None, None, "bfloat16", "int8"]),
    }
    if blocks:
        formats |= {"block_size": blocks.size, "mask_token_id": blocks.mask_id}
    stems = [chance.choices(range(8, VOCABULARY), k=300) for _ in range(2)]
    requests = [draw_request(chance, stems, bool(blocks)) for _ in range(8)]

    alone, expected = start_worker(folder, blocks, 0, threads=1, max_step_tokens=512, **formats), []
    for request in requests:
        sequence = alone.add(**request)
        alone.run()
        alone.cache.forget()
        expected.append(alone.outputs[sequence])

    def draw_worker():
        limits = {
            "kv_cache_tokens": chance.choice([384, 640, 4096]),
            "max_step_tokens": chance.choice([64, 200] if blocks else [7, 64, 200]),
            "threads": chance.randint(1, 2),
        }
        return start_worker(folder, blocks, chance.choice([0, 5]), **limits, **formats)

    first, second, sequences = draw_worker(), draw_worker(), []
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
    assert first.is_empty()
    assert second.is_empty()
