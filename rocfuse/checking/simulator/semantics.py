"""The form in which a rule gives an op its meaning. None of it may hold on to an MLIR object."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rocfuse.checking.simulator.chips import Chip
from rocfuse.datatypes import Array
from rocfuse.mlir import ir

Function = Callable[..., Any]
Conversion = Callable[[Array], Any]


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class Pure:
    """`function(*operands)` gives the result, or a tuple of several. It cannot fail."""

    function: Function
    conversions: tuple[Conversion, ...] = ()
    """Applied to the leading operands first. Ops that convert a value alike share the work."""


@dataclass(frozen=True)
class Effect:
    """As `Pure`, but the function takes the batch first, and may raise a Violation."""

    function: Function
    conversions: tuple[Conversion, ...] = ()


Meaning = Constant | Pure | Effect
Rule = Callable[[ir.Operation, Chip], Meaning]


def integer_attribute(op: ir.Operation, name: str, default: int = 0) -> int:
    attributes = op.attributes
    return int(attributes[name].value) if name in attributes else default


def integers_attribute(op: ir.Operation, name: str) -> list[int]:
    """A dense array, or an array of integer attributes."""
    return [int(getattr(number, "value", number)) for number in op.attributes[name]]
