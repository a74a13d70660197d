"""Which checks there are, and which of them a worker runs before it joins."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shoal.checkpoint.weights import WeightSizes
from shoal.common.pooling import PoolingMode
from shoal.common.settings import WorkerSettings
from shoal.models.spec import Attention, DeltaNet, Mixer, Mixture, ModelSpec
from shoal.worker.doctor.comparisons import (
    across_ranks,
    against_numpy,
    against_reference,
    in_two_batchings,
    is_interpreted,
    with_tuned_tiles,
)
from shoal.worker.doctor.outcome import Outcome
from shoal.worker.doctor.sampler_check import sampler_against_reference
from shoal.worker.doctor.trials import ADAPTED, ENCODERS, MODELS, OPERATIONS, QUANTIZED
from shoal.worker.doctor.workload import MOST_ROWS
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.parallel.placement import place_ranks
from shoal.worker.runner.backends import choose_backend, choose_device
from shoal.worker.runner.limits import adapter_limits

TINY_MODEL = "tiny model"
# What a worker may serve without, by name in logs and metrics, with the setting that turns each off.
OPTIONAL_PARTS = {"graphs": "no_graphs", "tuning": "no_tuning"}


@dataclass(frozen=True)
class Check:
    """A trial, named as in trials.py, and the way in which its results are judged."""

    name: str
    trial: str
    compare: Callable[[str, WorkerSettings], Outcome] = against_reference
    flags: Mapping[str, Any] = field(default_factory=dict)  # These replace the user's.

    @property
    def starts_ranks(self) -> bool:
        return self.compare is across_ranks

    @property
    def compares_batchings(self) -> bool:
        return self.compare is in_two_batchings

    def own_settings(self, settings: WorkerSettings) -> WorkerSettings:
        """The user's settings, with small steps and with this check's flags."""
        own: dict[str, Any] = {"max_step_tokens": MOST_ROWS, "max_running": None}
        if not self.starts_ranks:
            own["tensor_parallel"] = 1
        return replace(settings, **own, **self.flags)

    def run(self, settings: WorkerSettings) -> Outcome:
        return self.compare(self.trial, self.own_settings(settings))


NUMPY_CHECK = Check(f"{TINY_MODEL} against numpy", TINY_MODEL, against_numpy)


def resolved(settings: WorkerSettings) -> WorkerSettings:
    """With the device and the back end that `auto` stands for. It may import torch."""
    first = place_ranks(settings)[0] if settings.tensor_parallel > 1 else settings
    return replace(settings, device=choose_device(first), backend=choose_backend(first))


def without(parts: tuple[str, ...], settings: WorkerSettings) -> WorkerSettings:
    flags: dict[str, Any] = {OPTIONAL_PARTS[each]: True for each in parts}
    return replace(settings, **flags)


def fallbacks(settings: WorkerSettings) -> list[tuple[str, ...]]:
    """The sets of parts that could still be turned off, in the order to try them. The last has them all."""
    parts = [name for name, flag in OPTIONAL_PARTS.items() if not getattr(settings, flag)]
    if settings.backend != "triton":
        return []
    return [(each,) for each in parts] + [tuple(parts)] * (len(parts) > 1)


def all_checks(settings: WorkerSettings) -> list[Check]:
    """For resolved settings. Operations run outside graphs, so that a fault of the graphs shows by itself."""
    is_triton = settings.backend == "triton"
    launched: dict[str, Any] = {"no_graphs": is_triton}
    plain = launched | {"kv_cache_dtype": None}
    checks = [Check(name, name, flags=plain) for name in OPERATIONS | QUANTIZED]
    for each in CacheType:
        checks.append(
            Check(f"{each.label} KV cache", "attention", flags=plain | {"kv_cache_dtype": each.label})
        )
    checks.append(_sampler_check(settings))
    checks += [Check(name, name, flags=launched) for name in MODELS | ADAPTED]
    if not is_triton:  # Otherwise `reference` on a CPU would be compared only with itself.
        checks.append(NUMPY_CHECK)
    if is_triton and not settings.no_graphs:
        checks += [Check(f"{name} in graphs", name) for name in (*MODELS, "adapters", "experts")]
    if is_triton and not settings.no_tuning:
        checks.append(_tuning_check("4-bit MLP"))
    if settings.deterministic or settings.backend == "cpu":
        checks += [_batching_check(name) for name in (*MODELS, *ADAPTED, "experts", "4-bit MLP", "FP8 MLP")]
    return checks + _rank_checks(settings)


def start_up_checks(spec: ModelSpec, settings: WorkerSettings, weights: WeightSizes) -> list[Check]:
    """For the triton back end: the kinds of kernel that this model needs, as these settings run them."""
    has_experts = any(isinstance(layer.feed_forward, Mixture) for layer in spec.layers)
    if is_quantized := bool(settings.quantize or weights.is_quantized):
        forms = ["FP8"] if settings.quantize == "fp8" else _forms_of(settings.quantize or weights.format)
        products = [f"{form} {part}" for part in ["MLP"] + ["experts"] * has_experts for form in forms]
    else:  # cuBLAS multiplies dense floats, and has nothing to tune.
        products = ["MLP with SiLU"] * settings.deterministic + ["experts"] * has_experts
    model = TINY_MODEL
    if spec.pooling and spec.feeds_whole_sequences:
        model = ENCODERS.get(spec.pooling.mode, ENCODERS[PoolingMode.FIRST])
    checks = _rank_checks(settings) or [Check(model, model)]
    checks += [_tuning_check(name) for name in products[-1:]]
    if is_interpreted(settings):  # Each check takes seconds there.
        return checks
    mixers = dict.fromkeys(_trial_of(layer.mixer, spec) for layer in spec.layers)
    names = [*([] if spec.bidirectional else mixers), *products]
    if spec.pooling and spec.pooling.head:
        names.append("MLP with tanh")
    if adapter_limits(spec, settings, on_gpu=True)[0]:
        names.append("adapters on 4 bits" if is_quantized else "adapters")
        if (has_experts and settings.max_expert_rank) or any(
            each.latent for each in spec.attentions.values()
        ):
            names.append("adapters on experts")
    others = [Check(name, name) for name in names]
    others.append(Check(f"{model} outside graphs", model, flags={"no_graphs": True}))
    others += [] if spec.pooling else [_sampler_check(settings)]
    return checks + others + [_batching_check(model)] * settings.deterministic


def _sampler_check(settings: WorkerSettings) -> Check:
    """Without graphs or tuning: the matrix that makes its logits is so large that tuning would be slow."""
    plain = dict.fromkeys(OPTIONAL_PARTS.values(), settings.backend == "triton")
    return Check("sampler", "dense product", sampler_against_reference, plain | {"kv_cache_dtype": None})


def _tuning_check(trial: str) -> Check:
    return Check(f"{trial} with tuned tiles", trial, with_tuned_tiles, {"no_graphs": True})


def _batching_check(trial: str) -> Check:
    return Check(f"{trial} in two batchings", trial, in_two_batchings)


def _rank_checks(settings: WorkerSettings) -> list[Check]:
    """Only these run `all_reduce` and `all_gather`, which a worker of one rank never calls."""
    ranks = settings.tensor_parallel
    return [Check(f"{TINY_MODEL} on {ranks} ranks", TINY_MODEL, across_ranks)] if ranks > 1 else []


def _forms_of(weight_format: str) -> list[str]:
    """The nearest of the trials' forms, by the format's name. "FP8" may mean either of two."""
    if "FP8" in (name := weight_format.upper()):
        return ["FP8", "block FP8"]
    marks = {"FP4": "MXFP4", "INT8": "8-bit", "8 BITS": "8-bit", "Q8": "8-bit"}
    return [next((form for mark, form in marks.items() if mark in name), "4-bit")]


def _trial_of(mixer: Mixer, spec: ModelSpec) -> str:
    if not isinstance(mixer, Attention):
        return "Gated DeltaNet" if isinstance(mixer, DeltaNet) else "short convolution"
    if mixer.latent:
        return "latent attention"
    if mixer.window or mixer.sinks:
        return "attention with a window and sinks"
    return "attention in diffusion blocks" if spec.blocks else "attention"
