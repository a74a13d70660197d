"""Damaged configs and tensors either load as sound matrices or get one line. Nothing else may be raised."""

import json
import math
import random

import numpy as np
import pytest

from shoal.checkpoint.quantized_matrix import as_tensor
from shoal.checkpoint.safetensors_file import DTYPES, list_tensors
from shoal.common.errors import SetupError
from shoal.models.declarations import list_parameters
from tests.quantized_checkpoints import FIXTURES, open_checkpoint

ROUNDS = 40
VALUES = [
    None,
    True,
    False,
    -1,
    0,
    1,
    2,
    3,
    8,
    16,
    33,
    0.5,
    2**31 - 1,
    10**400,
    math.nan,
    "",
    "a\nb",
    "float",
]
VALUES += ["block", "channel", "fp8", "gptq", "awq", "pack-quantized", [], [1, 2**30], [[]], {}, {"a": []}]


def damage_config(fields, draw):
    key = draw.choice(sorted(fields))
    if isinstance(fields[key], dict) and fields[key] and draw.random() < 0.9:
        damage_config(fields[key], draw)
    elif draw.random() < 0.2:
        del fields[key]
    else:
        fields[key] = draw.choice(VALUES)


def damage_tensors(tensors, draw):
    name = draw.choice(sorted(name for name in tensors if "norm" not in name))
    dtype, shape, _ = tensors.pop(name)
    match draw.randrange(5):
        case 0:
            return
        case 1:
            dtype = draw.choice(sorted(DTYPES))
        case 2:
            shape = [draw.choice([size, size, 0, 1, size + 1]) for size in shape]
        case 3:
            shape = draw.choice([shape[::-1], shape[1:], [1, *shape], [0, 2**62]])
    tensors[name] = dtype, shape, draw.randbytes(math.prod(shape) * DTYPES[dtype].itemsize)


def save(path, tensors):
    header, end = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(data for *_, data in tensors.values()))


def refusal(folder):
    try:
        checkpoint = open_checkpoint(folder)
        for name, parameter in list_parameters(checkpoint.spec).items():
            weight = checkpoint.read(name)
            with np.errstate(over="ignore"):  # Random scales can be huge.
                assert as_tensor(weight).shape == parameter.shape
    except SetupError as error:
        return str(error)
    return None


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir()))
def test_damage_gets_one_line(tmp_path, name):
    file, draw, refusals = FIXTURES / name / "model.safetensors", random.Random(name), []
    contents = file.read_bytes()
    original = {
        each.name: (each.dtype, each.shape, contents[each.start : each.start + each.size])
        for each in list_tensors(file).values()
    }
    for _ in range(ROUNDS):
        config, tensors = json.loads(file.with_name("config.json").read_text()), dict(original)
        if draw.random() < 0.5:
            damage_config(config["quantization_config"], draw)
        else:
            damage_tensors(tensors, draw)
        (tmp_path / "config.json").write_text(json.dumps(config))
        save(tmp_path / file.name, tensors)
        refusals.append(refusal(tmp_path))
    assert 0 < refusals.count(None) < ROUNDS
    assert [line for line in refusals if line and "\n" in line] == []
