"""Building tensor ops from Python, with their types inferred."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rocfuse import mlir
from rocfuse.dialects import constants, table
from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.dialects.ops.views import concatenated
from rocfuse.mlir import ir
from rocfuse.types.datatypes import INTEGERS, DType, Shape, TensorType
from rocfuse.types.extents.symbolic import Symbolic, symbols_in

_ONNX_CODES = {
    **{DType.F32: 1, DType.F16: 10, DType.F64: 11, DType.BF16: 16, DType.I1: 9},
    **{DType.F8E4M3FN: 17, DType.F8E4M3FNUZ: 18, DType.F8E5M2: 19, DType.F8E5M2FNUZ: 20},
    **{t: {8: 3, 16: 5, 32: 6, 64: 7}[t.bits] for t in INTEGERS},
}


class Builder:
    """Inserts ops at the current insertion point and location. `context` is the `!hip.context`."""

    def __init__(self, context: ir.Value) -> None:
        self.context = context

    def op(self, name: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return table.build(name, self.context, inputs, **attributes)[0]

    def scalar(self, number: float, dtype: DType) -> ir.Value:
        if isinstance(number, Symbolic):
            return self.cast(self.extents([number], ()), dtype)
        return constants.create(np.asarray(number).astype(dtype.numpy))

    def integers(self, numbers: Sequence[int]) -> ir.Value:
        if symbols_in(*np.array(numbers, object).flat):
            return self.extents(numbers, (len(numbers),))
        return constants.create(np.array(numbers, np.int64))

    def extents(self, numbers: Sequence[int], shape: Shape, dtype: DType = DType.I64) -> ir.Value:
        """Expressions as the elements of an integer tensor, in row-major order."""
        return self.op(constants.EXTENTS, values=tuple(numbers), result=TensorType(shape, dtype))

    def iota(self, count: int, start: int = 0, step: int = 1, dtype: DType = DType.I64) -> ir.Value:
        require(count >= 0, f"cannot make a range of {count} elements")
        return self.op(constants.IOTA, start=start, step=step, result=TensorType((count,), dtype))

    def cast(self, x: ir.Value, dtype: DType) -> ir.Value:
        tensor = mlir.type_of(x)
        if tensor.dtype == dtype:
            return x
        return self.op("hip.cast", x, to=_ONNX_CODES[dtype], result=TensorType(tensor.shape, dtype))

    def transpose(self, x: ir.Value, perm: Sequence[int]) -> ir.Value:
        is_identity = list(perm) == list(range(mlir.type_of(x).rank))
        return x if is_identity else self.op("hip.transpose", x, perm=tuple(perm))

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        """Reshape with `collapse_shape` or `expand_shape` where one of them will do."""
        old, new = mlir.type_of(x), tuple(shape)
        if old.shape == new:
            return x
        complaint = f"cannot reshape {old} to [{', '.join(map(str, new))}]"
        for extent in new:
            require(extent >= 0, complaint)
        require_equal([old.size], [math.prod(new)], complaint)
        result = mlir.tensor_type(TensorType(new, old.dtype))
        if symbols_in(*old.shape, *new):  # this op stays valid whatever the symbols become
            return mlir.create("tensor.reshape", [x, self.integers(new)], result)
        if (groups := _reassociation(old.shape, new)) is not None:
            return mlir.create("tensor.collapse_shape", [x], result, reassociation=groups)
        if (groups := _reassociation(new, old.shape)) is not None:
            extents = ir.DenseI64ArrayAttr.get(list(new))
            attributes = {"reassociation": groups, "static_output_shape": extents}
            return mlir.create("tensor.expand_shape", [x], result, **attributes)
        extents = ir.DenseElementsAttr.get(np.array(new, np.int64))
        operand = mlir.create("arith.constant", (), extents.type, value=extents)
        return mlir.create("tensor.reshape", [x, operand], result)

    def expand(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        tensor = mlir.type_of(x)
        if tensor.shape == tuple(shape):
            return x
        result = TensorType(tuple(shape), tensor.dtype)
        return self.op("hip.expand", x, self.integers(shape), result=result)

    def slice(self, x: ir.Value, axis: int, start: int, end: int, step: int = 1) -> ir.Value:
        return self.op("hip.slice", x, *(self.integers([n]) for n in (start, end, axis, step)))

    def concat(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        if len(parts) == 1:
            return parts[0]
        result = mlir.tensor_type(concatenated([mlir.type_of(part) for part in parts], axis))
        return mlir.create("tensor.concat", parts, result, dim=mlir.i64(axis))


def context_of(block: ir.Block) -> ir.Value | None:
    """A `!hip.context` that can be used wherever the block has an op of the table."""
    for argument in block.arguments:
        if str(argument.type) == table.CONTEXT_TYPE:
            return argument
    for op in block.operations:
        if op.operation.name in table.TABLE:
            break
        for result in op.results:
            if str(result.type) == table.CONTEXT_TYPE:
                return result
    return None


@contextmanager
def building_in(block: ir.Block) -> Iterator[Builder]:
    """A block with no context gets a poison one if it comes to need it, so no signature changes."""
    if (context := context_of(block)) is None:
        with ir.InsertionPoint.at_block_begin(block), block.owner.location:
            context = mlir.create("ub.poison", (), ir.Type.parse(table.CONTEXT_TYPE))
        try:
            yield Builder(context)
        finally:
            if next(context.uses, None) is None:
                context.owner.erase()
    else:
        yield Builder(context)


def erase_if_unused(value: ir.Value) -> None:
    """Erase an unused value's op, and its destination too."""
    operation = mlir.defining_op(value)
    if operation is not None and next(value.uses, None) is None:
        sources = filter(None, map(mlir.defining_op, operation.operands))
        destinations = [op.result for op in sources if op.name in constants.EMPTY_OPS]
        operation.erase()
        for destination in destinations:
            erase_if_unused(destination)


def update_signature(function: ir.Operation) -> None:
    """Give a function of one block the types that its arguments and results now have."""
    block = mlir.body_of(function)
    results = [value.type for value in mlir.ops_in(block)[-1].operands]
    signature = ir.FunctionType.get([argument.type for argument in block.arguments], results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


def _reassociation(fine: Shape, coarse: Shape) -> ir.Attribute | None:
    """The groups of `fine` axes that make up each `coarse` axis, if there are such groups."""
    if len(fine) <= len(coarse) or 0 in fine:
        return None
    groups, axis = [], 0
    for extent in coarse:
        start, axis = axis, axis + 1
        while axis < len(fine) and math.prod(fine[start:axis]) < extent:
            axis += 1
        if axis > len(fine) or math.prod(fine[start:axis]) != extent:
            return None
        groups.append(list(range(start, axis)))
    if groups:
        groups[-1] += range(axis, len(fine))
    return ir.ArrayAttr.get([ir.ArrayAttr.get([mlir.i64(n) for n in group]) for group in groups])
