"""Starts the real back end on tensors without memory, and compiles each kernel that it would launch.

    python -m tests.worker.kernels.triton.compiling CAPABILITY MODEL ...

It prints a line of JSON for each. This takes a process of its own, where the interpreter is off.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 131072, "dtype": "bfloat16"}


def _sizes(family, vocabulary, hidden, mlp, heads, kv_heads, head_size, **more):
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, (vocabulary, hidden, mlp, heads, kv_heads), strict=True))
    return {"model_type": family, "head_dim": head_size, **sizes, **_SMALL, **more}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_LLADA = {"num_experts": 256, "moe_intermediate_size": 512, "n_group": 8, "topk_group": 4}
_LLADA |= {"partial_rotary_factor": 0.5, "score_function": "sigmoid", "num_shared_experts": 1}
_QWEN3_5 = {"num_hidden_layers": 2, "full_attention_interval": 2, "partial_rotary_factor": 0.25}
_QWEN3_5 |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN3_NEXT = _QWEN3_5 | {"linear_num_value_heads": 32, "shared_expert_intermediate_size": 512}
_QWEN3_NEXT |= {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512}
_TWO_WINDOWS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = _TWO_WINDOWS | {"sliding_window": 1024, "global_head_dim": 512, "final_logit_softcapping": 30.0}
_GEMMA4_26B = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "enable_moe_block": True}
_GEMMA4_26B |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GEMMA4_26B |= {"hidden_size_per_layer_input": 0}
_GEMMA4_E2B = _GEMMA4 | {"num_hidden_layers": 4, "layer_types": _GEMMA4["layer_types"] * 2}
_GEMMA4_E2B |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 256}
_GPT_OSS = _TWO_WINDOWS | {"sliding_window": 128, "num_local_experts": 32, "num_experts_per_tok": 4}
_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_LATENT |= {
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
}
_LFM2 = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
MODELS = {
    "llama-8b": _sizes("llama", 128256, 4096, 14336, 32, 8, 128),
    "llada2-mini": _sizes("llada2_moe", 157184, 2048, 5120, 16, 4, 128, **_EXPERTS | _LLADA, mask_token_id=7),
    "qwen3-30b": _sizes("qwen3_moe", 151936, 2048, 6144, 32, 4, 128, **_EXPERTS),
    "qwen2-7b-float16": _sizes("qwen2", 152064, 3584, 18944, 28, 4, 128, dtype="float16"),
    "gemma3-4b": _sizes("gemma3_text", 262208, 2560, 10240, 8, 4, 256, sliding_window=1024),
    "gpt2": _sizes("gpt2", 50257, 768, 3072, 12, 12, 64),
    "smollm2-360m": _sizes("llama", 49152, 960, 2560, 15, 5, 64),
    "odd-float32": _sizes("qwen3_moe", 333, 69, 101, 3, 1, 22, **_EXPERTS, dtype="float32"),
    "quantized": _sizes("qwen3_moe", 8192, 2048, 6144, 32, 4, 128, **_EXPERTS | {"num_experts": 9}),
    "qwen3.5-27b": _sizes(
        "qwen3_5_text", 248320, 5120, 17408, 24, 4, 256, **_QWEN3_5, linear_num_value_heads=48
    ),
    "qwen3-next": _sizes("qwen3_next", 151936, 2048, 5120, 16, 2, 256, **_QWEN3_NEXT),
    "gemma4-26b": _sizes("gemma4_text", 262144, 2816, 2112, 16, 8, 256, **_GEMMA4_26B),
    "gemma4-e2b": _sizes("gemma4_text", 262144, 1536, 6144, 8, 1, 256, **_GEMMA4_E2B),
    "gpt-oss-20b": _sizes("gpt_oss", 201088, 2880, 2880, 64, 8, 64, **_GPT_OSS),
    "gpt-oss, quantized": _sizes(
        "gpt_oss", 8192, 2880, 2880, 64, 8, 64, **_GPT_OSS | {"num_local_experts": 4}
    ),
    # Only its first layer, which has no experts. Those are routed as LLaDA2's are.
    "deepseek-v3": _sizes("deepseek_v3", 129280, 7168, 18432, 128, 128, 64, **_LATENT),
    "deepseek-v3, one of 8 ranks": _sizes("deepseek_v3", 129280, 7168, 2304, 16, 16, 64, **_LATENT),
    "lfm2-1.2b": _sizes("lfm2", 65536, 2048, 8192, 32, 8, 64, **_LFM2),
}
# A name may end in a type for the KV cache that is not the model's own.
MODELS |= {f"llama-8b/{each}": MODELS["llama-8b"] for each in ("int8", "float16", "float32")}
MODELS |= {f"{name}/int8": MODELS[name] for name in ("gemma3-4b", "gpt2", "qwen2-7b-float16")}
MODELS |= {
    f"{name}/{each}": MODELS[name]
    for name in ("gemma4-e2b", "deepseek-v3")
    for each in ("int8", "float16", "float32")
}


def compile_for(capability, names):
    os.environ["TRITON_INTERPRET"] = "0"
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from shoal.checkpoint.model_config import read_spec
    from shoal.models.declarations import list_parameters
    from shoal.worker.engine.step import Draw, Sampling, Scoring
    from shoal.worker.kernels.cache_types import CacheType
    from shoal.worker.kernels.triton.backend import TritonBackend
    from shoal.worker.kernels.triton.options import KernelOptions
    from shoal.worker.runner.decoder import Decoder
    from tests.quantized import RandomQuantizedWeights
    from tests.worker.models.driving import Feed, make_step

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(card)
    launch, seen, now = triton.JITFunction.run, set(), {}

    def compile_only(function, *arguments, grid, warmup, **options):
        assert 0 < grid[0] < 2**31, grid
        assert all(0 < each < 2**16 for each in grid[1:]), grid
        kernel = launch(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps(now | _resources(kernel, triton.knobs.nvidia.cuobjdump.path)), flush=True)

    triton.JITFunction.run = compile_only
    # Any wait for a value, which a capture forbids, raises on a tensor that has none.
    device = SimpleNamespace(
        place=torch.device("meta"),
        name="none",
        has_bfloat16=True,
        programs=8 * 132,
        generation=capability // 10,
        upload=lambda words, target: target[: len(words)].copy_(torch.from_numpy(words)),
        lasting_words=lambda *shape: torch.zeros(shape, dtype=torch.int32, device="meta"),
        download=lambda words: None,
        warm=lambda work: work(),
        record=lambda works: [work() or (lambda: None) for work in works],
    )
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(MODELS[name]))
            config = read_spec(Path(folder))
        cache_type = CacheType.named(name.split("/")[1]) if "/" in name else None
        backend, shapes = (
            TritonBackend(config, device, 4096, KernelOptions(), cache_type),
            list_parameters(config),
        )
        weights = SimpleNamespace(read=lambda name, shapes=shapes: np.zeros(shapes[name].shape, np.uint16))
        if name == "quantized":  # Its experts' 27 matrices have every form between them.
            weights = RandomQuantizedWeights(config)
        if name == "gpt-oss, quantized":
            weights = RandomQuantizedWeights(config, ["MXFP4"])
        now.update(model=name, serving=False)
        decoder = Decoder(config, weights, backend.store())
        executor = backend.executor(decoder, [30_000] * len(config.windows), 1_000)
        now.update(serving=True)
        fancy = Draw(Sampling(0.7, top_p=0.9), scoring=Scoring(7), banned=(1, 2, 3), wants_confidence=True)
        for runs in ([1], [1] * 33, [7, 8, 1], [65], [129, 1, 1], [1024, 3], [1] * 1040):
            feeds = [Feed([-1 if len(runs) > 1 else 0] * rows, 0, range(64)) for rows in runs]
            step = make_step(*feeds, groups=len(config.windows))
            if config.recurrent:
                step = replace(step, state_sources=step.starts[:-1], state_targets=step.positions)
            executor.forward(step)
            executor.sample([fancy if len(runs) % 2 else Draw(Sampling())] * len(step.logit_rows))


def _resources(kernel, cuobjdump):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([cuobjdump, "--dump-resource-usage", binary.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "tensor_cores": "mma" in ptx,
        "prefetches": bool(re.search(r"cp\.async\.cg\.shared\.global.*, 0x10,", ptx)),
        "overlaps": bool(re.search(r"cp\.async\.wait_group\s+[1-9]", ptx)),  # loads go on while it computes
        "narrow_loads": len(re.findall(r"ld\.global\.b16", ptx)),
    }


if __name__ == "__main__":
    compile_for(int(sys.argv[1]), sys.argv[2:] or MODELS)
