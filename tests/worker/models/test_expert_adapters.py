"""LoRA adapters on routed experts, routers and latent attention's kv_b_proj, against peft."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.checkpoint.peft.adapter import CONFIG_FILE, WEIGHTS_FILE
from shoal.common.errors import SetupError
from shoal.worker.engine.step import NO_ADAPTER
from tests.adapters import make_adapter, train_adapter
from tests.checkpoints import make_checkpoint, rewrite
from tests.published import publish, published_config
from tests.worker.models.driving import BACKENDS, Feed, all_logits, forward, open_runner, random_tokens
from tests.worker.models.test_adapters import TOKENS, adapted_logits, assert_agrees_with_peft, greedy_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
TRAINED = {
    "qwen3_moe": ("qwen3_moe", {}),
    "mixtral": ("mixtral", {}),
    "deepseek_v3": ("deepseek_v3", {}),
    "glm4_moe": ("glm4_moe", {}),
    "lfm2_moe": ("lfm2_moe", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "gpt_oss, interleaved and transposed": ("gpt_oss", {"target_parameters": [*STACKS, "router.weight"]}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {"target_modules": ["shared_expert_gate"], "target_parameters": STACKS},
    ),
    "gemma4": ("gemma4", {"target_modules": r".*router\.proj", "target_parameters": STACKS}),
    "only gates and ups": ("qwen3_moe", {"target_modules": [], "target_parameters": STACKS[:1]}),
    "rsLoRA, with patterns of parameters": (
        "qwen3_moe",
        {
            "target_modules": [],
            "target_parameters": ["1.mlp.experts.down_proj", "0.mlp.experts.gate_up_proj", "gate.weight"],
            "use_rslora": True,
            "rank_pattern": {"down_proj": 3, "0.mlp.gate.weight": 1},
            "alpha_pattern": {"gate_up_proj": 20, "gate.weight": 3},
        },
    ),
}


@pytest.mark.parametrize(("family", "config"), TRAINED.values(), ids=TRAINED)
def test_an_adapter_that_peft_trained_on_experts_agrees_with_peft(tmp_path, family, config):
    publish(base := tmp_path / "base", published_config(family))
    adapter = train_adapter(tmp_path / "adapter", base, **config)
    assert any(".experts." in name for name in load_file(adapter / WEIGHTS_FILE))
    assert_agrees_with_peft(base, adapter)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("qwen3_moe", torch.bfloat16), ("mixtral", torch.float16), ("deepseek_v3", torch.float32)],
)
def test_experts_that_were_saved_apart_agree_with_merged_weights(tmp_path, family, dtype):
    """As PEFT saves them under transformers 4. Some are left out, and some have their own rank or alpha."""
    base, merged = (make_checkpoint(tmp_path / name, family) for name in ("base", "merged"))
    weights, factors, random = load_file(base / "model.safetensors"), {}, torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        is_left_out = ".experts.2." in name or module.endswith(("0.up_proj", "0.w3"))
        if (".experts." in name and not is_left_out) or module.endswith(".gate"):
            rank, alpha = 5 if ".experts.1." in name else 2, 7 if ".experts.3." in name else 4
            down = (torch.randn(rank, weight.shape[1], generator=random) / 8).to(dtype)
            up = (torch.randn(len(weight), rank, generator=random) / 8).to(dtype)
            factors |= {
                f"base_model.model.{module}.lora_{at}.weight": each
                for at, each in zip("AB", (down, up), strict=True)
            }
            weights[name] = weight + up.float() @ down.float() * alpha / rank
    rewrite(merged / "model.safetensors", weights)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4}
    config |= {"rank_pattern": {r"experts\.1\..*": 5}, "alpha_pattern": {r"experts\.3\..*": 7}}
    (tmp_path / CONFIG_FILE).write_text(json.dumps(config))
    save_file(factors, tmp_path / WEIGHTS_FILE)
    expected = all_logits(open_runner(merged, "reference", speculative_tokens=0), TOKENS)
    for backend in BACKENDS:
        runner = open_runner(base, backend, speculative_tokens=0)
        runner.load_adapter(1, runner.open_adapter(tmp_path))
        np.testing.assert_allclose(adapted_logits(runner, 1), expected, atol=2e-3)
        assert np.abs(all_logits(runner, TOKENS) - expected).max() > 0.1


@pytest.mark.parametrize("quantize", [None, "int8", "int4", "fp8"])
def test_a_rows_bits_depend_on_neither_other_adapters_nor_the_threads(tmp_path, quantize):
    base = make_checkpoint(tmp_path / "base", "deepseek_v3")
    mixing, alone = (open_runner(base, quantize=quantize, threads=each) for each in (3, 1))
    plain = open_runner(base, quantize=quantize, adapter_slots=0)
    adapters = [
        mixing.open_adapter(make_adapter(tmp_path / "adapter", base, rank=rank, targets=targets))
        for rank, targets in [(5, None), (2, STACKS[:1]), (3, STACKS[1:]), (1, ["kv_b_proj"]), (4, [".gate"])]
    ]
    for slot, adapter in enumerate(adapters):
        mixing.load_adapter(slot, adapter)
    mixed = greedy_logits(mixing, TOKENS[:13], 3, [NO_ADAPTER, *range(len(adapters))])
    np.testing.assert_array_equal(mixed[:, 0], greedy_logits(plain, TOKENS[:13], 3, [NO_ADAPTER])[:, 0])
    for number, adapter in enumerate(adapters, 1):  # Each must leave nothing of the one before it.
        alone.load_adapter(7, adapter)
        np.testing.assert_array_equal(mixed[:, number], greedy_logits(alone, TOKENS[:13], 3, [7])[:, 0])
    assert len({each.tobytes() for each in mixed[0]}) == 1 + len(adapters)


def test_quantized_experts_take_the_same_updates_in_a_long_prompt(tmp_path):
    """Every row goes to every expert here, so that no rounding can change its route."""
    base = make_checkpoint(tmp_path / "base", "mixtral", num_experts_per_tok=4, intermediate_size=128)
    adapter, logits = make_adapter(tmp_path / "adapter", base, targets=STACKS), []
    for backend in BACKENDS:
        runner = open_runner(base, backend, quantize="int8", speculative_tokens=0)
        runner.load_adapter(0, runner.open_adapter(adapter))
        for slot in (NO_ADAPTER, 0):
            forward(runner, Feed(random_tokens(300, 320), 0, range(20), adapter_slot=slot))
            logits.append(runner.logits())
    plain, expected, found_plain, found = logits
    rounding = np.linalg.norm(found_plain - plain)  # Only the cpu back end rounds its rows.
    assert np.linalg.norm(found - expected) < 2 * rounding < np.linalg.norm(plain - expected) / 4


def test_room_for_experts_is_a_limit_of_its_own(tmp_path):
    base = make_checkpoint(tmp_path / "base", "qwen3_moe")
    runner = open_runner(base, max_expert_rank=0, speculative_tokens=0)
    with pytest.raises(SetupError, match="which needs --max-expert-rank 2; this worker's is 0"):
        runner.open_adapter(make_adapter(tmp_path / "adapter", base, targets=STACKS[:1]))
    runner.load_adapter(0, runner.open_adapter(make_adapter(tmp_path / "adapter", base, targets=[".gate"])))
    assert np.abs(adapted_logits(runner, 0) - all_logits(runner, TOKENS)).max() > 0.1


def test_a_slot_that_the_executor_lacks_is_refused_before_any_head_reads_it(tmp_path):
    runner = open_runner(make_checkpoint(tmp_path / "base", "deepseek_v3"), speculative_tokens=0)
    with pytest.raises(ValueError, match="an adapter slot that the executor lacks"):
        forward(runner, Feed([1, 2], 0, [0], adapter_slot=10**9))
