"""The state of a batch of workgroups, which run in lockstep."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.counters import Counters
from rocfuse.checking.simulator.faults import Violation, first_true
from rocfuse.checking.simulator.lds import Lds
from rocfuse.checking.simulator.ordering import Ordering, Workgroup
from rocfuse.checking.simulator.values import spread
from rocfuse.runtime.format.manifest import Dim3
from rocfuse.types.datatypes import Array


def coordinates(linear: Any, extents: Dim3) -> tuple[Any, Any, Any]:
    """x, y and z of linear ids, in which x varies fastest."""
    x, y, _ = extents
    return linear % x, linear // x % y, linear // (x * y)


class Skew(NamedTuple):
    ahead: Array
    """Flags the threads that have passed one barrier more than others of their workgroup."""
    origin: str
    """The barrier at which the skew began."""


@dataclass(eq=False)
class Batch:
    chip: Chip
    grid: Dim3
    block: Dim3
    workgroups: Array
    """The linear id of each workgroup."""
    lds: Lds
    counters: Counters | None
    ordering: Ordering
    is_resident: bool
    """Whether it takes turns with other workgroups that are running, and so may wait for them."""
    mask: Array | None = None
    """The active threads as an i1 value, or None for all. At least one is always active."""
    frames: list[Any] = field(default_factory=list)
    """The `scf` ops that have been entered, innermost last."""
    skew: Skew | None = None
    ended: Array | None = None
    """The threads that have left the kernel early, and count as present at every barrier."""

    @cached_property
    def threads(self) -> int:
        return math.prod(self.block)

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The shape of a scalar that differs from thread to thread."""
        return 1, len(self.workgroups), self.threads

    @cached_property
    def lanes(self) -> Array:
        """Each thread's place in its wave."""
        return np.arange(self.threads).reshape(1, 1, -1) % self.chip.wave_size

    @cached_property
    def thread_numbers(self) -> Array:
        """Give each thread a number above 0 that no other thread of the grid has."""
        first = self.workgroups.reshape(1, -1, 1) * self.threads + 1
        small = math.prod(self.grid) * self.threads < 2**32
        numbers: Array = first + np.arange(self.threads)
        return numbers.astype(np.uint32 if small else np.uint64)

    @cached_property
    def last_barriers(self) -> Array:
        """When each workgroup last passed a barrier that orders global memory."""
        return np.zeros(len(self.workgroups), np.int64)

    def clocks_of(self, group: int) -> Workgroup:
        workgroup = self.ordering.workgroup(int(self.workgroups[group]))
        # Barriers in a row do no more than the last of them, so they are applied only on demand.
        if (time := int(self.last_barriers[group])) > workgroup.last_barrier:
            workgroup.pass_barrier(time)
        return workgroup

    @property
    def active(self) -> Array:
        """The mask with its thread axis at full length."""
        if self.mask is None:
            return np.ones((1, 1, self.threads), np.bool_)
        return spread(self.mask, (1, self.mask.shape[1], self.threads))

    def by_wave(self, value: Array, padding: Any = 0) -> Array:
        """`value` with the axes (item, workgroup, wave, lane); a partial wave is padded."""
        value = spread(value, (*value.shape[:2], self.threads))
        if missing := -self.threads % self.chip.wave_size:
            filler = np.full((*value.shape[:2], missing), padding, value.dtype)
            value = np.concatenate([value, filler], axis=2)
        return value.reshape(*value.shape[:2], -1, self.chip.wave_size)

    def from_waves(self, value: Array) -> Array:
        """The inverse of `by_wave`."""
        return value.reshape(*value.shape[:2], -1)[:, :, : self.threads]

    def first_lane(self, value: Array) -> Array:
        """Give each thread the value in the first active lane of its wave."""
        if value.shape[2] == 1:
            return value
        first = self.by_wave(self.active).argmax(axis=3, keepdims=True)
        chosen = np.take_along_axis(self.by_wave(value), first, axis=3)
        return self.from_waves(chosen.repeat(self.chip.wave_size, axis=3))

    def require_same_in_wave(self, value: Array, name: str) -> None:
        """The active lanes of each wave must agree on a value that goes in a scalar register."""
        if value.shape[2] == 1:
            return
        waves = self.by_wave(value)
        if (waves == waves[..., :1]).all():
            return
        if (differs := (value != self.first_lane(value)) & self.active).any():
            problem = f"{name} differs from that of the wave's first active lane"
            raise Violation(problem, *first_true(differs)[1:])

    def whole_waves(self) -> int:
        """Count the active waves. Each of them must have all its lanes active."""
        if self.mask is None and self.threads % self.chip.wave_size == 0:
            return len(self.workgroups) * self.threads // self.chip.wave_size
        active = self.by_wave(self.active)
        waves = active.any(axis=3, keepdims=True)
        if (absent := waves & ~active).any():
            _, group, wave, lane = first_true(absent)
            problem = "divergent control flow: the op needs every lane of the wave, and lacks this"
            raise Violation(problem, group, wave * self.chip.wave_size + lane)
        return int(waves.sum() * len(self.workgroups) // waves.shape[1])
