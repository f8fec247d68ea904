"""Checks that the shape rules of several families share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from rocfuse.dialects.definition import Op, Unsupported
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DYNAMIC, Shape, TensorType
from rocfuse.types.extents.symbolic import (
    Condition,
    NotFixed,
    Undecided,
    possibly,
    symbols_in,
    typical,
)


class Unequal(Error):
    """Two extents must be equal, and are for some values of their symbols at best."""

    def __init__(self, a: int, b: int, complaint: str = "has extents that may differ") -> None:
        super().__init__(f"{complaint}, unless {a} equals {b}")
        self.a, self.b = a, b


class _UnsupportedSymbol(NotFixed, Unsupported):
    """The op would compile with a number in the symbol's place."""


class Unbroadcastable(Unequal):
    """It would also do if one of the two were 1."""


Join = Callable[[int, int], int | None]
"""What two unlike extents broadcast to, if that is known."""

_join = ContextVar[Join]("join", default=lambda a, b: None)


@contextmanager
def joining(join: Join) -> Iterator[None]:
    """Let shape rules broadcast open extents that may be 1. Such ops cannot be lowered."""
    token = _join.set(join)
    try:
        yield
    finally:
        _join.reset(token)


def require(condition: object, complaint: str) -> None:
    if isinstance(condition, Condition):
        raise Undecided(condition, complaint)
    if not condition:
        raise Error(complaint)


def require_equal(
    a: Sequence[int], b: Sequence[int], complaint: str, error: type[Unequal] = Unequal
) -> None:
    differing = [(x, y) for x, y in zip(a, b) if possibly(x != y)]
    is_possible = all(possibly(x <= y) and possibly(x >= y) for x, y in differing)
    require(len(a) == len(b) and is_possible, complaint)
    if differing:
        raise error(*differing[0], complaint)


def require_fixed(extents: Sequence[int], what: str) -> None:
    if symbols := symbols_in(*extents):
        complaint = f"needs {what} that does not depend on the symbol {symbols[0]}"
        raise _UnsupportedSymbol(complaint, symbols=symbols)


def decided(comparison: bool) -> bool:
    """If it is open, the error asks for the side on which the typical values lie."""
    if isinstance(comparison, Condition) and typical(comparison.slack) < 0:
        raise Undecided(Condition(-1 - comparison.slack))
    return bool(comparison)


def spell(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """NumPy's rule, for any rank."""
    if len(set(shapes)) == 1:
        return shapes[0]
    rank = max(map(len, shapes))
    result = []
    for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        first, *others = [n for n in dict.fromkeys(extents) if possibly(n != 1)] or [1]
        for other in others:
            if (joined := _join.get()(first, other)) is None:
                complaint = f"cannot broadcast {' with '.join(map(spell, shapes))}"
                require_equal([first], [other], complaint, Unbroadcastable)
            else:
                first = joined
        result.append(first)
    return tuple(result)


def require_broadcasts_to(shape: Shape, target: Shape, what: str) -> None:
    pairs, join = zip(shape[::-1], target[::-1]), _join.get()
    wanted = [have if have == 1 or join(have, want) == want else want for have, want in pairs][::-1]
    if wanted != list(shape):
        complaint = f"cannot broadcast {what} of {spell(shape)} to {spell(target)}"
        require_equal(wanted, shape, complaint, Unbroadcastable)


def require_declared(declared: TensorType, found: TensorType) -> None:
    complaint = f"has a result of {declared}, but its inputs give {found}"
    require((declared.rank, declared.dtype) == (found.rank, found.dtype), complaint)
    wanted = [n if d == DYNAMIC else d for n, d in zip(found.shape, declared.shape)]
    require_equal(found.shape, wanted, complaint)


def require_one_dtype(op: Op, numbers: Sequence[int] | None = None) -> None:
    numbers = range(len(op.inputs)) if numbers is None else numbers
    dtypes = list(dict.fromkeys(op.types[n].dtype for n in numbers if op.has(n)))
    if len(dtypes) > 1:
        raise Error(f"needs one element type, but has {' and '.join(map(str, dtypes))}")


def axis_in(axis: int, rank: int) -> int:
    require_fixed([axis], "an axis")
    require(-rank <= axis < rank, f"has axis {axis}, which is out of range for rank {rank}")
    return axis % rank
