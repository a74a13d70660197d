"""With --deterministic, whole models give a sequence the same bits however it is computed."""

from dataclasses import replace

import numpy as np
import pytest

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.weights import Checkpoint
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.engine.step import NO_STATE, Draw, Sampling, Scoring
from shoal.worker.parallel.placement import open_device
from shoal.worker.runner.backends import open_backend
from shoal.worker.runner.decoder import Decoder
from tests.checkpoints import make_checkpoint
from tests.quantized import RandomQuantizedWeights
from tests.worker.models.driving import Feed, make_step, random_tokens

pytestmark = [pytest.mark.usefixtures("poisoned_memory"), pytest.mark.filterwarnings("ignore:All-NaN")]

TOKENS, OTHERS = random_tokens(38, 64), random_tokens(70, 64, seed=1)
SMALL = {"num_hidden_layers": 1, "vocab_size": 64, "intermediate_size": 40}
TWO_LAYERS = SMALL | {"num_hidden_layers": 2}
EXPERTS = SMALL | {"num_experts": 3, "num_experts_per_tok": 2}
HYBRID = TWO_LAYERS | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
# Each is a family, its sizes, the forms of its matrices, and the type that it computes in. float32 hides no
# last bit of a sum by rounding it.
MODELS = {
    "dense": ("llama", SMALL, None, "float32"),
    "experts": ("qwen3_moe", EXPERTS, None, "float32"),
    "quantized": ("llama", SMALL, ["Q4_K", "FP8 by block", "Q8_0", "FP8 by channel"], "bfloat16"),
    "windowed": ("gemma3_text", SMALL | {"sliding_window": 19}, None, "float32"),
    "hybrid": ("qwen3_5_text", HYBRID, None, "float32"),
}
MORE_MODELS = {
    "centered norms": ("gpt2", SMALL, None, "float32"),
    "latents": ("deepseek_v3", TWO_LAYERS, None, "float32"),
    "quantized experts, sinks": ("gpt_oss", TWO_LAYERS | {"num_local_experts": 4}, ["MXFP4"], "float16"),
    "FP8 experts": ("qwen3_moe", EXPERTS, ["FP8 by block"], "bfloat16"),
    "short convolutions": ("lfm2", {"vocab_size": 64}, None, "float32"),
    "shared caches, layer inputs": ("gemma4_text", {}, None, "float32"),
    "growing queries": ("ministral3", SMALL, None, "float32"),
}

# A step is a list of sequences. Each is its feed, the state slot that it starts from, and the one it leaves.
ALONE = [[(Feed(TOKENS, 0, [0, 1, 2]), NO_STATE, 0)]]
PAGES = [9, 4, 7]
MIXED = [
    # A first page, after a prompt that is too long for any recording.
    [(Feed(OTHERS, 0, range(10, 15), [69]), NO_STATE, 0), (Feed(TOKENS[:16], 0, PAGES), NO_STATE, 1)],
    # Recorded steps with padding: a chunk among decoding rows, and a token alone.
    [
        (Feed([5], 70, range(10, 15)), 0, 0),
        (Feed(TOKENS[16:21], 16, PAGES), 1, 2),
        (Feed([7], 0, [3]), NO_STATE, 3),
    ],
    [(Feed(TOKENS[21:22], 21, PAGES), 2, 2)],
    # Another request finds the first page cached.
    [(Feed(TOKENS[16:], 16, [9, 5, 6], [0, 6, 21]), 1, 3), (Feed(TOKENS[22:24], 22, PAGES), 2, 2)],
]


def open_model(folder, place, model, **settings):
    family, sizes, forms, dtype = (MODELS | MORE_MODELS)[model]
    spec = read_spec(make_checkpoint(folder, family, **sizes))
    weights = RandomQuantizedWeights(spec, forms) if forms else Checkpoint(folder, spec)
    backend = open_backend(
        spec,
        WorkerSettings(
            backend="triton", device=place, threads=1, max_step_tokens=16, dtype=dtype, **settings
        ),
    )
    return spec, backend.executor(Decoder(spec, weights, backend.store()), [15] * len(spec.windows), 4)


def answers(spec, executor, steps):
    """Yields the position of each logit row of TOKENS, and the bytes of its logits."""
    for sequences in steps:
        feeds = [feed for feed, _, _ in sequences]
        step = make_step(*feeds, groups=len(spec.windows))
        if spec.recurrent:
            targets = np.full(len(step.tokens), NO_STATE, np.int32)
            targets[step.starts[1:] - 1] = [target for _, _, target in sequences]
            step = replace(
                step, state_sources=np.int32([each[1] for each in sequences]), state_targets=targets
            )
        executor.forward(step)
        is_own = [list(feed.tokens) == TOKENS[feed.start :][: len(feed.tokens)] for feed in feeds]
        owned = np.repeat(is_own, np.diff(step.starts))[step.logit_rows]
        logits = executor.logits()
        assert np.isfinite(logits).all()
        yield from zip(
            step.positions[step.logit_rows][owned].tolist(), map(bytes, logits[owned]), strict=True
        )


def differing_positions(folder, place, model, **settings):
    opened = open_model(folder, place, model, **settings)
    expected, found = dict(answers(*opened, ALONE)), list(answers(*opened, MIXED))
    assert len(found) == 27
    return [position for position, logits in found if logits != expected[position]]


@pytest.mark.parametrize(
    "model", [*MODELS, *(pytest.param(each, marks=pytest.mark.gpu) for each in MORE_MODELS)]
)
@pytest.mark.slow
def test_no_bit_depends_on_batch_chunks_pages_cached_prefixes_or_recording(tmp_path, place, model):
    assert differing_positions(tmp_path, place, model, deterministic=True) == []


@pytest.mark.slow
def test_without_the_flag_some_do(tmp_path, place):
    assert differing_positions(tmp_path, place, "dense")


@pytest.mark.slow
def test_nor_does_a_draw_or_its_score_depend_on_the_other_draws(tmp_path, place):
    _, executor = open_model(tmp_path, place, "dense", deterministic=True)
    draw = Draw(Sampling(temperature=0.9, top_p=0.9, seed=5), position=1, scoring=Scoring(2, as_sampled=True))
    executor.forward(make_step(Feed([3], 0, [0])))
    alone = executor.sample([draw])()
    executor.forward(make_step(Feed([8, 9], 0, [1]), Feed([3], 0, [2])))
    beside = executor.sample([Draw(Sampling(), banned=(4,)), Draw(Sampling(), scoring=Scoring(5)), draw])()
    assert (beside.tokens[2], beside.scores[2]) == (alone.tokens[0], alone.scores[0])


def test_the_back_end_says_that_it_is_deterministic(tmp_path, place):
    settings = WorkerSettings(backend="triton", device=place, threads=1, deterministic=True)
    assert "deterministic" in open_backend(read_spec(make_checkpoint(tmp_path)), settings).description


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backend": "reference"}, "--deterministic needs the cpu or the triton back end"),
        ({"backend": "triton", "tensor_parallel": 2}, "--deterministic cannot run with --tensor-parallel 2"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused(tmp_path, place, settings, cause):
    with pytest.raises(SetupError, match=cause):
        open_device(
            read_spec(make_checkpoint(tmp_path)), WorkerSettings(device=place, deterministic=True, **settings)
        )
