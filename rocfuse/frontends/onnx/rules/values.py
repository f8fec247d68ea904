"""Ops that make a value from attributes, shapes or other compile-time values."""

import math

import numpy as np

from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.frontends.conditions import never_negative
from rocfuse.frontends.onnx.node import Node, Rules
from rocfuse.frontends.onnx.rules.data_layout import steps_between
from rocfuse.frontends.vocabulary import shape_folding
from rocfuse.frontends.vocabulary.operations import (
    cast,
    expand,
    iota,
    positions,
    reshape,
    run,
    where,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant, integers
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import greatest, symbols_in


def _constant(node: Node) -> Tensor:
    require(len(node.attributes) == 1, "needs exactly one value")
    [(kind, value)] = node.attributes.items()
    if kind in ("value", "sparse_value"):
        return constant(node.initializers.reader.read(value))
    require("string" not in kind, "has the unsupported element type string")
    return constant(np.array(value, np.float32 if "float" in kind else np.int64))


def _constant_of_shape(node: Node) -> Tensor:
    value = node.get("value")
    fill = np.float32(0) if value is None else node.initializers.reader.read(value)
    return expand(reshape(constant(fill), ()), never_negative(node.extents(0)))


def _range(node: Node) -> Tensor:
    if node.is_data(0, 1, 2):
        return _range_by_data(node)
    if any(x.expressions is not None for x in node.tensors()):
        return _symbolic_range(node)
    start, limit, delta = (node.scalar(number) for number in range(3))
    require(delta != 0, "has a step of 0")
    dtype = node.x.dtype
    if dtype.is_float:
        span = (limit - start) / delta
        require(math.isfinite(span), "has no finite length")
        count, wide = math.ceil(span), DType.F64
    else:
        count, wide = -((start - limit) // delta), DType.I64
    return cast(iota(max(count, 0), wide) * delta + start, dtype)


def _range_by_data(node: Node) -> Tensor:
    dtype = node.x.dtype
    wide = DType.F64 if dtype.is_float else DType.I64
    require(all(x.size == 1 for x in node.tensors()), "needs one value for each input")
    start, limit, delta = (reshape(cast(x, wide), ()) for x in node.tensors())
    if dtype.is_float:
        span = apply("hip.ceil", (limit - start) / delta)
        # An infinite or undefined length becomes one that no symbol can have.
        length = cast(where(abs(span) < math.inf, span.maximum(0), -1), DType.I64)
    else:
        length = steps_between(start, limit, delta)
    count = node.read_back(length, "the length of the range")
    if dtype.is_float or start.elements is None or delta.known is None:
        return cast(iota(count, wide) * delta + start, dtype)
    return cast(run(count, start.elements.item(), int(delta.known)), dtype)


def _symbolic_range(node: Node) -> Tensor:
    dtype, scale = node.x.dtype, 1
    if dtype.is_float:
        arrays = [shape_folding.lifted(node.elements(number)) for number in range(3)]
        reals = [x.item().checked() for x in arrays if x is not None and x.size == 1]
        is_exact = len(reals) == 3 and all(x.is_exact for x in reals)
        require(is_exact, "has a length that depends on a symbol and on how floats are rounded")
        scale = max(x.denominator for x in reals)
        start, limit, delta = (x.numerator * (scale // x.denominator) for x in reals)
    else:
        start, limit, delta = map(node.extent, range(3))
    require_fixed([delta], "a step")
    require(delta != 0, "has a step of 0")
    count = greatest(-((start - limit) // delta), 0)
    is_short = not symbols_in(count) and count <= shape_folding.MOST_ELEMENTS
    numbers = cast(iota(count) * delta + start if is_short else run(count, start, delta), dtype)
    return numbers if scale == 1 else numbers / scale


def _eye_like(node: Node) -> Tensor:
    x = node.x
    require(x.rank == 2, f"needs a matrix, not {x.type}")
    diagonal = (positions(x, 0) + node["k"]).equals(positions(x, 1))
    return cast(diagonal, node.dtype("dtype", x.dtype))


RULES: Rules = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Shape": lambda node: integers(node.x.shape[node.get("start") : node.get("end")]),
    "Size": lambda node: integers(node.x.size),
    "Range": _range,
    "EyeLike": _eye_like,
}
