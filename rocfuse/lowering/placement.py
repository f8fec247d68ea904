"""Which element of each value goes with one point of a kernel's iteration space.

A schedule walks the space of the kernel's core, so every result has to be reached from there:
forward through the epilogue's transposes and broadcasts, or backward to a producer that is also
a result.
"""

import math
from dataclasses import dataclass, replace
from itertools import count

from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.ops.views import inverse
from rocfuse.elements.index import Mask, Var, mask_of
from rocfuse.elements.position import Position, unflatten
from rocfuse.elements.site import fold_variable
from rocfuse.elements.spaces import Rows
from rocfuse.lowering.kernel_graph import KernelGraph, Member
from rocfuse.mlir import ir


@dataclass(frozen=True)
class Placed:
    """As `domain` runs over its values where `mask` holds, `position` covers the tensor once."""

    position: Position
    domain: tuple[Var, ...]
    mask: Mask = ()

    def coincides(self, position: Position, mask: Mask) -> bool:
        """Whether this is the element at `position`, wherever `mask` holds."""
        return set(self.mask) <= set(mask) and self.position.is_same(position)


Placement = dict[ir.Value, Placed]


def spread_forward(graph: KernelGraph, placement: Placement, *, resizing: bool) -> None:
    """Place the users of placed values. `resizing` lets broadcasts and slices take part."""
    for member in graph.members:
        if member.results[0] not in placement:
            placed = forward(member.op, placement, resizing=resizing)
            if placed is not None:
                placement[member.results[0]] = placed


def spread_backward(graph: KernelGraph, placement: Placement) -> None:
    """Place the inputs of placed values, where those have the same elements one for one."""
    for member in reversed(graph.members):
        op, placed = member.op, placement.get(member.results[0])
        if placed is None:
            continue
        for number, (value, tensor) in enumerate(zip(op.inputs, op.types)):
            if value is None or value in placement or tensor.size != op.result.size:
                continue
            if op.kind is Kind.POINTWISE or (op.definition.is_reshape and number == 0):
                placement[value] = replace(placed, position=placed.position.reshaped(tensor.shape))
            elif op.name == "hip.transpose":
                position = placed.position.permuted(inverse(op["perm"]))
                placement[value] = replace(placed, position=position)


def place_product(op: Op) -> Placed:
    """A contraction's result, over (batch, m, n)."""
    assert op.definition.product is not None
    product = op.definition.product(op)
    space = (Var("batch", product.batch), Var("m", product.m), Var("n", product.n))
    if op.result.size == 0:
        return Placed(Position.flat(op.result.shape, space[2].index), space)
    return Placed(product.position(*(var.index for var in space)), space)


def along_rows(op: Op, rows: Rows, row: Var) -> Placed:
    """A reduction's input, over (row, column)."""
    column = fold_variable(rows.length)
    return Placed(rows.position(row.index, column.index, op.types[0].shape), (row, column))


def place_reduction(member: Member, rows: Rows, row: Var, placement: Placement) -> None:
    """Each result has one element for a row, or one for each element of the input."""
    for value, tensor in zip(member.results, member.op.result_types):
        if tensor.size == rows.count:
            placement[value] = Placed(Position.flat(tensor.shape, row.index), (row,))
        else:
            placement[value] = along_rows(member.op, rows, row)


def forward(op: Op, placement: Placement, *, resizing: bool) -> Placed | None:
    """The place of the op's result, if a placed input decides it."""
    if op.definition.forward is not None:
        source = placement.get(op.inputs[0])
        if source is None or not (resizing or op.types[0].size == op.result.size):
            return None
        position, kept = op.definition.forward(op, source.position)
        return Placed(position, source.domain, mask_of(*source.mask, *kept))
    if op.kind is not Kind.POINTWISE and op.name != "hip.expand":
        return None
    sources = [placement[value] for value in op.data_inputs() if value in placement]
    if not sources:
        return None
    source = max(sources, key=lambda placed: math.prod(placed.position.shape))
    if math.prod(source.position.shape) == op.result.size:
        return replace(source, position=source.position.reshaped(op.result.shape))
    return _broadcast(source, op) if resizing and op.result.size else None


def _broadcast(source: Placed, op: Op) -> Placed:
    """One new variable runs over all the copies that broadcasting makes of an element."""
    shape = op.result.shape
    narrow = source.position.reshaped(
        (1,) * (len(shape) - len(source.position.shape)) + source.position.shape
    )
    added = [axis for axis, extent in enumerate(shape) if narrow.shape[axis] != extent]
    extents = [shape[axis] for axis in added]
    candidates = (fold_variable(math.prod(extents), depth) for depth in count())
    copy = next(var for var in candidates if var not in source.domain)
    axes = dict(enumerate(narrow.axes)) | dict(zip(added, unflatten(copy.index, extents)))
    return Placed(Position.at(shape, axes.values()), (*source.domain, copy), source.mask)
