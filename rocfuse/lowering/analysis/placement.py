"""Which element of each value goes with one point of a kernel's iteration space.

A schedule walks the space of the kernel's core, so every result has to be reached from there:
forward through the epilogue's transposes and broadcasts, or backward to a producer that is also
a result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.ops.ordered import ordered_rows
from rocfuse.dialects.ops.recurrences import recurrence_of
from rocfuse.dialects.ops.views import inverse, pad_widths, slice_box
from rocfuse.elements.index import Index, Mask, Var, mask_of, within
from rocfuse.elements.position import Position, unflatten
from rocfuse.elements.site import fold_variable
from rocfuse.elements.spaces import Rows
from rocfuse.lowering.analysis.kernel_graph import KernelGraph, Member
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Shape
from rocfuse.types.extents.symbolic import possibly, surely, symbols_in


@dataclass(frozen=True)
class Placed:
    """As `domain` runs over its values where `mask` holds, `position` covers the tensor once."""

    position: Position
    domain: tuple[Var, ...]
    mask: Mask = ()
    origin: int | None = None
    """The input that this place was taken from. The op reads that input at its own place."""

    def reshaped(self, shape: Shape) -> "Placed":
        return Placed(self.position.reshaped(shape), self.domain, self.mask)

    def coincides(self, position: Position, mask: Mask) -> bool:
        """Whether this is the element at `position`, wherever `mask` holds."""
        return set(self.mask) <= set(mask) and self.position.is_same(position)


Placement = dict[ir.Value, Placed]


def spread_forward(
    graph: KernelGraph, placement: Placement, *, resizing: bool, joining: bool = False
) -> None:
    """Place the users of placed values. The options are those of `forward`."""
    for member in graph.members:
        if member.results[0] not in placement:
            placed = forward(member.op, placement, resizing=resizing, joining=joining)
            if placed is not None:
                placement[member.results[0]] = placed


def spread_backward(graph: KernelGraph, placement: Placement) -> None:
    """Place the inputs of placed values, where those have the same elements one for one."""
    for member in reversed(graph.members):
        op, placed = member.op, placement.get(member.results[0])
        if placed is None or op.result.size == 0:
            continue
        for number, (value, tensor) in enumerate(zip(op.inputs, op.types)):
            if value is None or value in placement or possibly(tensor.size != op.result.size):
                continue
            if op.kind is Kind.POINTWISE or (op.definition.is_reshape and number == 0):
                placement[value] = placed.reshaped(tensor.shape)
            elif op.name == "hip.transpose":
                position = placed.position.permuted(inverse(op["perm"]))
                placement[value] = Placed(position, placed.domain, placed.mask)


def place_other_results(graph: KernelGraph, placement: Placement) -> None:
    """Place the results that only feed placed values. They may be transposed on their way out."""
    spread_backward(graph, placement)
    if not placement.keys() >= set(graph.results):
        spread_forward(graph, placement, resizing=False)


def place_product(op: Op, column: Callable[[Index], Index] = lambda n: n) -> Placed:
    """A contraction's result, over (batch, m, n). `column` gives the order of its columns."""
    assert op.definition.product is not None
    product = op.definition.product(op)
    space = (Var("batch", product.batch), Var("m", product.m), Var("n", product.n))
    if op.result.size == 0:
        return Placed(Position.flat(op.result.shape, space[2].index), space)
    position = product.position(space[0].index, space[1].index, column(space[2].index))
    inside = (extent - 1 - axis for axis, extent in zip(position.axes, position.shape))
    is_ragged = possibly(math.prod(var.extent for var in space) != op.result.size)
    return Placed(position, space, mask_of(*inside) if is_ragged else ())


def place_states(op: Op) -> list[Placed]:
    """A recurrent op's results, over (time, direction, row, unit); the final states lack time."""
    space = recurrence_of(op)
    return [Placed(space.position(n), space.domain(n)) for n in range(len(op.result_types))]


def place_ordered(op: Op) -> Placed:
    """Any result of a scan, a sort or a suppression, over (row, place)."""
    space = ordered_rows(op)
    return Placed(space.result_position, (space.row, space.place))


def along_rows(op: Op, rows: Rows, row: Var) -> Placed:
    """A reduction's input, over (row, column)."""
    column = fold_variable(rows.length)
    return Placed(rows.position(row.index, column.index, op.types[0].shape), (row, column))


def place_reduction(member: Member, rows: Rows, row: Var, placement: Placement) -> None:
    """Each result has one element for a row, or one for each element of the input."""
    for value, tensor in zip(member.results, member.op.result_types):
        if tensor.size == rows.count:
            placement[value] = Placed(rows.total_position(row.index, tensor.shape), (row,))
        else:
            placement[value] = along_rows(member.op, rows, row)


def forward(
    op: Op, placement: Placement, *, resizing: bool, joining: bool = False
) -> Placed | None:
    """The place of the op's result, if a placed input decides it.

    `resizing` lets in ops that change the size, and `joining` a concat of several placed inputs.
    """
    sources = {n: placement[x] for n, x in enumerate(op.inputs) if x in placement}
    if not sources:
        return None
    number = max(sources, key=lambda n: op.types[n].typical.size)
    source, keeps_size = sources[number], op.types[number].size == op.result.size
    if not keeps_size and (not resizing or 0 in (op.result.size, op.types[number].size)):
        return None
    if op.kind is Kind.POINTWISE or (op.name == "hip.expand" and number == 0):
        placed = source.reshaped(op.result.shape) if keeps_size else _broadcast(source, op)
    elif len(sources) > 1 and not (joining and op.name == "tensor.concat"):
        return None
    elif op.definition.forward is not None and number == 0:
        position, kept = op.definition.forward(op, source.position)
        placed = Placed(position, source.domain, mask_of(*source.mask, *kept))
    elif (corner := _corner(op, number)) is not None:
        extents = zip(op.types[number].shape, op.result.shape)
        if any(symbols_in(n, m) and possibly(n != m) for n, m in extents):
            return None  # the block would have to tile an extent that is not known
        placed = _surround(source, corner, op.result.shape)
    else:
        return None
    return Placed(placed.position, placed.domain, placed.mask, origin=number)


def _broadcast(source: Placed, op: Op) -> Placed:
    """One new variable runs over all the copies that broadcasting makes of an element."""
    shape = op.result.shape
    narrow = source.position.reshaped(
        (1,) * (len(shape) - len(source.position.shape)) + source.position.shape
    )
    domain, copies = _with_copies(source, [n // own for n, own in zip(shape, narrow.shape)])
    axes = (place + copy for place, copy in zip(narrow.axes, copies))
    return Placed(Position.at(shape, axes), domain, source.mask)


def _corner(op: Op, number: int) -> Sequence[int] | None:
    """Where input `number` starts, if it appears in the result once, as one block."""
    origin = [0] * op.result.rank
    if op.name == "tensor.concat":
        origin[op["dim"]] = sum(tensor.shape[op["dim"]] for tensor in op.types[:number])
        return origin
    if op.name == "hip.pad" and op["mode"] == "constant" and number == 0:
        before, after = pad_widths(op)
        return before if all(surely(width >= 0) for width in before + after) else None
    if op.name == "tensor.insert_slice":
        box = slice_box(op)
        is_block = tuple(box.sizes) == op.types[0].shape and set(box.steps) <= {1}
        return origin if number == 1 else box.starts if is_block else None
    return None


def _surround(source: Placed, corner: Sequence[int], shape: Shape) -> Placed:
    """The result is tiled with the block, and each element takes its place in every tile."""
    block = source.position.shape
    firsts = [-(-start % size) for start, size in zip(corner, block)]
    counts = [-((first - extent) // size) for first, extent, size in zip(firsts, shape, block)]
    domain, copies = _with_copies(source, counts)
    axes = [
        place + copy * size + first
        for place, copy, size, first in zip(source.position.axes, copies, block, firsts)
    ]
    inside = (condition for axis, n in zip(axes, shape) for condition in within(axis, n))
    return Placed(Position.at(shape, axes), domain, mask_of(*source.mask, *inside))


def _with_copies(source: Placed, counts: list[int]) -> tuple[tuple[Var, ...], Sequence[Index]]:
    """The domain with a variable for `counts` copies along the axes, and each axis's copy."""
    candidates = (fold_variable(math.prod(counts), depth) for depth in count())
    copy = next(var for var in candidates if var not in source.domain)
    domain = (*source.domain, copy) if possibly(copy.extent > 1) else source.domain
    return domain, unflatten(copy.index, counts)
