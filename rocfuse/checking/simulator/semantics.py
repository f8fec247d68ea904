"""The form in which a rule gives an op its meaning. None of it may hold on to an MLIR object."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.faults import Unsupported
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array

Function = Callable[..., Any]
Conversion = Callable[[Array], Any]


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class Pure:
    """`function(*operands)` gives the result, or a tuple of several. It cannot fail."""

    function: Function
    conversions: tuple[Conversion | None, ...] = ()
    """Conversions of the leading operands, or None. Ops that convert alike share the result."""


@dataclass(frozen=True)
class Effect:
    """Like `Pure`, but the function takes the batch first, and may raise a Violation."""

    function: Function
    conversions: tuple[Conversion | None, ...] = ()


Meaning = Constant | Pure | Effect
Rule = Callable[[ir.Operation, Chip], Meaning]


def integer_attribute(op: ir.Operation, name: str, default: int = 0) -> int:
    attributes = op.attributes
    return int(attributes[name].value) if name in attributes else default


def integers_attribute(op: ir.Operation, name: str) -> list[int]:
    """A dense array, or an array of integer attributes."""
    return [int(getattr(number, "value", number)) for number in op.attributes[name]]


def keyword(op: ir.Operation, name: str) -> str:
    """The `x` of `#gpu<dim x>`."""
    return str(re.findall(r"\w+", str(op.attributes[name]))[-1])


def defining_op(value: ir.Value, *names: str) -> ir.Operation | None:
    """The op that gives `value`, if it has one of the names."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) or owner.name not in names else owner.operation


def constant_operand(op: ir.Operation, position: int, name: str) -> int:
    if (constant := defining_op(op.operands[position], "arith.constant")) is None:
        raise Unsupported(f"the {name} must be a constant")
    return integer_attribute(constant, "value")


def describe(op: ir.Operation) -> str:
    location = op.location
    if isinstance(location, ir.FileLineColLoc) and location.filename.startswith("-"):
        return f"{op.name} on line {location.start_line}"
    return str(op.name)
