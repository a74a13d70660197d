"""A GGUF file is the same model as the folder that it was converted from."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from shoal.checkpoint.model_config import describe_difference, read_spec
from shoal.checkpoint.quantized_matrix import QuantizedMatrix, as_tensor
from shoal.checkpoint.tensors import widen
from shoal.checkpoint.weights import Checkpoint
from shoal.common.errors import SetupError
from shoal.common.settings import ModelSettings
from shoal.models.declarations import build_weights
from shoal.models.families import FAMILIES
from shoal.worker.parallel.sharding import RankShare, ShardReader
from shoal.worker.runner.weight_loading import load_weights
from tests.checkpoints import make_checkpoint
from tests.gguf_files import write_gguf
from tests.worker.models.driving import all_logits, open_runner, random_tokens


def llama3(**changes):
    usual = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_type": "llama3", "original_max_position_embeddings": 8192, **usual, **changes}


ONES = np.ones(64, np.float32)
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
LONG_HEADS = WIDE | {"linear_value_head_dim": 128, "num_hidden_layers": 2}  # Two make a K-quant's block.
LONGROPE = {"type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3], "long_factor": [1, 2, 3.3, 9]}
PHI4_MINI = {"partial_rotary_factor": 0.5, "rope_scaling": LONGROPE, "original_max_position_embeddings": 64}
KIMI_ROPE = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16, "beta_fast": 1.0}
CASES = [
    *((family, "Q8_0", {}) for family in FAMILIES),
    *(("llama", kind, {"attention_bias": True, "mlp_bias": True}) for kind in ("F32", "F16", "BF16")),
    ("llama", "Q4_K", WIDE | {"tie_word_embeddings": True}),
    ("qwen3_moe", "Q6_K", WIDE),
    ("llama", "Q4_1", {"rope_scaling": llama3()}),
    ("mistral", "MXFP4", {"sliding_window": 24}),
    (
        "qwen2",
        "Q5_0",
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}},
    ),
    ("gemma3_text", "IQ4_NL", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ("qwen3_5_text", "F16", {"linear_num_value_heads": 6, "linear_key_head_dim": 20}),
    *(("qwen3_5_text", kind, LONG_HEADS) for kind in ("Q4_1", "Q4_K", "Q6_K")),
    ("gpt_oss", "MXFP4", {}),
    ("phi3", "F16", PHI4_MINI | {"sliding_window": 30}),
    (
        "kimi_k2",
        "F16",
        {"q_lora_rank": None, "rope_scaling": KIMI_ROPE | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
]


@pytest.mark.parametrize(("family", "kind", "config"), CASES)
def test_the_spec_and_every_parameter_are_the_folders(tmp_path, family, kind, config):
    check_conversion(tmp_path, family, kind, config)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v3", {"layout": "early"}),
        ("qwen3_next", {"layout": "early"}),
        ("qwen3_5_moe", {"layout": "fused"}),
        ("glm4_moe", {"layout": "fused"}),
        (
            "glm4_moe",  # with a layer that guesses a further token
            {
                "metadata": {"glm4moe.block_count": 4, "glm4moe.nextn_predict_layers": 1},
                "tensors": dict.fromkeys(("blk.3.attn_norm.weight", "blk.3.nextn.enorm.weight"), ONES),
            },
        ),
        ("gemma4_text", {"tensors": {"blk.3.attn_k_norm.weight": ONES}}),  # in a layer without a cache
        (
            "qwen3_5_text",  # whose list of layers outranks its interval
            {
                "metadata": {
                    "qwen35.attention.recurrent_layers": [True, False] * 2,
                    "qwen35.full_attention_interval": 4,
                }
            },
        ),
    ],
)
def test_other_versions_of_the_converter_write_the_same_model(tmp_path, family, options):
    check_conversion(tmp_path, family, "Q8_0", {}, **options)


def test_smollm3s_list_of_the_layers_with_rope_is_read(tmp_path):
    metadata = {"smollm3.attention.rope_pattern": [True, False, True, True]}
    check_conversion(tmp_path, "smollm3", "Q8_0", {"no_rope_layers": [1, 0, 1, 1]}, metadata=metadata)


def check_conversion(tmp_path, family, kind, config, **options):
    folder = make_checkpoint(tmp_path / "model", family, **config)
    path = write_gguf(folder, tmp_path / "model.gguf", kind, decoded=tmp_path / "decoded", **options)
    spec = read_spec(folder)
    found = read_spec(path, ModelSettings(block_size=spec.blocks and spec.blocks.size))
    assert replace(found, family=family) == spec
    assert describe_difference(found, spec) is None

    weights, decoded = (
        pickle.loads(pickle.dumps(Checkpoint(path, found))),
        Checkpoint(tmp_path / "decoded", spec),
    )
    assert weights.is_quantized == (kind not in ("F32", "F16", "BF16"))
    assert isinstance(weights.read(f"{spec.names.embedding}.weight"), QuantizedMatrix) == weights.is_quantized
    for (name, values), (_, expected) in zip(as_loaded(weights), as_loaded(decoded), strict=True):
        if name.endswith("A_log"):  # Its logarithm is taken, and then its exponential again.
            np.testing.assert_allclose(values, expected, rtol=1e-6)
        else:
            np.testing.assert_array_equal(values, expected, name, strict=True)


def as_loaded(weights):
    """Each matrix and vector as a back end gets it, whichever way the files divide or transpose it."""
    arrays = []

    def keep(parts, bias=None, gated=False):
        arrays.extend(
            np.concatenate([widen(as_tensor(each)) for each in kept])
            for kept in (parts, [bias])
            if kept[0] is not None
        )

    store = SimpleNamespace(matrix=keep, head_matrices=keep, vector=lambda values: keep([values]))
    load_weights(weights.spec, weights, store, quantize=None)
    names = []
    build_weights(
        weights.spec,
        lambda linear: names.extend(each.name for each in linear.parts[0] if each),
        lambda parameter, _: names.append(parameter.name),
    )
    return zip(names, arrays, strict=True)


def test_value_heads_that_change_places_stay_in_plain_groups(tmp_path):
    """Kernels are slower on a matrix whose groups are scattered."""
    path = write_gguf(make_checkpoint(tmp_path, "qwen3_5_text", **LONG_HEADS), tmp_path / "a.gguf", "Q4_K")
    matrix = Checkpoint(path, read_spec(path)).read("model.layers.0.linear_attn.out_proj.weight")
    assert (matrix.coding.bits, matrix.input_groups) == (4, None)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3"])
def test_a_ranks_share_of_a_rearranged_tensor_is_that_of_the_folders(tmp_path, family):
    folder, decoded = make_checkpoint(tmp_path / "model", family), tmp_path / "decoded"
    path = write_gguf(folder, tmp_path / "model.gguf", "Q8_0", decoded=decoded, layout="fused")
    share = RankShare(spec := read_spec(folder), rank=1, ranks=2)
    ours, expected = (ShardReader(Checkpoint(each, spec), share) for each in (path, decoded))
    for name in share.shapes:
        np.testing.assert_allclose(as_tensor(ours.read(name)), expected.read(name), 0, 1e-6, err_msg=name)


def test_early_files_of_deepseek_v3_have_its_groups_of_experts(tmp_path):
    metadata = dict.fromkeys(("deepseek2.expert_group_count", "deepseek2.expert_group_used_count"))
    folder, groups = make_checkpoint(tmp_path / "model", "deepseek_v3"), []
    for experts in (256, 384):  # V3's and Kimi K2's
        path = write_gguf(
            folder, tmp_path / "a.gguf", metadata=metadata | {"deepseek2.expert_count": experts}
        )
        mixture = read_spec(path).layers[-1].feed_forward
        groups.append((mixture.groups, mixture.chosen_groups))
    assert groups == [(8, 4), (1, 1)]


def test_weights_are_updated_from_a_folder_to_a_file_whose_matrices_are_the_other_way_round(tmp_path):
    runner, tokens = (
        open_runner(make_checkpoint(tmp_path / "old", "gpt2"), "reference"),
        random_tokens(9, 320),
    )
    new = make_checkpoint(tmp_path / "new", "gpt2", seed=1)
    path = write_gguf(new, tmp_path / "new.gguf")
    runner.load(path, runner.check(path))
    np.testing.assert_array_equal(
        all_logits(runner, tokens), all_logits(open_runner(new, "reference"), tokens)
    )


@pytest.mark.parametrize("head_size", [16, 128])
@pytest.mark.parametrize(
    "scaling", [llama3(original_max_position_embeddings=64), llama3(factor=32.0, high_freq_factor=1.01)]
)
def test_other_bounds_of_llama3s_rope_are_recovered_from_its_slowdowns(tmp_path, scaling, head_size):
    folder = make_checkpoint(
        tmp_path / "model", rope_scaling=scaling, head_dim=head_size, num_hidden_layers=1
    )
    ropes = [
        read_spec(each).layers[0].mixer.rope for each in (folder, write_gguf(folder, tmp_path / "a.gguf"))
    ]
    np.testing.assert_allclose(*(each.frequencies(head_size) for each in ropes), rtol=1e-5)


@pytest.mark.parametrize(("layers", "scalar"), [(26, 32), (62, 16)])
def test_gemma3_has_llama_cpps_values_for_the_keys_that_its_converter_leaves_out(tmp_path, layers, scalar):
    absent = ("attention.scale", "attention.sliding_window_pattern", "rope.freq_base_swa")
    metadata = dict.fromkeys(f"gemma3.{key}" for key in absent) | {"gemma3.block_count": layers}
    metadata |= {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27}  # as in Google's files
    folder = make_checkpoint(tmp_path / "model", "gemma3_text", head_dim=32)
    mixers = [
        each.mixer for each in read_spec(write_gguf(folder, tmp_path / "a.gguf", metadata=metadata)).layers
    ]
    assert [(each.window, each.rope.theta) for each in mixers[:7]] == [
        *[(24, 1e4)] * 5,
        (None, 5e4),
        (24, 1e4),
    ]
    assert mixers[0].scale == scalar**-0.5


def test_only_a_block_size_makes_a_diffusion_model(tmp_path):
    sdar, llada2 = (
        write_gguf(make_checkpoint(tmp_path / each, each), tmp_path / f"{each}.gguf")
        for each in ("sdar", "llada2_moe")
    )
    assert read_spec(sdar).blocks is None
    with pytest.raises(SetupError, match="give --block-size"):
        read_spec(llada2)
