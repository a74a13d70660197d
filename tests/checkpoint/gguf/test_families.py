"""A GGUF file is the same model as the folder that it was converted from."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from shoal.checkpoint.model_config import describe_difference, read_spec
from shoal.checkpoint.quantized_matrix import QuantizedMatrix, as_tensor
from shoal.checkpoint.tensors import widen
from shoal.checkpoint.weights import Checkpoint
from shoal.common.errors import SetupError
from shoal.common.settings import ModelSettings
from shoal.models.families import FAMILIES
from shoal.models.parameters import list_parameters
from tests.checkpoints import make_checkpoint
from tests.gguf_files import write_gguf
from tests.worker.models.driving import all_logits, open_runner, random_tokens


def llama3(**changes):
    usual = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_type": "llama3", "original_max_position_embeddings": 8192, **usual, **changes}


WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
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
]


@pytest.mark.parametrize(("family", "kind", "config"), CASES)
def test_the_spec_and_every_parameter_are_the_folders(tmp_path, family, kind, config):
    folder = make_checkpoint(tmp_path / "model", family, **config)
    path = write_gguf(folder, tmp_path / "model.gguf", kind, decoded=tmp_path / "decoded")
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
    for name, parameter in list_parameters(spec).items():
        values, expected = widen(as_tensor(weights.read(name))), decoded.read(name)
        if family == "gpt2" and name.startswith("h."):
            expected = expected.T
        if parameter.neutral == 0:  # Gemma's 1 + w is rounded once, whether by the converter or the decoder.
            values, expected = values + 1, expected + 1
        np.testing.assert_array_equal(values, expected, name, strict=True)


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
