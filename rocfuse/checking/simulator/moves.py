"""Ops that make, choose or rearrange values without computing on them."""

import math
from collections.abc import Sequence

import numpy as np

from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.faults import Unsupported
from rocfuse.checking.simulator.semantics import Constant, Meaning, Pure, Rule, integers_attribute
from rocfuse.checking.simulator.values import NumpyType, all_items, constant, poison, type_of
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array


def select(condition: Array, a: Array, b: Array) -> Array:
    if condition.size == 1:
        return a if condition.item() else b
    return np.where(condition, a, b)


def reinterpret(value: Array, count: int, dtype: NumpyType) -> Array:
    """The bytes of each thread's `count` items, as items of another type."""
    by_thread = np.ascontiguousarray(all_items(value, count).transpose(1, 2, 0))
    return by_thread.view(dtype).transpose(2, 0, 1)


def _join(parts: Sequence[Array], counts: Sequence[int]) -> Array:
    """Concatenate vectors that may be splats, and may vary along different axes."""
    groups = max(part.shape[1] for part in parts)
    threads = max(part.shape[2] for part in parts)
    joined = np.empty((sum(counts), groups, threads), parts[0].dtype)
    start = 0
    for part, count in zip(parts, counts):
        joined[start : start + count] = part
        start += count
    return joined


def _items(value: Array, start: int, stop: int) -> Array:
    return value if len(value) == 1 else value[start:stop]


def _constant(op: ir.Operation, chip: Chip) -> Meaning:
    return Constant(constant(op.attributes["value"], type_of(op.result).dtype))


def _bitcast(op: ir.Operation, chip: Chip) -> Meaning:
    source, result = type_of(op.operands[0]), type_of(op.result)
    if (source.dtype.kind == "b") != (result.dtype.kind == "b"):
        raise Unsupported("a bitcast between i1 and a wider type is not supported")
    if source.count == result.count:
        return Pure(lambda value: value.view(result.dtype))
    return Pure(lambda value: reinterpret(value, source.count, result.dtype))


def _broadcast(op: ir.Operation, chip: Chip) -> Meaning:
    if type_of(op.operands[0]).count not in (1, type_of(op.result).count):
        raise Unsupported("a broadcast of a vector is not supported")
    return Pure(lambda value: value)


def _span(op: ir.Operation, vector: ir.Value, count: int) -> tuple[int, int]:
    """The items of `vector` that an extract or insert of `count` items covers."""
    shape = type_of(vector).shape
    if "offsets" in op.attributes:
        if len(shape) != 1:
            raise Unsupported("a slice of a 2-D vector is not supported")
        position = integers_attribute(op, "offsets")
    else:
        position = integers_attribute(op, "position" if "llvm" in op.name else "static_position")
    if any(index < 0 for index in position):
        raise Unsupported("a position in a vector must be a constant")
    start = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(position))
    return start, start + count


def _extract(op: ir.Operation, chip: Chip) -> Meaning:
    start, stop = _span(op, op.operands[0], type_of(op.result).count)
    return Pure(lambda vector: _items(vector, start, stop))


def _insert(op: ir.Operation, chip: Chip) -> Meaning:
    count = type_of(op.result).count
    start, stop = _span(op, op.result, type_of(op.operands[0]).count)

    def insert(part: Array, vector: Array) -> Array:
        result = np.empty((count, *map(max, part.shape[1:], vector.shape[1:])), vector.dtype)
        result[...] = vector
        result[start:stop] = part
        return result

    return Pure(insert)


def _from_elements(op: ir.Operation, chip: Chip) -> Meaning:
    counts = [1] * len(op.operands)
    return Pure(lambda *items: _join(items, counts))


def _to_elements(op: ir.Operation, chip: Chip) -> Meaning:
    count = len(op.results)
    if count == 1:
        return Pure(lambda vector: vector)
    return Pure(lambda vector: tuple(_items(vector, i, i + 1) for i in range(count)))


def _shuffle(op: ir.Operation, chip: Chip) -> Meaning:
    result = type_of(op.result)
    if len(result.shape) != 1:
        raise Unsupported("a shuffle of 2-D vectors is not supported")
    counts = [*(type_of(operand).count for operand in op.operands), 1]
    picks = np.array(integers_attribute(op, "mask"))
    last = poison(result.dtype)  # which a pick of -1 asks for
    return Pure(lambda a, b: _join((a, b, last), counts)[picks])


RULES: dict[str, Rule] = {
    "arith.constant": _constant,
    "ub.poison": lambda op, chip: Constant(poison(type_of(op.result).dtype)),
    "arith.select": lambda op, chip: Pure(select),
    "arith.bitcast": _bitcast,
    "vector.bitcast": _bitcast,
    "llvm.bitcast": _bitcast,
    "vector.broadcast": _broadcast,
    "vector.shape_cast": lambda op, chip: Pure(lambda value: value),
    "vector.extract": _extract,
    "llvm.extractvalue": _extract,
    "vector.extract_strided_slice": _extract,
    "vector.insert": _insert,
    "vector.insert_strided_slice": _insert,
    "vector.from_elements": _from_elements,
    "vector.to_elements": _to_elements,
    "vector.shuffle": _shuffle,
}
