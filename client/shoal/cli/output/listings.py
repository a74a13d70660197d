"""How operations and requests are shown. Their texts come from callers, so each is escaped to one line."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.client import Caller, Operation, RequestStatus, WorkerStatus


def one_line(text: str) -> str:
    """Escapes all that is not printable: control codes, line breaks, and marks that reverse the text."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def problem_lines(workers: Sequence["WorkerStatus"]) -> list[str]:
    return [one_line(f"{each.worker_id} {each.state}: {each.problem}") for each in workers if each.problem]


def request_table(requests: Sequence["RequestStatus"], traces: bool = True) -> list[str]:
    """A heading and a line for each. The id comes last, where its length moves no other column.

    It is laid out here because rich takes many seconds over 10,000 rows.
    """
    rows = [("state", "age", "priority", "worker", "tokens", "trace", "id")]
    rows += [
        (
            *(each.state, _duration(each.age_seconds), str(each.priority), one_line(each.worker_id) or "-"),
            *(str(each.output_tokens), each.trace_id, one_line(each.request_id)),
        )
        for each in requests
    ]
    widths = [max(len(row[column]) for row in rows) for column in range(6)]
    alignments = "<>><><" if traces else "<>><>"  # of the columns before the id
    return [
        "  ".join([*(f"{row[i]:{side}{widths[i]}}" for i, side in enumerate(alignments)), row[-1]])
        for row in rows
    ]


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
