"""Chooses the order in which the axes of weights and images lie in memory.

Kernels take any transpose as an index map, so a buffer that only kernels see can be stored in
whichever order suits them. The pass adds the two halves of such a transpose inside the kernel
that writes the buffer and those that read it; for a weight, the first half runs at load.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import constants, dispatch, table
from rocfuse.dialects.builder import Builder, erase_if_unused, update_signature
from rocfuse.dialects.graph import is_weight
from rocfuse.dialects.ops import attention
from rocfuse.dialects.ops.contractions import CHANNELS_INNERMOST, turned_input, turned_order
from rocfuse.dialects.ops.views import inverse
from rocfuse.lowering.analysis.kernel_graph import KernelGraph, Member
from rocfuse.mlir import ir
from rocfuse.passes.infra import kernels
from rocfuse.passes.infra.base import Pass
from rocfuse.passes.infra.channel_axes import channel_axes, order_for, wants_channels_last
from rocfuse.passes.infra.leftovers import Leftovers, computing_in, refusal

_Packed = dict[tuple[ir.Value, tuple[int, ...]], ir.Value]
"""A weight in an order of its axes, which all the kernels that want it so share."""


@dataclass(frozen=True)
class _Call:
    """A dispatch, and the kernel that it alone launches."""

    dispatch: ir.Operation
    kernel: ir.Operation
    graph: KernelGraph

    @property
    def inner(self) -> Builder:
        return Builder(mlir.body_of(self.kernel).operations[0].result)

    def source_of(self, value: ir.Value) -> ir.Value | None:
        """What the dispatch passes for `value`, if that is an argument of the kernel."""
        is_argument = isinstance(value, ir.BlockArgument)
        return self.dispatch.operands[1 + value.arg_number] if is_argument else None


@dataclass(frozen=True)
class AssignLayouts(Pass):
    """Store weights with K innermost, and the tensors around convolutions channels-last."""

    name = "assign-layouts"

    def rewrite(self, module: ir.Operation) -> Leftovers:
        if not dispatch.kernels_in(module):
            ops = computing_in(module, ())
            return [refusal(op, "is in no kernel; run --fuse first") for op in ops]
        self._assign(module)
        return []

    def _assign(self, module: ir.Operation) -> None:
        dispatches = kernels.dispatches_by_kernel(module)
        calls = {
            dispatch.symbol(kernel): _Call(ops[0], kernel, KernelGraph.of(kernel))
            for kernel in dispatch.kernels_in(module)
            if len(ops := dispatches[dispatch.symbol(kernel)]) == 1
            and isinstance(ops[0], ir.Operation)
            and ops[0].name == dispatch.DISPATCH
            and dispatch.VARIANTS not in ops[0].attributes
            and dispatch.PERF_CONFIG not in kernel.attributes
            and mlir.body_of(kernel).operations[0].name == "ub.poison"
        }
        orders = _channels_last(calls)
        for call in calls.values():
            for op in (member.op for member in call.graph.members):
                turned = turned_input(op)
                if turned is not None and (given := call.source_of(op.inputs[turned])) is not None:
                    orders[given] = turned_order(op)
        packed: _Packed = {}
        for call in calls.values():
            for anchor in call.graph.contractions:
                _pack_weights(call, anchor, packed)
        for call in calls.values():
            for result in call.dispatch.results:
                readers = _readers(result, calls) if result in orders else None
                if readers is not None:
                    order = orders[result]
                    _permute_result(call, result.result_number, order)
                    for reader, number in readers:
                        _permute_argument(reader, number, order)


def _readers(value: ir.Value, calls: dict[str, _Call]) -> list[tuple[_Call, int]] | None:
    """List the calls that take `value`, with argument numbers. None means it has other uses."""
    readers = []
    for use in value.uses:
        user, number = use.owner.operation, use.operand_number - 1
        call = calls.get(dispatch.callee(user)) if dispatch.is_dispatch(user) else None
        if call is None or number >= len(call.graph.arguments):
            return None
        readers.append((call, number))
    return readers


def _channels_last(calls: dict[str, _Call]) -> dict[ir.Value, tuple[int, ...]]:
    """The orders of the buffers that should have their channels innermost, and do not."""
    sources: dict[ir.Value, ir.Value] = {}
    results: dict[ir.Value, ir.Value] = {}
    for call in calls.values():
        sources.update(zip(call.graph.arguments, dispatch.inputs_of(call.dispatch)))
        results.update(zip(call.dispatch.results, call.graph.results))
    fixed = {x for x in sources.values() if x not in results and not is_weight(x)}
    fixed |= {x for x in results if _readers(x, calls) is None}
    found = channel_axes(
        (member for call in calls.values() for member in call.graph.members),
        lambda x: x in sources and is_weight(sources[x]),
        fixed,
        [*sources.items(), *results.items()],
    )
    orders = ((x, order_for(mlir.type_of(x).shape, found[x])) for x in results if x in found)
    return {x: order for x, order in orders if order}


def _pack_weights(call: _Call, anchor: Member, packed: _Packed) -> None:
    op = anchor.op
    weights, rank = call.source_of(op.inputs[1]), op.types[1].rank
    if weights is None or not is_weight(weights) or op.name == attention.NAME:
        return
    if wants_channels_last(op, has_weights=True):
        anchor.results[0].owner.attributes[CHANNELS_INNERMOST] = ir.BoolAttr.get(True)
        order = turned_order(op)
    elif op.attributes.get("transB") == 0:
        order = (*range(rank - 2), rank - 1, rank - 2)
    else:
        return
    moved = [axis for axis in order if op.types[1].shape[axis] > 1]
    if moved == sorted(moved):
        return
    number = list(call.graph.arguments).index(op.inputs[1])
    call.dispatch.operands[1 + number] = _packed(weights, order, call.dispatch, packed)
    erase_if_unused(weights)
    _permute_argument(call, number, order)


def _packed(
    weights: ir.Value, order: tuple[int, ...], reader: ir.Operation, made: _Packed
) -> ir.Value:
    """A transpose that undoes the model's own gives the weight itself, as a tied embedding is."""
    source = mlir.defining_op(weights)
    if source is not None and source.name == "hip.transpose":
        earlier = table.view(source)
        if inverse(earlier["perm"]) == order:
            return earlier.inputs[0]
    if (weights, order) not in made:
        with ir.InsertionPoint(_first_reader(weights, reader)), reader.location:
            made[weights, order] = Builder(reader.operands[0]).transpose(weights, order)
        made[weights, order].owner.attributes[dispatch.PACKED] = ir.UnitAttr.get()
    return made[weights, order]


def _first_reader(value: ir.Value, reader: ir.Operation) -> ir.Operation:
    """Search the block of `reader`. Kernels need not be defined in the order of dispatch."""
    for other in (use.owner.operation for use in value.uses):
        if other.block == reader.block and other.is_before_in_block(reader):
            reader = other
    return reader


def _permute_argument(call: _Call, number: int, order: Sequence[int]) -> None:
    block = mlir.body_of(call.kernel)
    argument = block.arguments[number]
    argument.set_type(call.dispatch.operands[1 + number].type)
    with ir.InsertionPoint(block.operations[1]), call.kernel.location:
        restored = call.inner.transpose(argument, inverse(order))
    argument.replace_all_uses_except(restored, restored.owner.operation)
    update_signature(call.kernel)


def _permute_result(call: _Call, number: int, order: Sequence[int]) -> None:
    terminator = mlir.ops_in(mlir.body_of(call.kernel))[-1]
    with ir.InsertionPoint(terminator), call.kernel.location:
        stored = call.inner.transpose(terminator.operands[number], order)
    terminator.operands[number] = stored
    update_signature(call.kernel)
    place = 1 + len(call.graph.arguments) + number
    old = call.dispatch.operands[place]
    with ir.InsertionPoint(call.dispatch), call.dispatch.location:
        call.dispatch.operands[place] = constants.empty(stored.type)
    call.dispatch.results[number].set_type(stored.type)
    if (source := mlir.defining_op(old)) is not None and source.name in constants.EMPTY_OPS:
        erase_if_unused(old)
