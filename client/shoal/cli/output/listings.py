"""How operations and requests are shown. Their texts come from callers, so each is escaped to one line."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.client import Caller, Cluster, Operation, RequestStatus


def one_line(text: str) -> str:
    """Escapes all that is not printable: control codes, line breaks, and marks that reverse the text."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def problem_lines(cluster: "Cluster") -> list[str]:
    lines = [f"{each.worker_id} {each.state}: {each.problem}" for each in cluster.workers if each.problem]
    for adapter in (adapter for pool in cluster.pools for adapter in pool.adapters):
        lines += [
            f"{worker} lacks the adapter {adapter.name}: {why}" for worker, why in adapter.problems.items()
        ]
    return list(map(one_line, lines))


_REQUEST_COLUMNS: dict[str, tuple[str, Callable[["RequestStatus"], str]]] = {  # with their alignments
    "state": ("<", lambda request: request.state),
    "age": (">", lambda request: _duration(request.age_seconds)),
    "priority": (">", lambda request: str(request.priority)),
    "pool": ("<", lambda request: one_line(request.pool) or "-"),
    "adapter": ("<", lambda request: one_line(request.adapter) or "-"),
    "worker": ("<", lambda request: one_line(request.worker_id) or "-"),
    "tokens": (">", lambda request: str(request.output_tokens)),
    "trace": ("<", lambda request: request.trace_id),
}


def request_table(requests: Sequence["RequestStatus"], traces: bool = True, pools: bool = False) -> list[str]:
    """A heading and a line for each. The id comes last, where its length moves no other column.

    Pools and adapters get a column only where they tell requests apart, unless `pools` asks for one.
    The table is laid out here because rich takes many seconds over 10,000 rows.
    """
    optional = {
        "pool": pools or len({each.pool for each in requests}) > 1,
        "adapter": any(each.adapter for each in requests),
        "trace": traces,
    }
    columns = []
    for heading, (side, cell) in _REQUEST_COLUMNS.items():
        if optional.get(heading, True):
            cells = [heading, *map(cell, requests)]
            width = max(map(len, cells))
            columns.append([f"{each:{side}{width}}" for each in cells])
    ids = ["id", *(one_line(each.request_id) for each in requests)]
    return ["  ".join(row) for row in zip(*columns, ids, strict=True)]


def operation_lines(operation: "Operation") -> list[str]:
    """What was asked and how it stands, who asked, and then a line for each worker."""
    arrived = operation.arrival_time.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    asked = " ".join([operation.method, *(f"{name}={value}" for name, value in operation.arguments.items())])
    unfinished = operation.state in ("waiting", "running")
    status = f"{operation.state} {'for' if unfinished else 'after'} {_duration(operation.seconds)}"
    if operation.state != "waiting" and 0.1 <= operation.waited_seconds < operation.seconds:
        status += f" ({_duration(operation.waited_seconds)} of it behind other calls)"
    if detail := operation.stage or operation.message:
        status += f": {detail}"
    details = [f"by {_caller(operation.caller)}; trace {operation.trace_id}", status]
    for result in operation.results:
        details.append(f"{result.worker_id}  {'ok' if result.success else 'FAILED'}  {result.message}")
    details += [f"{worker_id}  pending" for worker_id in operation.pending_worker_ids]
    heading = f"{arrived}  {operation.operation_id}  {asked}"
    return [one_line(heading), *(f"  {one_line(each)}" for each in details)]


def _caller(caller: "Caller | None") -> str:
    if caller is None:
        return "the scheduler"
    key = f" with key {caller.key_number}" if caller.key_number else ""
    return caller.address + key + (f", {caller.user_agent}" if caller.user_agent else "")


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f}s" if seconds < 1 else f"{seconds:.1f}s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
