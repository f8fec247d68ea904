"""A place in a tensor, known both by its axes and by its row-major offset."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rocfuse.elements.index import ZERO, Index, total
from rocfuse.types.datatypes import Shape
from rocfuse.types.extents.symbolic import Symbolic, as_divisor, possibly, surely


def flatten(axes: Sequence[Index], shape: Sequence[int]) -> Index:
    return total(axis * math.prod(shape[n + 1 :]) for n, axis in enumerate(axes))


def unflatten(offset: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    axes = []
    for n, extent in enumerate(shape):
        if surely(extent <= 1):
            axes.append(ZERO)
            continue
        quotient = offset // as_divisor(math.prod(shape[n + 1 :]))
        axes.append(quotient % extent if possibly(math.prod(shape[:n]) > 1) else quotient)
    return tuple(axes)


def _is_less(a: int, b: int) -> bool:
    """Compare two different products of extents."""
    return possibly(a % b != 0) if isinstance(a - b, Symbolic) else a < b


@dataclass(frozen=True)
class Position:
    """A place as both axes and an offset, since converting needs divisions that may remain."""

    shape: Shape
    axes: tuple[Index, ...]
    offset: Index

    @staticmethod
    def at(shape: Shape, axes: Iterable[Index]) -> Position:
        places = tuple(ZERO if extent == 1 else axis for axis, extent in zip(axes, shape))
        return Position(shape, places, flatten(places, shape))

    @staticmethod
    def flat(shape: Shape, offset: Index) -> Position:
        return Position(shape, unflatten(offset, shape), offset)

    def is_same(self, other: Position) -> bool:
        """Whether the axes or the offsets are the same expressions. False proves nothing."""
        return self.axes == other.axes or self.offset == other.offset

    def broadcast_from(self, shape: Shape) -> Position:
        """The place in an operand of `shape` that NumPy's broadcasting pairs with this one."""
        if shape == self.shape:
            return self
        return Position.at(shape, self.axes[len(self.shape) - len(shape) :])

    def permuted(self, order: Sequence[int]) -> Position:
        return Position.at(tuple(self.shape[n] for n in order), (self.axes[n] for n in order))

    def reshaped(self, shape: Shape) -> Position:
        """The same offset under another shape. Only axes that merge or split are touched."""
        if shape == self.shape:
            return self
        if 0 in shape:
            return Position.flat(shape, self.offset)
        axes: list[Index] = []
        taken = 0
        while len(axes) < len(shape):
            old, new = taken, len(axes) + 1
            while True:
                have, want = math.prod(self.shape[:old]), math.prod(shape[:new])
                if have == want:
                    break
                is_behind = old < len(self.shape) and (new == len(shape) or _is_less(have, want))
                old, new = (old + 1, new) if is_behind else (old, new + 1)
            group = flatten(self.axes[taken:old], self.shape[taken:old])
            axes += unflatten(group, shape[len(axes) : new])
            taken = old
        return Position(shape, tuple(axes), self.offset)
