"""What an op demands of the integers in one of its inputs, such as indices within an axis."""

from dataclasses import dataclass

import numpy as np

from rocfuse.types.datatypes import Array
from rocfuse.types.extents.symbolic import surely

Range = tuple[int, int]
"""The least and the greatest value that is allowed. They may be symbolic."""


@dataclass(frozen=True)
class Demand:
    input: int
    complaint: str
    """The error message. The value that fails takes the place of `{}`."""
    ranges: tuple[Range, ...] = ()
    """There is one for all elements, or one per place on the last axis. With none, only 0 fails."""

    @property
    def harmless(self) -> int:
        """A value that passes, if any does."""
        if not self.ranges:
            return 1
        return next((least for least, _ in self.ranges if surely(least > 0)), 0)

    @property
    def can_be_met(self) -> bool:
        """Whether `harmless` is sure to pass. No index is inside an empty axis."""
        n = self.harmless
        return all(surely(low <= n) and surely(n <= high) for low, high in self.ranges)

    def is_met(self, values: Array) -> bool:
        """Whether all `values`, which may be symbolic, pass for every value of the symbols."""
        if not self.ranges:
            return all(surely(n > 0) or surely(n < 0) for n in _distinct(values))
        return all(surely(n >= low) and surely(n <= high) for n, low, high in self._ends(values))

    def objection(self, values: Array) -> str | None:
        """Return the complaint if one of `values` fails for every value of the symbols."""
        if self.ranges:
            ends = self._ends(values)
            failing = [n for n, low, high in ends if surely(n < low) or surely(n > high)]
        else:
            failing = [n for n in _distinct(values) if n == 0]
        return self.complaint.replace("{}", str(failing[0]), 1) if failing else None

    def _ends(self, values: Array) -> list[tuple[int, int, int]]:
        """List the values that are enough to check, each with its allowed range."""
        several = len(self.ranges) > 1
        columns = np.moveaxis(values, -1, 0) if several else [values]
        return [
            (n, *allowed)
            for column, allowed in zip(columns, self.ranges)
            for n in _extremes(np.asarray(column))
        ]


def _distinct(values: Array) -> list[int]:
    """Return enough of the values to show whether one is 0."""
    if values.dtype == object:
        return list(values.flat)
    return [1 if values.all() else 0]


def _extremes(values: Array) -> list[int]:
    if values.dtype == object or not values.size:
        return list(values.flat)
    return [int(values.max()), int(values.min())]
