"""How `shoal admin get-cluster` shows the workers, the pools and their adapters."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING

from shoal.cli.output.listings import one_line, problem_lines
from shoal.cli.output.terminal import escape_controls, name_weights, print_table
from shoal.common.fingerprints import short

if TYPE_CHECKING:
    from shoal.client import Cluster, Pool, WorkerStatus

_COLUMNS: dict[str, Callable[["WorkerStatus"], object]] = {
    "worker": lambda worker: worker.worker_id,
    "pool": lambda worker: one_line(worker.pool) or "-",
    "state": lambda worker: worker.state,
    "device": lambda worker: worker.device,
    "weights": lambda worker: name_weights(worker.weights_version, worker.weights_fingerprint),
    "running": lambda worker: worker.running_requests,
    "waiting": lambda worker: worker.waiting_requests,
    "KV in use": lambda worker: f"{worker.kv_used_tokens:,}/{worker.kv_capacity_tokens:,}",
    "cached": lambda worker: f"{worker.kv_cached_tokens:,}",
    "generated": lambda worker: f"{worker.generated_tokens:,}",
    "shoal": lambda worker: worker.shoal_version or "-",
}


def print_cluster(cluster: "Cluster") -> None:
    """Pools are named only where there are several."""
    has_several = len(cluster.pools) > 1
    columns = {name: cell for name, cell in _COLUMNS.items() if has_several or name != "pool"}
    print_table(list(columns), [[cell(each) for cell in columns.values()] for each in cluster.workers])
    if problems := problem_lines(cluster):
        print("", *problems, sep="\n")
    members = [each for each in cluster.workers if each.state != "refused"]
    if not has_several:
        print("", *_summary(cluster, len(members)), sep="\n")
    for pool in cluster.pools:
        if has_several:
            names = ", ".join(pool.served_names) or "no name"
            print("\n" + one_line(f"pool {pool.name}, served as {names}"))
            print(*_summary(pool, sum(each.pool == pool.name for each in members)), sep="\n")
        if pool.adapters:
            _print_adapters(pool)


def _summary(pool: "Cluster | Pool", workers: int) -> list[str]:
    state = "paused" if pool.paused else "running"
    weights = escape_controls(name_weights(pool.weights_version, pool.weights_fingerprint)) or "none"
    limits = {name: value for name, value in asdict(pool.batching).items() if value is not None}
    return [
        f"{state}; workers: {workers}; queued requests: {pool.queued_requests}; weights: {weights}",
        "limits: " + ", ".join(f"{name.replace('_', '-')} {value}" for name, value in limits.items()),
    ]


def _print_adapters(pool: "Pool") -> None:
    rows = [
        (each.name, short(each.fingerprint), ", ".join(each.slotted_worker_ids) or "-", each.source)
        for each in pool.adapters
    ]
    print()
    print_table(
        ("adapter", "fingerprint", "in a slot on", "source"), [list(map(one_line, row)) for row in rows]
    )
