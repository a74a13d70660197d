"""Starts the real back end on a simulated card, and serves a few steps. Its tensors have no memory.

    python -m tests.worker.kernels.triton.compiling "90/llama-8b" "80/small llama/int4/fp8 cache"

Triton's real compiler, driver and launcher run, over a stub of libcuda. It prints a line of JSON for each
kernel that a case launches. This takes a process of its own, where the interpreter is off.

A case is a compute capability, a name in MODELS, and then any of: a name in WEIGHTS, a type and the word
"cache", "adapters", "deterministic", "no graphs", "no tuning", "every tile" and "sampled". Only with "every
tile" do products try more than their plain tiles. A sampled case takes a fraction of the time. It records few
graphs, serves nothing, and compiles no kernel again for other sizes alone.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from shoal.checkpoint.model_config import read_spec
from shoal.worker.engine.step import NO_ADAPTER
from tests.quantized import FORMS, RandomQuantizedWeights
from tests.worker.kernels.triton.checkers.stub_libcuda import CARDS, StubLibcuda
from tests.worker.kernels.triton.real_models import MODELS

WEIGHTS = {
    "int4": ["INT4 by group"],
    "int8": ["Q8_0"],
    "fp8": ["FP8 by channel"],
    "fp8 blocks": ["FP8 by block"],
    "mxfp4": ["MXFP4"],
    "every form": [*FORMS, None],
}
_SWITCHES = {"adapters", "deterministic", "no graphs", "no tuning", "every tile", "sampled"}
_RUNS = ([1], [1] * 33, [7, 8, 1], [65], [129, 1, 1], [1024, 3], [1] * 1040, [2000, 1])


def report_kernels(cases, libcuda):
    import triton

    from shoal.worker.kernels.triton.devices import Cuda
    from shoal.worker.kernels.triton.products import tuning
    from tests.worker.kernels.triton.checkers.simulated_card import SimulatedCard

    launch, seen, now = triton.JITFunction.run, set(), {}

    def is_new(*key):
        return not (key in seen or seen.add(key))

    def launch_and_report(function, *arguments, grid, **options):
        types = [getattr(each, "dtype", each is None) for each in arguments]
        if "sampled" in words and not is_new(capability, function, *types, *options.items()):
            return None
        launches = libcuda.launches
        kernel = launch(function, *arguments, grid=grid, **options)
        assert libcuda.launches == launches + 1, f"{kernel.name} did not reach the driver, with {grid=}"
        if is_new(case, kernel.hash):
            print(json.dumps({"case": case} | now | _resources(kernel)), flush=True)
        return kernel

    triton.JITFunction.run = launch_and_report
    tuning.get_cache_manager = lambda key: SimpleNamespace(get_file=lambda _: None, put=lambda *_, **__: None)
    card = SimulatedCard("meta", on_pin=libcuda.pin)
    card.install(pytest.MonkeyPatch())
    for case in cases:
        capability, model, *words = case.split("/")
        card.become(int(capability))
        libcuda.become(CARDS[int(capability)])
        device = Cuda("meta")
        tuning.BUDGET_SECONDS = 1e6 * ("every tile" in words)
        if "sampled" in words:
            device.record = lambda works, record=device.record: record([*works[:-1:16], works[-1]])
        now.update(serving=False)
        spec, executor = _start(device, model, words)
        now.update(serving=True)
        if "sampled" not in words:
            _serve(spec, executor, [NO_ADAPTER, 0] if "adapters" in words else [NO_ADAPTER])


def _start(device, model, words):
    from shoal.checkpoint.peft.adapter import RankLimits
    from shoal.models.declarations import list_parameters
    from shoal.worker.kernels.cache_types import CacheType
    from shoal.worker.kernels.triton.backend import TritonBackend
    from shoal.worker.kernels.triton.options import KernelOptions
    from shoal.worker.runner.adapter_layout import AdapterLayout
    from shoal.worker.runner.decoder import Decoder

    spec = _spec_of(model)
    shapes, cache_type = list_parameters(spec), None
    weights = SimpleNamespace(read=lambda name: np.zeros(shapes[name].shape, np.uint16))
    for word in set(words) - _SWITCHES:
        if word.endswith(" cache"):
            cache_type = CacheType.named(word.removesuffix(" cache"))
        else:
            weights = _quantized_weights(model, word)
    options = KernelOptions(
        graphs="no graphs" not in words,
        tuned="no tuning" not in words,
        deterministic="deterministic" in words,
    )
    backend = TritonBackend(spec, device, 4096, options, cache_type)
    decoder = Decoder(spec, weights, backend.store())
    room = AdapterLayout(spec, 8, RankLimits(64, 16)).room(decoder.weights) if "adapters" in words else None
    return spec, backend.executor(decoder, [30_000] * len(spec.windows), 1_000, room)


def _spec_of(model):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS[model]))
        return read_spec(Path(folder))


@cache
def _quantized_weights(model, name):
    """Making them up takes seconds, so all generations of card share them."""
    weights = RandomQuantizedWeights(_spec_of(model), WEIGHTS[name])
    weights.read = cache(weights.read)
    return weights


def _serve(spec, executor, slots):
    """Each step runs with each of the `slots`. Any wait for a value raises on a tensor that has none."""
    from shoal.worker.engine.step import Draw, Sampling, Scoring
    from tests.worker.models.driving import Feed, make_step

    fancy = Draw(Sampling(0.7, top_p=0.9), scoring=Scoring(7), banned=(1, 2, 3), wants_confidence=True)
    for runs, slot in product(_RUNS, slots):
        token = -1 if len(runs) > 1 and not spec.pooling else 0
        feeds = [Feed([token] * rows, 0, range(128), adapter_slot=slot) for rows in runs]
        step = make_step(*feeds, groups=len(spec.windows))
        if spec.recurrent:
            step = replace(step, state_sources=step.starts[:-1], state_targets=step.positions)
        executor.forward(step)
        if not spec.pooling:
            executor.sample([fancy if len(runs) % 2 else Draw(Sampling())] * len(step.logit_rows))


@cache
def _resources(kernel):
    from triton import knobs

    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "target": re.search(r"\.target sm_(\d+)", ptx)[1],
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "multiplies": "tt.dot" in kernel.asm["ttir"],
        "tensor_cores": "mma" in ptx,
        "prefetches": bool(re.search(r"cp\.async\.cg\.shared\.global.*, 0x10,", ptx)),
        "overlaps": bool(re.search(r"cp\.async\.wait_group\s+[1-9]", ptx)),  # loads go on while it computes
        # A product reads its few scales and biases singly.
        "has_scales": any(
            kernel.src.signature.get(name, "constexpr") != "constexpr" for name in ("scales", "bias")
        ),
        "has_codes": kernel.src.signature.get("codes") == "*u8",
        "prefetches_codes": bool(
            re.search(r"async_copy_global.*!tt\.ptr<(i8|i32|f8E4M3FN)>", kernel.asm["ttgir"])
        ),
        "fp8_products": bool(re.search(r"mma\S*(e4m3|f8f6f4)", ptx)),
        "narrow_loads": len(re.findall(r"ld\.global\.b16", ptx)),
    }


if __name__ == "__main__":
    report_kernels(sys.argv[1:], StubLibcuda())
