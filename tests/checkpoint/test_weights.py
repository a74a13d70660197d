import json
import os

import numpy as np
import pytest
import torch

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.tensors import BFLOAT16, FLOAT16, is_finite, widen
from shoal.checkpoint.weights import Checkpoint
from shoal.common.errors import SetupError
from tests.checkpoints import make_checkpoint, rewrite, spoil

FILE = "model.safetensors"
NORM = "model.norm.weight"


def open_checkpoint(folder):
    return Checkpoint(folder, read_spec(folder))


def replace_bytes(file, old, new):
    file.write_bytes(file.read_bytes().replace(old, new, 1))


def test_the_fingerprint_follows_contents_not_files(tmp_path):
    def fingerprint(name, **options):
        return open_checkpoint(make_checkpoint(tmp_path / name, **options)).fingerprint()

    plain = fingerprint("plain")
    assert fingerprint("sharded", sharded=True) == plain
    assert fingerprint("annotated", transformers_version="4.0", use_cache=False) == plain
    others = fingerprint("a", seed=1), fingerprint("b", dtype=torch.float16), fingerprint("c", rope_theta=500)
    assert len({plain, *others}) == 4

    file = tmp_path / "plain" / FILE
    contents = file.read_bytes()
    file.write_bytes(contents[:-1] + bytes([contents[-1] ^ 1]))
    assert open_checkpoint(file.parent).fingerprint() != plain


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.unlink(), "no .safetensors file"),
        (
            lambda file: file.rename(file.with_name("pytorch_model.bin")),
            r"pickled weights \(pytorch_model.bin",
        ),
        (lambda file: os.truncate(file, file.stat().st_size - 1), "is truncated: it has"),
        (lambda file: os.truncate(file, 100), "is truncated: it ends inside its header"),
        (lambda file: os.truncate(file, 0), "not a safetensors file"),
        (lambda file: torch.save({}, file), "not a safetensors file"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda file: replace_bytes(file, b'"shape"', b'"shope"'), "header is damaged"),
        (lambda file: replace_bytes(file, b'"F32"', b'"F16"'), "header is damaged"),
        (lambda file: rewrite(file, {NORM: None}), f"missing the tensor {NORM}"),
        (lambda file: rewrite(file, {NORM: torch.ones(65)}), r"shape \[65\], but the config needs \[64\]"),
        (lambda file: rewrite(file, {NORM: torch.ones(64, dtype=torch.int8)}), "is I8, and no quantiz"),
    ],
)
def test_damaged_weights_are_refused_by_cause(tmp_path, damage, cause):
    damage(make_checkpoint(tmp_path) / FILE)
    with pytest.raises(SetupError, match=cause):
        open_checkpoint(tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    (make_checkpoint(tmp_path, sharded=True) / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(SetupError, match=r"cannot read .*model-00002-of-00003"):
        open_checkpoint(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    make_checkpoint(tmp_path / "other")
    index = make_checkpoint(tmp_path / "model", sharded=True) / f"{FILE}.index.json"
    index.write_text(json.dumps({"weight_map": {NORM: f"../other/{FILE}"}}))
    with pytest.raises(SetupError, match="in the same folder"):
        open_checkpoint(index.parent)


def test_a_file_cut_short_after_it_was_opened_is_an_error_not_a_crash(tmp_path):
    checkpoint = open_checkpoint(make_checkpoint(tmp_path))
    os.truncate(tmp_path / FILE, 5000)
    with pytest.raises(SetupError, match="truncated while"):
        checkpoint.read(NORM)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16])
def test_every_16_bit_value_is_finite_or_not_as_in_numpy(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    finite = np.isfinite(widen(values))
    assert is_finite(values[finite])
    assert not any(is_finite(value) for value in values[~finite, None])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("value", "at"), [("nan", 0), ("-nan", -1), ("inf", 300_000), ("-inf", -1)])
def test_a_value_that_is_not_finite_is_refused_with_its_tensors_name(tmp_path, dtype, value, at):
    name, largest = "lm_head.weight", torch.finfo(dtype).max
    make_checkpoint(tmp_path, dtype=dtype, vocab_size=5000)  # Its tables are read in several blocks.
    spoil(spoil(tmp_path, name, largest, 1), name, -largest, 2)
    assert open_checkpoint(tmp_path).fingerprint()
    checkpoint = open_checkpoint(spoil(tmp_path, name, float(value), at))
    for read in (checkpoint.fingerprint, lambda: checkpoint.read(name)):
        with pytest.raises(SetupError, match=f"{name} holds {'a NaN' if 'nan' in value else 'an infinity'}"):
            read()
