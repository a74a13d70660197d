"""For each `quant_method`, the schemes that its config describes. What is not implemented is refused by name.

A config also says which modules have which scheme, by names, wildcards and regular expressions that are
matched against one library's own modules. None of that is read here: a matrix's tensors show its scheme.
"""

from collections.abc import Callable, Iterator

from shoal.checkpoint.quantization.floats import Fp8, Mxfp4, Nvfp4
from shoal.checkpoint.quantization.integers import Awq, CompressedIntegers, Gptq
from shoal.checkpoint.quantization.scheme import BY_CHANNEL, BY_TENSOR, Grouping, Scheme
from shoal.models.config import ModelConfig

_INTEGER_BITS = (2, 3, 4, 8)
# Transforms that the model must apply as it runs, and corrections that it must add.
_ADDITIONS = (
    "adapter",
    "hadamard_config",
    "moe_sparsity_config",
    "pre_quant_scale",
    "rotation",
    "rotation_config",
    "spinquant_config",
    "transform_config",
)
_COMPRESSED_FORMATS = {  # the types of code that each can hold
    "int-quantized": ("int",),
    "pack-quantized": ("int",),
    "float-quantized": ("float",),
    "mxfp8-quantized": ("float",),
    "naive-quantized": ("int", "float"),
    "nvfp4-pack-quantized": ("float",),
    "mxfp4-pack-quantized": ("float",),
}
_AUTO_ROUND_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def read_schemes(config: ModelConfig) -> Iterator[Scheme]:
    """The schemes that the fields of a `quantization_config` describe."""
    read = config.choice("quant_method", _METHODS)
    config.refuse(*_ADDITIONS)
    return read(config)


def _fp8(config: ModelConfig) -> Iterator[Scheme]:
    _one_of(config, "fmt", "e4m3", "float8_e4m3fn")
    _one_of(config, "expert_dtype", "fp8")
    if config.has("weight_block_size"):
        yield Fp8(grouping=_rectangle(config, "weight_block_size"))
    else:  # The last is transformers' default.
        yield from (Fp8(grouping=each) for each in (BY_TENSOR, BY_CHANNEL, Grouping(128, 128)))


def _fbgemm_fp8(config: ModelConfig) -> Iterator[Scheme]:
    yield Fp8(grouping=BY_CHANNEL)


def _mxfp4(config: ModelConfig) -> Iterator[Scheme]:
    """gpt-oss's method. Once the experts are unstacked, their tensors are as in compressed-tensors' MXFP4."""
    yield Mxfp4()


def _compressed_tensors(config: ModelConfig) -> Iterator[Scheme]:
    if (sparse_format := config.nested("sparsity_config").get("format", "dense")) != "dense":
        raise ValueError(f"the sparsity_config's format {sparse_format!r} is not supported; only dense is")
    for group in _entries(config, "config_groups"):
        if group.has("weights"):  # A group may quantize activations alone.
            source = group if group.has("format") else config
            types = source.choice("format", _COMPRESSED_FORMATS)
            yield _compressed_scheme(source.get("format"), types, ModelConfig(group.nested("weights")))


def _compressed_scheme(format_name: str, types: tuple[str, ...], weights: ModelConfig) -> Scheme:
    if weights.flag("dynamic"):
        raise ValueError("dynamic quantization of weights is not supported")
    weights = weights.with_defaults(type="int", num_bits=8, symmetric=True)
    grouping = _compressed_grouping(weights)
    if _one_of(weights, "type", *types) == "int":
        return CompressedIntegers(
            bits=_bits(weights, "num_bits", *_INTEGER_BITS),
            grouping=grouping,
            packed=format_name == "pack-quantized",
            symmetric=weights.flag("symmetric"),
            reordered=weights.get("actorder") in (True, "group", "dynamic"),
        )
    if not weights.flag("symmetric"):
        raise ValueError("floats with zero points (symmetric false) are not supported")
    scheme: Scheme = Fp8(grouping=grouping)
    if format_name == "nvfp4-pack-quantized":
        scheme = Nvfp4(codes="weight_packed", global_scale="weight_global_scale", global_scale_divides=True)
    elif format_name == "mxfp4-pack-quantized":
        scheme = Mxfp4()
    _bits(weights, "num_bits", scheme.bits)
    if grouping != scheme.grouping:
        raise ValueError(f"{format_name} needs a group_size of {scheme.grouping.inputs}")
    return scheme


def _compressed_grouping(weights: ModelConfig) -> Grouping:
    implied = "group" if weights.has("group_size") else "tensor"
    strategy = _one_of(weights, "strategy", implied, "tensor", "channel", "group", "tensor_group", "block")
    if strategy == "block":
        return _rectangle(weights, "block_structure")
    return {"tensor": BY_TENSOR, "channel": BY_CHANNEL}.get(strategy) or _groups(weights)


def _gptq(config: ModelConfig) -> Iterator[Scheme]:
    config.refuse("is_marlin_format")
    _one_of(config, "pack_dtype", "int32")
    key = "checkpoint_format" if config.has("checkpoint_format") else "format"
    return _qweight_schemes(config, _one_of(config, key, "gptq", "gptq_v2"), "dynamic")


def _awq(config: ModelConfig) -> Iterator[Scheme]:
    for key in ("version", "format", "checkpoint_format"):  # Tools name the layout by different keys.
        _one_of(config, key, "gemm")
    if config.get("backend") == "llm-awq":
        raise ValueError("the backend 'llm-awq' is not supported: it packs its codes in another layout")
    return _qweight_schemes(config.with_defaults(bits=config.get("w_bit", 4)), "awq", "dynamic")


def _auto_round(config: ModelConfig) -> Iterator[Scheme]:
    # Early versions name the packing as a backend, and later ones may have the backend "auto".
    is_early = not config.has("packing_format") and config.get("backend", "auto") != "auto"
    layout = config.choice(
        "backend" if is_early else "packing_format", _AUTO_ROUND_PACKINGS, "auto_round:gptq"
    )
    return _qweight_schemes(config, layout, "extra_config")


def _qweight_schemes(config: ModelConfig, layout: str, overrides_key: str) -> Iterator[Scheme]:
    """GPTQ's and AWQ's configs have one scheme, and may override its fields for some modules."""
    shared = {
        "bits": config.get("bits"),
        "group_size": config.get("group_size", config.get("q_group_size", 128)),
        "desc_act": config.get("desc_act"),
        "data_type": config.get("data_type"),
    }
    overrides = [each for each in _entries(config, overrides_key) if each.get("bits") not in (16, 32)]
    for fields in (each.with_defaults(**shared) for each in (config, *overrides)):
        fields.refuse(*_ADDITIONS)
        _one_of(fields, "data_type", "int", "int_sym", "int_asym")
        if layout == "awq":
            yield Awq(bits=_bits(fields, "bits", 4), grouping=_groups(fields))
        else:
            yield Gptq(
                bits=_bits(fields, "bits", *_INTEGER_BITS),
                grouping=_groups(fields),
                zeros_less_one=layout == "gptq",
                reordered=fields.flag("desc_act"),
            )


def _modelopt(config: ModelConfig) -> Iterator[Scheme]:
    config = config.with_values(**config.nested("quantization"))  # as hf_quant_config.json nests them
    nvfp4 = Nvfp4(codes="weight", global_scale="weight_scale_2", global_scale_divides=False)
    is_mixed = config.get("quant_algo") == "MIXED_PRECISION"
    for fields in _entries(config, "quantized_layers") if is_mixed else [config]:
        if not fields.has("quant_algo"):  # Only the KV cache is quantized.
            continue
        algorithms: dict[str, Scheme] = {
            "FP8": Fp8(grouping=BY_TENSOR),
            "FP8_PER_CHANNEL_PER_TOKEN": Fp8(grouping=BY_CHANNEL),
            "NVFP4": nvfp4,
            "W4A16_NVFP4": nvfp4,
        }
        scheme = fields.choice("quant_algo", algorithms)
        fields.refuse(*_ADDITIONS)
        if scheme == nvfp4:
            fields.choice("group_size", {16: 16}, 16)
        yield scheme


_METHODS: dict[str, Callable[[ModelConfig], Iterator[Scheme]]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm_fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def _entries(config: ModelConfig, key: str) -> list[ModelConfig]:
    """The values of an object whose values are all objects."""
    entries = config.nested(key)
    return [ModelConfig(ModelConfig(entries).nested(name)) for name in entries]


def _one_of(config: ModelConfig, key: str, *known: str) -> str:
    """The field's value in lower case, which must be among `known`. The first of those is the default."""
    value = str(config.get(key, known[0])).lower()
    return ModelConfig({key: value}).choice(key, {each: each for each in known})


def _bits(config: ModelConfig, key: str, *known: int) -> int:
    if (bits := config.count(key)) not in known:
        raise ValueError(f"{key} {bits} is not supported; these are: {', '.join(map(str, known))}")
    return bits


def _groups(config: ModelConfig) -> Grouping:
    return BY_CHANNEL if config.get("group_size") == -1 else Grouping(1, config.count("group_size"))


def _rectangle(config: ModelConfig, key: str) -> Grouping:
    if not isinstance(sides := config.get(key), list) or len(sides) != 2:
        raise ValueError(f"{key} must be a list of two numbers, not {sides!r}")
    return Grouping(*(ModelConfig({key: side}).count(key) for side in sides))
