"""Checks on addresses, and moving each thread's run of elements in and out of a flat array."""

from dataclasses import dataclass

import numpy as np

from rocfuse.checking.simulator.faults import Violation, first_true
from rocfuse.checking.simulator.values import NumpyType, unsigned
from rocfuse.datatypes import Array


@dataclass(frozen=True)
class Access:
    """What a memory op moves for one thread."""

    dtype: NumpyType
    count: int
    alignment: int

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.itemsize


def checked_index(
    verb: str, name: str, size: int, base: int, access: Access, index: Array, mask: Array | None
) -> Array:
    """`index` into `size` elements from byte `base`, with 0 for inactive threads."""
    if mask is not None:
        index = index * mask
    last = size - access.count
    if int(unsigned(index).max()) > last:
        at = first_true(_among((index < 0) | (index > last), mask))
        what = f"{access.count} element{'s' * (access.count > 1)}"
        problem = f"out-of-bounds {verb} of {what} at offset {index[at]} of {name} ({size} long)"
        raise Violation(problem, *at[1:])
    itemsize = access.dtype.itemsize
    if access.alignment > itemsize or base % access.alignment:
        low_bits = int(np.bitwise_or.reduce(index, axis=None)) * itemsize | base
        if low_bits % access.alignment:
            address = base + index * itemsize
            if (wrong := _among(address % access.alignment != 0, mask)).any():
                at = first_true(wrong)
                problem = (
                    f"misaligned {verb} at offset {index[at]} of {name}: "
                    f"byte {address[at]} is not a multiple of {access.alignment}"
                )
                raise Violation(problem, *at[1:])
    return index


def _among(flags: Array, mask: Array | None) -> Array:
    return flags if mask is None else flags & mask


class Runs:
    """Runs of `count` elements, one from each of `starts`, which must be in bounds."""

    def __init__(self, starts: Array, count: int) -> None:
        self._count = count
        is_power_of_two = count & (count - 1) == 0
        # NumPy moves a whole run as fast as one element, if the runs are rows of a table.
        self._are_rows = count == 1 or (
            is_power_of_two and not np.bitwise_or.reduce(starts, axis=None) % count
        )
        if self._are_rows:
            self._index = starts >> count.bit_length() - 1 if count > 1 else starts
        else:
            self._index = np.add.outer(np.arange(count), starts)

    def read(self, flat: Array) -> Array:
        """An array with the axes (item, *starts)."""
        if not self._are_rows:
            return flat.take(self._index)
        rows = self._rows(flat).take(self._index, axis=0)
        return rows.transpose(-1, *range(rows.ndim - 1))

    def write(self, flat: Array, values: Array) -> None:
        """`values` broadcasts to the axes (item, *starts)."""
        if not self._are_rows:
            flat[self._index] = values
            return
        rows = np.empty((*self._index.shape, self._count), flat.dtype)
        rows.transpose(-1, *range(rows.ndim - 1))[...] = values
        row = np.dtype((np.void, self._count * flat.itemsize))
        self._rows(flat).view(row).put(self._index, rows.view(row))

    def _rows(self, flat: Array) -> Array:
        return flat[: flat.size - flat.size % self._count].reshape(-1, self._count)
