"""`shoal doctor`: describes the machine, runs every check, and finds by trying which flags avoid a fault."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings, flag_name
from shoal.worker.doctor import machine
from shoal.worker.doctor.check_process import CallFailedError, CheckProcess
from shoal.worker.doctor.checks import OPTIONAL_PARTS, Check, all_checks, fallbacks, resolved
from shoal.worker.doctor.outcome import Outcome, Status
from shoal.worker.doctor.trials import ADAPTED, ENCODERS, QUANTIZED
from shoal.worker.host.gpus import gpu_warning

# After so many crashes, the other checks are skipped. Each crash costs a new process, and a fault in a common
# kernel would crash nearly every check.
_MOST_LOST_PROCESSES = 4
_REPORT = "Please report this, with the output of `shoal doctor --json`."


@dataclass(frozen=True)
class Result:
    name: str
    outcome: Outcome
    seconds: float


@dataclass
class Report:
    healthy: bool = False
    verdict: str = ""
    advice: list[str] = field(default_factory=list)
    machine: dict[str, str] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)


def examine(
    settings: WorkerSettings,
    words: Sequence[str],
    on_machine: Callable[[dict[str, str]], None],
    on_result: Callable[[Result], None],
) -> Report:
    """`words` choose checks by their names. The callbacks get each part of the report once it is known."""
    report = Report(machine=machine.describe_host())
    with CheckProcess(settings.stall_timeout) as process:
        try:
            settings, warning = _describe_machine(process, settings, report.machine)
        except CallFailedError as failure:
            return _not_started(report, failure.outcome)
        finally:
            on_machine(report.machine)
        checks = _chosen(all_checks(settings), words)
        for result in _run_checks(process, checks, settings):
            report.results.append(result)
            on_result(result)
        outcomes = [each.outcome for each in report.results]
        failed = [(check, outcome) for check, outcome in zip(checks, outcomes, strict=True) if outcome.failed]
        passed = f"{sum(each.status is Status.OK for each in outcomes)} of {len(checks)} checks passed"
        if failed:
            report.verdict = (
                f"{len(failed)} of {len(checks)} checks failed on the {settings.backend} back end."
            )
            report.advice = _advise(process, failed, settings)
        elif warning:
            report.verdict = f"{passed}, but a worker would be slow here."
        else:
            report.healthy = True
            report.verdict = f"{passed}. {'The others were not run' if words else 'This machine can serve'}."
        report.advice += [f"{warning}."] if warning else []
    return report


def _chosen(checks: list[Check], words: Sequence[str]) -> list[Check]:
    for word in words:
        if not any(word.lower() in each.name.lower() for each in checks):
            raise SetupError(
                f"no check's name holds {word!r}; they are: {'; '.join(each.name for each in checks)}"
            )
    return [each for each in checks if any(word.lower() in each.name.lower() for word in words or [""])]


def _describe_machine(
    process: CheckProcess, settings: WorkerSettings, facts: dict[str, str]
) -> tuple[WorkerSettings, str | None]:
    """Adds to the facts as far as it gets. Gives the resolved settings, and any warning about the card."""
    for label, describe in (("Processor", machine.describe_processor), ("Card", machine.describe_cards)):
        try:
            facts |= process.call(describe)
        except CallFailedError as failure:  # The chosen back end may need nothing of what failed.
            facts[label] = f"unknown: {failure}"
    warning = process.call(gpu_warning, settings.device, settings.backend)
    settings = process.call(resolved, settings)
    if settings.device != "cpu":
        facts |= process.call(machine.describe_card_memory, settings.device)
    facts["Back end"] = process.open_kernels(settings)
    return settings, warning


def _not_started(report: Report, outcome: Outcome) -> Report:
    report.verdict = f"A worker cannot start: {outcome.detail}."
    report.results.append(Result("starting", outcome, 0))
    if outcome.status is not Status.REFUSED:  # A refusal says itself what would work.
        report.advice = ["Try --backend reference, or --device cpu.", _REPORT]
    return report


def _run_checks(process: CheckProcess, checks: Sequence[Check], settings: WorkerSettings) -> Iterator[Result]:
    lost = 0
    for check in checks:
        began = time.monotonic()
        if lost >= _MOST_LOST_PROCESSES:
            outcome = Outcome(Status.SKIPPED, "earlier checks crashed or hung")
        elif (outcome := process.run(check, settings)).status is Status.HUNG:
            lost = _MOST_LOST_PROCESSES
        elif outcome.status is Status.REFUSED and check.flags.get("kv_cache_dtype"):
            outcome = outcome._replace(status=Status.SKIPPED)  # A worker would refuse that type too.
        elif outcome.failed and outcome.status is not Status.WRONG:
            lost += 1
        yield Result(check.name, outcome, time.monotonic() - began)


def _advise(
    process: CheckProcess, failed: Sequence[tuple[Check, Outcome]], settings: WorkerSettings
) -> list[str]:
    if refusals := [outcome.detail for _, outcome in failed if outcome.status is Status.REFUSED]:
        return [f"{each}." for each in dict.fromkeys(refusals)]
    checks = [check for check, _ in failed]
    advice = []
    if flags := _passing_flags(process, checks, settings):
        words = " ".join(
            flag_name(name) + ("" if value is True else f" {value}") for name, value in flags.items()
        )
        advice.append(f"Start workers with {words}, with which the failed checks pass.")
    elif features := _features_to_avoid(checks, settings):
        advice.append(f"Do not use {', or '.join(features)}.")
    elif settings.backend != "reference":
        advice.append("Start workers with --backend reference, which is slow and uses none of these kernels.")
    else:
        advice.append("torch itself computes wrongly here. Reinstall it, or try another machine.")
    return [*advice, _REPORT]


def _passing_flags(
    process: CheckProcess, checks: Sequence[Check], settings: WorkerSettings
) -> dict[str, Any] | None:
    """The mildest flags with which all these checks pass."""
    ways: list[dict[str, Any]] = [
        {OPTIONAL_PARTS[each]: True for each in parts} for parts in fallbacks(settings)
    ]
    if settings.backend == "triton" and settings.device != "cpu":
        ways += [{"dtype": each} for each in ("float16", "float32") if each != settings.dtype]
    for flags in ways:
        changed = replace(settings, **flags)
        if any(each.own_settings(changed) == each.own_settings(settings) for each in checks):
            continue  # A check has failed with these flags already.
        outcomes = (process.run(each, changed) for each in checks)
        if not (failure := next((each for each in outcomes if each.failed), None)):
            return flags
        if failure.status is Status.HUNG:  # Every further try could take minutes too.
            break
    return None


def _features_to_avoid(checks: Sequence[Check], settings: WorkerSettings) -> list[str]:
    """Empty, unless each of the checks is of something that a user may do without."""
    features = []
    for check in checks:
        if cache_type := check.flags.get("kv_cache_dtype"):
            features.append(f"--kv-cache-dtype {cache_type}")
        elif check.trial in QUANTIZED:
            features.append(f"{check.trial.rpartition(' ')[0]} weights")
        elif check.trial in ADAPTED:
            features.append("adapters")
        elif check.trial in ENCODERS.values():
            features.append("embedders and rerankers")
        elif check.starts_ranks:
            features.append("--tensor-parallel")
        elif check.compares_batchings and settings.deterministic:
            features.append("--deterministic")
        else:
            return []
    return list(dict.fromkeys(features))
