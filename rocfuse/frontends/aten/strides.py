"""How a strided tensor lies in memory. With symbols, a test holds only if that can be proved."""

import math
from collections.abc import Sequence

from rocfuse.types.datatypes import Shape
from rocfuse.types.extents.symbolic import as_divisor, bounds, possibly, typical


def significant(shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """The strides, with 0 for the axes along which no step is ever taken."""
    return tuple(stride if possibly(n > 1) else 0 for n, stride in zip(shape, strides))


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes, outermost first. Those that take no step keep their places."""
    steps = significant(shape, strides)
    axes = (axis for axis, step in enumerate(steps) if possibly(step != 0))
    moving = iter(sorted(axes, key=lambda axis: _length(steps[axis]), reverse=True))
    return tuple(axis if step == 0 else next(moving) for axis, step in enumerate(steps))


def _length(step: int) -> tuple[int, int]:
    return typical(step), bounds(step)[1]


def dense(shape: Sequence[int], order: Sequence[int]) -> Shape:
    """The strides of a tensor whose axes lie in `order` with no gaps."""
    inner = {
        a: math.prod(as_divisor(shape[b]) for b in order[n + 1 :]) for n, a in enumerate(order)
    }
    return tuple(inner[axis] for axis in range(len(shape)))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    packed = dense(shape, memory_order(shape, strides))
    return significant(shape, strides) == significant(shape, packed)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from the first to the last, gaps included."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))


def is_nested(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each step passes all that the inner axes reach, unlike the windows of `unfold`."""
    steps, reach = significant(shape, strides), 1
    for axis in reversed(memory_order(shape, strides)):
        if possibly(steps[axis] != 0) and possibly(steps[axis] < reach):
            return False
        reach += (shape[axis] - 1) * steps[axis]
    return True
