"""How much a worker takes on at once, unless its settings say."""

from dataclasses import replace

from shoal.checkpoint.peft.adapter import RankLimits
from shoal.common.errors import SetupError
from shoal.common.page_hashes import page_size_for
from shoal.common.settings import WorkerSettings
from shoal.models.spec import ModelSpec
from shoal.worker.engine.kv_cache import CacheGroup

_POOLING_STEP_TOKENS = 1024
_STEPS_UNDER_WAY = 2  # The engine plans a step while the last one runs.


def served_spec(spec: ModelSpec, settings: WorkerSettings) -> ModelSpec:
    """The model with the context that the worker serves."""
    return spec.limited_to(_context_length(spec, settings.context_length))


def cache_groups(served: ModelSpec) -> tuple[CacheGroup, ...]:
    """Without pages, until the memory is planned."""
    page_size, context = page_size_for(served.block_size), served.context_length
    slides = not served.feeds_whole_sequences  # A sequence that runs in one step needs all its pages at once.
    return tuple(
        CacheGroup(page_size, context, window if window and slides else context) for window in served.windows
    )


def step_limits(spec: ModelSpec, settings: WorkerSettings, on_gpu: bool) -> tuple[int, int]:
    """max_running and max_step_tokens. A running diffusion sequence takes up to two blocks of each step."""
    running, tokens = (512, 4096) if on_gpu else (64, 256)
    if spec.feeds_whole_sequences:  # No stream waits for its next token, so a step may be long.
        tokens = max(tokens, _POOLING_STEP_TOKENS)
    if spec.blocks:
        rows, usual = 2 * spec.block_size, 128 if on_gpu else 32
        tokens = settings.max_step_tokens or max(tokens, rows * (settings.max_running or usual))
        if tokens < rows:
            raise SetupError(f"--max-step-tokens {tokens}: this model needs two blocks, which is {rows}")
        running = min(running, tokens // rows)
    return settings.max_running or running, settings.max_step_tokens or tokens


def adapter_limits(spec: ModelSpec, settings: WorkerSettings, on_gpu: bool) -> tuple[int, RankLimits]:
    """The slots, and the highest ranks.

    Where slots take their memory at once, there are none unless asked. Nor is there room for routed experts,
    which would take many times that of all the other layers.
    """
    sets_aside = on_gpu or settings.backend == "triton"
    slots, rank = (0, 64) if sets_aside else (32, 512)
    slots = slots if settings.adapter_slots is None else settings.adapter_slots
    rank = settings.max_adapter_rank or rank
    if (expert_rank := settings.max_expert_rank) is None:
        expert_rank = 0 if sets_aside else rank
    return 0 if spec.pooling else slots, RankLimits(rank, expert_rank)


def most_rows(served: ModelSpec, settings: WorkerSettings, on_gpu: bool) -> int:
    """Of a step at the start-up limits. An input that must run whole may exceed max_step_tokens, alone."""
    tokens = step_limits(served, settings, on_gpu)[1]
    return max(tokens, served.context_length) if served.feeds_whole_sequences else tokens


def with_cache_size(served: ModelSpec, settings: WorkerSettings, on_gpu: bool) -> WorkerSettings:
    """A model that keeps nothing from one step to the next needs pages only for the steps under way."""
    if settings.kv_cache_tokens is not None or not served.feeds_whole_sequences:
        return settings
    part_filled = step_limits(served, settings, on_gpu)[0] * page_size_for(served.block_size)
    tokens = _STEPS_UNDER_WAY * (most_rows(served, settings, on_gpu) + part_filled)
    return replace(settings, kv_cache_tokens=tokens)


def most_step_tokens(spec: ModelSpec, settings: WorkerSettings, on_gpu: bool) -> int | None:
    """The largest step that the worker has memory for, or None where a step's memory grows on demand.

    On a GPU the KV cache takes nearly all that the weights and the start-up limit's steps leave. Triton's
    interpreter shares out its memory in the same way.
    """
    return most_rows(spec, settings, on_gpu) if on_gpu or settings.backend == "triton" else None


def _context_length(spec: ModelSpec, asked: int | None) -> int:
    length = asked or spec.context_length
    if length > spec.context_length:
        raise SetupError(f"--context-length {length}: the model's context is only {spec.context_length:,}")
    if spec.blocks and (window := spec.windows[-1]) and window < length:
        raise SetupError(
            f"a block-diffusion model cannot have a sliding window ({window:,} tokens) shorter than its"
            f" context ({length:,}); use --context-length {window}"
        )
    if length < spec.block_size:
        raise SetupError(f"a context of {length} tokens is shorter than a block of {spec.block_size}")
    return length - length % spec.block_size
