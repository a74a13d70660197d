"""state.json, which keeps the cluster's desired state across restarts. Every release reads every format."""

import fcntl
import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from shoal.common.errors import SetupError
from shoal.scheduler.desired_state import (
    INITIAL_STATE,
    ClusterState,
    DesiredState,
    NamedBy,
    PoolState,
    check_limits,
)

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 2
FORMAT_1_COPY = "state.format-1.json"

_CLUSTER = TypeAdapter(ClusterState)


def default_folder(port: int) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "shoal" / str(port)


class StateFile:
    """Its folder stays locked against other schedulers until `close` or the process's end."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.expanduser() / "state.json"
        self._format_1: bytes | None = None  # the file's contents, while they are still in format 1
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

    def read(self) -> ClusterState:
        try:
            saved = json.loads(contents := self.path.read_bytes())
            if (version := saved["format"]) not in (1, FORMAT):
                raise SetupError(
                    f"{self.path} has format {version!r}, and this release reads only formats 1 and {FORMAT}"
                )
            self._format_1 = contents if version == 1 else None
            return from_json(saved)
        except FileNotFoundError:
            return ClusterState()
        except OSError as error:
            raise SetupError(f"cannot read {self.path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise SetupError(
                f"{self.path} is damaged ({cause}); restore it, or delete it to start afresh"
            ) from None

    def write(self, state: ClusterState) -> None:
        """Release 0.1.0 cannot read format 2, so a file of format 1 is first copied, for the way back."""
        if self._format_1 is not None:
            _write_atomically(copy := self.path.with_name(FORMAT_1_COPY), self._format_1)
            log.info("%s changes to format %d; its earlier contents are in %s", self.path, FORMAT, copy)
            self._format_1 = None
        _write_atomically(self.path, json.dumps(to_json(state), indent=2).encode())


def _write_atomically(path: Path, contents: bytes) -> None:
    """A power failure at any moment leaves either the old file or the new one."""
    temporary = path.with_suffix(".new")
    try:
        with temporary.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def to_json(state: ClusterState) -> dict[str, Any]:
    saved: dict[str, Any] = _CLUSTER.dump_python(state, mode="json", exclude_none=True)
    return {"format": FORMAT} | saved


def from_json(saved: Any) -> ClusterState:
    if saved["format"] == 1:
        state = _from_format_1(_parse(TypeAdapter(DesiredState), saved))
    elif saved["pools"]:
        state = _parse(_CLUSTER, saved)
    else:
        raise ValueError("it has no pool")
    _check(state)
    return state


def _from_format_1(desired: DesiredState) -> ClusterState:
    """Format 1 is the desired state of one pool without a name. Every call was for the whole cluster."""
    new_pools = replace(
        INITIAL_STATE, paused=desired.paused, released=desired.released, limits=desired.limits
    )
    return ClusterState(pools=(PoolState("", NamedBy.WORKER, desired),), new_pools=new_pools)


def _parse(adapter: TypeAdapter[T], saved: Any) -> T:
    try:
        # In strict mode, pydantic builds dataclasses and enums only from JSON text.
        return adapter.validate_json(json.dumps(saved), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _check(state: ClusterState) -> None:
    for desired in (state.new_pools, *(pool.desired for pool in state.pools)):
        check_limits(desired.limits)
        if desired.released and not desired.paused:
            raise ValueError("it is released but not paused")
    names = [pool.name for pool in state.pools] + [pool.name for pool in state.retired]
    if len(set(names)) < len(names):
        raise ValueError("two pools have the same name")
    if all(pool.retiring for pool in state.pools):
        raise ValueError("every pool is retiring")
    for name, pool in state.moved_names.items():
        if not state.pool(pool):
            raise ValueError(f"the name {name!r} leads to {pool!r}, which is not among the pools")
