"""Finds triangles in masks whose extents are symbolic, and which therefore cannot be evaluated."""

from dataclasses import dataclass, replace

import numpy as np

from rocfuse import mlir
from rocfuse.dialects.constants import EXTENTS, IOTA
from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.graph import fixed_contents
from rocfuse.dialects.ops.views import slice_box
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.attention.diagonals import Diagonals, folded
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM, aligned, keeps_matrices
from rocfuse.types.datatypes import Array, DType, Shape, TensorType
from rocfuse.types.extents.conditions import simplified
from rocfuse.types.extents.symbolic import greatest, least, possibly, surely

_DEEPEST = 2 * LONGEST_IDIOM


@dataclass(frozen=True)
class Triangle:
    """Matrices with one element where `column - row <= diagonal`, and another elsewhere."""

    diagonal: int
    sides: Array


def triangle_of(
    graph: RewriteGraph, mask: ir.Value, matrix: Shape, depth: int = _DEEPEST
) -> Triangle | None:
    """`matrix` is the number of rows and of columns that the mask is used with."""
    tensor, op = mlir.type_of(mask), graph.definition(mask)
    if not depth or aligned(tensor.shape, 2)[-2:] != matrix:
        return None
    if op is None or not op.is_symbolic:
        return None if tensor.symbols else _of_a_literal(Diagonals(graph, *matrix), mask)
    if op.name == "hip.expand" or keeps_matrices(op):
        return triangle_of(graph, op.inputs[0], matrix, depth - 1)
    if op.name == "hip.pad" and all(simplified(n, graph.conditions) == 0 for n in op.integers(1)):
        return triangle_of(graph, op.inputs[0], op.types[0].shape[-2:], depth - 1)
    if op.name == "hip.slice" and op.result.rank >= 2:
        box = slice_box(op)
        whole = triangle_of(graph, op.inputs[0], op.types[0].shape[-2:], depth - 1)
        if whole is None or set(box.steps) != {1}:
            return None
        shift = simplified(box.starts[-2] - box.starts[-1], graph.conditions)
        return Triangle(whole.diagonal + shift, whole.sides)
    if op.name in ("hip.less", "rocfuse.less_equal") and (found := _of_places(graph, op, matrix)):
        return found
    return _of_triangles(graph, op, matrix, depth) if op.kind is Kind.POINTWISE else None


def _of_a_literal(diagonals: Diagonals, mask: ir.Value) -> Triangle | None:
    vector = diagonals.of(mask) if diagonals.queries and diagonals.keys else None
    if vector is None or len(changes := np.flatnonzero(vector[1:] != vector[:-1])) != 1:
        return None
    return Triangle(int(diagonals.offsets[changes[0]]), vector[[0, -1]])


def _of_triangles(graph: RewriteGraph, op: Op, matrix: Shape, depth: int) -> Triangle | None:
    """Match a pointwise op whose inputs are numbers, or triangles with the same diagonal."""
    diagonals, sides = set(), list[Array | None]()
    for x in op.data_inputs():
        if (number := graph.number(x)) is not None:
            sides.append(np.full(2, number, mlir.type_of(x).dtype.numpy))
        elif triangle := triangle_of(graph, x, matrix, depth - 1):
            diagonals.add(triangle.diagonal)
            sides.append(triangle.sides)
        else:
            return None
    *types, result = (TensorType((2,), tensor.dtype) for tensor in (*op.types, op.result))
    both = folded(replace(op, types=types, result_types=[result]), sides)
    return None if both is None or len(diagonals) != 1 else Triangle(diagonals.pop(), both)


def _of_places(graph: RewriteGraph, op: Op, matrix: Shape) -> Triangle | None:
    """Match a comparison of a row's number with a column's."""
    lesser, greater = (_counting(graph, x, _DEEPEST) for x in op.inputs)
    if lesser is None or greater is None:
        return None
    slack = greater.plus(lesser, -1)
    margin, sides = slack.first - (op.name == "hip.less"), np.array([1, 0], op.result.dtype.numpy)
    longer = _longer_axes(matrix)
    for sign in (1, -1):
        wanted = {axis: step for axis, step in ((-2, sign), (-1, -sign)) if axis in longer}
        if slack.steps == wanted:
            return Triangle(margin, sides) if sign == 1 else Triangle(-1 - margin, sides[::-1])
    return None


@dataclass(frozen=True)
class _Count:
    """Integers that rise evenly along the axes in `steps`, which are numbered from the end."""

    first: int
    steps: dict[int, int]

    def plus(self, other: "_Count", sign: int) -> "_Count":
        axes = self.steps | other.steps
        steps = {axis: self.steps.get(axis, 0) + sign * other.steps.get(axis, 0) for axis in axes}
        return _Count(self.first + sign * other.first, steps)

    def fits(self, tensor: TensorType) -> bool:
        """Whether no element wraps around."""
        spans = [step * (tensor.shape[axis] - 1) for axis, step in self.steps.items()]
        low, high = (self.first + sum(end(n, 0) for n in spans) for end in (least, greatest))
        limit = 2 ** (tensor.dtype.bits - 1)
        return surely(low >= -limit) and surely(high < limit)


def _counting(graph: RewriteGraph, value: ir.Value, depth: int) -> _Count | None:
    tensor, op = mlir.type_of(value), graph.definition(value)
    if not depth or tensor.dtype not in (DType.I32, DType.I64):
        return None
    count = _counted_by(graph, op, depth) if op else _in_a_literal(fixed_contents(value))
    if count is None or not count.fits(tensor):
        return None
    longer = _longer_axes(tensor.shape)
    steps = {axis: n for axis, n in count.steps.items() if axis in longer and possibly(n != 0)}
    return replace(count, steps=steps)


def _in_a_literal(array: Array | None) -> _Count | None:
    if array is None or not array.size:
        return None
    first, longer = int(array.flat[0]), _longer_axes(array.shape)
    if len(longer) != 1:
        return _Count(first, {}) if (array == first).all() else None
    steps = np.diff(array.ravel())
    return _Count(first, {longer[0]: int(steps[0])}) if (steps == steps[0]).all() else None


def _counted_by(graph: RewriteGraph, op: Op, depth: int) -> _Count | None:
    if op.name == IOTA:
        return _Count(op["start"], {-1: op["step"]})
    if op.name == EXTENTS:
        return _Count(op["values"][0], {}) if op.result.size == 1 else None
    if (x := _counting(graph, op.inputs[0], depth - 1)) is None:
        return None
    if op.name in ("hip.expand", "hip.cast"):
        return x
    if op.name in ("hip.add", "hip.sub") and (y := _counting(graph, op.inputs[1], depth - 1)):
        return x.plus(y, 1 if op.name == "hip.add" else -1)
    if op.name == "hip.slice":
        box = slice_box(op)
        first = x.first + sum(step * box.starts[axis] for axis, step in x.steps.items())
        return _Count(first, {axis: step * box.steps[axis] for axis, step in x.steps.items()})
    if op.definition.is_reshape:
        old, new = op.types[0].shape, op.result.shape
        moved = dict(zip(_longer_axes(old), _longer_axes(new)))
        if [old[axis] for axis in _longer_axes(old)] == [new[axis] for axis in _longer_axes(new)]:
            return _Count(x.first, {moved[axis]: step for axis, step in x.steps.items()})
    return None


def _longer_axes(shape: Shape) -> list[int]:
    return [axis for axis in range(-len(shape), 0) if possibly(shape[axis] != 1)]
