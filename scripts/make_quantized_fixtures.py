"""Writes tests/checkpoint/quantization/fixtures: a tiny random model, quantized by each format's own tool.

    python scripts/make_quantized_fixtures.py [NAME ...]

Each folder also gets expected.json, with a hash of each matrix as that tool decodes the saved files. Nothing
of Shoal's is imported. The tools are no dependencies of Shoal, so give them an environment of their own:

    pip install torch==2.13.0 llmcompressor==0.15.0 compressed-tensors==0.20.1 auto-round==0.16.1 \\
        transformers==5.21.0 scipy pulp omegaconf
    pip install --no-deps nvidia-modelopt==0.49.0 autoawq==0.2.9

The fixture compressed-reordered is made only when it is named. It needs compressed-tensors==0.13.0, because
0.20 no longer has actorder "group".
"""

import hashlib
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

FIXTURES = Path(__file__).parent.parent / "tests" / "checkpoint" / "quantization" / "fixtures"
KEPT_FILES = ("config.json", "model.safetensors", "hf_quant_config.json")
SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 64}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
Matrices = Iterator[tuple[str, torch.Tensor]]  # each module's weights, decoded to float32


def random_model(family: str = "llama", dtype: torch.dtype = torch.bfloat16) -> Any:
    torch.manual_seed(0)
    sizes = {"llama": SIZES, "qwen3_moe": SIZES | EXPERTS}.get(family)
    sizes = sizes or {"vocab_size": 32, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = AutoConfig.for_model(family, **sizes, bos_token_id=0, eos_token_id=1, initializer_range=0.1)
    config.architectures = [type(AutoModelForCausalLM.from_config(config)).__name__]
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def tokenizer() -> Any:
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, "0"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def saved_modules(folder: Path, *suffixes: str) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """The tensors of each module that has one of the suffixes. 16-bit scales are widened, so that no product
    is rounded."""
    modules: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, _, suffix = name.rpartition(".")
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        modules.setdefault(module, {})[suffix] = tensor.float() if is_half else tensor
    return ((name, tensors) for name, tensors in modules.items() if tensors.keys() & set(suffixes))


def quantization_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def compressed(folder: Path, groups: dict[str, dict[str, Any]], family: str = "llama") -> Matrices:
    """`groups` has a scheme for each pattern of modules. Modules that match none stay unquantized."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4 import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme, dequantize
    from compressed_tensors.utils.match import match_name
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    schemes = {pattern: {"targets": [f"re:.*({pattern})$"], **each} for pattern, each in groups.items()}
    random_model(family).save_pretrained(folder / "original")  # The tool reads the config from its file.
    model = AutoModelForCausalLM.from_pretrained(folder / "original")
    oneshot(model=model, processor=tokenizer(), recipe=QuantizationModifier(config_groups=schemes))
    model.save_pretrained(folder, save_compressed=True)
    saved = [QuantizationScheme(**each) for each in quantization_config(folder)["config_groups"].values()]
    for name, tensors in saved_modules(folder, "weight_scale"):
        scheme = next(each for each in saved if match_name(name, each.targets[0]))
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        if "fp4" in scheme.format:  # For these, decompress rounds to bfloat16. Its steps do not.
            packed, global_scale = tensors["weight_packed"], tensors.get("weight_global_scale")
            levels = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
            scale = compressor._decompress_scale(tensors["weight_scale"], torch.float32)
            yield name, dequantize(levels, scale, args=scheme.weights, global_scale=global_scale)
        else:
            yield name, compressor.decompress(tensors, scheme)["weight"].float()


def compressed_reordered(folder: Path) -> Matrices:
    """The library's own packing of weights that are rounded to nearest, in groups of shuffled inputs."""
    from compressed_tensors import ModelCompressor, PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = random_model()
    group = {"targets": ["Linear"], **weights(4, group_size=16, symmetric=False, actorder="group")}
    config = QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    arguments = config.config_groups["group_0"].weights
    for module in (each for each in model.modules() if hasattr(each, "weight_g_idx")):
        order = torch.randperm(module.in_features)
        groups = module.weight[:, order].unflatten(1, (-1, 16))
        scale, zero_point = calculate_qparams(groups.amin(2), groups.amax(2), arguments)
        module.weight_scale.data, module.weight_zero_point.data = scale, zero_point
        module.weight_g_idx.data = (order.argsort() // 16).int()
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for name, tensors in saved_modules(folder, "weight_scale"):
        yield name, PackedQuantizationCompressor().decompress_weight(tensors, arguments)


def auto_round(folder: Path, export: str, family: str = "llama", **options: Any) -> Matrices:
    from auto_round import AutoRound
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    model = random_model(family, torch.float16)
    quantizer = AutoRound(model, tokenizer(), iters=0, disable_opt_rtn=True, device_map="cpu", **options)
    quantizer.quantize_and_save(str(folder / "export"), format=export)
    for path in next(folder.rglob("model.safetensors")).parent.iterdir():
        shutil.move(path, folder)
    config = quantization_config(folder)
    packing = config.get("packing_format", config["quant_method"])
    for name, tensors in saved_modules(folder, "qweight"):
        scheme = options | next((v for k, v in options.get("layer_config", {}).items() if k in name), {})
        bits, group_size = scheme["bits"], scheme["group_size"]
        if "awq" in packing:  # AutoAWQ, where the format comes from, decodes these.
            decode = autoawq_packing()["dequantize_gemm"]
            yield name, decode(tensors["qweight"], tensors["qzeros"], tensors["scales"], bits, group_size).T
            continue
        inputs, outputs = len(tensors["qweight"]) * 32 // bits, tensors["qweight"].shape[1]
        kind = qlinear_torch if packing == "auto_round" else qlinear_torch_zp
        layer = kind.QuantLinear(bits, group_size, inputs, outputs, bias=False)
        layer.qweight, layer.qzeros, layer.scales = tensors["qweight"], tensors["qzeros"], tensors["scales"]
        transposed = layer(torch.eye(inputs))
        yield name, transposed if family == "gpt2" else transposed.T


def autoawq_packing() -> dict[str, Any]:
    """One file of AutoAWQ, run by itself, because the package does not import with transformers 5."""
    from importlib.metadata import distribution
    from runpy import run_path

    return run_path(str(distribution("autoawq").locate_file("awq/utils/packing_utils.py")))


def transformers_fp8(folder: Path) -> Matrices:
    """transformers quantizes only on a GPU as it loads, so its conversions are called directly."""
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model = random_model()
    model.config.quantization_config = config = FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer, tensors = SimpleNamespace(quantization_config=config), model.state_dict()
    tensors |= Fp8Quantize(quantizer).convert({name: tensors[name] for name in tensors if "_proj" in name})
    model.save_pretrained(folder, state_dict=tensors)
    decode = Fp8Dequantize(quantizer)._dequantize_one
    for name, saved in saved_modules(folder, "weight_scale_inv"):
        yield name, decode(saved["weight"], saved["weight_scale_inv"], torch.float32)


def modelopt(folder: Path, recipe: str) -> Matrices:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = random_model()
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(torch.randint(32, (2, 16))))
    export_hf_checkpoint(model, export_dir=folder)
    for name, tensors in saved_modules(folder, "weight_scale"):
        codes, scale = tensors["weight"], tensors["weight_scale"]
        if "weight_scale_2" in tensors:
            matrix = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.float32, codes)
            second = tensors["weight_scale_2"]
            yield name, matrix.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
        else:
            yield name, from_quantized_weight(codes, scale, "fp8", torch.float32)


def weights(bits: int, **arguments: Any) -> dict[str, Any]:
    return {"weights": {"num_bits": bits, **arguments}}


def with_activations(bits: int, kind: str, **arguments: Any) -> dict[str, Any]:
    activations = {"num_bits": 8, "type": kind, "strategy": "token", "dynamic": True}
    return weights(bits, type=kind, **arguments) | {"input_activations": activations}


MX = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
NV = {"type": "float", "group_size": 16, "strategy": "tensor_group", "scale_dtype": torch.float8_e4m3fn}
MIXED_BITS = {
    "q_proj": {"bits": 2},
    "k_proj": {"bits": 3},
    "v_proj": {"bits": 8},
    "o_proj": {"group_size": -1},
}
RECIPES: dict[str, Callable[[Path], Matrices]] = {
    "compressed-packed": partial(
        compressed,
        groups={
            "q_proj|lm_head|embed_tokens": weights(4, group_size=32),
            "k_proj": weights(8, strategy="channel"),
            "v_proj": weights(8, group_size=16, symmetric=False),
            "o_proj": weights(4, strategy="channel", symmetric=False),
            "gate_proj": weights(3, group_size=32, symmetric=False),
            "up_proj": weights(2, group_size=16),
            "down_proj": weights(4, group_size=16, symmetric=False),
        },
    ),
    "compressed-bytes": partial(
        compressed,
        groups={
            "q_proj": with_activations(8, "int", strategy="channel"),
            "k_proj": with_activations(8, "int", strategy="tensor", symmetric=False),
            "v_proj": with_activations(4, "int", group_size=16),
            "o_proj": with_activations(8, "float", strategy="tensor"),
            "gate_proj": with_activations(8, "float", strategy="channel"),
            "up_proj": weights(8, **MX),
            "down_proj": with_activations(8, "float", strategy="block", block_structure=[48, 64]),
        },
    ),
    "compressed-nvfp4": partial(compressed, groups={"_proj": weights(4, **NV)}),
    "compressed-mxfp4": partial(compressed, groups={"_proj": weights(4, **MX)}),
    "compressed-experts": partial(
        compressed, groups={"_proj": weights(4, group_size=32)}, family="qwen3_moe"
    ),
    "compressed-reordered": compressed_reordered,
    "fp8-blocks": transformers_fp8,
    "gptq": partial(
        auto_round, export="auto_gptq", bits=4, group_size=32, sym=False, layer_config=MIXED_BITS
    ),
    "awq": partial(auto_round, export="auto_awq", bits=4, group_size=32, sym=False),
    "auto-round-gptq": partial(auto_round, export="auto_round", family="gpt2", bits=4, group_size=32),
    "auto-round-awq": partial(auto_round, export="auto_round:auto_awq", bits=4, group_size=32),
    "auto-round-own": partial(
        auto_round, export="auto_round", bits=4, group_size=32, sym=False, layer_config=MIXED_BITS
    ),
    "modelopt-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
}
TOOLS = ("llmcompressor", "compressed-tensors", "auto-round", "autoawq", "nvidia-modelopt", "transformers")


def digest(matrix: torch.Tensor) -> dict[str, Any]:
    """The hash is of float32 values with no negative zeros. The sums serve where rounding may differ."""
    assert matrix.dtype == torch.float32
    values = (matrix.detach() + 0.0).contiguous()
    weighted = values.double().flatten() * torch.arange(values.numel()).double().sin()
    return {"sha256": hashlib.sha256(values.numpy()).hexdigest()[:16], "weighted_sum": weighted.sum().item()}


def main() -> None:
    for name in sys.argv[1:] or [each for each in RECIPES if each != "compressed-reordered"]:
        with tempfile.TemporaryDirectory() as scratch:
            matrices = {module: digest(matrix) for module, matrix in RECIPES[name](Path(scratch))}
            shutil.rmtree(folder := FIXTURES / name, ignore_errors=True)
            folder.mkdir(parents=True)
            for path in (Path(scratch) / each for each in KEPT_FILES):
                if path.exists():
                    shutil.copyfile(path, folder / path.name)
        expected = {"tools": {tool: version(tool) for tool in TOOLS}, "matrices": matrices}
        (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
