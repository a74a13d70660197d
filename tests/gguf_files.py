"""Writes a checkpoint's folder as GGUF, the way llama.cpp's converter does, with the `gguf` package's names.

    folder = make_checkpoint(tmp_path / "model", "qwen3")
    path = write_gguf(folder, tmp_path / "model.gguf", "Q4_0", decoded=tmp_path / "decoded")

SDAR and LLaDA2 need `block_size` in the settings that read such a file.
"""

import json
import re
import shutil
from collections import defaultdict

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from shoal.checkpoint.model_config import read_spec
from shoal.models.rope import Rope, YarnBands
from shoal.models.spec import Mixture

_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "sdar": "qwen3", "llada2_moe": "bailingmoe2"}
_ARCHITECTURES |= {"qwen3_moe": "qwen3moe", "sdar_moe": "qwen3moe"}
# The `gguf` package cannot quantize to these. Each has the places of the float16 factors in its block.
_FACTORS_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
_FACTORS_AT |= {"IQ4_NL": (0,), "IQ4_XS": (0,)}
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")


def write_gguf(folder, path, kind="F32", *, decoded=None, metadata=None, tensors=None, tensors_per_part=0):
    """Returns the path, or that of the first part. Without a tokenizer in the folder, it has one of bytes.

    A matrix whose rows are no multiple of the type's block (32 weights, or 256) is written as F16. For the
    K-quants and IQ4, a matrix is replaced by random blocks of the same magnitude. `decoded` is a folder to
    make, with the weights that the file really holds. `metadata` and `tensors` replace the file's entries,
    and None removes one.
    """
    spec = read_spec(folder)
    architecture = _ARCHITECTURES.get(spec.family, spec.family)
    stored, values = _convert(folder, spec, architecture, kind)
    if decoded:
        shutil.copytree(folder, decoded, ignore=shutil.ignore_patterns("model*.safetensors*"))
        save_file(values, decoded / "model.safetensors", {"format": "pt"})
    config = {f"{architecture}.{key}": value for key, value in _describe(folder, spec).items()}
    stored |= {name: None if each is None else (each, None) for name, each in (tensors or {}).items()}
    everything = config | _describe_tokenizer(folder, spec) | (metadata or {})
    return write_file(path, architecture, everything, stored, tensors_per_part)


def write_file(path, architecture, metadata, tensors, tensors_per_part=0):
    """Each tensor is an array and the name of its type, which may be None for floats."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    for key, value in metadata.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (array, kind) in ((name, each) for name, each in tensors.items() if each):
        writer.add_tensor(name, array, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    first = writer.format_shard_names(path)[0]
    writer.close()
    return first


def random_blocks(kind, rows, columns, generator):
    """The bytes of a matrix of one of the types that `gguf` cannot quantize to, with weights of about 1."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = generator.integers(256, size=(rows * columns // weights, size), dtype=np.uint8)
    for at in _FACTORS_AT[kind]:
        factors = generator.choice([-1, 1], (len(blocks), 1)) * generator.uniform(0.5, 1, (len(blocks), 1))
        blocks[:, at : at + 2] = factors.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def _quantize(matrix, kind, generator):
    number = gguf.GGMLQuantizationType[kind]
    if kind not in _FACTORS_AT:
        return gguf.quantize(matrix, number)
    rows = random_blocks(kind, *matrix.shape, generator)
    gain = matrix.std() / gguf.dequantize(rows, number).std()
    blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[number][1])
    for at in _FACTORS_AT[kind]:
        blocks[:, at : at + 2].view(np.float16)[:] *= gain
    return rows


def _convert(folder, spec, architecture, kind):
    """The file's tensors, and what each of the folder's tensors decodes to."""
    [number] = [number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names, generator = gguf.get_tensor_name_map(number, len(spec.layers)), np.random.default_rng(0)
    originals = {
        name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()
    }
    stored, values, experts, attention = {}, {}, defaultdict(dict), spec.layers[0].mixer
    for name in sorted(originals):
        array, own_kind = originals[name].float().numpy(), "F32"
        if is_transposed := architecture == "gpt2" and ".c_" in name and array.ndim == 2:
            array = array.T.copy()
        if array.ndim == 2 and not name.endswith(("mlp.gate.weight", "wpe.weight")):
            own_kind = (
                "F16" if array.shape[1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] else kind
            )
        array = _quantize(array, own_kind, generator)
        value = gguf.dequantize(array, gguf.GGMLQuantizationType[own_kind])
        values[name] = torch.tensor(value.T if is_transposed else value).contiguous()
        if architecture == "gemma3" and name.endswith("norm.weight"):
            array = array + 1
        if architecture in ("llama", "smollm3") and re.search(r"\.[qk]_proj\.", name):
            order = np.arange(len(array)).reshape(-1, 2, attention.head_size // 2).transpose(0, 2, 1)
            array = array[order.ravel()]
        key = _EXPERT.sub("", name).replace(".expert_bias", ".expert_bias.bias")
        new_name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if expert := _EXPERT.search(name):
            experts[new_name][int(expert[1])] = array
        stored[new_name] = array, own_kind
    for name, matrices in experts.items():
        stored[name] = np.stack([matrices[number] for number in sorted(matrices)]), stored[name][1]
    if attention.rope and attention.rope.bands and not isinstance(attention.rope.bands, YarnBands):
        plain, slowed = (
            each.frequencies(attention.head_size) for each in (Rope(attention.rope.theta), attention.rope)
        )
        stored["rope_freqs.weight"] = plain / slowed, "F32"
    return stored, values


def _describe(folder, spec):
    config = json.loads((folder / "config.json").read_text())
    attention, feed_forward = spec.layers[0].mixer, spec.layers[-1].feed_forward
    keys = {
        "context_length": config["max_position_embeddings"],
        "block_count": len(spec.layers),
        "embedding_length": spec.hidden_size,
        "feed_forward_length": config.get("n_inner") or config["intermediate_size"],
        "attention.head_count": attention.heads,
    }
    if spec.family == "gpt2":
        return keys | {"attention.layer_norm_epsilon": spec.final_norm.epsilon}
    # Gemma's windowed layers have a rope of their own.
    rope = min(
        (each.mixer for each in spec.layers if each.mixer.rope), key=lambda each: each.window or 0
    ).rope
    keys |= {
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        "attention.layer_norm_rms_epsilon": spec.final_norm.epsilon,
        "attention.sliding_window": spec.windows[-1],
        "rope.dimension_count": int(attention.head_size * rope.share),
        "rope.freq_base": rope.theta,
    }
    if isinstance(rope.bands, YarnBands):
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope.slowdown}
        keys["rope.scaling.original_context_length"] = int(rope.bands.original_context)
    elif rope.slowdown != 1 and not rope.bands:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.slowdown}
    if spec.family.startswith("gemma3"):
        keys |= {"attention.scale": attention.scale, "rope.freq_base_swa": attention.rope.theta}
        keys["attention.sliding_window_pattern"] = [bool(each.mixer.window) for each in spec.layers]
    if isinstance(mixture := feed_forward, Mixture):
        keys |= {"expert_count": mixture.count, "expert_used_count": mixture.chosen}
        keys["expert_feed_forward_length"] = mixture.mlp_size
    if spec.family == "llada2_moe":
        keys |= {"expert_group_count": mixture.groups, "expert_group_used_count": mixture.chosen_groups}
        keys |= {"expert_weights_scale": mixture.scale, "expert_weights_norm": mixture.normalised}
        keys |= {"expert_shared_count": mixture.shared, "expert_gating_func": 2}
        keys["leading_dense_block_count"] = config["first_k_dense_replace"]
    return keys


def _describe_tokenizer(folder, spec):
    """Only a byte-level tokenizer is converted."""
    tokenizer = _read(folder / "tokenizer.json") or {
        "model": {"vocab": {letter: byte for byte, letter in gguf.vocab.bytes_to_unicode().items()}},
        "added_tokens": [{"id": 256, "content": "<|end|>", "special": True}],
    }
    tokens = {number: (token, gguf.TokenType.NORMAL) for token, number in tokenizer["model"]["vocab"].items()}
    for each in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if each["special"] else gguf.TokenType.USER_DEFINED
        tokens[each["id"]] = each["content"], kind
    listed = [tokens.get(n, (f"[PAD{n}]", gguf.TokenType.UNUSED)) for n in range(spec.vocab_size)]
    merges = [
        each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"].get("merges", [])
    ]
    config, ids = _read(folder / "tokenizer_config.json"), {token: n for n, (token, _) in tokens.items()}
    template = folder / "chat_template.jinja"
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm" if "Digits" in str(tokenizer.get("pre_tokenizer")) else "gpt-2",
        "tokenizer.ggml.tokens": [token for token, _ in listed],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in listed],
        "tokenizer.ggml.merges": merges or None,
        "tokenizer.ggml.bos_token_id": ids.get(config.get("bos_token")),
        "tokenizer.ggml.eos_token_id": ids.get(config.get("eos_token", "<|end|>")),
        "tokenizer.ggml.mask_token_id": spec.blocks and spec.blocks.mask_id,
        "tokenizer.chat_template": template.read_text() if template.exists() else config.get("chat_template"),
    }


def _read(path):
    return json.loads(path.read_text()) if path.exists() else {}
