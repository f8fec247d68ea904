"""Extents as attributes: an i64, or a string that holds an expression with its ranges."""

from collections.abc import Iterable

from rocfuse import mlir
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.extents.symbolic import Symbolic
from rocfuse.types.extents.text import parse_list


def write_extent(extent: int) -> ir.Attribute:
    if isinstance(extent, Symbolic):
        return ir.StringAttr.get(repr(extent))
    if not -(2**63) <= extent < 2**63:
        raise Error(f"{extent} does not fit in 64 bits")
    return mlir.i64(int(extent))


def write_extents(extents: Iterable[int]) -> ir.Attribute:
    return ir.ArrayAttr.get([write_extent(extent) for extent in extents])


def read_extent(name: str, given: ir.Attribute) -> int:
    if isinstance(given, ir.IntegerAttr):
        return int(given.value)
    if not isinstance(given, ir.StringAttr) or len(extents := parse_list(given.value)) != 1:
        raise Error(f"needs an integer or an expression for '{name}', not {given}")
    return extents[0]


def read_extents(name: str, given: ir.Attribute | None) -> tuple[int, ...]:
    if not isinstance(given, ir.ArrayAttr):
        raise Error(f"needs a list of integers or expressions for '{name}', not {given}")
    return tuple(read_extent(name, item) for item in given)
