"""Products and maxima of dequantised bytes, as QDQ models spell them, work on the bytes."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from rocfuse import mlir
from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import RESHAPES, fixed_contents
from rocfuse.dialects.ops.contractions import SCALE
from rocfuse.dialects.ops.sliding import slides
from rocfuse.dialects.ops.views import slice_box
from rocfuse.dialects.ops.windows import MAX
from rocfuse.frontends.vocabulary import integer_products
from rocfuse.frontends.vocabulary.emission import emit
from rocfuse.frontends.vocabulary.operations import along, cast, reshape, sliced, transpose
from rocfuse.frontends.vocabulary.quantization import Quantized
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM, either_order, last_two_swapped
from rocfuse.types.arrays import convert
from rocfuse.types.datatypes import BYTES, FLOATS, FP8, DType, Shape
from rocfuse.types.extents.symbolic import possibly, symbols_in

LONGEST_SUM = (2**31 - 1) // 255**2
"""A sum of more products of bytes could wrap in i32, which the float sum would not."""
_WINDOW = ("kernel_shape", "strides", "pads", "dilations", "group")


class _Match:
    """The IR's values as tensors of the front ends' vocabulary, which writes the new ops."""

    def __init__(self, graph: RewriteGraph) -> None:
        self.graph = graph
        self.arguments: dict[Tensor, ir.Value] = {}

    def tensor(self, value: ir.Value) -> Tensor:
        x = Tensor(mlir.type_of(value))
        self.arguments[x] = value
        return x

    def emitted(self, y: Tensor, op: Op) -> ir.Value:
        return emit(self.graph.build, self.arguments, [cast(y, op.result.dtype)])[0]

    def operands(self, op: Op) -> tuple[Quantized, Quantized] | None:
        if not op.result.dtype.is_float or op.result.dtype is DType.F64:
            return None
        if any(tensor.size == 0 for tensor in op.types[:2]) or op.perf_config is not None:
            return None
        a = self.operand(op.inputs[0])
        b = a and self.operand(op.inputs[1])
        if not a or not b:
            return None
        floats = [x.values.dtype.is_fp8 and x.zero is None for x in (a, b)]
        return (a, b) if all(floats) or {a.values.dtype, b.values.dtype} <= BYTES else None

    def operand(self, value: ir.Value, depth: int = LONGEST_IDIOM) -> Quantized | None:
        """Look through views, and through the rounding of dequantised values to 16 bits."""
        op = self.graph.producer(value, "hip.cast", "hip.transpose", "hip.slice", *RESHAPES)
        if op is None or op.types[0].dtype not in FLOATS:
            return self._dequantized(value)
        if not depth or (x := self.operand(op.inputs[0], depth - 1)) is None:
            return None
        if op.name == "hip.cast":
            return x
        if op.name == "hip.transpose":
            return x.map(partial(transpose, perm=op["perm"]))
        if op.name in RESHAPES and _long(op.types[0].shape) == _long(op.result.shape):
            return x.map(partial(_moved_among_ones, op=op))
        if x.varies_along(*range(x.values.rank)):
            return None
        if op.name != "hip.slice":
            return x.map(partial(reshape, shape=op.result.shape))
        box = slice_box(op)
        if symbols_in(*box.starts, *box.sizes) or set(box.steps) != {1}:
            return None
        ends = [start + size for start, size in zip(box.starts, box.sizes)]
        return x.map(lambda y: sliced(y, box.starts, ends, range(y.rank), box.steps))

    def _dequantized(self, value: ir.Value) -> Quantized | None:
        product = self.graph.producer(value, "hip.mul")
        for centred, scale in either_order(product) if product else [(value, None)]:
            x = self._centred(centred)
            if x is not None and x.values.shape == mlir.type_of(value).shape:
                return replace(x, scale=scale and self._scale(scale))
        return None

    def _scale(self, value: ir.Value) -> Tensor:
        number = fixed_contents(value)
        return self.tensor(value) if number is None or number.size > 1 else constant(number.copy())

    def _centred(self, value: ir.Value) -> Quantized | None:
        difference = self.graph.producer(value, "hip.sub")
        values = self._bytes(difference.inputs[0] if difference else value)
        if values is None:
            return None
        x = self.tensor(values)
        zero = self._zero(difference.inputs[1], x.dtype) if difference else None
        if difference and zero is None:
            return None
        found = Quantized(x, None, zero)
        return found.signed(is_weight=True) if self.graph.is_static(values) else found

    def _bytes(self, value: ir.Value) -> ir.Value | None:
        widening = self.graph.producer(value, "hip.cast")
        return widening.inputs[0] if widening and widening.types[0].dtype in BYTES | FP8 else None

    def _zero(self, value: ir.Value, dtype: DType) -> Tensor | None:
        if (numbers := fixed_contents(value)) is not None:
            zero = convert(numbers, dtype)
            return constant(zero) if np.array_equal(zero, numbers) else None
        stored = self._bytes(value)
        return self.tensor(stored) if stored and mlir.type_of(stored).dtype is dtype else None


def _long(shape: Shape) -> list[int]:
    return [extent for extent in shape if possibly(extent != 1)]


def _moved_among_ones(x: Tensor, op: Op) -> Tensor:
    """Follow a reshape that moves only axes of 1. `x` may have more of those than its input."""
    kept = (own for own, whole in zip(x.shape, op.types[0].shape) if possibly(whole != 1))
    return reshape(x, [next(kept) if possibly(n != 1) else 1 for n in op.result.shape])


def _may_wrap(x: Quantized, depth: int) -> bool:
    return x.values.dtype in BYTES and possibly(depth > LONGEST_SUM)


@rule("hip.matmul", "hip.gemm")
def matmul_of_bytes(graph: RewriteGraph, op: Op) -> ir.Value | None:
    match = _Match(graph)
    if (operands := match.operands(op)) is None:
        return None
    a, b = (
        x.map(partial(transpose, perm=last_two_swapped(x.values.rank))) if op[flag] else x
        for x, flag in zip(operands, ("transA", "transB"))
    )
    if a.varies_along(-1) or b.varies_along(-2) or _may_wrap(a, a.values.shape[-1]):
        return None
    y = integer_products.matmul(a, b).real() * op["alpha" if op.name == "hip.gemm" else SCALE]
    if op.has(2) and op["beta"]:
        y += cast(match.tensor(op.inputs[2]), DType.F32) * op["beta"]
    return match.emitted(y, op)


@rule("hip.conv", "hip.conv_transpose")
def conv_of_bytes(graph: RewriteGraph, op: Op) -> ir.Value | None:
    match, rank = _Match(graph), op.result.rank
    if op.has(3) or op.types[1].symbols or (operands := match.operands(op)) is None:
        return None
    (x, w), window = operands, {name: op[name] for name in _WINDOW}
    is_transposed = op.name == "hip.conv_transpose"
    summed = [axis for axis in range(rank) if axis != is_transposed]
    depth = math.prod(w.values.shape[axis] for axis in summed)
    if x.varies_along(*range(rank)) or w.varies_along(*summed) or _may_wrap(x, depth):
        return None
    x = x.map(lambda y: y)  # its scale and zero point become scalars
    if not is_transposed:
        y = integer_products.conv(x, w, None, window).real()
    elif set(op["dilations"]) == {1}:
        y = integer_products.conv_transpose(x, w, window, op.result.shape).real()
    else:
        return None
    if op.has(2):
        y += along(cast(match.tensor(op.inputs[2]), DType.F32), 1, rank)
    return match.emitted(y, op)


@rule("hip.pool")
def maximum_of_bytes(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """A positive scale keeps the order. Only a window that is all padding would differ."""
    if op["pool_mode"] != MAX or op.result.dtype is DType.F64:
        return None
    if any(s.dilation > 1 or possibly(max(s.lead, s.trail) >= s.taps) for s in slides(op)):
        return None
    match = _Match(graph)
    x = match.operand(op.inputs[0])
    if x is None or x.values.dtype not in BYTES or x.varies_along(*range(x.values.rank)):
        return None
    x = x.map(lambda y: y)
    if x.scale is not None and (x.scale.known is None or not 0 < x.scale.known < math.inf):
        return None
    return match.emitted(replace(x, values=apply(op.name, x.values, **op.attributes)).real(), op)
