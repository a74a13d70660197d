"""What a worker would make of a model, found by the worker's own code without reading any weights."""

import math
from collections import Counter
from dataclasses import dataclass

from shoal.checkpoint.model_card import PoolingCard, pooling_card
from shoal.checkpoint.model_config import read_config_and_spec
from shoal.checkpoint.preview import Preview
from shoal.checkpoint.quantization.config import find_quantization
from shoal.checkpoint.quantization.estimates import EstimatedWeights
from shoal.checkpoint.weights import CheckpointHeaders, RandomWeights, WeightSizes
from shoal.common.errors import SetupError
from shoal.common.page_hashes import PAGE_SIZE
from shoal.common.settings import WorkerSettings
from shoal.models.config import ModelConfig
from shoal.models.declarations import list_parameters
from shoal.models.spec import Attention, DeltaNet, Mixer, Mixture, Mlp, ModelSpec
from shoal.worker.engine.kv_cache import capacity_tokens
from shoal.worker.parallel.placement import open_first_device
from shoal.worker.runner.backends import with_cache_type
from shoal.worker.runner.limits import cache_groups, served_spec, step_limits, with_cache_size
from shoal.worker.runner.memory_plan import MemoryPlan


@dataclass(frozen=True)
class CacheGroupSize:
    window: int | None
    layers: int  # that store K and V
    bytes_per_token: int


@dataclass(frozen=True)
class PoolingReport:
    kind: str  # "embedder" or "reranker"
    mode: str
    dimensions: int
    normalised: bool
    prompts: list[str]  # their names


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    """Under tensor parallelism, the sizes in bytes are those of each rank."""

    family: str
    pooling: PoolingReport | None  # None for a model that generates
    mixers: dict[str, int]  # how many layers have each kind
    feed_forwards: dict[str, int]
    context_length: int
    parameters: int
    backend: str
    ranks: int
    weight_formats: dict[str, float]  # each one's share of the bytes, largest first
    weight_bytes: int
    weights_estimated: bool  # from the config, for lack of the files' headers
    cache_groups: list[CacheGroupSize]
    state_bytes: int  # of one recurrent state
    adapter_slots: int
    adapter_bytes: int  # that the slots take at the start


@dataclass(frozen=True)
class MemoryFit:
    """What fits beside the weights in the memory that is free now."""

    kv_cache_tokens: int
    recurrent_states: int


class Inspection:
    """Raises the SetupError that a starting worker would. It compiles nothing, and starts no rank."""

    def __init__(self, preview: Preview, settings: WorkerSettings) -> None:
        config, spec = read_config_and_spec(preview.files, settings)
        self._served = served_spec(spec, settings)
        self._names_dtype = config.has("dtype") or config.has("torch_dtype")
        self._weights = weights = _size_weights(preview, config, spec, settings)
        self.is_quantized = weights.is_quantized
        on_device = with_cache_type(self._served, settings, self.is_quantized)
        self._device = device = open_first_device(self._served, on_device)
        self._settings = with_cache_size(self._served, settings, device.on_gpu)
        self._limits = step_limits(spec, settings, device.on_gpu)
        self.report = ModelReport(
            family=spec.family,
            pooling=_describe_pooling(spec, pooling_card(preview.files, config, spec)),
            mixers=dict(Counter(_describe_mixer(layer.mixer) for layer in self._served.layers)),
            feed_forwards=dict(Counter(_describe_feed_forward(layer.feed_forward) for layer in spec.layers)),
            context_length=self._served.context_length,
            parameters=sum(math.prod(each.shape) for each in list_parameters(weights.spec).values()),
            backend=device.description,
            ranks=settings.tensor_parallel,
            weight_formats={settings.quantize: 1.0} if settings.quantize else _format_shares(weights),
            weight_bytes=device.weight_bytes(weights),
            weights_estimated=isinstance(weights, EstimatedWeights),
            cache_groups=[
                CacheGroupSize(window, _storing_layers(self._served, window), size // PAGE_SIZE)
                for window, size in zip(self._served.windows, device.page_bytes, strict=True)
            ],
            state_bytes=device.state_bytes,
            adapter_slots=device.adapter_slots,
            adapter_bytes=device.adapter_bytes,
        )

    def unchecked(self) -> list[str]:
        """What only the weights themselves could show."""
        if isinstance(self._weights, EstimatedWeights):
            guessed_type = ["the type of its floats, which the config omits"] * (not self._names_dtype)
            return ["the weights' files", *guessed_type]
        if not isinstance(self._weights, CheckpointHeaders):
            return []
        second_table = ["whether the stored head equals the embedding"] * self._weights.has_second_table
        return ["the weights' values", *second_table]

    def plan_memory(self) -> MemoryFit:
        """Raises SetupError if the model does not fit."""
        groups, weight_bytes = cache_groups(self._served), self.report.weight_bytes
        plan = MemoryPlan(self._device, self._settings, groups, weight_bytes, *self._limits)
        return MemoryFit(capacity_tokens(plan.groups), plan.state_count)


def _size_weights(
    preview: Preview, config: ModelConfig, spec: ModelSpec, settings: WorkerSettings
) -> WeightSizes:
    if settings.random_weights:
        return RandomWeights(spec)
    if preview.path and preview.has_headers:
        return CheckpointHeaders(preview.path, spec)
    quantization = find_quantization(preview.path) if preview.path else config.nested("quantization_config")
    try:
        return EstimatedWeights(spec, quantization)
    except ValueError as error:
        raise SetupError(f"{preview.files.config_path}: in quantization_config, {error}") from None


def _describe_pooling(spec: ModelSpec, card: PoolingCard | None) -> PoolingReport | None:
    if not (spec.pooling and card):
        return None
    kind, prompts = (
        "reranker" if card.is_reranker else "embedder",
        [name for name, text in card.prompts.items() if text],
    )
    return PoolingReport(kind, spec.pooling.mode.value, card.dimensions, card.normalises, prompts)


def _format_shares(weights: WeightSizes) -> dict[str, float]:
    if not isinstance(weights, CheckpointHeaders | EstimatedWeights):
        return {weights.format: 1.0}
    return {name: size / weights.size for name, size in weights.sizes_by_format.most_common()}


def _storing_layers(spec: ModelSpec, window: int | None) -> int:
    return sum(each.window == window and each.has_cache for each in spec.attentions.values())


def _describe_mixer(mixer: Mixer) -> str:
    if not isinstance(mixer, Attention):
        return "Gated DeltaNet" if isinstance(mixer, DeltaNet) else "short convolution"
    kind = "latent" if mixer.latent else "windowed" if mixer.window else "full"
    return f"{kind} attention" + ("" if mixer.has_cache else " over an earlier layer's cache")


def _describe_feed_forward(part: Mlp | Mixture) -> str:
    if isinstance(part, Mlp):
        return "MLP"
    shared = ", and a shared MLP" if part.shared_mlp else ""
    return f"mixture ({part.chosen} of {part.count} experts{shared})"
