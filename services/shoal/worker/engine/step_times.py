"""How a step's time depends on its rows, for one model on one device.

A dense model's first rows are nearly free, because the step waits for its weights anyway. With experts they
are not: each new row brings more weights to read. So the curve is measured, and has no assumed form.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class StepTimes:
    rows: tuple[int, ...]  # ascending, and at least two
    seconds: tuple[float, ...]  # for each of those; they never fall

    @classmethod
    def linear(cls, cheap_rows: int) -> "StepTimes":
        """For a device that cannot be timed, where so many rows take as long as reading the weights."""
        return cls((1, 2), (1 + cheap_rows, 2 + cheap_rows))

    def at(self, rows: ArrayLike) -> NDArray[np.float64]:
        """Beyond the last measurement, the line through the last two goes on."""
        slope = (self.seconds[-1] - self.seconds[-2]) / (self.rows[-1] - self.rows[-2])
        beyond = np.maximum(np.subtract(rows, self.rows[-1]), 0)
        return np.asarray(np.interp(np.asarray(rows), self.rows, self.seconds) + slope * beyond)

    def row_price(self, rows: int, most_added: int) -> float:
        """The least that an added row costs, as a share of what each of the step's own rows costs.

        The least is over every number of added rows, since with experts many together cost less each.
        """
        added = np.array([most_added, *(each - rows for each in self.rows if 0 < each - rows < most_added)])
        return float(((self.at(rows + added) / self.at(rows) - 1) * rows / added).min())
