"""Inputs on which compilers have gone wrong. The answers are written out, not computed."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from rocfuse.checking.compare import Expectation
from rocfuse.checking.selftest.graphs import Body, graph, relu, single
from rocfuse.checking.selftest.recipe import Named, Recipe
from rocfuse.dialects.builder import Builder
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array, DType

_INF, _NAN = math.inf, math.nan
_f16, _f32, _i32 = (partial(np.array, dtype=dtype) for dtype in (np.float16, np.float32, np.int32))

_Edge = tuple[Body, Sequence[Array], Array | Expectation]


def cases() -> Iterator[Named]:
    for name, edge in _edges():
        yield f"edge/{name}", partial(_recipe, *edge)


def _recipe(body: Body, inputs: Sequence[Array], right: Array | Expectation) -> Recipe:
    expected = right if isinstance(right, Expectation) else Expectation.exactly(right)
    return Recipe(graph(body, *inputs), inputs, [expected])


def _near(right: Array, ulps: int) -> Expectation:
    slack = ulps * np.abs(np.spacing(right))
    return Expectation(right, right - slack, right + slack)


def _cast(*dtypes: DType) -> Body:
    def body(b: Builder, x: ir.Value) -> ir.Value:
        for dtype in dtypes:
            x = b.cast(x, dtype)
        return x

    return body


def _edges() -> Iterator[tuple[str, _Edge]]:
    nans = [_f16([_NAN, 1, 2]), _f16([1, _NAN, 2])]
    yield "max-of-nan", (single("hip.max"), nans, _f16([_NAN, _NAN, 2]))
    yield "min-of-nan", (single("hip.min"), nans, _f16([_NAN, _NAN, 2]))
    yield "relu-of-nan", (relu, [_f32([_NAN, -1, 1])], _f32([_NAN, 0, 1]))
    yield "cast-down-and-up", (_cast(DType.F16, DType.F32), [_f32([1 / 7])], _f32([0.142822265625]))
    yield "sum-is-rounded", (_sum_equals_first, [_f16([2048]), _f16([1])], np.array([True]))
    for dtype in (DType.F16, DType.BF16):
        yield f"product-then-cast-to-{dtype}", _product_then_cast(dtype)
    yield "product-then-sum", _product_then_sum()

    yield "tanh", (single("hip.tanh"), [_f32([50, -50, 1e-9])], _f32([1, -1, 1e-9]))
    softplus = single("hip.softplus")
    yield "softplus-f32", (softplus, [_f32([100, -75])], _near(_f32([100, math.exp(-75)]), 4))
    yield "softplus-f16", (softplus, [_f16([12])], _f16([12]))
    yield "fixed-power", (single("hip.pow", exponent=3.0), [_f32([-2])], _f32([-8]))
    yield "power", (single("rocfuse.pow"), [_f32([-2]), _f32([3])], _near(_f32([-8]), 4))
    yield "self-division", (single("hip.div"), [_f32([41, 1e-39])] * 2, _f32([1, 1]))

    signs = [_i32([-7, 7]), _i32([3, -3])]
    yield "mod", (single("hip.mod"), signs, _i32([2, -2]))
    yield "fmod", (single("hip.mod", fmod=1), signs, _i32([-1, 1]))
    yield "integer-division", (single("hip.div"), [_i32([-7]), _i32([2])], _i32([-3]))
    yield "cast-to-bool", (_cast(DType.I1), [_i32([256, 0])], np.array([True, False]))
    yield "bool-byte", (_cast(DType.I32), [np.array([2, 0], np.uint8).view(bool)], _i32([1, 0]))
    limits = _i32([2**31 - 1, -(2**31), 0])
    yield "saturating-cast", (_cast(DType.I32), [_f32([_INF, -_INF, _NAN])], limits)

    sixes, twos = np.full((2, 256, 1152), 6, np.float32), np.full((2, 256, 1), 2, np.float32)
    yield "last-axis-broadcast", (single("hip.div"), [sixes, twos], np.full_like(sixes, 3))
    outer = [_i32([[10], [20]]), _i32([[1, 2, 3]])]
    yield "outer-broadcast", (single("hip.add"), outer, _i32([[11, 12, 13], [21, 22, 23]]))
    masked, weights = _f16([[-_INF] * 4092 + [0] * 4]), _f16([[0] * 4092 + [0.25] * 4])
    yield "mostly-masked-softmax", (single("hip.miopen.softmax"), [masked], weights)
    ends = _f32([[3, 3], *[[0, 0]] * 8190, [-5, -5]])
    long_product = [np.ones((1, 8192), np.float32), ends, _f32([0, 10])]
    yield "bias-once-relu-last", (_gemm_then_relu, long_product, _f32([[0, 8]]))
    counts = (np.arange(635 * 5632) % 2039).astype(np.float16).reshape(635, 5632)
    yield "large-odd-transpose", (single("hip.transpose", perm=(1, 0)), [counts], counts.T)


def _sum_equals_first(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.op("hip.equal", b.op("hip.add", x, y), x)


def _gemm_then_relu(b: Builder, *inputs: ir.Value) -> ir.Value:
    return relu(b, b.op("hip.gemm", *inputs))


def _product_then_cast(dtype: DType) -> _Edge:
    """An instruction that multiplies and converts at once would round every one of these up.

    Each exact product lies a little above a tie between two numbers of `dtype`. Rounding to f32
    moves it onto the tie, and the cast then takes the even neighbour, which is the one below.
    """
    step = 2.0 ** (-10 if dtype is DType.F16 else -7)
    below = np.resize(np.arange(1, 1.5, 2 * step), 1001)  # whole vectors, and a tail
    # With e = 2**-23, tie + e times 1 - e/2 is tie + e * (1 - tie/2), less a trifle.
    x, y = _f32(below + step / 2 + 2.0**-23), np.full(below.shape, 1 - 2.0**-24, np.float32)
    return (lambda b, x, y: b.cast(b.op("hip.mul", x, y), dtype)), [x, y], below.astype(dtype.numpy)


def _product_then_sum() -> _Edge:
    """x * x loses 2**-24 when it is rounded. An FMA would leave that as the sum."""
    x, y = (np.full(1001, value, np.float32) for value in (1 + 2.0**-12, -1 - 2.0**-11))
    return (lambda b, x, y: b.op("hip.add", b.op("hip.mul", x, x), y)), [x, y], np.zeros_like(x)
