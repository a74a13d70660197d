"""One model of the cluster, with its own workers, queue and desired state."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from shoal.scheduler.desired_state import DesiredState, PoolKind, PoolState
from shoal.scheduler.membership.fleet import Fleet, StateStore


class LivePool:
    """The running counterpart of a `PoolState`. It is also its fleet's `StateStore`."""

    def __init__(
        self,
        saved: PoolState,
        path: Path,
        write: Callable[[PoolState], None],
        make_fleet: Callable[[StateStore], Fleet],
    ) -> None:
        self._saved, self.path, self._write = saved, path, write
        self.withdrawn = False  # True once it is retiring and idle: tokenizers then close their streams.
        self.fleet = make_fleet(self)
        self.dispatcher, self.workers = self.fleet.dispatcher, self.fleet.workers
        self.dispatcher.pool_name = saved.name

    @property
    def name(self) -> str:
        return self._saved.name

    @property
    def retiring(self) -> bool:
        return self._saved.retiring

    @property
    def kind(self) -> PoolKind | None:
        """None until a worker has reported the kind of its model."""
        return self._saved.model.kind if self._saved.model else None

    @property
    def may_generate(self) -> bool:
        return self.kind in (None, PoolKind.GENERATOR)

    @property
    def state(self) -> PoolState:
        """Includes the fleet's desired state, which is ahead of the file if the disk has refused a write."""
        if self._saved.desired is not self.fleet.desired:
            self._saved = replace(self._saved, desired=self.fleet.desired)
        return self._saved

    def adopt(self, state: PoolState) -> None:
        """Puts a state into effect without saving it."""
        self._saved, self.dispatcher.pool_name = state, state.name
        self.withdrawn &= state.retiring
        if state.desired is not self.fleet.desired:
            self.fleet.adopt(state.desired)

    def read(self) -> DesiredState:
        return self._saved.desired

    def write(self, desired: DesiredState) -> None:
        self._write(replace(self._saved, desired=desired))
