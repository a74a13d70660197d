"""The figures that `shoal bench` makes of the answers to one workload."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shoal.cli.commands.bench.workloads import Workload


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One answered request. Counts are the server's own. Times are seconds from the request's arrival."""

    input_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token: float
    latency: float


def summarize(
    workload: Workload, measurements: Sequence[Measurement], errors: Sequence[str], seconds: float
) -> dict[str, Any]:
    output_tokens = sum(each.output_tokens for each in measurements)
    streams = [each for each in measurements if each.output_tokens > 1]
    gaps = [(each.latency - each.first_token) / (each.output_tokens - 1) for each in streams]
    return {
        "workload": workload.name,
        "requests": workload.requests,
        "concurrency": workload.concurrency,
        "rate": workload.rate,
        "failed": len(errors),
        "errors": dict(Counter(errors)),
        "seconds": seconds,
        "input_tokens": sum(each.input_tokens for each in measurements),
        "cached_tokens": sum(each.cached_tokens for each in measurements),
        "output_tokens": output_tokens,
        "requests_per_second": len(measurements) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "first_token_seconds": _percentiles([each.first_token for each in measurements]),
        "per_token_seconds": _percentiles(gaps),
        "latency_seconds": _percentiles([each.latency for each in measurements]),
    }


def _percentiles(values: list[float]) -> dict[str, float]:
    """Uses the nearest rank, so each figure is one that was measured."""
    ranked = sorted(values)
    return {f"p{p}": ranked[(len(ranked) * p - 1) // 100] for p in (50, 90, 99) if ranked}
