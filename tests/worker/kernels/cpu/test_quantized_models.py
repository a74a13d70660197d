"""Whole models with quantized weights on the cpu back end, against the same weights decoded to floats."""

from types import SimpleNamespace

import numpy as np
import pytest

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.quantized_matrix import as_tensor
from shoal.worker.kernels.cpu.backend import CpuBackend
from shoal.worker.runner.decoder import Decoder
from tests.checkpoints import make_checkpoint
from tests.quantized import RandomQuantizedWeights
from tests.worker.models.driving import Feed, make_step, random_tokens

pytestmark = pytest.mark.slow

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "hidden_size": 40, "num_hidden_layers": 1}
ODD_SIZES = {"hidden_size": 72, "intermediate_size": 50, "head_dim": 12}
MODELS = {
    "learned positions, biases, a tied head": ("gpt2", {}, ["Q4_1", "Q8_0"]),
    "Q, K and V in one piece": ("qwen2", {}, ["Q4_0"]),
    "Q, K and V that fill no whole runs": ("qwen2", ODD_SIZES, ["Q4_K"]),
    "a form for each part": ("qwen2", ODD_SIZES, ["Q6_K", None, "GPTQ, act-order", "Q8_0"]),
    "experts of one form": ("qwen3_moe", EXPERTS, ["Q4_K"]),
    "experts of many forms": ("qwen3_moe", EXPERTS, ["Q6_K", "GPTQ, act-order", "FP8 by block", "MXFP4"]),
    "experts of which only some are quantized": ("qwen3_moe", EXPERTS, ["Q8_0", None, None, None]),
}


def logits_of(spec, weights):
    backend = CpuBackend(spec, 2)
    executor = backend.executor(Decoder(spec, weights, backend.store()), [4])
    executor.forward(make_step(Feed(random_tokens(55, 320), 0, [3, 0, 2, 1])))
    return executor.logits()


@pytest.mark.parametrize("model", MODELS)
def test_only_the_rounding_of_activations_parts_a_model_from_its_decoded_weights(tmp_path, model):
    family, config, forms = MODELS[model]
    spec = read_spec(make_checkpoint(tmp_path, family, **config))
    weights = RandomQuantizedWeights(spec, forms)
    expected = logits_of(spec, SimpleNamespace(read=lambda name: as_tensor(weights.read(name))))
    assert np.std(logits_of(spec, weights) - expected) < 0.03 * np.std(expected)
