"""The choices that a user or the start-up check makes about how the back end runs."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class KernelOptions:
    graphs: bool = True  # Without them, every kernel of every step is launched from Python.
    tuned: bool = True  # Without this, kernels keep their plainest tiles, and nothing is timed on the card.
    deterministic: bool = False  # Every sum has one order, whatever else the step holds.
    dtype: str | None = None  # what the model computes in, if not its config's type

    @property
    def remark(self) -> str:
        """For the end of the back end's description, which names only what is not the default."""
        unusual = {
            "no graphs": not self.graphs,
            "no tuning": not self.tuned,
            "deterministic": self.deterministic,
        }
        return "".join(f", {name}" for name, holds in unusual.items() if holds)
