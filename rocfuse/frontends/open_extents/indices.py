"""The ops that give a scalar: `tensor.dim`, `arith`, and reading an element back."""

import operator
from collections.abc import Callable

from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.frontends.conditions import require_of_runs
from rocfuse.frontends.open_extents.facts import Facts
from rocfuse.frontends.vocabulary.shape_folding import equal, less, remainder, select, truncated
from rocfuse.mlir import ir
from rocfuse.types.extents.symbolic import Symbolic, greatest, least, possibly

_READS = ("tensor.extract", "hip.readback_dim", "hip.readback_scalar")


def gives_number(op: ir.Operation) -> bool:
    if len(op.results) != 1 or not isinstance(op.result.type, ir.IndexType | ir.IntegerType):
        return False
    return op.name.startswith("arith.") or op.name in ("tensor.dim", *_READS)


def number_of(op: ir.Operation, facts: Facts) -> int:
    number = _evaluate(op, facts)
    if 1 < (bits := _bits(op.result)) < 64:
        for condition in (number < 2 ** (bits - 1), number >= -(2 ** (bits - 1))):
            require_of_runs(condition, f"computes an extent that {op.result.type} cannot hold")
    return number


def _evaluate(op: ir.Operation, facts: Facts) -> int:
    operands = list(op.operands)
    if op.name == "arith.constant":
        number = int(op.attributes["value"].value)
        return number & 1 if _bits(op.result) == 1 else number
    if op.name == "tensor.dim":
        shape, axis = facts.tensor(operands[0]).shape, facts.number(operands[1])
        require_fixed([axis], "an axis")
        require(0 <= axis < len(shape), f"has axis {axis}, which is out of range")
        return shape[axis]
    if op.name == "hip.readback_dim" and facts.read_backs:
        return facts.read_backs.extent(facts.tensor(operands[1]), "readback", "the extent")
    if op.name in _READS:
        return _read(operands if op.name == "tensor.extract" else operands[1:], facts)
    name, numbers = op.name.removeprefix("arith."), list(map(facts.number, operands))
    if name == "select":
        return select(*numbers)
    if name == "cmpi":
        name = _PREDICATES[op.attributes["predicate"].value]
    on_booleans = 1 in map(_bits, operands) or (name == "trunci" and _bits(op.result) == 1)
    functions = _OF_BOOLEANS if on_booleans else _SIGNED | _UNSIGNED
    if name not in functions:
        raise Unsupported("is not supported in the arithmetic of extents")
    for number in numbers if name in _UNSIGNED else ():
        require(number >= 0, "takes a negative number as unsigned")
    if "div" in name or "rem" in name:
        require(possibly(numbers[1] != 0), "divides by 0")
    return functions[name](*numbers)


def _bits(value: ir.Value) -> int:
    return int(value.type.width) if isinstance(value.type, ir.IntegerType) else 64


def _read(operands: list[ir.Value], facts: Facts) -> int:
    source, *places = operands
    array = facts.elements[source] if source in facts.elements else facts.tensor(source).elements
    if array is None:
        raise Unsupported("gives an extent that depends on the values of the graph's inputs")
    at = tuple(map(facts.number, places)) or (0,) * array.ndim
    require_fixed(at, "a place")
    require(all(0 <= n < extent for n, extent in zip(at, array.shape)), "reads out of bounds")
    element = array[at]
    return element if isinstance(element, Symbolic) else int(element)


def _floored(a: int, b: int) -> int:
    require(b >= 1, "needs a positive divisor")
    return a // b


_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_ORDERS: dict[str, Callable[..., int]] = {
    "lt": less,
    "le": lambda a, b: less(a, b + 1),
    "gt": lambda a, b: less(b, a),
    "ge": lambda a, b: less(b, a + 1),
}
_BY_SIGN: dict[str, Callable[..., int]] = {
    "div": truncated,
    "ceildiv": lambda a, b: -_floored(-a, b),
    "rem": remainder,
    "min": least,
    "max": greatest,
    "ext": lambda x: x,
}
_SIGNED: dict[str, Callable[..., int]] = {
    **{f"s{name}": function for name, function in _ORDERS.items()},
    **{f"{name}si": function for name, function in _BY_SIGN.items()},
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "floordivsi": _floored,
    "eq": equal,
    "ne": lambda a, b: 1 - equal(a, b),
    "index_cast": lambda x: x,
    "trunci": lambda x: x,
}
_UNSIGNED: dict[str, Callable[..., int]] = {
    **{f"u{name}": function for name, function in _ORDERS.items()},
    **{f"{name}ui": function for name, function in _BY_SIGN.items()},
    "index_castui": lambda x: x,
}
_OF_BOOLEANS: dict[str, Callable[..., int]] = {
    "andi": least,
    "ori": greatest,
    "xori": lambda a, b: 1 - equal(a, b),
    "extui": lambda x: x,
}
