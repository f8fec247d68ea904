"""Lets a front end's rules rely on the conditions that each run of their function will check."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from rocfuse.dialects.ops.rules import require
from rocfuse.types.extents import conditions
from rocfuse.types.extents.symbolic import Condition, Undecided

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


def in_runs(extent: int) -> int:
    """The simplest expression that equals `extent` in every run that passes its checks."""
    return conditions.simplified(extent, _checked.get())
