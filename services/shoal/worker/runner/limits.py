"""How much a worker takes on at once, unless its settings say."""

from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.models.spec import ModelSpec


def step_limits(spec: ModelSpec, settings: WorkerSettings, on_gpu: bool) -> tuple[int, int]:
    """max_running and max_step_tokens. A running diffusion sequence takes up to two blocks of each step."""
    running, tokens = (512, 4096) if on_gpu else (64, 256)
    if spec.blocks:
        rows, usual = 2 * spec.block_size, 128 if on_gpu else 32
        tokens = settings.max_step_tokens or max(tokens, rows * (settings.max_running or usual))
        if tokens < rows:
            raise SetupError(f"--max-step-tokens {tokens}: this model needs two blocks, which is {rows}")
        running = min(running, tokens // rows)
    return settings.max_running or running, settings.max_step_tokens or tokens


def most_step_tokens(spec: ModelSpec, settings: WorkerSettings, on_gpu: bool) -> int | None:
    """The largest step that the worker has memory for, or None where a step's memory grows on demand.

    On a GPU the KV cache takes nearly all that the weights and the start-up limit's steps leave. Triton's
    interpreter shares out its memory in the same way.
    """
    return step_limits(spec, settings, on_gpu)[1] if on_gpu or settings.backend == "triton" else None
