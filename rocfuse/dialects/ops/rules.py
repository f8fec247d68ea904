"""Checks that the shape rules of several families share."""

from collections.abc import Sequence

from rocfuse.datatypes import Shape
from rocfuse.dialects.definition import Op
from rocfuse.errors import Error


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Error(complaint)


def spell(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """NumPy's rule, for any rank."""
    if len(set(shapes)) == 1:
        return shapes[0]
    rank = max(map(len, shapes))
    result = []
    for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        longer = set(extents) - {1}
        if len(longer) > 1:
            raise Error(f"cannot broadcast {' with '.join(map(spell, shapes))}")
        result.append(longer.pop() if longer else 1)
    return tuple(result)


def require_broadcasts_to(shape: Shape, target: Shape, what: str) -> None:
    fits = len(shape) <= len(target) and all(
        have in (1, want) for have, want in zip(reversed(shape), reversed(target))
    )
    require(fits, f"cannot broadcast {what} of {spell(shape)} to {spell(target)}")


def require_one_dtype(op: Op, numbers: Sequence[int] | None = None) -> None:
    numbers = range(len(op.inputs)) if numbers is None else numbers
    dtypes = list(dict.fromkeys(op.types[n].dtype for n in numbers if op.has(n)))
    if len(dtypes) > 1:
        raise Error(f"needs one element type, but has {' and '.join(map(str, dtypes))}")


def axis_in(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"has axis {axis}, which is out of range for rank {rank}")
    return axis % rank
