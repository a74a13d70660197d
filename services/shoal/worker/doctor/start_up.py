"""The short check before a worker joins, and what the worker does when it fails.

On the triton back end the check runs in a process of its own, before the worker has touched the card or
started other ranks. So a CUDA error leaves the worker unharmed, and all ranks start with one decision.
"""

import logging
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.weights import CheckpointHeaders, RandomWeights
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.doctor.check_process import CheckProcess, one_line
from shoal.worker.doctor.checks import NUMPY_CHECK, Check, fallbacks, resolved, start_up_checks, without
from shoal.worker.doctor.outcome import Status
from shoal.worker.parallel.placement import open_device, place_ranks
from shoal.worker.runner.backends import with_cache_type
from shoal.worker.runner.draft_model import DraftModel
from shoal.worker.runner.limits import served_spec
from shoal.worker.runner.model_runner import ModelRunner

log = logging.getLogger(__name__)

_FAILED_ATTEMPTS = "_SHOAL_FAILED_ATTEMPTS"  # A worker that starts itself again finds their number here.
_ADVICE = "Run `shoal doctor` to learn more. --backend reference is slow, and uses none of these kernels"


class CheckedStart:
    """Each attempt does without more, or without something else, than the one before."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._attempts: list[tuple[str, ...]] = [()]
        self._attempt = int(os.environ.pop(_FAILED_ATTEMPTS, 0))
        self._is_loading = False

    def failed_parts(self) -> dict[str, bool]:
        """For each part that the worker could do without, whether it has to."""
        return {part: part in self._turned_off for parts in self._attempts for part in parts}

    def open_runner(self, folder: Path, released: bool, draft: DraftModel | None = None) -> ModelRunner:
        """Opens the draft model too, and first, because the served model's cache takes the memory left."""
        chosen = resolved(self._settings)
        first_device = resolved(place_ranks(chosen)[0]) if chosen.tensor_parallel > 1 else chosen
        if chosen.backend != "triton":
            _check_against_numpy(chosen)
            if draft:
                draft.open(first_device, released)
            return ModelRunner(folder, self._settings, open_device, released)
        self._attempts += fallbacks(chosen)
        self._check_triton_kernels(folder, chosen)
        if draft:
            with draft.named_in_errors():
                self._check_triton_kernels(draft.folder, draft.settings_beside(chosen))
        if self._turned_off:
            log.warning(
                "SERVING WITHOUT %s, which is slower. Run `shoal doctor`, and please report this",
                _named(self._turned_off).upper(),
            )
        self._is_loading = True
        try:
            if draft:
                draft.open(without(self._turned_off, first_device), released)
            watched = partial(open_device, on_lost_rank=self._after_lost_rank)
            return ModelRunner(folder, without(self._turned_off, self._settings), watched, released)
        except SetupError:
            raise
        except Exception as error:
            log.debug("the model failed to start", exc_info=True)
            reason = f"the model failed to start ({one_line(error)})"
            if self._has_attempts_left:
                self._start_again(reason)
            raise SetupError(f"{reason}. {_ADVICE}") from None
        finally:
            self._is_loading = False

    @property
    def _turned_off(self) -> tuple[str, ...]:
        """The parts that failed. Those that the user turned off are not among them."""
        return self._attempts[self._attempt]

    @property
    def _has_attempts_left(self) -> bool:
        return self._attempt + 1 < len(self._attempts)

    def _check_triton_kernels(self, folder: Path, settings: WorkerSettings) -> None:
        """Moves on to the first attempt that passes."""
        spec = read_spec(folder, settings)
        weights = RandomWeights(spec) if settings.random_weights else CheckpointHeaders(folder, spec)
        if not settings.dtype and spec.dtype in ("float16", "float32"):
            settings = replace(settings, dtype=spec.dtype)
        settings = with_cache_type(spec, settings, weights.is_quantized)
        checks = start_up_checks(served_spec(spec, settings), settings, weights)
        log.info("checking the kernels first: %s", ", ".join(each.name for each in checks))
        # With a short --stall-timeout, a slow compiler would pass for a hang, and cost the worker its graphs.
        with CheckProcess(max(settings.stall_timeout, WorkerSettings.stall_timeout)) as process:
            while reason := _first_failure(process, checks, without(self._turned_off, settings)):
                if not self._has_attempts_left:
                    raise SetupError(f"{reason}. {_ADVICE}")
                self._attempt += 1
                log.error("%s; trying without %s", reason, _named(self._turned_off))

    def _after_lost_rank(self, reason: str) -> None:
        """A rank cannot leave the others in a collective, so its failure to record graphs ends them all."""
        if self._is_loading and self._has_attempts_left:
            self._start_again(f"the model failed to start ({reason})")

    def _start_again(self, reason: str) -> NoReturn:
        """A CUDA error, or a capture that broke off, spoils the process. So a new one takes its place."""
        log.critical("%s; starting again without %s", reason, _named(self._attempts[self._attempt + 1]))
        first_environment = psutil.Process().environ()  # Unlike os.environ, it is as the process began.
        environment = first_environment | {_FAILED_ATTEMPTS: str(self._attempt + 1)}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _check_against_numpy(settings: WorkerSettings) -> None:
    """In this process, as it takes milliseconds. These back ends have nothing to turn off."""
    if (outcome := NUMPY_CHECK.run(settings)).failed:
        advice = _ADVICE if settings.backend == "cpu" else "Run `shoal doctor` to learn more"
        raise SetupError(
            f"the start-up check of the {settings.backend} back end failed ({outcome.detail}). {advice}"
        )


def _first_failure(process: CheckProcess, checks: list[Check], settings: WorkerSettings) -> str | None:
    for check in checks:
        if (outcome := process.run(check, settings)).status is Status.REFUSED:
            raise SetupError(outcome.detail)
        if outcome.failed:
            log.debug("%s", outcome.trace)
            return f"the start-up check failed ({check.name}: {outcome.detail})"
    return None


def _named(parts: tuple[str, ...]) -> str:
    return " and ".join(parts)
