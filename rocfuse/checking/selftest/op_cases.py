"""Calls of every row of the op table, with awkward values, extents and attributes."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rocfuse import mlir
from rocfuse.checking.selftest.data import Data
from rocfuse.checking.selftest.graphs import graph
from rocfuse.checking.selftest.op_variants import VARIANTS, Attributes, Input, Variant
from rocfuse.dialects import table
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.definition import Kind, Trait
from rocfuse.dialects.ops import random
from rocfuse.mlir import ir
from rocfuse.types.datatypes import MOVABLE, Array, DType, Shape, TensorType


@dataclass
class Case:
    op: str
    inputs: tuple[Input, ...]
    attributes: Attributes = field(default_factory=dict)

    def __str__(self) -> str:
        inputs = [TensorType.of(x) if isinstance(x, np.ndarray) else x for x in self.inputs]
        return f"{self.op}({', '.join(map(str, inputs))}) {self.attributes}"

    @property
    def arrays(self) -> list[Array]:
        return [x for x in self.inputs if isinstance(x, np.ndarray)]

    @property
    def dtype(self) -> DType:
        """This is the type that the row's `dtypes` are about."""
        names = table.TABLE[self.op].inputs
        typed = TensorType.of(self.arrays[names[0] == "condition"]) if names else None
        return (typed or self.attributes["result"]).dtype

    def build(self, b: Builder, arguments: Iterator[ir.Value]) -> list[ir.Value]:
        """Build the op, taking as many values from `arguments` as it needs."""
        inputs = [
            next(arguments) if isinstance(x, np.ndarray) else x if x is None else b.integers(x)
            for x in self.inputs
        ]
        if not self.op.startswith("tensor."):
            return list(table.build(self.op, b.context, inputs, **self.attributes))
        if self.op == "tensor.concat":
            return [b.concat(inputs, self.attributes["dim"])]
        if table.TABLE[self.op].is_reshape:
            reshaped = b.reshape(inputs[0], self.attributes["shape"])
            assert reshaped.owner.name == self.op
            return [reshaped]
        return [strided_slice(self.op, inputs, **self.attributes)]


def strided_slice(
    name: str,
    inputs: Sequence[ir.Value],
    offsets: Shape,
    sizes: Shape,
    strides: Shape,
    shape: Shape | None = None,
) -> ir.Value:
    """A `tensor.extract_slice` that gives `shape`, or a `tensor.insert_slice`."""
    whole = mlir.type_of(inputs[-1])
    result = whole if len(inputs) == 2 else TensorType(shape or sizes, whole.dtype)
    return mlir.create(
        name,
        inputs,
        mlir.tensor_type(result),
        static_offsets=ir.DenseI64ArrayAttr.get(list(offsets)),
        static_sizes=ir.DenseI64ArrayAttr.get(list(sizes)),
        static_strides=ir.DenseI64ArrayAttr.get(list(strides)),
        operandSegmentSizes=ir.DenseI32ArrayAttr.get([1] * len(inputs) + [0, 0, 0]),
    )


def module_of(cases: Sequence[Case]) -> tuple[ir.Module, list[Array], list[Case]]:
    """Build one graph of all the cases. Also return its inputs and the case behind each output."""
    arrays, owners = [x for case in cases for x in case.arrays], list[Case]()

    def body(b: Builder, *arguments: ir.Value) -> list[ir.Value]:
        remaining, results = iter(arguments), []
        for case in cases:
            results += case.build(b, remaining)
            owners.extend([case] * (len(results) - len(owners)))
        return results

    return graph(body, *arrays), arrays, owners


def _pointwise(name: str, d: Data) -> Iterator[Variant]:
    row = table.TABLE[name]
    count = sum("?" not in input_name for input_name in row.inputs)
    for attributes in POINTWISE_ATTRIBUTES.get(name, [{}]):
        if count == 1:
            yield [d.edges(3 * 167).reshape(3, 167)], attributes
        elif count == 2:
            a, b = np.meshgrid(d.edges(), d.edges(), indexing="ij")
            yield [a, b[0] if name == "hip.bias_gelu" else b], attributes
        else:
            first = Data(DType.I1, 0) if row.inputs[0] == "condition" else d
            yield [first(3, 67), d.edges(), d.spread(3, 67)], attributes


POINTWISE_ATTRIBUTES: Mapping[str, Sequence[Attributes]] = {
    "hip.mod": [{"fmod": 0}, {"fmod": 1}],
    "rocfuse.in_range": [{"least": -3, "most": 40}, {"least": 1, "most": 2**40}],
    "hip.gelu": [{}, {"approximate": "tanh"}],
    "rocfuse.formula": [{"formula": "y = x * x; y - x if x < y else -x"}],
    "hip.leaky_relu": [{}, {"alpha": -1.7}],
    "hip.swish": [{}, {"alpha": 1.702}],
    "hip.pow": [{"exponent": e} for e in (2.0, 3.0, 0.5, -1.0, -0.5, 0.0, 1.7)],
}


_CAST_WITH_FP8 = {DType.BF16, DType.F32, DType.I1, DType.I64}
"""An 8-bit float reaches any other type by way of f16 or f32, so these stand for the rest."""


def _casts(d: Data) -> Iterator[Variant]:
    for to in (t for t in DType if t in MOVABLE):
        if (to.is_fp8 or d.dtype.is_fp8) and not {to, d.dtype} & _CAST_WITH_FP8:
            continue
        yield [d.edges()], {"to": 9 if to.is_bool else 1, "result": TensorType((67,), to)}
    yield [d.edges()], {"to": 9, "result": TensorType((67,), DType.UI8)}


_COMMON = (DType.F16, DType.F32)
_OF_OWN_UNIT = (DType.I8, DType.UI8, DType.F8E4M3FN)


def cases_of(name: str) -> Iterator[Case]:
    """Try each legal type with some variant, and each variant in f16 and f32 if they are legal.

    A pointwise op meets every special value, or pair of them, in every type.
    """
    row = table.TABLE[name]
    for turn, dtype in enumerate(t for t in DType if t in row.dtypes):
        d = Data(dtype, [zlib.crc32(name.encode()), turn])
        chosen: list[Variant] = []
        if row.kind == Kind.POINTWISE and name != random.NAME:
            chosen += _casts(d) if name == "hip.cast" else _pointwise(name, d)
        variants = list(VARIANTS.get(name, lambda _: ())(d))
        is_quantized = Trait.QUANTIZED in row.traits
        has_own_unit = dtype == DType.BF16 or (is_quantized and dtype in _OF_OWN_UNIT)
        if (
            dtype in _COMMON
            or name == random.NAME
            or (row.kind == Kind.CONTRACTION and has_own_unit)
        ):
            chosen += variants
        elif variants and not chosen:
            chosen += [variants[n] for n in sorted({0, turn % len(variants)})]
        yield from (Case(name, tuple(inputs), attributes) for inputs, attributes in chosen)
