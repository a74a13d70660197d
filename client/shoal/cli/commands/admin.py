"""`shoal admin`: a command for each call of AdminService."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from shoal.checkpoint.gguf.names import is_gguf
from shoal.cli.input.admin_flags import AdminFlags, ControlFlags, LimitFlags, OperationFlags
from shoal.cli.input.flags import ConstraintFlags, PoolName, name_option
from shoal.cli.input.signatures import Command, grouped
from shoal.cli.output.cluster import print_cluster
from shoal.cli.output.listings import operation_lines, request_table
from shoal.cli.output.terminal import CommandError, note, print_json

if TYPE_CHECKING:
    from shoal.client import RequestStatus

LARGEST_PAGE = 1_000

app = typer.Typer(help="Inspect and control the cluster.", no_args_is_help=True, rich_markup_mode=None)


def command(function: Command) -> Command:
    return app.command()(grouped(function))


def _for_workers(source: str) -> str:
    """Makes a local path absolute, because the workers have another working directory."""
    try:
        is_folder = any(path and Path(path).is_dir() for path in (source, source.rpartition(":")[0]))
        is_local = is_folder or (is_gguf(source) and Path(source).exists())
        return str(Path(source).absolute()) if is_local else source
    except OSError as error:
        raise CommandError(f"cannot read {source}: {error.strerror}") from None


@command
def get_cluster(*, model: PoolName = None, flags: AdminFlags) -> None:
    """Show the state of every worker, pool and adapter."""
    with flags.connect(flags.timeout) as admin:
        cluster = admin.get_cluster(model=model)
    if flags.as_json:
        print_json(cluster)
    else:
        print_cluster(cluster)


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
    flags.call("update_weights", source=_for_workers(source), version=version)


@command
def load_adapter(
    *,
    source: Annotated[str, Argument(metavar="SOURCE", help="A hub NAME[@REVISION], or a workers' folder.")],
    name: Annotated[str, name_option("--name", "What requests give as their model.")],
    flags: ControlFlags,
) -> None:
    """Give a LoRA adapter to every worker of a pool, or to none."""
    with flags.explaining_old_schedulers("LoadAdapter"):
        flags.call("load_adapter", source=_for_workers(source), name=name)


@command
def unload_adapter(
    name: Annotated[str, Argument(metavar="NAME", help="Its --name in load-adapter.")], flags: ControlFlags
) -> None:
    """Take an adapter out of use. Running requests end on it."""
    with flags.explaining_old_schedulers("UnloadAdapter"):
        flags.call("unload_adapter", name=name)


@command
def move_name(
    *,
    name: Annotated[str, Argument(metavar="NAME", help="A served name, which may be a new one.")],
    model: Annotated[str, name_option("--model", "The pool that it moves to.", "POOL")],
    flags: OperationFlags,
) -> None:
    """Make a served name mean another pool. Running requests stay where they are."""
    with flags.explaining_old_schedulers("MoveName"):
        flags.call("move_name", name=name, model=model)


@command
def retire_model(
    model: Annotated[str, Argument(metavar="POOL", help="As get-cluster shows it.")], flags: OperationFlags
) -> None:
    """Stop serving a pool, wait for its requests to end, and forget its state."""
    with flags.explaining_old_schedulers("RetireModel"):
        flags.call("retire_model", model=model)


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
    """JsonRecord a profile in each worker's profile folder."""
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
    model: PoolName = None,
    flags: AdminFlags,
) -> None:
    """Show the open requests, oldest first."""
    requests: list[RequestStatus] = []
    deadline = None if flags.timeout is None else time.monotonic() + flags.timeout
    token, timeout = "", flags.timeout
    with flags.connect(None) as admin, flags.explaining_old_schedulers("ListRequests"):
        while True:
            size = LARGEST_PAGE if limit is None else min(LARGEST_PAGE, limit - len(requests))
            page = admin.list_requests(page_size=size, page_token=token, model=model, timeout=timeout)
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
