"""`shoal top`: the cluster at a glance, from one GetCluster and ListRequests after another."""

import os
import select
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from shoal.cli.input.flags import AdminPortFlags, PoolName
from shoal.cli.input.signatures import grouped
from shoal.cli.output.listings import one_line, problem_lines, request_table
from shoal.cli.output.terminal import escape_controls, first_few

if TYPE_CHECKING:
    from rich.console import RenderableType

    from shoal.client import Cluster, Pool, RequestStatus, WorkerStatus

OLDEST_SHOWN = 5
ADAPTERS_SHOWN = 8

_STATE_COLOURS = {"ready": "green", "unresponsive": "red", "failed": "red", "refused": "red"}
_NUMBERS = ("running", "waiting", "KV used", "KV cached", "cache hits", "in/s", "out/s")


@dataclass(frozen=True)
class ClusterSample:
    cluster: "Cluster"
    time: float
    oldest: Sequence["RequestStatus"] | None = ()  # None: the scheduler is too old to list them


@grouped
def top(
    *,
    interval: Annotated[float, Option(min=0.05, max=3600, metavar="SECONDS", help="Between updates.")] = 1,
    once: Annotated[bool, Option("--once", help="Print one view and end, as in a pipe.")] = False,
    model: PoolName = None,
    port: AdminPortFlags,
) -> None:
    """Watch the workers, the queue, KV use, cache hits, tokens a second and the oldest requests. q leaves."""
    from rich.console import Console
    from rich.live import Live

    from shoal.client import ShoalError

    with port.connect(30) as admin:

        def sample() -> ClusterSample:
            asked = time.monotonic()  # A frozen worker delays the reply, but not the others' counts.
            cluster = admin.get_cluster(model=model)
            try:
                oldest = admin.list_requests(page_size=OLDEST_SHOWN, model=model).requests
                return ClusterSample(cluster, asked, oldest)
            except ShoalError as error:
                if error.code.name != "UNIMPLEMENTED":
                    raise
                return ClusterSample(cluster, asked, None)

        last = before = sample()
        console = Console(width=None if sys.stdout.isatty() else 200)
        if once or not console.is_interactive:
            time.sleep(interval)
            console.print(view(port.admin_address, sample(), before))
            return
        live = Live(view(port.admin_address, last, before), console=console, screen=True, auto_refresh=False)
        with _keyboard() as wait_for_quit, live:
            while not wait_for_quit(interval):
                problem = ""
                try:
                    before, last = last, sample()
                except ShoalError as error:
                    before, problem = last, f"{time.monotonic() - last.time:.0f} s out of date: {error}"
                live.update(view(port.admin_address, last, before, problem), refresh=True)


def view(address: str, now: ClusterSample, before: ClusterSample, problem: str = "") -> "RenderableType":
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    cluster = now.cluster
    numbers = (Column(name.replace(" ", "\n"), justify="right", no_wrap=True) for name in _NUMBERS)
    table = Table(Column("worker", overflow="fold"), Column("state", no_wrap=True), *numbers)
    table.add_column("shoal", no_wrap=True)
    table.box, table.pad_edge, table.collapse_padding = None, False, True
    # The total comes first, where a long list cannot push it off the screen.
    table.add_row("all", "", *_figures(cluster.workers, now, before), style="bold")
    has_several = len(cluster.pools) > 1

    def add_workers(workers: Sequence["WorkerStatus"], indent: str = "") -> None:
        for each in workers:
            state = Text(each.state, _STATE_COLOURS.get(each.state, "yellow"))
            version = Text(one_line(each.shoal_version) or "-")
            name = Text(indent + one_line(each.worker_id))
            table.add_row(name, state, *_figures([each], now, before), version)

    grouped_pools = cluster.pools if has_several else ()
    for pool in grouped_pools:
        members = [each for each in cluster.workers if each.pool == pool.name]
        table.add_row(Text(one_line(pool.name)), "", *_figures(members, now, before), style="bold")
        add_workers(members, "  ")
    add_workers([each for each in cluster.workers if all(each.pool != pool.name for pool in grouped_pools)])
    running, workers, queue, weights = _facts(cluster, cluster.workers)
    facts = [address, running, workers, queue, weights]
    if has_several:  # The state and the weights are each pool's own.
        facts = [address, f"pools {len(cluster.pools)}", workers, queue]
    below = [Text(line, "red") for line in problem_lines(cluster)]
    if lines := _pool_lines(cluster):
        below += [Text(), *map(Text, lines)]
    if now.oldest is None:
        below += [Text(), Text("this scheduler is of release 0.1.0, which lists no requests", "dim")]
    elif now.oldest:
        below += [Text(), Text("oldest requests", "bold")]
        lines = request_table(now.oldest, traces=False, pools=has_several)
        below += [Text(line, no_wrap=True, overflow="ellipsis") for line in lines]
    heading = Text(one_line("   ".join(facts)), "bold")
    return Group(heading, Text(escape_controls(problem), "red"), table, *below)


def _facts(pool: "Cluster | Pool", workers: Sequence["WorkerStatus"]) -> list[str]:
    return [
        "PAUSED" if pool.paused else "running",
        f"workers {sum(each.state != 'refused' for each in workers)}",
        f"queue {pool.queued_requests:,}",
        f"weights {pool.weights_version or '-'}",
    ]


def _pool_lines(cluster: "Cluster") -> list[str]:
    """Each pool's names and state, if there are several, and its adapters, with those in a slot first."""
    lines, has_several = [], len(cluster.pools) > 1
    for pool in cluster.pools:
        if has_several:
            names = ", ".join(pool.served_names) or "no name"
            title = pool.name if names == pool.name else f"{pool.name} as {names}"
            members = [each for each in cluster.workers if each.pool == pool.name]
            lines.append("   ".join([title, *_facts(pool, members)]))
        if adapters := sorted(pool.adapters, key=lambda each: not each.slotted_worker_ids):
            slotted = sum(bool(each.slotted_worker_ids) for each in adapters)
            names = first_few([each.name for each in adapters], ADAPTERS_SHOWN)
            lines.append(f"{'  ' * has_several}adapters {len(adapters):,} ({slotted:,} in slots): {names}")
    return list(map(one_line, lines))


def _figures(workers: Sequence["WorkerStatus"], now: ClusterSample, before: ClusterSample) -> list[str]:
    def total(name: str) -> int:
        return sum(getattr(each, name) for each in workers)

    def share(part: str, whole: str) -> str:
        return f"{total(part) / total(whole):.0%}" if total(whole) else "-"

    def rate(name: str) -> str:
        """A worker that is new, has restarted, or was silent in either sample has no rate."""
        old = {each.worker_id: each for each in before.cluster.workers if each.state != "unresponsive"}
        pairs = [(each, old.get(each.worker_id)) for each in workers if each.state != "unresponsive"]
        gains = [getattr(new, name) - getattr(was, name) for new, was in pairs if was]
        gains = [gain for gain in gains if gain >= 0]
        return f"{sum(gains) / (now.time - before.time):,.0f}" if gains and now.time > before.time else "-"

    return [
        *(f"{total(name):,}" for name in ("running_requests", "waiting_requests")),
        *(share(name, "kv_capacity_tokens") for name in ("kv_used_tokens", "kv_cached_tokens")),
        share("cached_prompt_tokens", "prompt_tokens"),
        *(rate(name) for name in ("prompt_tokens", "generated_tokens")),
    ]


@contextmanager
def _keyboard() -> Iterator[Callable[[float], bool | None]]:
    """Yields a function that waits for some seconds, and returns true as soon as q is pressed."""
    if sys.platform == "win32" or not sys.stdin.isatty():
        yield time.sleep
        return
    import termios
    import tty

    def wait_for_quit(seconds: float) -> bool:
        end = time.monotonic() + seconds
        while select.select([sys.stdin], [], [], max(0, end - time.monotonic()))[0]:
            if not (keys := os.read(sys.stdin.fileno(), 100)) or b"q" in keys.lower():
                return True
        return False

    saved = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield wait_for_quit
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, saved)
