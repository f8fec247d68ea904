"""Lets a front end's rules rely on the conditions that each run of their function will check."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from rocfuse.dialects.ops.rules import require
from rocfuse.types.datatypes import Shape
from rocfuse.types.extents import conditions
from rocfuse.types.extents.assumptions import with_surplus
from rocfuse.types.extents.symbolic import Condition, Undecided, greatest, symbols_in

_checked = ContextVar[Sequence[int]]("checked", default=())


class Unchecked(Undecided):
    """It would be enough for each run to check the condition."""


@contextmanager
def relying_on(checked: Sequence[int]) -> Iterator[None]:
    token = _checked.set(checked)
    try:
        yield
    finally:
        _checked.reset(token)


def relying_also_on(checked: Sequence[int]) -> AbstractContextManager[None]:
    return relying_on((*_checked.get(), *checked))


def require_of_runs(condition: object, complaint: str) -> None:
    """`require`, for what the model needs to be valid, but no op's shape rule has to prove."""
    if not isinstance(condition, Condition):
        require(condition, complaint)
    elif not conditions.follows(condition.slack, _checked.get()):
        raise Unchecked(condition, complaint)


def clamped_below(extent: int, least: int, complaint: str) -> int:
    """Have runs check that `extent` is at least `least`, and spell it so that a rule can prove it.

    It stays as it is if a range or a new symbol can say as much.
    """
    holds: object = extent >= least
    if not isinstance(holds, Condition) or len(symbols_in(extent)) < 2 or with_surplus(holds):
        return extent
    require_of_runs(holds, complaint)
    return greatest(extent, least)


def never_negative(shape: Sequence[int]) -> Shape:
    return tuple(clamped_below(n, 0, "has a negative extent") for n in shape)


def in_runs(extent: int) -> int:
    """The simplest expression that equals `extent` in every run that passes its checks."""
    return conditions.simplified(extent, _checked.get())
