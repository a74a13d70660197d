"""Reading an adapter: its fingerprint, and what is refused."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.peft import config as lora_config
from shoal.checkpoint.peft.adapter import CONFIG_FILE, WEIGHTS_FILE, RankLimits, read_lora
from shoal.common.errors import SetupError
from shoal.models.adaptable import AdaptableLayers
from tests.adapters import make_adapter
from tests.checkpoints import tiny_config
from tests.embedders import write_json

MODEL = "base_model.model.model"
OUTPUT = f"{MODEL}.layers.0.self_attn.o_proj"
EXPERTS = f"{MODEL}.layers.1.mlp.experts"
DOWN = np.ones((4, 64), np.float32)


@pytest.fixture
def base(tmp_path):
    write_json(tmp_path / "base/config.json", tiny_config("deepseek_v3"))
    return tmp_path / "base"


def read(folder, base):
    return read_lora(folder, AdaptableLayers(read_spec(base)), RankLimits(64, 8))


def test_the_fingerprint_follows_what_the_adapter_computes(tmp_path, base):
    def fingerprint(**options):
        return read(make_adapter(tmp_path / "adapter", base, **options), base).fingerprint

    usual = fingerprint()
    assert fingerprint(lora_dropout=0.1, a_later_option=None, use_rslora=True, lora_alpha=4) == usual
    others = fingerprint(seed=1), fingerprint(lora_alpha=9), fingerprint(alpha_pattern={"o_proj": 9})
    assert len({usual, *others}) == 4
    changes = {}, {"seed": 1}, {"lora_alpha": 9}
    assert len({fingerprint(targets=["experts.down_proj"], **each) for each in changes}) == 3


def test_the_fingerprint_is_a_stored_format(tmp_path, base):
    write_json(tmp_path / CONFIG_FILE, {"peft_type": "LORA", "r": 4})
    factors = {"A": np.ones((4, 96), np.float32), "B": DOWN.T.copy()}
    save_file({f"{OUTPUT}.lora_{key}.weight": each for key, each in factors.items()}, tmp_path / WEIGHTS_FILE)
    assert read(tmp_path, base).fingerprint == "68b939569680577809dbe3e08205f0c4"


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3' is not supported"),
        ({"peft_type": None}, "peft_type is missing"),
        ({"task_type": "SEQ_CLS"}, "task_type 'SEQ_CLS' is not supported"),
        ({"bias": "all"}, "bias 'all' is not supported"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights 'pissa_niter_4' is not supported"),
        ({"use_dora": True}, "use_dora is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save is not supported"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens is not supported"),
        ({"target_parameters": "experts.down_proj"}, "target_parameters must be a list of names"),
        ({"a_later_option": 0.5}, "a_later_option is not supported"),
        ({"r": 0}, "r must be a positive number"),
        ({"r": 8}, "but the config has rank 8"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 4}}, "in rank_pattern is not a regular expression"),
        ({"alpha_pattern": {"((a{999}){999}){999}": 4}}, "too many repeats"),
    ],
)
def test_a_config_is_refused_by_the_name_of_its_option(tmp_path, base, config, reason):
    with pytest.raises(SetupError, match=reason):
        read(make_adapter(tmp_path / "adapter", base, **config), base)


def test_a_pattern_that_never_ends_is_given_up(tmp_path, base, monkeypatch):
    monkeypatch.setattr(lora_config, "_MATCHING_SECONDS", 0.05)
    with pytest.raises(SetupError, match=r"take over 0\.05 s to match"):
        read(make_adapter(tmp_path / "adapter", base, alpha_pattern={r"(.|..|.)*\3\d\d": 4}), base)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        (f"{OUTPUT}.lora_B.weight", None, "o_proj has no lora_B"),
        (f"{OUTPUT}.lora_A.weight", DOWN, r"has the shape \[4, 64\], but this model needs \[4, 96\]"),
        (f"{OUTPUT}.lora_B.weight", DOWN.T * np.inf, "holds a NaN or an infinity"),
        (f"{OUTPUT}.lora_B.weight", DOWN.T.astype(np.int8), "is I8"),
        (f"{OUTPUT}.lora_B.bias", DOWN[0], "biases are not supported"),
        (f"{OUTPUT}.lora_magnitude_vector", DOWN[0], "DoRA is not supported"),
        (f"{MODEL}.embed_tokens.lora_embedding_A", DOWN, "embeddings is not supported"),
        (f"{MODEL}.norm.weight", DOWN[0], "only lora_A and lora_B weights"),
        ("base_model.model.lm_head.base_layer.weight", DOWN, r"but this model needs \[320, 64\]"),
        (f"{MODEL}.layers.3.self_attn.o_proj.lora_A.weight", DOWN, "is not a linear layer of this model"),
        (f"{EXPERTS}.12.up_proj.lora_A.weight", DOWN, "is not a linear layer of this model"),
        (f"{EXPERTS}.0.w1.lora_A.weight", DOWN, "is not a linear layer of this model"),
        (f"{MODEL}.layers.0.mlp.experts.lora_A.weight", DOWN, "is not a linear layer of this model"),
        (f"{EXPERTS}.lora_A.weight", DOWN, "experts go from 64 inputs to 80 outputs or from 40 inputs to 64"),
        (f"{EXPERTS}.base_layer.lora_A.weight", DOWN, "config has rank 4 for each of 12 experts"),
    ],
)
def test_a_tensor_is_refused_by_name(tmp_path, base, name, values, reason):
    file = make_adapter(tmp_path / "adapter", base) / WEIGHTS_FILE
    tensors = load_file(file) | {name: values}
    save_file({key: each.copy() for key, each in tensors.items() if each is not None}, file)
    with pytest.raises(SetupError, match=reason):
        read(file.parent, base)


def test_experts_may_not_be_adapted_both_in_a_stack_and_apart(tmp_path, base):
    file = make_adapter(tmp_path / "adapter", base) / WEIGHTS_FILE
    apart = {"A": DOWN, "B": np.ones((40, 4), np.float32)}
    save_file(load_file(file) | {f"{EXPERTS}.3.up_proj.lora_{at}.weight": apart[at] for at in apart}, file)
    with pytest.raises(SetupError, match="adapts one layer under two names"):
        read(file.parent, base)


def test_a_stack_of_gates_and_ups_may_have_twice_the_experts_rank(tmp_path, base):
    read(make_adapter(tmp_path, base, rank=16, targets=["gate_up_proj"]), base)
    for target, rank in [("gate_up_proj", 17), ("experts.down_proj", 9)]:
        with pytest.raises(SetupError, match=f"{target} .* needs --max-expert-rank 9; this worker's is 8"):
            read(make_adapter(tmp_path, base, rank=rank, targets=[target]), base)


def test_a_transposed_weight_may_not_be_targeted_as_a_parameter(tmp_path, base):
    write_json(base / "config.json", tiny_config("gpt2"))
    with pytest.raises(SetupError, match=r"c_proj\.weight in target_parameters is not supported"):
        read(make_adapter(tmp_path, base, target_parameters=["attn.c_proj.weight"]), base)


def test_a_truncated_or_empty_file_is_refused(tmp_path, base):
    file = make_adapter(tmp_path / "adapter", base) / WEIGHTS_FILE
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(SetupError, match="is truncated"):
        read(file.parent, base)
    save_file({}, file)
    with pytest.raises(SetupError, match="adapts none of the layers"):
        read(file.parent, base)
