"""Finding where a sequence says the same thing several times in a row."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

LONGEST_PERIOD = 512
_SHORTEST_RUN = 4


@dataclass(frozen=True)
class Run:
    start: int
    period: int
    count: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.period * self.count)

    @property
    def copies(self) -> list[slice]:
        starts = range(self.start, self.span.stop, self.period)
        return [slice(start, start + self.period) for start in starts]


def runs_in(sequence: Sequence[Hashable]) -> list[Run]:
    """The longest come first, and of those the ones with most copies. They may overlap."""
    numbers = {item: number for number, item in enumerate(sequence)}
    codes, runs = np.array([numbers[item] for item in sequence]), []
    for period in range(1, min(len(codes) // 2, LONGEST_PERIOD) + 1):
        agrees = codes[period:] == codes[:-period]
        starts, stops = (
            np.flatnonzero(np.diff(agrees, prepend=False, append=False)).reshape(-1, 2).T
        )
        counts = (stops - starts) // period + 1
        kept = (counts > 1) & (counts * period >= _SHORTEST_RUN)
        runs += [Run(int(x), period, int(n)) for x, n in zip(starts[kept], counts[kept])]
    return sorted(runs, key=lambda run: (-run.period * run.count, run.period))
