"""How far a healthy back end may be from `reference`.

A row's error is the length of its difference from the reference's row, over the length of that row. A trial's
error is that of its worst row. Rounding errors are many and independent, so that figure hardly depends on the
order of a card's sums, while a wrong kernel usually spoils a row by tenths.

Tests hold each trial's error under half of its tolerance, in an interpreter that rounds as a card does.
"""

import math

import numpy as np

from shoal.checkpoint.quantized_matrix import FP8
from shoal.checkpoint.tensors import Tensor
from shoal.common.settings import WorkerSettings
from shoal.worker.doctor.trials import Trial
from shoal.worker.runner.backends import choose_backend, choose_device

# For a trial of depth 1, by the type that the back end computes in.
_FLOATS = {"float32": 1e-4, "float16": 2.5e-3, "bfloat16": 0.02}
# What it adds if products with quantized weights round their rows too, which `reference` does not.
_INT8_ACTIVATIONS, _FP8_ACTIVATIONS = 0.06, 0.2
# What the KV cache's type adds. Values that differ in their last bits may round to neighbouring codes.
_CACHES = {"float32": 0, "float16": 2e-3, "bfloat16": 0.01, "int8": 0.04, "fp8": 0.12}


def worst_error(found: Tensor, expected: Tensor) -> float:
    """It is infinite if a value is missing or not finite."""
    if found.shape != expected.shape or not np.isfinite(found).all():
        return math.inf
    differences = np.linalg.norm(found.astype(np.float64) - expected, axis=1)
    # A row may be short because its terms cancel, as DeltaNet's first one is. Their errors do not cancel.
    lengths = np.linalg.norm(expected, axis=1)
    return float((differences / np.maximum(lengths, np.median(lengths))).max())


def tolerance(trial: Trial, settings: WorkerSettings) -> float:
    backend, on_gpu = choose_backend(settings), choose_device(settings) != "cpu"
    dtype = settings.dtype or ("bfloat16" if on_gpu and backend == "triton" else "float32")
    quantizing = 0.0
    if trial.form and backend == "cpu":
        quantizing = _INT8_ACTIVATIONS
    elif trial.form and backend == "triton" and trial.form.coding == FP8 and dtype != "float32":
        quantizing = _FP8_ACTIVATIONS
    if on_gpu and dtype == "float32":  # Some containers have torch use TF32, which has float16's precision.
        dtype = "float16"
    return math.hypot(trial.depth * _FLOATS[dtype], quantizing, _CACHES[settings.kv_cache_dtype or "float32"])
