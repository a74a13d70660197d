"""`shoal doctor`: checks this machine, and prints what it finds as it goes."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.cli.input import settings_flags
from shoal.cli.input.flags import AsJson
from shoal.cli.input.signatures import with_parameters
from shoal.cli.output.terminal import escape_controls, print_json, requiring_server_extra
from shoal.common.settings import WorkerSettings

if TYPE_CHECKING:
    from shoal.worker.doctor.examination import Report, Result

# The flags of a worker that change what is checked. None is a secret, so a report shows them all.
_WORKER_FLAGS = (
    *("device", "backend", "threads", "tensor_parallel", "dtype", "kv_cache_dtype"),
    *("no_graphs", "no_tuning", "deterministic", "stall_timeout"),
)


def _doctor(words: list[str] | None, as_json: bool, **flags: Any) -> None:
    """Check that this machine computes correctly, and say what to do if it does not. It downloads nothing."""
    settings = WorkerSettings(**settings_flags.field_values(flags))
    with requiring_server_extra():
        from shoal.worker.host.threads import prepare_process

        prepare_process(settings)

        from shoal.worker.doctor.examination import examine
    if as_json:
        report = examine(settings, words or (), lambda _: None, lambda _: None)
        print_json(_as_plain_values(report, flags))
    else:
        report = examine(settings, words or (), _print_machine, _print_result)
        _print("\n".join(["", report.verdict, *report.advice]))
    raise typer.Exit(0 if report.healthy else 1)


def _print_machine(facts: dict[str, str]) -> None:
    _print("".join(f"{label:15}{text}\n" for label, text in facts.items()))


def _print_result(result: "Result") -> None:
    status = result.outcome.status.upper() if result.outcome.failed else result.outcome.status
    _print(f"{status:9}{result.name:37}{result.outcome.detail}")


def _print(text: str) -> None:
    print(escape_controls(text), flush=True)


def _as_plain_values(report: "Report", flags: dict[str, Any]) -> dict[str, Any]:
    checks = [
        {
            "name": each.name,
            "status": each.outcome.status,
            "detail": _without_home(each.outcome.detail),
            "seconds": round(each.seconds, 2),
            "trace": _without_home(each.outcome.trace),
        }
        for each in report.results
    ]
    summary = {"healthy": report.healthy, "verdict": _without_home(report.verdict), "advice": report.advice}
    machine = {label: _without_home(text) for label, text in report.machine.items()}
    return summary | {"flags": flags, "machine": machine, "checks": checks}


def _without_home(text: str) -> str:
    """The home folder's path usually holds the user's name."""
    return text.replace(f"{Path.home()}/", "~/")


def _parameters() -> list[inspect.Parameter]:
    keyword, every = inspect.Parameter.KEYWORD_ONLY, settings_flags.fields_of(WorkerSettings)
    words = typer.Argument(metavar="[WORD]...", help="Run only the checks whose names hold one of these.")
    return [
        inspect.Parameter("words", keyword, default=None, annotation=Annotated[list[str] | None, words]),
        *(settings_flags.parameter(every[name]) for name in _WORKER_FLAGS),
        inspect.Parameter("as_json", keyword, default=False, annotation=AsJson),
    ]


doctor = with_parameters(_doctor, _parameters())
