"""How a step's time depends on its rows, for one model on one device.

A dense model's first rows are nearly free, because the step waits for its weights anyway. With experts they
are not: each new row brings more weights to read. So the curve is measured, and has no assumed form.
"""

from bisect import bisect_left
from dataclasses import dataclass


@dataclass(frozen=True)
class StepTimes:
    rows: tuple[int, ...]  # ascending, and at least two
    seconds: tuple[float, ...]  # for each of those; they never fall

    @classmethod
    def linear(cls, cheap_rows: int) -> "StepTimes":
        """For a device that cannot be timed, where so many rows take as long as reading the weights."""
        return cls((1, 2), (1 + cheap_rows, 2 + cheap_rows))

    def __str__(self) -> str:
        """In milliseconds."""
        pairs = zip(self.rows, self.seconds, strict=True)
        return ", ".join(f"{rows}: {seconds * 1e3:.1f}" for rows, seconds in pairs)

    def compute_bound_beyond(self) -> "StepTimes":
        """The same, except that past the last measurement a step's time is in proportion to its rows."""
        return StepTimes((*self.rows, 2 * self.rows[-1]), (*self.seconds, 2 * self.seconds[-1]))

    def at(self, rows: int) -> float:
        """Between measurements the curve is straight, and beyond the last one it goes straight on."""
        after = bisect_left(self.rows, rows, 1, len(self.rows) - 1)
        share = (rows - self.rows[after - 1]) / (self.rows[after] - self.rows[after - 1])
        return self.seconds[after - 1] + share * (self.seconds[after] - self.seconds[after - 1])

    def row_price(self, rows: int, most_added: int) -> float:
        """The least that an added row costs, as a share of what each of the step's own rows costs.

        The least is over every number of added rows, since with experts many together cost less each.
        """
        own, most = self.at(rows), rows + most_added
        totals = [most, *(each for each in self.rows if rows < each < most)]
        return min((self.at(total) / own - 1) * rows / (total - rows) for total in totals)
