"""The state that every worker should have, and the file that keeps it across restarts."""

import fcntl
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from shoal.common.errors import SetupError
from shoal.common.fingerprints import short
from shoal.v1 import cluster_pb2

FORMAT = 1

# The range of each field of admin.proto's Batching. The wait is in seconds.
LIMIT_RANGES = {
    "max_batch_size": (1, 2**31 - 1),
    "max_batch_tokens": (1, 2**31 - 1),
    "batch_wait_timeout": (0, 60),
    "max_concurrent_batches": (1, 2**31 - 1),
    "max_step_tokens": (1, 131_072),
    "max_running": (1, 65_536),
}


@dataclass(frozen=True)
class WeightsRef:
    source: str  # a hub name or a folder; empty means each worker's own --model
    fingerprint: str
    version: str

    @classmethod
    def of(cls, message: cluster_pb2.Weights) -> "WeightsRef | None":
        return cls(message.source, message.fingerprint, message.version) if message.fingerprint else None

    def message(self) -> cluster_pb2.Weights:
        return cluster_pb2.Weights(**asdict(self))

    def __str__(self) -> str:
        contents = short(self.fingerprint)
        return contents if self.version == contents else f"{self.version} ({contents})"


NO_WEIGHTS = WeightsRef("", "", "")


class UpdateStage(StrEnum):
    ROLLING = "rolling"  # Workers are swapping to the new weights.
    RETURNING = "returning"  # A worker failed to load them, and those that had swapped are going back.
    STOPPED = "stopped"  # The workers could not all go back, so each keeps its weights until the next update.


@dataclass(frozen=True)
class Update:
    """An unfinished update of the weights. It is saved, so that a restarted scheduler can continue it."""

    stage: UpdateStage
    away_from: WeightsRef  # the old weights while rolling, and the new ones while returning


@dataclass(frozen=True)
class DesiredState:
    checkpoint: str  # the fingerprint of the checkpoint that the cluster was started from
    weights: WeightsRef  # that checkpoint's own, or those of its latest update
    paused: bool
    released: bool  # The workers have freed their memory, after ReleaseMemory.
    limits: Mapping[str, int | float]  # only those that Configure has set
    update: Update | None = None

    @property
    def updating(self) -> bool:
        return self.update is not None and self.update.stage is not UpdateStage.STOPPED


INITIAL_STATE = DesiredState("", NO_WEIGHTS, paused=False, released=False, limits={})


def check_limits(limits: Mapping[str, float]) -> None:
    for name, value in limits.items():
        least, most = LIMIT_RANGES[name]
        if not least <= value <= most:
            raise ValueError(f"{name} ({value:g}) must be between {least} and {most:,}")


def default_folder(port: int) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "shoal" / str(port)


class StateFile:
    """state.json. Its folder stays locked against other schedulers until `close` or the process's end."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.expanduser() / "state.json"
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path.parent / "lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise SetupError(f"--state-dir {folder}: another scheduler is using it") from None
        except OSError as error:
            raise SetupError(f"--state-dir {folder}: {error.strerror}") from None

    def close(self) -> None:
        self._lock.close()

    def read(self) -> DesiredState:
        try:
            saved = json.loads(self.path.read_bytes())
            if (version := saved["format"]) != FORMAT:
                raise SetupError(
                    f"{self.path} has format {version!r}, and this release reads only format {FORMAT}"
                )
            return from_json(saved)
        except FileNotFoundError:
            return INITIAL_STATE
        except OSError as error:
            raise SetupError(f"cannot read {self.path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise SetupError(
                f"{self.path} is damaged ({cause}); restore it, or delete it to start afresh"
            ) from None

    def write(self, state: DesiredState) -> None:
        """Atomic: a power failure at any moment leaves either the old file or the new one."""
        temporary = self.path.with_suffix(".new")
        try:
            with temporary.open("w") as file:
                json.dump(to_json(state), file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.path)
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:
            raise SetupError(f"cannot write {self.path}: {error.strerror}") from None


def to_json(state: DesiredState) -> dict[str, Any]:
    return {"format": FORMAT} | {name: value for name, value in asdict(state).items() if value is not None}


def from_json(saved: Any) -> DesiredState:
    try:
        # In strict mode, pydantic builds dataclasses and enums only from JSON text.
        state = TypeAdapter(DesiredState).validate_json(json.dumps(saved), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    check_limits(state.limits)
    if state.released and not state.paused:
        raise ValueError("it is released but not paused")
    return state
