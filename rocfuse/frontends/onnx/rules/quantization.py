"""QuantizeLinear and DequantizeLinear, and how nodes give a tensor its scale and zero point."""

from rocfuse.frontends.onnx.node import Node, Rules
from rocfuse.frontends.vocabulary import quantization
from rocfuse.frontends.vocabulary.operations import cast, in_bytes
from rocfuse.frontends.vocabulary.packed_weights import saturated
from rocfuse.frontends.vocabulary.quantization import Quantized, per_block
from rocfuse.frontends.vocabulary.repacking import Blocks, remembering
from rocfuse.frontends.vocabulary.tensors import Tensor, constant
from rocfuse.types.datatypes import DType


def zero_point(node: Node, number: int) -> Tensor | None:
    """Zero points that are all the same are baked, since symmetric weights save a kernel."""
    zero = node.optional(number)
    stored = None if zero is None else zero.weights
    if stored is not None and (stored == stored.flat[0]).all():
        return node.initializers.folded(node.input(number))
    return zero


def _factors(node: Node) -> tuple[Tensor, Tensor | None]:
    layout, zero = (node.x, node.get("axis", 1), node.get("block_size", 0)), zero_point(node, 2)
    scale = per_block(node.input(1), *layout, "scale")
    return scale, zero and per_block(in_bytes(zero), *layout, "zero point")


def quantize(node: Node) -> Tensor:
    scale, zero = _factors(node)
    precision = node.dtype("precision", scale.dtype if scale.dtype.is_float else DType.F64)
    dtype = node.dtype("output_dtype", node.input(2).dtype if zero else DType.UI8)
    if dtype.is_fp8:
        scaled = cast(node.x, precision) / cast(scale, precision)
        return quantization.rounded(scaled, zero, dtype, bool(node.get("saturate", 1)))
    x, wide = cast(node.x, precision), dtype.byte if dtype.is_sub_byte else dtype
    return saturated(quantization.quantize(x, cast(scale, precision), zero, wide), dtype)


def dequantize(node: Node) -> Tensor:
    scale, zero = _factors(node)
    real = Quantized(in_bytes(node.x), scale, zero).real()
    layout = node.get("axis", 1), node.get("block_size", 0)
    blocks = Blocks(node.x, node.input(1), node.optional(2), *layout)
    return remembering(cast(real, node.dtype("output_dtype", scale.dtype)), blocks)


def _quantize_dynamically(node: Node) -> list[Tensor]:
    x = quantization.quantize_dynamically(node.x)
    return [x.values, x.scale or constant(1, DType.F32), x.zero or x.values.like(0)]


RULES: Rules = {
    "QuantizeLinear": quantize,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
}
