"""Linear quantisation, spelled out in ordinary arithmetic: exact, but no faster than floats."""

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.onnx.rules.contractions import matmul
from rocfuse.frontends.onnx.rules.windows import AUTO_PADS, conv
from rocfuse.frontends.vocabulary.operations import along, axis_of, cast, narrow, repeat, reshape
from rocfuse.frontends.vocabulary.tensors import Tensor, apply
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import greatest, surely


def _per_axis(factor: Tensor, axis: int, rank: int) -> Tensor:
    """A scale or zero point, shaped to broadcast. A vector runs along `axis`."""
    if factor.size == 1:
        return reshape(factor, ())
    return along(factor, axis, rank) if factor.rank == 1 else factor


def _factor(node: Node, number: int) -> Tensor:
    x, factor, block = node.x, node.input(number), node.get("block_size", 0)
    if block <= 0 or factor.size == 1:
        return _per_axis(factor, node.get("axis", 1), x.rank)
    axis = axis_of(x, node["axis"])
    require(factor.rank == x.rank, f"needs scales of rank {x.rank} for blocks")
    return narrow(repeat(factor, axis, block), axis, 0, x.shape[axis])


def _quantized(scaled: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """The final cast saturates."""
    rounded = apply("hip.round", cast(scaled, scaled.dtype.widened))
    return cast(rounded if zero is None else rounded + cast(zero, rounded.dtype), dtype)


def quantize(node: Node) -> Tensor:
    scale, zero = _factor(node, 1), _factor(node, 2) if node.has(2) else None
    precision = node.dtype("precision", scale.dtype if scale.dtype.is_float else DType.F64)
    dtype = node.dtype("output_dtype", zero.dtype if zero else DType.UI8)
    return _quantized(cast(node.x, precision) / cast(scale, precision), zero, dtype)


def _centred(x: Tensor, zero: Tensor | None, axis: int, dtype: DType) -> Tensor:
    x = cast(x, dtype)
    return x if zero is None else x - cast(_per_axis(zero, axis, x.rank), dtype)


def dequantize(node: Node) -> Tensor:
    scale, zero = _factor(node, 1), _factor(node, 2) if node.has(2) else None
    x = cast(node.x, DType.F32)
    x = x if zero is None else x - cast(zero, DType.F32)
    return cast(x * cast(scale, DType.F32), node.dtype("output_dtype", scale.dtype))


def _integer_matmul(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    return matmul(_centred(a, a_zero, -2, DType.I32), _centred(b, b_zero, -1, DType.I32))


def _integer_conv(node: Node, x_zero: Tensor | None, w: Tensor, w_zero: Tensor | None) -> Tensor:
    """Convolve in the narrowest float whose partial sums are exact, as `hip.conv` needs floats."""
    depth = w.size // greatest(w.shape[0], 1) if w.rank else 0
    exact = DType.F32 if surely(depth * 255**2 <= 2**24) else DType.F64
    y = conv(node, _centred(node.x, x_zero, 1, exact), _centred(w, w_zero, 0, exact), None)
    return cast(y, DType.I32)


def _requantized(total: Tensor, node: Node, left_axis: int, right_axis: int) -> Tensor:
    """Rescale a QLinear op's sums. Inputs 1, 4 and 6 are scales, and 7 is the zero point."""
    left, right, result = (
        cast(_per_axis(node.input(number), axis, total.rank), DType.F32)
        for number, axis in ((1, left_axis), (4, right_axis), (6, left_axis))
    )
    zero = _per_axis(node.input(7), left_axis, total.rank)
    return _quantized(cast(total, DType.F32) * (left * right / result), zero, zero.dtype)


def _linear_matmul(node: Node) -> Tensor:
    total = _integer_matmul(node.x, node.input(2), node.input(3), node.input(5))
    return _requantized(total, node, -2, -1)


def _linear_conv(node: Node) -> Tensor:
    total = _integer_conv(node, node.input(2), node.input(3), node.input(5))
    if node.has(8):
        total += along(node.input(8), 1, total.rank)
    return _requantized(total, node, 1, 1)


RULES: Rules = {
    "QuantizeLinear": quantize,
    "DequantizeLinear": dequantize,
    "MatMulInteger": lambda node: _integer_matmul(
        node.x, node.optional(2), node.input(1), node.optional(3)
    ),
    "ConvInteger": Rule(
        lambda node: _integer_conv(node, node.optional(2), node.input(1), node.optional(3)),
        AUTO_PADS,
    ),
    "QLinearMatMul": _linear_matmul,
    "QLinearConv": Rule(_linear_conv, AUTO_PADS),
}
