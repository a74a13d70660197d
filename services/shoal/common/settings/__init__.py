"""Every service's settings. Each field is a flag, and a variable: `--max-queue` is `SHOAL_MAX_QUEUE`.

The command builds its options from these classes, so this package stays quick to import.
"""

from shoal.common.settings.flags import flag_name
from shoal.common.settings.scheduler import SchedulerSettings
from shoal.common.settings.shared import DEFAULT_MODEL, ModelSettings, PublicSettings, Settings
from shoal.common.settings.tokenizer import TOOL_FORMAT_NAMES, TokenizerSettings
from shoal.common.settings.worker import MAX_EDIT_PASSES, WorkerSettings

__all__ = [
    "DEFAULT_MODEL",
    "MAX_EDIT_PASSES",
    "TOOL_FORMAT_NAMES",
    "ModelSettings",
    "PublicSettings",
    "SchedulerSettings",
    "Settings",
    "TokenizerSettings",
    "WorkerSettings",
    "flag_name",
]
