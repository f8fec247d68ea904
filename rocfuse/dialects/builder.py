"""Building tensor ops from Python, with their types inferred."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rocfuse import mlir
from rocfuse.datatypes import DType, Shape, TensorType
from rocfuse.dialects import constants, table
from rocfuse.errors import Error
from rocfuse.mlir import ir

_ONNX_CODES = {
    **{DType.F32: 1, DType.F16: 10, DType.F64: 11, DType.BF16: 16, DType.I1: 9},
    **{t: {8: 3, 16: 5, 32: 6, 64: 7}[t.bits] for t in DType if t.is_signed or t.is_unsigned},
}


class Builder:
    """Inserts ops at the current insertion point and location. `context` is the `!hip.context`."""

    def __init__(self, context: ir.Value) -> None:
        self.context = context

    def op(self, name: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return table.build(name, self.context, inputs, **attributes)[0]

    def scalar(self, number: float, dtype: DType) -> ir.Value:
        return constants.create(np.asarray(number).astype(dtype.numpy))

    def integers(self, numbers: Sequence[int]) -> ir.Value:
        return constants.create(np.array(numbers, np.int64))

    def cast(self, x: ir.Value, dtype: DType) -> ir.Value:
        tensor = mlir.type_of(x)
        if tensor.dtype == dtype:
            return x
        return self.op("hip.cast", x, to=_ONNX_CODES[dtype], result=TensorType(tensor.shape, dtype))

    def transpose(self, x: ir.Value, perm: Sequence[int]) -> ir.Value:
        is_identity = list(perm) == list(range(mlir.type_of(x).rank))
        return x if is_identity else self.op("hip.transpose", x, perm=tuple(perm))

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        """By `collapse_shape` or `expand_shape` where one of them will do."""
        old, new = mlir.type_of(x), tuple(shape)
        if old.size != math.prod(new) or min(new, default=0) < 0:
            raise Error(f"cannot reshape {old} to {list(new)}")
        if old.shape == new:
            return x
        result = mlir.tensor_type(TensorType(new, old.dtype))
        if (groups := _reassociation(old.shape, new)) is not None:
            return mlir.create("tensor.collapse_shape", [x], result, reassociation=groups)
        if (groups := _reassociation(new, old.shape)) is not None:
            extents = ir.DenseI64ArrayAttr.get(list(new))
            return mlir.create(
                "tensor.expand_shape",
                [x],
                result,
                reassociation=groups,
                static_output_shape=extents,
            )
        extents = ir.DenseElementsAttr.get(np.array(new, np.int64))
        return mlir.create(
            "tensor.reshape",
            [x, mlir.create("arith.constant", (), extents.type, value=extents)],
            result,
        )

    def expand(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        tensor = mlir.type_of(x)
        if tensor.shape == tuple(shape):
            return x
        result = TensorType(tuple(shape), tensor.dtype)
        return self.op("hip.expand", x, self.integers(shape), result=result)

    def slice(self, x: ir.Value, axis: int, start: int, end: int, step: int = 1) -> ir.Value:
        return self.op("hip.slice", x, *(self.integers([n]) for n in (start, end, axis, step)))

    def concat(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        first, *_ = tensors = [mlir.type_of(part) for part in parts]
        if len(parts) == 1:
            return parts[0]
        others = {(t.shape[:axis], t.shape[axis + 1 :], t.rank, t.dtype) for t in tensors}
        if len(others) > 1 or not 0 <= axis < first.rank:
            raise Error(f"cannot concatenate {', '.join(map(str, tensors))} along axis {axis}")
        shape = (*first.shape[:axis], sum(t.shape[axis] for t in tensors), *first.shape[axis + 1 :])
        result = mlir.tensor_type(TensorType(shape, first.dtype))
        return mlir.create("tensor.concat", parts, result, dim=mlir.i64(axis))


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
