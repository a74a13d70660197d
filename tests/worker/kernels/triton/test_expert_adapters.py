"""Adapters on routed experts, routers and latent attention's heads, against the reference back end."""

import numpy as np
import pytest

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.peft.adapter import RankLimits
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.doctor.trial_weights import random_adapter
from shoal.worker.runner.adapter_layout import AdapterLayout
from shoal.worker.runner.backends import open_backend
from shoal.worker.runner.decoder import Decoder
from tests.adapters import make_adapter
from tests.checkpoints import make_checkpoint
from tests.quantized import RandomQuantizedWeights
from tests.worker.kernels.triton.checkers.simulated_card import serve_on_simulated_card
from tests.worker.kernels.triton.test_adapters import SLOTS, TOKENS, load, logits_of
from tests.worker.models.driving import Feed, make_step, open_runner
from tests.worker.models.test_expert_adapters import STACKS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter computes on padding too.
]

SMALL = {"num_hidden_layers": 1, "vocab_size": 64, "num_experts_per_tok": 2}
LATENT = SMALL | {"first_k_dense_replace": 0, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 136}


def open_triton(base, place, **settings):
    return open_runner(base, "triton", device=place, threads=1, max_step_tokens=8, **settings)


def test_launched_and_replayed_steps_match_the_reference_across_loads(tmp_path, place, monkeypatch):
    if place == "cpu":
        serve_on_simulated_card(monkeypatch)
    base = make_checkpoint(tmp_path / "base", "deepseek_v3", **LATENT)
    runners = open_runner(base, "reference"), open_triton(base, place, **SLOTS)
    wide = make_adapter(tmp_path / "wide", base, rank=18, targets=[STACKS[0], "kv_b_proj", ".gate"])
    narrow = make_adapter(tmp_path / "narrow", base, rank=3, targets=STACKS[1:], dtype=np.float16)
    for loads, feeds in [
        ({0: narrow, 2: wide}, [Feed(TOKENS[:3], 0, [0], [2]), Feed(TOKENS[:7], 0, [1], [1, 6], 2)]),
        ({}, [Feed([5], 3, [0]), Feed([6, 7], 7, [1], None, 2), Feed([8], 0, [2], None, 0)]),
        ({2: narrow}, [Feed([9], 0, [3], None, 2)]),
    ]:
        for runner in runners:
            for slot, folder in loads.items():
                load(runner, slot, folder)
        expected, found = (logits_of(runner, *feeds) for runner in runners)
        np.testing.assert_allclose(found, expected, rtol=0, atol=5e-4)


def test_a_rows_bits_depend_on_its_adapter_alone(tmp_path, place):
    base = make_checkpoint(tmp_path / "base", "gpt_oss", **SMALL)
    runner = open_triton(base, place, deterministic=True, dtype="bfloat16", quantize="int4", **SLOTS)
    for slot in (0, 2):
        load(runner, slot, make_adapter(tmp_path / "adapter", base, targets=[*STACKS, ".router"]))
    plain, adapted = Feed(TOKENS[:3], 0, [0]), Feed(TOKENS[:3], 0, [1], None, 0)
    alone = np.concatenate([logits_of(runner, each) for each in (plain, adapted)])
    assert logits_of(runner, plain, adapted._replace(adapter_slot=2)).tobytes() == alone.tobytes()
    assert np.abs(alone[:3] - alone[3:]).max() > 0.1


def test_experts_whose_gates_and_ups_differ_in_form_are_updated_before_the_gate(tmp_path, place):
    spec = read_spec(make_checkpoint(tmp_path, "mixtral", **SMALL, intermediate_size=64))
    weights, layout = RandomQuantizedWeights(spec, ["Q8_0", None]), AdapterLayout(spec, 1, RankLimits(4, 4))
    logits = []
    for name, device in [("reference", "cpu"), ("triton", place)]:
        settings = WorkerSettings(backend=name, device=device, threads=1, max_step_tokens=8)
        backend = open_backend(spec, settings)
        decoder = Decoder(spec, weights, backend.store())
        assert any(len(each.up.parts) > 1 for each in decoder.weights.layers[0].feed_forward.mixture.experts)
        executor = backend.executor(decoder, [1], 0, layout.room(decoder.weights))
        executor.load_adapter(0, {}, layout.stack_updates(random_adapter(spec, 4)))
        executor.forward(make_step(Feed(TOKENS[:4], 0, [0], None, 0)))
        logits.append(executor.logits())
    np.testing.assert_allclose(*logits, rtol=0, atol=5e-4)


def test_slots_have_no_room_for_experts_unless_asked(tmp_path, place):
    base = make_checkpoint(tmp_path / "base", "mixtral", **SMALL)
    runner = open_triton(base, place, adapter_slots=1)
    with pytest.raises(SetupError, match=r"experts.* needs --max-expert-rank 2; this worker's is 0"):
        load(runner, 0, make_adapter(tmp_path / "adapter", base))
