"""One worker's load, for Prometheus. Values come from the engine's last report, so no scrape waits."""

from collections.abc import Mapping

from shoal.telemetry.metrics import Metrics
from shoal.worker.adapters.copies import AdapterCopies
from shoal.worker.engine.decoding import Decoding
from shoal.worker.engine.loop import Engine
from shoal.worker.engine.speculation.strategy import Speculation
from shoal.worker.jobs.registry import Jobs
from shoal.worker.runner.model_runner import ModelRunner


def measure(
    metrics: Metrics,
    jobs: Jobs,
    adapters: AdapterCopies,
    engine: Engine,
    decoding: Decoding | None,
    runner: ModelRunner,
    failed_parts: Mapping[str, bool],
) -> None:
    gauge, total = metrics.gauge, metrics.total
    gauge(
        "shoal.worker.turned_off",
        "1 for a part of the GPU path that failed at start-up, and that the worker serves without.",
        lambda: {part: int(failed) for part, failed in failed_parts.items()},
        label="part",
    )
    gauge(
        "shoal.worker.weight_bytes",
        "The memory that the weights take, by their main format.",
        lambda: {runner.weight_format: runner.weight_bytes} if runner.weight_format else {},
        label="format",
    )
    gauge("shoal.kv_cache.capacity_tokens", "The KV cache's size.", lambda: jobs.cache_tokens)
    gauge(
        "shoal.kv_cache.usage_ratio",
        "The share of the KV cache that requests hold.",
        lambda: jobs.load.used_tokens / max(1, jobs.cache_tokens),
    )
    gauge(
        "shoal.kv_cache.reusable_ratio",
        "The share of the KV cache that is free and still holds a prefix.",
        lambda: jobs.load.cached_tokens / max(1, jobs.cache_tokens),
    )
    if runner.state_bytes:
        gauge(
            "shoal.state_cache.slots",
            "A hybrid model's slots of recurrent state.",
            lambda: {
                "running": jobs.load.used_states,
                "snapshot": jobs.load.snapshots,
                "free": runner.state_count - jobs.load.used_states - jobs.load.snapshots,
            },
            label="use",
        )
    if runner.adapter_slots:
        _measure_adapters(metrics, jobs, adapters, runner.adapter_slots)
    if isinstance(decoding, Speculation):
        _measure_speculation(metrics, decoding)
    if runner.pooling:
        total("shoal.pooled_inputs", "Inputs that were embedded or scored.", lambda: jobs.pooled_inputs)
    gauge(
        "shoal.worker.requests",
        "Requests at this worker.",
        lambda: {
            "running": jobs.load.running_requests,
            "waiting": jobs.load.waiting_requests,
            "compiling": jobs.compiling,
        },
        label="state",
    )
    gauge("shoal.grammar.processes", "Grammars' processes, in use or cached.", lambda: jobs.grammars.count)
    gauge("shoal.grammar.memory_bytes", "What those have grown by.", lambda: jobs.grammars.memory)
    total("shoal.prompt_tokens", "Prompt tokens taken in.", lambda: jobs.prompt_tokens)
    total("shoal.cached_prompt_tokens", "Those found in the cache.", lambda: jobs.cached_prompt_tokens)
    total("shoal.generated_tokens", "Tokens made.", lambda: jobs.load.generated_tokens)
    total("shoal.preemptions", "Sequences that had to give up their pages.", lambda: jobs.load.preemptions)
    total("shoal.steps", "Forward passes.", lambda: engine.steps)
    total(
        "shoal.gpu_steps",
        "Forward passes on the triton back end, by whether they replayed a graph or launched each kernel.",
        runner.steps_by_launch,
        label="launch",
    )


def _measure_speculation(metrics: Metrics, speculation: Speculation) -> None:
    checked, accepted = speculation.checked_guesses, speculation.accepted_guesses
    metrics.total("shoal.guesses", "Guesses that steps checked.", checked.copy, label="proposer")
    metrics.total("shoal.accepted_guesses", "Those that were right.", accepted.copy, label="proposer")
    if draft := speculation.draft:
        metrics.total(
            "shoal.draft_seconds", "The time of the draft model's passes.", lambda: draft.costs.seconds
        )


def _measure_adapters(metrics: Metrics, jobs: Jobs, copies: AdapterCopies, slot_count: int) -> None:
    def slots() -> dict[str, int]:
        running, filled = jobs.load.adapters.in_use, len(jobs.load.adapters.slotted)
        return {"running": running, "idle": filled - running, "free": slot_count - filled}

    metrics.gauge("shoal.adapter.slots", "The slots for LoRA adapters.", slots, label="use")
    metrics.gauge(
        "shoal.adapter.waiting_requests",
        "Requests that wait for their adapter to get a slot.",
        lambda: jobs.load.adapters.waiting_requests,
    )
    metrics.gauge("shoal.adapter.copies", "Adapters that the worker has on disk.", lambda: copies.count)
    metrics.total("shoal.adapter.swaps", "Adapters read into slots.", lambda: jobs.load.adapters.swaps)
