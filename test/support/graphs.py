"""Modules built from Python functions.

module = graph(lambda b, x, y: b.op("hip.add", x, y), "2x3xf32", "3xf32")
[total] = evaluate(main_graph(module), [x, y])
"""

import numpy as np

from rocfuse import mlir
from rocfuse.datatypes import DType, TensorType
from rocfuse.dialects import dispatch, table
from rocfuse.dialects.builder import Builder
from rocfuse.mlir import ir

ARCHITECTURES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201")


def tensor(like):
    """A TensorType from one, from an array, or from a spelling such as "2x3xf32"."""
    if isinstance(like, str):
        *extents, dtype = like.split("x")
        return TensorType(tuple(map(int, extents)), DType(dtype))
    return like if isinstance(like, TensorType) else TensorType.of(np.asarray(like))


def graph(body, *inputs):
    """A module whose main_graph returns `body(builder, *arguments)`: a value, or several."""
    with mlir.new_context(), ir.Location.unknown():
        module = ir.Module.create()
        types = [ir.Type.parse(table.CONTEXT_TYPE), *(mlir.tensor_type(tensor(x)) for x in inputs)]
        attributes = {"sym_name": ir.StringAttr.get("main_graph")}
        with ir.InsertionPoint(module.body):
            function = ir.Operation.create("func.func", attributes=attributes, regions=1)
        block = function.regions[0].blocks.append(*types)
        with ir.InsertionPoint(block):
            context, *arguments = block.arguments
            results = body(Builder(context), *arguments)
            results = [results] if isinstance(results, ir.Value) else list(results)
            mlir.create("func.return", results)
        signature = ir.FunctionType.get(
            [x.type for x in block.arguments], [x.type for x in results]
        )
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
        module.operation.verify()
        return module


def main_graph(module):
    """Valid only while the caller keeps `module` alive."""
    functions = dispatch.functions_in(module.operation)
    return next(f for f in functions if dispatch.symbol(f) == "main_graph")
