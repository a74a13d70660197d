"""LoRA adapters, against peft."""

from itertools import cycle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from shoal.checkpoint.peft.adapter import WEIGHTS_FILE
from shoal.common.errors import SetupError
from shoal.worker.engine.step import NO_ADAPTER
from tests.adapters import PeftOracle, make_adapter, train_adapter
from tests.checkpoints import make_checkpoint, rewrite
from tests.embedders import make_embedder
from tests.gguf_files import write_gguf
from tests.published import build_model, published_config
from tests.worker.models.driving import BACKENDS, Feed, all_logits, forward, open_runner, random_tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")  # about tied heads and Conv1D

TOKENS = random_tokens(40, 320)
DENSE = {"first_k_dense_replace": 3}
FAMILIES = {
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "phi3, fused": ("phi3", {}),
    "gpt2, transposed": ("gpt2", {}),
    "gemma4, shared KV and inputs for each layer": ("gemma4_text", {}),
    "gemma4, keys as values": ("gemma4_unified_text", {}),
    "deepseek, compressed queries": ("deepseek_v3", DENSE),
    "deepseek, shared experts": ("deepseek_v3", {"q_lora_rank": None}),
    "qwen3.5, gated attention": ("qwen3_5_text", {}),
    "qwen3-next, rows by key head": ("qwen3_next", {}),
    "lfm2, convolutions": ("lfm2", {}),
}


def adapted_logits(runner, slot, tokens=TOKENS):
    forward(runner, Feed(tokens, 0, range(4), adapter_slot=slot))
    return runner.logits()


def assert_agrees_with_peft(base, adapter):
    expected = PeftOracle(base, adapter).logits(TOKENS)
    for backend in BACKENDS:
        runner = open_runner(base, backend, speculative_tokens=0)
        runner.load_adapter(3, runner.open_adapter(adapter))
        np.testing.assert_allclose(adapted_logits(runner, 3), expected, atol=2e-3)
        assert np.abs(all_logits(runner, TOKENS) - expected).max() > 0.1


@pytest.mark.parametrize(("family", "config"), FAMILIES.values(), ids=FAMILIES)
def test_every_layer_that_can_be_adapted_agrees_with_peft(tmp_path, family, config):
    base = make_checkpoint(tmp_path / "base", family, **config)
    assert_agrees_with_peft(base, make_adapter(tmp_path / "adapter", base, targets=[""], strength=0.3))


TRAINED = {
    "all linear layers": {},
    "rsLoRA, with patterns": {
        "use_rslora": True,
        "rank_pattern": {"k_proj": 7, "^model.layers.1.mlp.up_proj": 1},
        "alpha_pattern": {r"0\.self_attn\.[qv]_proj": 3, "q_proj": 20},
    },
    "one layer's V": {
        "target_modules": ["v_proj"],
        "layers_to_transform": [1],
        "init_lora_weights": "gaussian",
    },
    "the head, which is saved whole too": {"target_modules": ["lm_head", "o_proj"]},
}


@pytest.mark.parametrize("config", TRAINED.values(), ids=TRAINED)
def test_an_adapter_that_peft_trained_agrees_with_peft(tmp_path, config):
    base = make_checkpoint(tmp_path / "base")
    assert_agrees_with_peft(base, train_adapter(tmp_path / "adapter", base, **config))


def test_a_multimodal_models_adapter_may_change_its_vision_tower_too(tmp_path):
    from peft import LoraConfig, get_peft_model

    (model := build_model(published_config("qwen3_vl"))).save_pretrained(tmp_path / "base")
    adapted = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    assert any("visual" in name for name in load_file(tmp_path / "adapter" / WEIGHTS_FILE))
    runner = open_runner(tmp_path / "base", speculative_tokens=0)
    runner.load_adapter(0, runner.open_adapter(tmp_path / "adapter"))
    expected = adapted(input_ids=torch.tensor([TOKENS])).logits[0].detach()
    np.testing.assert_allclose(adapted_logits(runner, 0), expected, atol=2e-3)


@pytest.mark.slow
def test_trained_adapters_of_a_real_model_give_pefts_tokens_alone_and_mixed(tmp_path, real_model):
    runner, prompt, count = open_runner(real_model, speculative_tokens=0), [504, 3575, 282, 4649, 314], 5
    slots, expected = [0, NO_ADAPTER, 1], []
    for slot, options in enumerate([{"r": 16}, {"target_modules": ["q_proj", "v_proj"]}]):
        lesson = prompt + random_tokens(count, 1000, slot)
        adapter = train_adapter(tmp_path / str(slot), real_model, steps=2, tokens=lesson, **options)
        runner.load_adapter(slot, runner.open_adapter(adapter))
        expected.append(PeftOracle(real_model, adapter).greedy(prompt, count))
    mixed = greedy_logits(runner, prompt, count, slots)
    first, plain, second = mixed.argmax(2).T.tolist()
    assert [first, second] == expected
    assert plain not in expected
    for number, slot in enumerate(slots):
        np.testing.assert_array_equal(greedy_logits(runner, prompt, count, [slot])[:, 0], mixed[:, number])


def greedy_logits(runner, prompt, count, slots):
    """[count, slots, vocabulary], of sequences that share each step."""
    fed, start, logits = [prompt] * len(slots), 0, []
    for _ in range(count):
        wanted = [len(fed[0]) - 1]
        forward(runner, *(Feed(fed[at], start, [at], wanted, slot) for at, slot in enumerate(slots)))
        logits.append(runner.logits())
        fed, start = logits[-1].argmax(1)[:, None].tolist(), start + len(fed[0])
    return np.array(logits)


@pytest.mark.parametrize("quantize", [None, "int8", "int4", "fp8"])
def test_a_rows_bits_depend_on_its_adapter_alone(tmp_path, quantize):
    base = make_checkpoint(tmp_path / "base")
    runner, plain = (open_runner(base, quantize=quantize, adapter_slots=each) for each in (3, 0))
    for slot, seed in enumerate([0, 1, 0]):
        runner.load_adapter(
            slot, runner.open_adapter(make_adapter(tmp_path / "adapter", base, seed, 3 + seed))
        )
    mixed = greedy_logits(runner, TOKENS[:9], 3, [2, NO_ADAPTER, 1, 0])
    np.testing.assert_array_equal(mixed[:, 0], mixed[:, 3])
    np.testing.assert_array_equal(mixed[:, 1], greedy_logits(plain, TOKENS[:9], 3, [NO_ADAPTER])[:, 0])
    np.testing.assert_array_equal(mixed[:, 2], greedy_logits(runner, TOKENS[:9], 3, [1])[:, 0])
    assert len({each.tobytes() for each in mixed[0]}) == 3


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_next", "deepseek_v3"])
def test_an_adapter_fits_the_gguf_file_of_its_base(tmp_path, family):
    """The converter reorders, transposes and splits these families' matrices."""
    base = make_checkpoint(tmp_path / "base", family)
    path = write_gguf(base, tmp_path / "base.gguf", "Q8_0", decoded=tmp_path / "decoded")
    adapter, logits = make_adapter(tmp_path / "adapter", base, targets=[""]), []
    for source in (path, tmp_path / "decoded"):
        runner = open_runner(source, "reference", kv_cache_dtype="float32", speculative_tokens=0)
        runner.load_adapter(0, runner.open_adapter(adapter))
        logits.append(adapted_logits(runner, 0))
    np.testing.assert_allclose(*logits, atol=2e-3)


@pytest.mark.parametrize("types", [[torch.bfloat16], [torch.float16], [torch.bfloat16, torch.float32]])
def test_an_adapter_may_have_any_float_types(tmp_path, types):
    base = make_checkpoint(tmp_path / "base")
    file = make_adapter(tmp_path / "adapter", base) / WEIGHTS_FILE
    rewrite(file, {name: each.to(kind) for (name, each), kind in zip(load_file(file).items(), cycle(types))})
    assert_agrees_with_peft(base, file.parent)


def test_an_adapter_outlives_neither_its_slots_next_one_nor_the_weights(tmp_path):
    base = make_checkpoint(tmp_path / "base")
    runner = open_runner(base, speculative_tokens=0)
    small = runner.open_adapter(make_adapter(tmp_path / "small", base, targets=["1.mlp.down_proj"]))
    runner.load_adapter(0, small)
    expected, fingerprint = adapted_logits(runner, 0), runner.fingerprint
    runner.release()
    large = runner.open_adapter(make_adapter(tmp_path / "large", base))
    runner.load(base, fingerprint)
    np.testing.assert_array_equal(adapted_logits(runner, 0), all_logits(runner, TOKENS))
    for each in (large, small):
        runner.load_adapter(0, each)
    np.testing.assert_array_equal(adapted_logits(runner, 0), expected)


def test_a_worker_that_cannot_take_an_adapter_says_why(tmp_path):
    base = make_checkpoint(tmp_path / "base")
    adapter = make_adapter(tmp_path / "adapter", base, rank=9)
    for runner, reason in [
        (open_runner(base, adapter_slots=0), "start it with --adapter-slots"),
        (open_runner(base, max_adapter_rank=8), "has rank 9, and --max-adapter-rank is 8"),
        (open_runner(make_embedder(tmp_path / "embedder", "qwen3")), "not supported on an embedder"),
    ]:
        with pytest.raises(SetupError, match=reason):
            runner.open_adapter(adapter)
