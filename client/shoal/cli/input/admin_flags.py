"""The flags of `shoal admin`'s commands, which also make a control call and show its result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from shoal.cli.input.flags import AdminPortFlags, AsJson, PoolName, Timeout
from shoal.cli.output.terminal import CommandError, escape_controls, print_json, print_table

if TYPE_CHECKING:
    from shoal.client import ControlResult


@dataclass(frozen=True)
class AdminFlags(AdminPortFlags):
    as_json: AsJson = False
    timeout: Timeout = None

    def show(self, result: "ControlResult") -> None:
        workers = result.results
        failed = sum(not each.success for each in workers)
        if self.as_json:
            print_json(result)
        elif not result.done:
            follow_up = f"shoal admin get-operation {escape_controls(result.operation_id)}"
            print(f"still running; for the outcome: {follow_up}")
        elif workers:
            rows = [(each.worker_id, "ok" if each.success else "FAILED", each.message) for each in workers]
            print_table(("worker", "result", "message"), rows)
            # What concerns no worker, such as a pool without any, follows the workers' messages.
            joined = "".join(f"{each.message} | " for each in workers)
            if result.message.startswith(joined) and (failed or result.success):
                print(escape_controls(result.message.removeprefix(joined)))
        elif result.success:
            print(escape_controls(result.message or "ok"))
        if result.done and not result.success:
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
class OperationFlags(AdminFlags):
    worker_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="How long each worker has. Unset: what suits the call.")
    ] = None
    no_wait: Annotated[bool, Option("--no-wait", help="Return at once, with the operation's id.")] = False

    def call(self, method: str, **arguments: Any) -> None:
        with self.connect(self.timeout) as admin:
            rpc = getattr(admin, method)
            self.show(rpc(worker_timeout=self.worker_timeout, no_wait=self.no_wait, **arguments))


@dataclass(frozen=True)
class ControlFlags(OperationFlags):
    model: PoolName = None

    def call(self, method: str, **arguments: Any) -> None:
        super().call(method, model=self.model, **arguments)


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
