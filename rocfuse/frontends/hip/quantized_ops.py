"""Reads hip-ep's quantised ops as float ops between dequantising and quantising.

That is how a QDQ model spells them, so `--simplify` makes integer products of both alike.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rocfuse.dialects.attributes import read_attributes
from rocfuse.dialects.definition import Attribute, Unsupported
from rocfuse.dialects.ops import sliding
from rocfuse.dialects.ops.contractions import QUANTIZED_CONV, QUANTIZED_MATMUL
from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.dialects.unknown_attributes import complaint_about
from rocfuse.frontends.vocabulary.emission import argument_like
from rocfuse.frontends.vocabulary.operations import along, cast, reduce, where
from rocfuse.frontends.vocabulary.packed_weights import from_first_half, to_first_half
from rocfuse.frontends.vocabulary.quantization import Quantized, per_axis, per_block, quantize
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant
from rocfuse.mlir import ir
from rocfuse.types.arrays import bounds
from rocfuse.types.datatypes import BYTES, INTEGERS, DType, TensorType

_QUANTIZE, _PACKED, _BITS = "hip.quantize_linear", "packed_int4", "B_bits"


@dataclass(frozen=True)
class _Node:
    inputs: Sequence[Tensor]
    attributes: Mapping[str, Any]
    dtype: DType
    """That of the result."""

    def real(self, number: int, prefix: str) -> Tensor:
        """An input whose scale and zero point are attributes."""
        x = self.inputs[number]
        return Quantized(x, *self._factors(prefix, x.dtype)).real()

    def result(self, y: Tensor, prefix: str) -> Tensor:
        return quantize(y, *self._factors(prefix, self.dtype), self.dtype)

    def _factors(self, prefix: str, dtype: DType) -> tuple[Tensor, Tensor]:
        require(dtype in INTEGERS, f"needs integers for '{prefix}', not {dtype}")
        zero, (least, most) = self.attributes[_zero_of(prefix)], bounds(dtype)
        require(least <= zero <= most, f"has {_zero_of(prefix)} = {zero}, which is no {dtype}")
        return constant(self.attributes[f"{prefix}_scale"], DType.F32), constant(zero, dtype)

    def along(self, x: Tensor, first: int, axis: int) -> Quantized:
        """`x` with the inputs from `first` on as its scale and, if there is one, zero point."""
        require(x.dtype in INTEGERS, f"needs quantised integers, not {x.dtype}")
        return Quantized(x, *self.factors(x, first, axis))

    def factors(self, x: Tensor, first: int, axis: int) -> tuple[Tensor, Tensor | None]:
        block = self.attributes.get("block_size", 0)
        scale, *zero = (
            per_block(factor, x, axis, block, what)
            for factor, what in zip(self.inputs[first:], ("scale", "zero point"))
        )
        require(scale.dtype.is_float, f"needs floats for its scales, not {scale.dtype}")
        return scale, zero[0] if zero else None

    def stored(self, y: Tensor, first: int, axis: int) -> Tensor:
        """Quantise `y`, with the inputs from `first` on."""
        scale, zero = self.factors(y, first, axis)
        require(self.dtype in INTEGERS, f"needs to give integers, not {self.dtype}")
        require(zero is None or zero.dtype is self.dtype, f"needs a zero point of {self.dtype}")
        return quantize(cast(y, scale.dtype), scale, zero, self.dtype)


@dataclass(frozen=True)
class _Row:
    convert: Callable[[_Node], Tensor]
    counts: tuple[int, ...]
    """How many inputs it may have."""
    attributes: Mapping[str, Attribute]
    packed: tuple[int, ...] = ()
    """The inputs that have 4 bits if the op is marked so."""


def packed_inputs(operation: ir.Operation) -> tuple[int, ...]:
    if (row := ROWS.get(operation.name)) is None:
        return ()
    if _BITS not in row.attributes:
        return row.packed if _PACKED in operation.attributes else ()
    bits = read_attributes({_BITS: row.attributes[_BITS]}, operation.attributes)[_BITS]
    require(bits in (4, 8), f"has {_BITS} = {bits}, not 4 or 8")
    return row.packed if bits == 4 else ()


def expand(
    operation: ir.Operation, declared: Sequence[TensorType]
) -> tuple[Mapping[Tensor, ir.Value], Sequence[Tensor]]:
    row = ROWS[operation.name]
    may_be_marked = bool(row.packed) and _BITS not in row.attributes
    if complaint := complaint_about(operation, (*row.attributes, *[_PACKED] * may_be_marked)):
        raise Unsupported(complaint)
    attributes = read_attributes(row.attributes, operation.attributes)
    require(not attributes.get("precision"), "is supported only with precision = 0")
    arguments = {argument_like(x): x for x in list(operation.operands)[1:-1]}
    require(len(declared) == 1 and len(arguments) in row.counts, f"has {len(arguments)} input(s)")
    packed = packed_inputs(operation)
    inputs = [from_first_half(x) if n in packed else x for n, x in enumerate(arguments)]
    y = row.convert(_Node(inputs, attributes, declared[0].dtype))
    return arguments, [to_first_half(y) if packed and operation.name == _QUANTIZE else y]


def _dequantize(node: _Node) -> Tensor:
    require(node.dtype.is_float, f"needs to give floats, not {node.dtype}")
    return cast(node.along(node.inputs[0], 1, node.attributes["axis"]).real(), node.dtype)


def _binary(name: str) -> _Row:
    def convert(node: _Node) -> Tensor:
        return node.result(apply(name, node.real(0, "lhs"), node.real(1, "rhs")), "output")

    return _Row(convert, (2,), _scales("lhs", "rhs", "output"))


def _sigmoid(node: _Node) -> Tensor:
    return node.result(apply("hip.sigmoid", node.real(0, "input")), "output")


def _normalize(node: _Node) -> Tensor:
    x, p = node.real(0, "input"), node.attributes["p"]
    require(p in (1, 2), f"has p = {p}, not 1 or 2")
    norm = reduce("l2" if p == 2 else "sum", abs(x), [node.attributes["axis"]])
    return node.result(where(norm.equals(0), 0, x / norm), "output")


def _operands(node: _Node) -> tuple[Tensor, Tensor]:
    """The right one may have inputs for the scale and zero point of each column."""
    if len(node.inputs) < 4:
        return node.real(0, "A"), node.real(1, "B")
    b = node.inputs[1]
    columns = b.rank - 1 - bool(node.attributes["transB"])
    return node.real(0, "A"), node.along(b, 2, node.attributes.get("B_quant_axis", columns)).real()


def _matmul(node: _Node) -> Tensor:
    options = {name: node.attributes[name] for name in _TRANSPOSES}
    return node.result(apply("hip.matmul", *_operands(node), **options), "Y")


def _gemm(node: _Node) -> Tensor:
    c = node.real(-1, "C") if len(node.inputs) % 2 else None
    options = {name: node.attributes[name] for name in (*_TRANSPOSES, "alpha", "beta")}
    return node.result(apply("hip.gemm", *_operands(node), c, **options), "Y")


def _linear_matmul(node: _Node) -> Tensor:
    a, b = node.along(node.inputs[0], 1, -2), node.along(node.inputs[3], 4, -1)
    return node.stored(apply("hip.matmul", a.real(), b.real()), 6, -2)


def _linear_conv(node: _Node) -> Tensor:
    x, w = node.along(node.inputs[0], 1, 1), node.along(node.inputs[3], 4, 0)
    require(not x.varies_along(1), "needs one scale and zero point for its image")
    y = apply("hip.conv", x.real(), w.real(), **node.attributes)
    for bias in node.inputs[8:]:
        require_equal(bias.shape, y.shape[1:2], f"needs a bias of {y.shape[1]} elements")
        of_x, of_w = (cast(per_axis(node.inputs[n], y, 1, "scale"), DType.F32) for n in (1, 4))
        y += cast(along(bias, 1, y.rank), DType.F32) * of_x * of_w
    return node.stored(y, 6, 1)


def _raw_sums(name: str, attributes: Mapping[str, Attribute]) -> _Row:
    """hip-ep's integer anchors have no zero points, and read a ui8 `x` as `x - 128`."""

    def signed(x: Tensor) -> Tensor:
        require(x.dtype in BYTES, f"needs 8-bit integers, not {x.dtype}")
        return cast(x if x.dtype.is_signed else x - 128, DType.I8)

    def convert(node: _Node) -> Tensor:
        x, w = node.inputs
        require(w.dtype.is_signed, f"needs signed weights, not {w.dtype}")
        return apply(name, signed(x), signed(w), **node.attributes)

    return _Row(convert, (2,), attributes)


def _conv(node: _Node) -> Tensor:
    """Its bias is in floats."""
    w = node.along(node.inputs[1], 2, node.attributes["weight_axis"])
    window = {name: node.attributes[name] for name in _WINDOW}
    y = apply("hip.conv", node.real(0, "input"), w.real(), *node.inputs[4:], **window)
    return node.result(y, "output")


def _zero_of(prefix: str) -> str:
    return f"{prefix}_zero_point" if prefix.isupper() else f"{prefix}_zp"


def _scales(*prefixes: str, default: float | None = None) -> dict[str, Attribute]:
    scales = {f"{prefix}_scale": Attribute("f32", default) for prefix in prefixes}
    return scales | {_zero_of(prefix): Attribute("i64", 0) for prefix in prefixes}


def _integers(**defaults: int) -> dict[str, Attribute]:
    return {name: Attribute("i64", default) for name, default in defaults.items()}


_WINDOW = {**sliding.ATTRIBUTES, **_integers(group=1)}
_TRANSPOSES = _integers(transA=0, transB=0)
_PRODUCT = _scales("A", "Y") | _scales("B", default=1.0) | _TRANSPOSES
_FACTORS = dict.fromkeys(("alpha", "beta"), Attribute("f32", 1.0))

ROWS = {
    _QUANTIZE: _Row(
        lambda node: node.stored(node.inputs[0], 1, node.attributes["axis"]),
        (2, 3),
        _integers(axis=1, block_size=0, precision=0, saturate=1),
        packed=(2,),
    ),
    "hip.dequantize_linear": _Row(_dequantize, (2, 3), _integers(axis=1, block_size=0), (0, 2)),
    "hip.quant_conv": _raw_sums(QUANTIZED_CONV, _WINDOW),
    "hip.quant_matmul": _raw_sums(QUANTIZED_MATMUL, {}),
    "hip.qadd": _binary("hip.add"),
    "hip.qmul": _binary("hip.mul"),
    "hip.qsigmoid": _Row(_sigmoid, (1,), _scales("input", "output")),
    "hip.qlpnormalization": _Row(
        _normalize, (1,), _scales("input", "output") | _integers(axis=-1, p=2)
    ),
    "hip.qmatmul": _Row(_matmul, (2, 4), _PRODUCT | _integers(B_quant_axis=-1), (1, 3)),
    "hip.qgemm": _Row(
        _gemm,
        (2, 3, 4, 5),
        _PRODUCT | _scales("C", default=1.0) | _FACTORS | _integers(B_bits=8),
        (1, 3),
    ),
    "hip.qlinear_matmul": _Row(_linear_matmul, (8,), {}),
    "hip.qlinear_conv": _Row(_linear_conv, (8, 9), _WINDOW),
    "hip.qconv": _Row(
        _conv, (4, 5), _WINDOW | _scales("input", "output") | _integers(weight_axis=0), (1, 3)
    ),
}
