"""Global memory, which is this process's own, as far as one launch may use it."""

import ctypes
from typing import NamedTuple

import numpy as np
from support.emulator.errors import Fault

_FIRST_ADDRESS = 4096
_ADDRESS_SPACE = np.frombuffer((ctypes.c_uint8 * 2**47).from_address(_FIRST_ADDRESS), np.uint8)


class Region(NamedTuple):
    name: str
    start: int
    size: int
    is_writable: bool = False
    is_shared: bool = False
    """Whether one workgroup may read what another writes."""
    is_handed_on: bool = False
    """Whether one phase writes it for another. No fence invalidates the scalar cache."""


def _places(starts, size):
    return (starts - _FIRST_ADDRESS)[..., None] + np.arange(size)


class Memory:
    def __init__(self, regions):
        self._regions = regions

    def check(self, starts, size, is_write=False):
        """Each access lies within one region."""
        if not starts.size:
            return
        allowed = [x for x in self._regions if x.is_writable or not is_write]
        low, high = int(starts.min()), int(starts.max())
        if any(x.start <= low and high + size <= x.start + x.size for x in allowed):
            return
        for x in allowed:
            starts = starts[(starts < x.start) | (starts + size > x.start + x.size)]
        if starts.size:
            raise Fault(self._describe(int(starts.flat[0]), size, is_write))

    def is_shared(self, starts):
        shared = (x for x in self._regions if x.is_shared)
        return any(((starts >= x.start) & (starts < x.start + x.size)).any() for x in shared)

    def check_scalar_load(self, start):
        self.check(np.array([start]), 1)
        for x in self._regions:
            if x.is_handed_on and x.start <= start < x.start + x.size:
                raise Fault(f"it reads '{x.name}' through the scalar cache, which may be stale")

    def _describe(self, start, size, is_write):
        near = min(self._regions, key=lambda x: max(x.start - start, start - x.start - x.size))
        access = f"it {'writes' if is_write else 'reads'} {size} bytes at {start - near.start}"
        which = "which is read-only" if is_write and not near.is_writable else f"of {near.size}"
        return f"{access} in '{near.name}', {which}"

    def read(self, starts, size):
        """A row of bytes for each start."""
        self.check(starts, size)
        return _ADDRESS_SPACE[_places(starts, size)]

    def write(self, starts, rows):
        self.check(starts, rows.shape[-1], is_write=True)
        _ADDRESS_SPACE[_places(starts, rows.shape[-1])] = rows
