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
from shoal.models.spec import DeltaNet
from tests.gguf_keys import architecture_of, describe_model, rope_tensors

# The `gguf` package cannot quantize to these. Each has the places of the float16 factors in its block.
_FACTORS_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
_FACTORS_AT |= {"IQ4_NL": (0,), "IQ4_XS": (0,)}
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")
_UNROUNDED = re.compile(r"ffn_gate_inp|position_embd|conv1d|shortconv\.conv")
# What the converter does to a name before it looks the name up, or instead.
_RESPELLINGS = {
    r"\.expert_bias$": ".expert_bias.bias",
    r"correction_bias$": "correction.bias",
    r"dt_bias$": "dt_proj.bias",
    r"(sinks|layer_scalar)$": r"\1.weight",
    r"^model\.(layers\.\d+)\.(block_sparse_moe|feed_forward)\.experts": r"\1.feed_forward.experts",
    r"^lm_head": "output",
    r"^model\.layers\.(\d+)\.experts\.(gate|up|down)_proj": r"blk.\1.ffn_\2_exps",
    r"^model\.layers\.(\d+)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
    r"^model\.layers\.(\d+)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
}


def write_gguf(
    folder, path, kind="F32", *, decoded=None, metadata=None, tensors=None, tensors_per_part=0, layout=None
):
    """Returns the path, or that of the first part. Without a tokenizer in the folder, it has one of bytes.

    A matrix whose rows are no multiple of the type's block (32 weights, or 256) is written as F16. For the
    K-quants and IQ4, a matrix is replaced by random blocks of the same magnitude. `decoded` is a folder to
    make, with the weights that the file really holds. `metadata` and `tensors` replace the file's entries,
    and None removes one. The `layout` "early" is that of the first DeepSeek and Qwen3-Next files, and "fused"
    joins all the tensors that the converter can.
    """
    spec = read_spec(folder)
    architecture = architecture_of(spec)
    stored, values = _convert(folder, spec, architecture, kind, layout)
    if decoded:
        shutil.copytree(folder, decoded, ignore=shutil.ignore_patterns("model*.safetensors*"))
        save_file(values, decoded / "model.safetensors", {"format": "pt"})
    keys = describe_model(spec, _read(folder / "config.json"), early=layout == "early")
    config = {f"{architecture}.{key}": value for key, value in keys.items()}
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
    rows = random_blocks(kind, matrix.size // matrix.shape[-1], matrix.shape[-1], generator)
    gain = matrix.std() / gguf.dequantize(rows, number).std()
    blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[number][1])
    for at in _FACTORS_AT[kind]:
        blocks[:, at : at + 2].view(np.float16)[:] *= gain
    return rows.reshape(*matrix.shape[:-1], -1)


def _convert(folder, spec, architecture, kind, layout):
    """The file's tensors, and what each of the folder's tensors decodes to."""
    [number] = [number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names, generator = gguf.get_tensor_name_map(number, len(spec.layers)), np.random.default_rng(0)
    originals = {
        name: each.float().numpy()
        for file in folder.glob("*.safetensors")
        for name, each in load_file(file).items()
    }
    stored, values, experts = rope_tensors(spec), {}, defaultdict(dict)
    for name, original in sorted(originals.items()):
        decoded, places = original.flatten(), np.arange(original.size).reshape(original.shape)
        for new_name, own_places in _arrange(_rename(name, names), places, spec, architecture, layout):
            array, own_kind = decoded[own_places], "F32"
            if array.ndim > 1 and not _UNROUNDED.search(new_name):
                block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
                own_kind = "F16" if array.shape[-1] % block else kind
            array = _quantize(array, own_kind, generator)
            decoded[own_places] = gguf.dequantize(array, gguf.GGMLQuantizationType[own_kind])
            if spec.final_norm.scale_offset and re.search(r"(?<!ssm)_norm\.|ffw_norm", new_name):
                array = array + 1
            if expert := _EXPERT.search(name):
                experts[new_name][int(expert[1])] = array
            stored[new_name] = -np.exp(array) if new_name.endswith("ssm_a") else array, own_kind
        values[name] = torch.tensor(decoded.reshape(original.shape))
    for name, matrices in experts.items():
        stored[name] = np.stack([matrices[number] for number in sorted(matrices)]), stored[name][1]
    if architecture == "gemma4" or layout == "fused":
        _fuse(stored, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
    if layout == "fused":
        _fuse(stored, "attn_qkv_gate", "attn_qkv", "attn_gate")
        _fuse(stored, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        _fuse(stored, "attn_qkv", "attn_q", "attn_k", "attn_v")
    return stored, values


def _rename(name, names):
    name = _EXPERT.sub("", name)
    for pattern, replacement in _RESPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return names.get_name(name, try_suffixes=(".weight", ".bias")) or name


def _arrange(name, places, spec, architecture, layout):
    """The file's tensors that are made of one of the folder's. `places` stands in for its values."""
    if not name.startswith("blk."):
        return [(name, places)]
    _, layer, stem = name.split(".")[:3]
    mixer = spec.layers[int(layer)].mixer
    if places.ndim == 3:  # a convolution
        places = places[:, 0]
    if architecture == "gpt2":
        places = places.T
    if architecture in ("llama", "smollm3", "mistral3") and stem in ("attn_q", "attn_k"):
        places = places[np.arange(len(places)).reshape(-1, 2, mixer.head_size // 2).swapaxes(1, 2).ravel()]
    if stem == "attn_kv_b" and layout != "early":
        keys, values = np.split(
            places.reshape(mixer.heads, -1, mixer.latent.rank), [mixer.latent.key_size], 1
        )
        return [(name.replace("kv_b", "k_b"), keys.swapaxes(1, 2)), (name.replace("kv_b", "v_b"), values)]
    if stem == "ssm_in" and layout != "early":
        ends = np.cumsum([mixer.key_size, mixer.key_size, mixer.group_size * mixer.value_size])
        by_key_head = np.split(places.reshape(mixer.key_heads, -1, spec.hidden_size), ends, 1)
        *qkv, gates = (each.reshape(-1, spec.hidden_size) for each in by_key_head)
        return [(name.replace(stem, "attn_qkv"), np.vstack(qkv)), (name.replace(stem, "attn_gate"), gates)]
    if architecture.startswith("qwen35") and isinstance(mixer, DeltaNet):
        places = _tile_value_heads(stem, places, mixer)
    return [(name, places)]


def _tile_value_heads(stem, places, mixer):
    def tiled(rows):
        heads = np.split(rows, mixer.value_heads)
        return np.concatenate(
            [head for at in range(mixer.group_size) for head in heads[at :: mixer.group_size]]
        )

    if stem in ("attn_qkv", "ssm_conv1d"):
        queries_and_keys, values = np.split(places, [2 * mixer.key_heads * mixer.key_size])
        return np.concatenate([queries_and_keys, tiled(values)])
    if stem in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return tiled(places)
    return tiled(places.T).T if stem == "ssm_out" else places


def _fuse(stored, whole, first, *others):
    for name in [name for name in stored if f".{first}." in name]:
        parts = [name.replace(first, each) for each in (first, *others)]
        if all(part in stored for part in parts):
            arrays, kinds = zip(*map(stored.pop, parts), strict=True)
            stored[name.replace(first, whole)] = np.concatenate(arrays, int("exps" in whole)), kinds[0]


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
