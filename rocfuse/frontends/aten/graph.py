"""An ATen graph as plain data. It names no device and no version of PyTorch, and needs no MLIR.

The `repr` of these records says all that they mean, so it makes their key in the cache.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from rocfuse.support.errors import Error
from rocfuse.types.datatypes import Shape, TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import Symbolic, symbols_in


@dataclass(frozen=True)
class Value:
    number: int
    type: TensorType

    def __repr__(self) -> str:
        return f"%{self.number}:{self.type}"


@dataclass(frozen=True)
class Real:
    """A float that is computed from extents, such as `1 / n`."""

    function: str
    """This is `float` for an extent, or another of `_FUNCTIONS` for Reals and floats."""
    arguments: tuple[Any, ...]

    def value(self) -> float:
        """Evaluate it. Its extents must be numbers by now."""
        numbers = (x.value() if isinstance(x, Real) else x for x in self.arguments)
        return _FUNCTIONS[self.function](*numbers)


_FUNCTIONS: dict[str, Callable[..., float]] = {
    "float": float,
    "add": lambda *terms: sum(terms),
    "mul": lambda *factors: math.prod(factors),
    "div": operator.truediv,
    "pow": math.pow,
    "sqrt": math.sqrt,
}


@dataclass(frozen=True)
class Node:
    operator: str
    """The name includes the overload, as in `add.Tensor`. The default overload has no suffix."""
    arguments: tuple[Any, ...]
    """They are Values, numbers, extents, Reals, strings, None or tuples, in the schema's order."""
    type: TensorType
    """The type of the first result that exists, even if nothing uses that."""
    results: tuple[Value | None, ...]
    """None stands for a result that nothing uses."""


@dataclass(frozen=True)
class Input:
    value: Value
    strides: Shape | None
    """Strides count elements. None makes it a weight, which the Program packs when it is bound."""

    @property
    def name(self) -> str:
        return f"{'weight' if self.strides is None else 'input'}{self.value.number}"


@dataclass(frozen=True)
class Output:
    value: Value
    order: tuple[int, ...]
    """The axes as they lie in memory, outermost first."""
    into: int | None = None
    """The number of a contiguous input that it replaces, and so may be written into."""


def output_name(number: int) -> str:
    return f"output{number}"


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]


class TooGeneral(Error):
    """A graph can be compiled only with numbers in the place of the symbols that are named."""

    def __init__(self, message: str, symbols: Sequence[str]) -> None:
        super().__init__(message)
        self.symbols = symbols


def key(record: Node | Graph) -> str:
    """Leave out the symbols' typical values, so that the first call's sizes do not matter."""
    return re.sub(r"\[(\d+):\d+:(\d+)\]", r"[\1:\2]", repr(record))


def with_extents(record: Any, change: Callable[[int], int]) -> Any:
    """A copy in which each symbolic extent is changed."""
    if isinstance(record, Symbolic):
        return change(record)
    if isinstance(record, tuple):
        return tuple(with_extents(item, change) for item in record)
    if not is_dataclass(record) or isinstance(record, type):
        return record
    return type(record)(*(with_extents(getattr(record, x.name), change) for x in fields(record)))


def symbols_of(record: Real | Node | Graph) -> list[Symbol]:
    found = set[int]()

    def note(extent: int) -> int:
        found.add(extent)
        return extent

    with_extents(record, note)
    return symbols_in(*found)
