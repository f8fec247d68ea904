"""Checks on addresses, and moving each thread's run of elements in and out of a flat array."""

import math
from typing import NamedTuple

import numpy as np

from rocfuse.checking.simulator.faults import Violation, first_true
from rocfuse.checking.simulator.values import NumpyType, unsigned
from rocfuse.types.datatypes import Array


class Access(NamedTuple):
    """What a memory op moves for one thread."""

    dtype: NumpyType
    items: int
    alignment: int

    @property
    def bytes(self) -> int:
        return self.items * self.dtype.itemsize


class Region(NamedTuple):
    """A buffer, or a view of LDS, which is what a memref in LDS is at run time."""

    name: str
    start: int
    bytes: int
    base_alignment: int
    """The known alignment of the address from which `start` counts."""


def checked_index(
    verb: str, region: Region, access: Access, index: Array, mask: Array | None
) -> Array:
    """Check `index` against the region, and return it with 0 for inactive threads."""
    if mask is not None:
        index = index * mask
    itemsize, base = access.dtype.itemsize, region.start
    name = f"the view at byte {base} of {region.name}" if base else region.name
    size = region.bytes // itemsize
    last = size - access.items
    if int(unsigned(index).max()) > last:
        at = first_true(_among((index < 0) | (index > last), mask))
        what = f"{access.items} element{'s' * (access.items > 1)}"
        problem = f"out-of-bounds {verb} of {what} at offset {index[at]} of {name} ({size} long)"
        raise Violation(problem, *at[1:])
    if access.alignment > region.base_alignment:
        problem = (
            f"misaligned {verb} of {region.name}: the op claims {access.alignment} bytes, "
            f"but it is only aligned to {region.base_alignment}"
        )
        raise Violation(problem, *(() if mask is None else first_true(mask)[1:]))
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
    """Runs of `items` elements, one from each of `starts`, which must be in bounds."""

    def __init__(self, starts: Array, items: int) -> None:
        # NumPy moves a row of a table as fast as one element, so use the longest rows that fit.
        self._shape = (*starts.shape, items)
        self._row = 1
        if items > 1:
            self._row = math.gcd(items, 64, int(np.bitwise_or.reduce(starts, axis=None)))
        self._rows = (starts // self._row if self._row > 1 else starts)[..., np.newaxis]
        if items > self._row:
            self._rows = self._rows + np.arange(items // self._row)

    def read(self, data: Array) -> Array:
        """Read the last axis of `data`. The result's axes are (item, data's others, starts')."""
        runs = self._table(data).take(self._rows, axis=-2).reshape(data.shape[:-1] + self._shape)
        return _items_first(runs)

    def write(self, flat: Array, values: Array) -> None:
        """`values` broadcasts to the axes (item, starts')."""
        runs = np.empty(self._shape, flat.dtype)
        _items_first(runs)[...] = values
        row = np.dtype((np.void, self._row * flat.itemsize))
        self._table(flat).view(row).put(self._rows, runs.view(row))

    def _table(self, data: Array) -> Array:
        rows = data.shape[-1] // self._row
        return data[..., : rows * self._row].reshape(*data.shape[:-1], rows, self._row)


def _items_first(runs: Array) -> Array:
    return runs.transpose(-1, *range(runs.ndim - 1))
