"""`shoal admin`: a command for each call of AdminService."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from shoal.checkpoint.gguf.names import is_gguf
from shoal.cli.input.flags import AdminPortFlags, AsJson, Command, ConstraintFlags, Timeout, grouped
from shoal.cli.output.listings import operation_lines, problem_lines, request_table
from shoal.cli.output.terminal import (
    CommandError,
    escape_controls,
    name_weights,
    note,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from shoal.client import ControlResult, RequestStatus, WorkerStatus

LARGEST_PAGE = 1_000

_COLUMNS: dict[str, Callable[["WorkerStatus"], object]] = {
    "worker": lambda worker: worker.worker_id,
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

app = typer.Typer(help="Inspect and control the cluster.", no_args_is_help=True, rich_markup_mode=None)


def command(function: Command) -> Command:
    return app.command()(grouped(function))


@dataclass(frozen=True)
class AdminFlags(AdminPortFlags):
    as_json: AsJson = False
    timeout: Timeout = None

    def show(self, result: "ControlResult") -> None:
        workers = result.results
        if self.as_json:
            print_json(result)
        elif not result.done:
            follow_up = f"shoal admin get-operation {escape_controls(result.operation_id)}"
            print(f"still running; for the outcome: {follow_up}")
        elif workers:
            rows = [(each.worker_id, "ok" if each.success else "FAILED", each.message) for each in workers]
            print_table(("worker", "result", "message"), rows)
        elif result.success:
            print(escape_controls(result.message or "ok"))
        if result.done and not result.success:
            failed = sum(not each.success for each in workers)
            raise CommandError(f"failed on {failed} of {len(workers)} workers" if failed else result.message)

    @contextmanager
    def explaining_old_schedulers(self, method: str) -> Iterator[None]:
        from shoal.client import ShoalError

        try:
            yield
        except ShoalError as error:
            if error.code.name != "UNIMPLEMENTED":
                raise
            raise CommandError(
                f"{self.admin_address} does not serve {method}: its scheduler is of release 0.1.0 and needs"
                " an upgrade, or it is not the admin port"
            ) from None


@dataclass(frozen=True)
class ControlFlags(AdminFlags):
    worker_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="How long each worker has. Unset: what suits the call.")
    ] = None
    no_wait: Annotated[bool, Option("--no-wait", help="Return at once, with the operation's id.")] = False

    def call(self, method: str, **arguments: Any) -> None:
        with self.connect(self.timeout) as admin:
            rpc = getattr(admin, method)
            self.show(rpc(worker_timeout=self.worker_timeout, no_wait=self.no_wait, **arguments))


def _limit(help: str, metavar: str = "N") -> Any:
    """A flag with no environment variable, since the variable of its name is a service's start-up value."""
    return Option(help=help, metavar=metavar, envvar=[], show_envvar=False)


@dataclass(frozen=True)
class LimitFlags:
    max_batch_size: Annotated[int | None, _limit("The most requests in one batch to a worker.")] = None
    max_batch_tokens: Annotated[int | None, _limit("The most prompt tokens in one batch.")] = None
    batch_wait_timeout: Annotated[float | None, _limit("How long a batch may wait to fill.", "SECONDS")] = (
        None
    )
    max_concurrent_batches: Annotated[int | None, _limit("Batches that a worker has not started.")] = None
    max_step_tokens: Annotated[int | None, _limit("The most tokens in one forward pass.")] = None
    max_running: Annotated[int | None, _limit("The most sequences that a worker runs at once.")] = None


@command
def get_cluster(flags: AdminFlags) -> None:
    """Show every worker's state."""
    with flags.connect(flags.timeout) as admin:
        cluster = admin.get_cluster()
    if flags.as_json:
        print_json(cluster)
        return
    print_table(list(_COLUMNS), [[cell(each) for cell in _COLUMNS.values()] for each in cluster.workers])
    if problems := problem_lines(cluster.workers):
        print("", *problems, sep="\n")
    members = sum(each.state != "refused" for each in cluster.workers)
    state = "paused" if cluster.paused else "running"
    weights = escape_controls(name_weights(cluster.weights_version, cluster.weights_fingerprint)) or "none"
    print(f"\n{state}; workers: {members}; queued requests: {cluster.queued_requests}; weights: {weights}")
    limits = {name: value for name, value in asdict(cluster.batching).items() if value is not None}
    print("limits:", ", ".join(f"{name.replace('_', '-')} {value}" for name, value in limits.items()))


@command
def flush_cache(flags: ControlFlags) -> None:
    """Forget cached prefixes and compiled grammars."""
    flags.call("flush_cache")


@command
def update_weights(
    *,
    source: Annotated[
        str,
        Argument(metavar="SOURCE", help="A hub NAME[:TAG][@REVISION], or a workers' folder or .gguf file."),
    ],
    version: Annotated[
        str | None,
        Option("--weights-version", "--version", metavar="LABEL", help="What completions will carry."),
    ] = None,
    flags: ControlFlags,
) -> None:
    """Swap the weights on every worker, or on none."""
    try:  # The workers have another working directory.
        is_folder = any(path and Path(path).is_dir() for path in (source, source.rpartition(":")[0]))
        if is_folder or (is_gguf(source) and Path(source).exists()):
            source = str(Path(source).absolute())
    except OSError as error:
        raise CommandError(f"cannot read {source}: {error.strerror}") from None
    flags.call("update_weights", source=source, version=version)


@command
def pause(
    *,
    mode: Annotated[
        Literal["freeze", "requeue", "abort"], Option(help="What happens to running requests.")
    ] = "freeze",
    flags: ControlFlags,
) -> None:
    """Stop generation. New requests wait."""
    flags.call("pause", mode=mode)


@command
def resume(flags: ControlFlags) -> None:
    """Undo pause and release-memory."""
    flags.call("resume")


@command
def release_memory(flags: ControlFlags) -> None:
    """Free a paused cluster's weights and KV cache."""
    flags.call("release_memory")


@command
def abort_requests(
    *,
    id_prefix: Annotated[str | None, Option(metavar="TEXT", help="Those whose ids start with this.")] = None,
    everything: Annotated[bool, Option("--all", help="Every request.")] = False,
    flags: ControlFlags,
) -> None:
    """End requests, queued or running."""
    flags.call("abort_requests", id_prefix=id_prefix, all=everything)


@command
def configure(
    *,
    limits: LimitFlags,
    reset: Annotated[bool, Option("--reset", help="First return all to their start-up values.")] = False,
    flags: ControlFlags,
) -> None:
    """Change batching limits."""
    flags.call("configure", reset=reset, **asdict(limits))


@command
def prepare_grammar(constraint: ConstraintFlags, flags: ControlFlags) -> None:
    """Compile a grammar ahead of its use."""
    flags.call("prepare_grammar", **constraint.arguments())


@command
def profile(
    *,
    steps: Annotated[int, Option(metavar="N", help="How many forward passes to record.")] = 10,
    flags: ControlFlags,
) -> None:
    """Record a profile in each worker's profile folder."""
    flags.call("profile", steps=steps)


@command
def drain(
    *,
    worker_ids: Annotated[list[str], Argument(metavar="WORKER_ID...", help="As get-cluster shows them.")],
    undo: Annotated[bool, Option("--undo", help="Put them back to work.")] = False,
    flags: ControlFlags,
) -> None:
    """Move workers' requests away and send them no more."""
    flags.call("drain", worker_ids=worker_ids, undo=undo)


@command
def get_operation(
    operation_id: Annotated[str, Argument(metavar="ID", help="What --no-wait printed.")], flags: AdminFlags
) -> None:
    """Show the outcome of a recent call."""
    with flags.connect(flags.timeout) as admin:
        flags.show(admin.get_operation(operation_id))


@command
def list_operations(
    *,
    limit: Annotated[int, Option(min=1, max=1_000, metavar="N", help="How many finished ones to show.")] = 20,
    flags: AdminFlags,
) -> None:
    """Show recent control calls, and the progress of those under way."""
    with flags.connect(flags.timeout) as admin, flags.explaining_old_schedulers("ListOperations"):
        operations = admin.list_operations(limit=limit)
    if flags.as_json:
        print_json({"operations": operations})
    else:
        print("\n\n".join("\n".join(operation_lines(each)) for each in operations) or "no operations")


@command
def list_requests(
    *,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Only the oldest N. Unset: all.")] = None,
    flags: AdminFlags,
) -> None:
    """Show the open requests, oldest first."""
    requests: list[RequestStatus] = []
    deadline = None if flags.timeout is None else time.monotonic() + flags.timeout
    token, timeout = "", flags.timeout
    with flags.connect(None) as admin, flags.explaining_old_schedulers("ListRequests"):
        while True:
            size = LARGEST_PAGE if limit is None else min(LARGEST_PAGE, limit - len(requests))
            page = admin.list_requests(page_size=size, page_token=token, timeout=timeout)
            requests += page.requests
            if not (token := page.next_page_token) or len(requests) == limit:
                break
            timeout = None if deadline is None else max(0, deadline - time.monotonic())
    if flags.as_json:
        print_json({"requests": requests})
    else:
        print("\n".join(request_table(requests)) if requests else "no requests")
    if token:
        note(f"there are more than these {limit:,}; without --limit, all are shown")
