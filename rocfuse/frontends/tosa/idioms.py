"""What torch-mlir spells out because TOSA has no word for it.

Each function gives a value for the last op of its idiom, or None. Ops in between that something
else uses are converted in their turn.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from rocfuse.frontends.tosa import reductions, windows
from rocfuse.frontends.tosa.node import CONST, TosaNode, dtype_of, static_type
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import possibly, symbols_in

_LONGEST_DETOUR = 4
"""How many casts and reshapes a match looks through."""


def _through(node: TosaNode, x: ir.Value, *names: str) -> ir.Value:
    for _ in range(_LONGEST_DETOUR):
        x = step.x if (step := node.producer(x, *names)) else x
    return x


def _averaged(mul: TosaNode | None) -> tuple[ir.Value, list[int]] | None:
    """Match `sum(x) * (1 / n)`, and return the input and the axes."""
    total = mul and mul.producer(mul.x, "tosa.reduce_sum")
    if not mul or not total or not mul.result.dtype.is_float or mul.result != total.result:
        return None
    x, axes = reductions.chain(total)
    count = math.prod(static_type(x).shape[axis] for axis in axes)
    if symbols_in(count):
        return None
    is_mean = count and mul.number(mul.inputs[1]) == float(mul.result.dtype.numpy.type(1 / count))
    return (x, axes) if is_mean else None


def _mean(node: TosaNode) -> ir.Value | None:
    found = _averaged(node)
    return found and node.apply("hip.reduce_mean", *found)


def _inverse_deviation(node: TosaNode) -> ir.Value | None:
    """Match `rsqrt(variance + epsilon)` with an f64 variance. PyTorch's own norms use f32."""
    guarded = node.producer(node.x, "tosa.add")
    rounded = guarded and node.producer(guarded.x, "tosa.cast")
    outer = rounded and _averaged(node.producer(rounded.x, "tosa.mul"))
    square = outer and node.producer(outer[0], "tosa.mul")
    if not (guarded and outer and square) or square.x != square.inputs[1]:
        return None
    centred, axes = node.producer(square.x, "tosa.sub"), outer[1]
    widened = centred and node.producer(centred.x, "tosa.cast")
    if not (centred and widened) or not dtype_of(widened.x) == node.result.dtype == DType.F32:
        return None
    mean = _averaged(node.producer(centred.inputs[1], "tosa.mul"))
    if widened.result.dtype != DType.F64 or mean != (centred.x, axes):
        return None
    offset = node.apply("hip.sub", widened.x, node.apply("hip.reduce_mean", widened.x, axes))
    variance = node.apply("hip.reduce_mean", node.apply("hip.mul", offset, offset), axes)
    deviation = node.apply("hip.sqrt", node.apply("hip.add", variance, guarded.inputs[1]))
    return node.apply("hip.reciprocal", deviation)


def _under_inverse_root(node: TosaNode, y: ir.Value) -> ir.Value | None:
    """The `x` of `rsqrt(x)`, or of `1 / x ** 0.5`, as torch-mlir writes it for an open batch."""
    if root := node.producer(y, "tosa.rsqrt"):
        return root.x
    inverse = node.producer(y, "tosa.reciprocal")
    power = inverse and node.producer(inverse.x, "tosa.pow")
    return power.x if power and node.number(power.inputs[1]) == 0.5 else None


def _batch_norm(node: TosaNode, dtype: DType | None = None) -> ir.Value | None:
    """`(x - mean) * rsqrt(variance + epsilon) * scale + bias`, with constants for each channel."""
    scaled = node.producer(node.x, "tosa.mul")
    normalised = scaled and node.producer(scaled.x, "tosa.mul")
    centred = normalised and node.producer(normalised.x, "tosa.sub")
    if not (scaled and normalised and centred) or static_type(centred.x) != node.result:
        return None
    radicand = _under_inverse_root(node, _through(node, normalised.inputs[1], "tosa.reshape"))
    guarded = radicand and node.producer(radicand, "tosa.add")
    if not guarded or node.result.rank < 2 or node.result.dtype != DType.F32:
        return None
    channels = node.result.shape[1]
    per_channel = (1, channels, *(1,) * (node.result.rank - 2))
    steps = (node, scaled, normalised, centred)
    if any(static_type(op.inputs[1]).shape != per_channel for op in steps):
        return None
    given = [scaled.inputs[1], node.inputs[1], centred.inputs[1]]
    sources = (_through(node, x, "tosa.reshape", "tosa.cast") for x in (*given, *guarded.inputs))
    x = centred.x if dtype is None else _narrowed(node, centred.x, dtype)
    if x is None or not all(node.producer(source, CONST) for source in sources):
        return None
    vectors = (node.build.reshape(v, (channels,)) for v in (*given, guarded.operation.result))
    return node.apply("hip.batch_norm", x, *vectors, epsilon=0.0)


def _narrowed(node: TosaNode, x: ir.Value, dtype: DType) -> ir.Value | None:
    """Return `x` in `dtype` if it was widened from that, then only reshaped or transposed."""
    if dtype_of(x) == dtype:
        return x
    moves = ("tosa.reshape", "tosa.transpose")
    cast = node.producer(_through(node, x, *moves), "tosa.cast")
    if cast is None or (dtype_of(cast.x), dtype_of(x)) != (dtype, DType.F32):
        return None
    if (move := node.producer(x, *moves)) is None:
        return cast.x
    source = _narrowed(node, move.x, dtype)
    if move.name == "tosa.reshape":
        return node.build.reshape(source, move.result.shape)
    return node.build.transpose(source, move["perms"])


def _computed_in_f32(node: TosaNode) -> ir.Value | None:
    """Match a 16-bit product or batch norm between casts. The `hip` op widens in the same way."""
    dtype = node.result.dtype
    if not dtype.is_narrow_float or dtype_of(node.x) != DType.F32:
        return None
    last = _through(node, node.x, "tosa.reshape")
    add = node.producer(last, "tosa.add")
    y = (add and _batch_norm(add, dtype)) or _narrow_product(node, last, add)
    return y and node.build.reshape(y, node.result.shape)


def _narrow_product(node: TosaNode, last: ir.Value, add: TosaNode | None) -> ir.Value | None:
    matmul = node.producer(_through(node, add.x if add else last, "tosa.reshape"), "tosa.matmul")
    if matmul is None:
        return None
    factors = [matmul.x, windows.unbatched(node, matmul.inputs[1])]
    a, b, *bias = narrow = [
        _narrowed(node, x, node.result.dtype) for x in (*factors, *(add.inputs[1:] if add else ()))
    ]
    if any(x is None for x in narrow):
        return None
    if add is None:
        return windows.product(node, a, b)
    batch, rows, columns = matmul.result.shape
    if possibly(batch != 1) or not static_type(add.x).shape == add.result.shape == (rows, columns):
        return None
    matrices = (node.build.reshape(x, static_type(x).shape[1:]) for x in (a, b))
    return node.apply("hip.gemm", *matrices, *bias)


def _equal_in_f64(node: TosaNode) -> ir.Value | None:
    """A float is compared with a Python number in f64, even if its own type holds that number."""
    cast, number = node.producer(node.x, "tosa.cast"), node.number(node.inputs[1])
    if cast is None or number is None or cast.result.shape != node.result.shape:
        return None
    dtype = dtype_of(cast.x)
    if not dtype.is_float or cast.result.dtype != DType.F64:
        return None
    with np.errstate(over="ignore"):
        is_held = float(dtype.numpy.type(number)) == number
    return node.apply("hip.equal", cast.x, number) if is_held else None


IDIOMS: Mapping[str, Callable[[TosaNode], ir.Value | None]] = {
    "mul": _mean,
    "rsqrt": _inverse_deviation,
    "add": _batch_norm,
    "cast": _computed_in_f32,
    "equal": _equal_in_f64,
}
