"""Matrix products and convolutions of quantised tensors, ONNX's and ONNX Runtime's."""

from dataclasses import replace

from rocfuse.dialects.ops.rules import require, require_broadcasts_to, require_equal
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.onnx.rules.contractions import swap_last
from rocfuse.frontends.onnx.rules.quantization import zero_point
from rocfuse.frontends.onnx.rules.windows import (
    AUTO_PADS,
    WINDOW_DEFAULTS,
    channels_last,
    channels_second,
    slides_of,
    with_fixed_pads,
)
from rocfuse.frontends.vocabulary import integer_products
from rocfuse.frontends.vocabulary.operations import cast, squeeze, unsqueeze
from rocfuse.frontends.vocabulary.quantization import (
    Quantized,
    per_axis,
    per_tensor,
    quantize_dynamically,
    requantized,
)
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.types.datatypes import DType


def operand(node: Node, x: Tensor, scale: int | None, zero: int, axis: int | None) -> Quantized:
    """`scale` and `zero` number the node's inputs. With no `axis`, each must be one number."""

    def shaped(factor: Tensor, what: str) -> Tensor:
        if axis is None:
            return per_tensor(factor, f"{what} for {x.type}")
        if factor.rank <= 1 or factor.size == 1 or axis >= 0:
            return per_axis(factor, x, axis, what)
        require_broadcasts_to(factor.shape, x.shape, f"a {what}")  # as for each matrix of a batch
        return factor

    offset = zero_point(node, zero)
    factor = None if scale is None else node.input(scale)
    require(factor is None or factor.dtype.is_float, "needs floats for its scales")
    return Quantized(x, factor and shaped(factor, "scale"), offset and shaped(offset, "zero point"))


def _left(node: Node, x: Tensor, scale: int | None, zero: int) -> Quantized:
    return operand(node, unsqueeze(x, 0) if x.rank == 1 else x, scale, zero, -2)


def _right(node: Node, x: Tensor, scale: int | None, zero: int) -> Quantized:
    return operand(node, unsqueeze(x, 1) if x.rank == 1 else x, scale, zero, -1)


def _of_vectors(y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Drop the axis that each vector was given."""
    y = squeeze(y, -2) if a.rank == 1 else y
    return squeeze(y, -1) if b.rank == 1 else y


def _sums_bias(node: Node, number: int) -> Tensor | None:
    bias = node.optional(number)
    require(bias is None or bias.dtype is DType.I32, "needs a bias of i32")
    return bias


def _requantized(node: Node, sums: Quantized, scale: int, axis: int | None) -> Tensor:
    """The result's zero point is the input after its scale."""
    assert sums.scale is not None
    zero = node.optional(scale + 1)
    dtype = zero.dtype if zero else node.x.dtype
    result = operand(node, cast(sums.values, dtype), scale, scale + 1, axis)
    assert result.scale is not None
    factor = sums.scale / cast(result.scale, DType.F32)
    return requantized(cast(sums.values, DType.F32) * factor, result.zero, dtype)


def _matmul_integer(node: Node) -> Tensor:
    a, b = node.x, node.input(1)
    sums = integer_products.matmul(_left(node, a, None, 2), _right(node, b, None, 3))
    return _of_vectors(sums.values, a, b)


def _linear_matmul(node: Node) -> Tensor:
    a, b = node.x, node.input(3)
    sums = integer_products.matmul(_left(node, a, 1, 2), _right(node, b, 4, 5))
    return _of_vectors(_requantized(node, sums, 6, -2), a, b)


def _gemm(node: Node) -> Tensor:
    a, b = (
        swap_last(x) if node[flag] else x
        for x, flag in ((node.x, "transA"), (node.input(3), "transB"))
    )
    require(a.rank == b.rank == 2, f"needs two matrices, not {a.type} and {b.type}")
    if bias := _sums_bias(node, 6):
        require_broadcasts_to(bias.shape, (a.shape[0], b.shape[1]), "a bias")
    sums = integer_products.matmul(operand(node, a, 1, 2, None), _right(node, b, 4, 5), bias)
    sums = replace(sums, scale=sums.scale and sums.scale * node["alpha"])
    return _requantized(node, sums, 7, None) if node.has(7) else sums.real()


def _to_float(node: Node, a: Quantized, b: Quantized, bias: int, dtype: DType) -> Tensor:
    y = integer_products.matmul(a, b).real()
    if node.has(bias):
        columns = y.shape[-1]
        require_equal(node.input(bias).shape, [columns], f"needs a bias of {columns} elements")
        y += cast(node.input(bias), DType.F32)
    return cast(_of_vectors(y, node.x, node.input(1)), dtype)


def _matmul_to_float(node: Node) -> Tensor:
    a, b = _left(node, node.x, 2, 4), _right(node, node.input(1), 3, 5)
    return _to_float(node, a, b, 6, node.input(2).dtype)


def _dynamic_matmul(node: Node) -> Tensor:
    require(node.x.dtype.is_float, f"needs floats to quantise, not {node.x.dtype}")
    a = quantize_dynamically(unsqueeze(node.x, 0) if node.x.rank == 1 else node.x)
    return _to_float(node, a, _right(node, node.input(1), 2, 3), 4, node.x.dtype)


def _convolved(node: Node, x: Quantized, w: Quantized, bias: Tensor | None) -> Quantized:
    x, slides = x.signed(), slides_of(node, node.get("kernel_shape") or w.values.shape[2:])
    image, window = with_fixed_pads(x.values, slides, x.zero or 0)
    x = replace(x, values=image)
    return integer_products.conv(x, w, bias, {**window, "group": node["group"]})


def _conv_integer(node: Node) -> Tensor:
    x, w = operand(node, node.x, None, 2, None), operand(node, node.input(1), None, 3, 0)
    return _convolved(node, x, w, None).values


def _linear_conv(node: Node) -> Tensor:
    node = channels_second(node)
    x, w = operand(node, node.x, 1, 2, None), operand(node, node.input(3), 4, 5, 0)
    sums = _convolved(node, x, w, _sums_bias(node, 8))
    return channels_last(node, _requantized(node, sums, 6, 1))


RULES: Rules = {
    "MatMulInteger": _matmul_integer,
    "QLinearMatMul": _linear_matmul,
    "ConvInteger": Rule(_conv_integer, AUTO_PADS),
    "QLinearConv": Rule(_linear_conv, AUTO_PADS),
    "com.microsoft.QLinearConv": Rule(
        _linear_conv, AUTO_PADS, {**WINDOW_DEFAULTS, "dilations": [], "group": 1}
    ),
    "com.microsoft.QGemm": Rule(_gemm, defaults={"alpha": 1.0, "transA": 0, "transB": 0}),
    "com.microsoft.MatMulIntegerToFloat": Rule(_matmul_to_float, defaults={}),
    "com.microsoft.DynamicQuantizeMatMul": Rule(_dynamic_matmul, defaults={}),
}
