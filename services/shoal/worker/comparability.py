"""What the scheduler compares to tell whether two workers run as fast, and give the same answers."""

import re

from shoal.common.release import THIS_RELEASE
from shoal.common.settings import WorkerSettings


def device_kind(description: str) -> str:
    """A back end's description, less the number of its GPU."""
    return re.sub(r"cuda:\d+", "cuda", description)


def answer_settings(settings: WorkerSettings, description: str) -> str:
    """What shapes an answer besides the weights. The threads and the sizes of steps and caches do not.

    The types of the arithmetic and of the KV cache come from the description, since their defaults depend on
    the weights. So does the use of graphs and tuned kernels, which the start-up check may turn off.
    """
    arithmetic = re.sub(r", (\d+ threads?|threads: \d+)", "", device_kind(description))
    diffusion = (
        settings.diffusion_threshold,
        settings.diffusion_edit_threshold,
        settings.diffusion_max_edit_passes,
    )
    return repr((THIS_RELEASE.version, arithmetic, settings.quantize, settings.grammar_backend, diffusion))
