"""Modules built from Python functions.

module = graph(lambda b, x, y: b.op("hip.add", x, y), "2x3xf32", "3xf32")
[total] = evaluate(main_graph(module), [x, y])
"""

from collections.abc import Callable, Iterable

import numpy as np

from rocfuse import mlir
from rocfuse.dialects import dispatch, table
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.ops.contractions import QUANTIZED_CONV
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array, DType, TensorType

Body = Callable[..., ir.Value | Iterable[ir.Value]]
"""Maps a Builder and a function's arguments to its result, or several."""


def tensor(like: TensorType | Array | str) -> TensorType:
    """A TensorType from one, from an array, or from a spelling such as "2x3xf32"."""
    if isinstance(like, str):
        *extents, dtype = like.split("x")
        return TensorType(tuple(map(int, extents)), DType(dtype))
    return like if isinstance(like, TensorType) else TensorType.of(np.asarray(like))


def graph(body: Body, *inputs: TensorType | Array | str) -> ir.Module:
    with mlir.new_context(), ir.Location.unknown():
        module = ir.Module.create()
        types = [ir.Type.parse(table.CONTEXT_TYPE), *(mlir.tensor_type(tensor(x)) for x in inputs)]
        attributes = {"sym_name": ir.StringAttr.get("main_graph")}
        with ir.InsertionPoint(module.body):
            function = ir.Operation.create("func.func", attributes=attributes, regions=1)
        block = function.regions[0].blocks.append(*types)
        with ir.InsertionPoint(block):
            context, *arguments = block.arguments
            returned = body(Builder(context), *arguments)
            results = [returned] if isinstance(returned, ir.Value) else list(returned)
            mlir.create("func.return", results)
        signature = ir.FunctionType.get(
            [x.type for x in block.arguments], [x.type for x in results]
        )
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
        module.operation.verify()
        return module


def main_graph(module: ir.Module) -> ir.Operation:
    """The result is valid only while the caller keeps `module` alive."""
    functions = dispatch.functions_in(module.operation)
    return next(f for f in functions if dispatch.symbol(f) == "main_graph")


def single(name: str, **attributes: object) -> Body:
    """The body that is one op."""
    return lambda b, *inputs: b.op(name, *inputs, **attributes)


def relu(b: Builder, x: ir.Value) -> ir.Value:
    return b.op("hip.max", x, b.scalar(0, mlir.type_of(x).dtype))


def conv(
    b: Builder,
    x: ir.Value,
    w: ir.Value,
    bias: ir.Value | None = None,
    stride: int = 1,
    pad: int | tuple[int, ...] = 0,
    dilation: int = 1,
    group: int = 1,
) -> ir.Value:
    """If it is in 8 bits, the third operand is its padding."""
    taps = mlir.type_of(w).shape[2:]
    return b.op(
        QUANTIZED_CONV if mlir.type_of(w).dtype.bits == 8 else "hip.conv",
        x,
        w,
        bias,
        kernel_shape=taps,
        strides=(stride,) * len(taps),
        pads=pad if isinstance(pad, tuple) else (pad,) * 2 * len(taps),
        dilations=(dilation,) * len(taps),
        group=group,
    )
