"""The choices that a user or the start-up check makes about how the back end runs."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class KernelOptions:
    graphs: bool = True  # Without them, every kernel of every step is launched from Python.
    tuned: bool = True  # Without this, kernels keep their plainest tiles, and nothing is timed on the card.
    deterministic: bool = False  # Every sum has one order, whatever else the step holds.
    dtype: str | None = None  # what the model computes in, if not its config's type
