"""Whether anything is left in a cluster that has no callers, by the admin API and by the metrics."""

import time
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from benchmarks.soak.resources import name_of
from tests.harness import Cluster

# The gauges that must be 0, each with the labels that select its series. A cache may stay full.
GAUGES = {
    "shoal_request_held_bytes": {},
    "shoal_batcher_queue_length": {},
    "shoal_batcher_oldest_batch_seconds": {},
    "shoal_requests_waiting": {},
    "shoal_requests_running": {},
    "shoal_queue_tokens": {},
    "shoal_paused": {},
    "shoal_weights_updating": {},
    "shoal_worker_requests": {},
    "shoal_kv_cache_usage_ratio": {},
    "shoal_state_cache_slots": {"use": "running"},
    "shoal_adapter_slots": {"use": "running"},
    "shoal_adapter_waiting_requests": {},
}


def scrape(cluster: Cluster) -> list[tuple[str, Sample]]:
    """Every series, with the name of its service."""
    found = []
    for service in cluster.services:
        url = f"http://{service.settings['metrics_listen']}/metrics"
        with build_opener(ProxyHandler({})).open(url, timeout=60) as reply:
            families = text_string_to_metric_families(reply.read().decode())
            found += [(name_of(service), each) for family in families for each in family.samples]
    return found


def leftovers(cluster: Cluster, patience: float = 15.0) -> list[str]:
    """What is still there after `patience` seconds. The last cancellations need a moment to arrive."""
    deadline = time.monotonic() + patience
    while (left := _by_admin_api(cluster) or _by_metrics(cluster)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return left and _by_admin_api(cluster) + _by_metrics(cluster)


def _by_admin_api(cluster: Cluster) -> list[str]:
    admin, status = cluster.admin, cluster.admin.get_cluster()
    left = [f"the request {each.request_id} is {each.state}" for each in admin.list_requests().requests]
    left += [
        f"{each.name} has {each.queued_requests} queued" for each in status.pools if each.queued_requests
    ]
    left += [
        f"the control call {each.method} is {each.state}"
        for each in admin.list_operations()
        if each.state in ("waiting", "running")
    ]
    states = {each.worker_id: each.state for each in status.workers}
    left += [
        f"{name} is {states.get(name, 'gone')}" for name in cluster.workers if states.get(name) != "ready"
    ]
    for worker in status.workers:
        for field in ("running_requests", "waiting_requests", "kv_used_tokens"):
            if count := getattr(worker, field):
                left.append(f"{worker.worker_id} has {field} {count}")
    return left


def _by_metrics(cluster: Cluster) -> list[str]:
    watched = [
        (service, each)
        for service, each in scrape(cluster)
        if each.name in GAUGES and GAUGES[each.name].items() <= each.labels.items()
    ]
    left = [f"{service} has {each.name}{each.labels} {each.value}" for service, each in watched if each.value]
    return left + [
        f"no service reports {name}" for name in GAUGES.keys() - {each.name for _, each in watched}
    ]
