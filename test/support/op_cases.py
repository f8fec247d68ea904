"""Calls of every row of the op table, with awkward values, extents and attributes."""

import math
import zlib
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from support.graphs import graph

from rocfuse import mlir
from rocfuse.checking.inputs import random_array
from rocfuse.datatypes import DType, TensorType
from rocfuse.dialects import table
from rocfuse.dialects.definition import Kind
from rocfuse.mlir import ir


@dataclass
class Case:
    """An input is an array (an argument of the graph), a list (a constant) or None (absent)."""

    op: str
    inputs: tuple
    attributes: dict = field(default_factory=dict)

    def __str__(self):
        inputs = [TensorType.of(x) if isinstance(x, np.ndarray) else x for x in self.inputs]
        return f"{self.op}({', '.join(map(str, inputs))}) {self.attributes}"

    @property
    def arrays(self):
        return [x for x in self.inputs if isinstance(x, np.ndarray)]

    def build(self, b, arguments):
        """The op's results. Takes as many values from the iterator `arguments` as it needs."""
        inputs = [
            next(arguments) if isinstance(x, np.ndarray) else x if x is None else b.integers(x)
            for x in self.inputs
        ]
        if not self.op.startswith("tensor."):
            return table.build(self.op, b.context, inputs, **self.attributes)
        if self.op == "tensor.concat":
            return [b.concat(inputs, self.attributes["dim"])]
        if table.TABLE[self.op].is_reshape:
            reshaped = b.reshape(*inputs, self.attributes["shape"])
            assert reshaped.owner.name == self.op
            return [reshaped]
        return [strided_slice(self.op, inputs, **self.attributes)]


def strided_slice(name, inputs, offsets, sizes, strides, shape=None):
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


def module_of(cases):
    """One graph with all the cases side by side, its inputs, and the case behind each output."""
    arrays, owners = [x for case in cases for x in case.arrays], []

    def body(b, *arguments):
        remaining, results = iter(arguments), []
        for case in cases:
            results += case.build(b, remaining)
            owners.extend([case] * (len(results) - len(owners)))
        return results

    return graph(body, *arrays), arrays, owners


def special_values(dtype):
    if dtype.is_bool:
        return np.array([False, True])
    if not dtype.is_float:
        low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
        # 2**24 + 2**16 + 1 and its like come out wrong if they are rounded twice.
        large = [2**n + 2 ** (n - bits) + 1 for n in (24, 30, 62) for bits in (8, 24) if n > bits]
        numbers = [low, low + 1, high - 1, high, high // 2 + 1, 0, 1, 2, 3, 7, 41, 256, -1, -2, -7]
        numbers += [dtype.bits - 1, dtype.bits, 65519, 65520, *large]
        return np.array([n for n in dict.fromkeys(numbers) if low <= n <= high], dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 1e-9, 0.5, 1, 1.5, 2, 2.5, 3, 12, 41]
    sizes += [75, 100, 128, 256, 2**15, 2**31, 2**63, info.max, math.inf]
    sizes += [1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40]
    numbers = np.array([*(sign * float(n) for n in sizes for sign in (1, -1)), math.nan])
    with np.errstate(over="ignore"):
        return numbers.astype(dtype.numpy)


class Data:
    """Seeded arrays of one element type."""

    def __init__(self, dtype, seed):
        self.dtype = dtype
        self.generator = np.random.default_rng(seed)

    def __call__(self, *shape):
        return random_array(TensorType(shape, self.dtype), self.generator)

    def positive(self, *shape):
        return np.abs(self(*shape))

    def indices(self, extent, *shape, dtype=np.int64):
        """Counted from either end, and a few out of range."""
        least = 0 if np.dtype(dtype).kind == "u" else -extent - 2
        return np.asarray(self.generator.integers(least, extent + 2, shape)).astype(dtype)

    def spread(self, *shape):
        """Over many magnitudes; for integers, over the whole type."""
        if self.dtype.is_bool:
            return self(*shape)
        if self.dtype.is_float:
            scale = 2.0 ** self.generator.uniform(-10, 6, shape)
            return np.asarray(self.generator.normal(size=shape) * scale).astype(self.dtype.numpy)
        bits = self.generator.integers(-(2**63), 2**63, shape).astype(self.dtype.numpy)
        return bits >> self.generator.integers(0, self.dtype.bits, shape).astype(bits.dtype)

    def edges(self, size=67):
        """Every special value, then others."""
        special = special_values(self.dtype)
        return np.concatenate([special, self.spread(size - special.size)])

    def spoiled(self, *shape):
        """Mostly ordinary, so that a special value reaches only some rows or windows."""
        x = self(*shape)
        special = special_values(self.dtype)
        special = special[~np.isfinite(special.astype(float))] if self.dtype.is_float else special
        places = self.generator.choice(x.size, 3, replace=False)
        x.reshape(-1)[places] = self.generator.choice(special, 3, replace=special.size < 3)
        return x

    def typed(self, *shape):
        return TensorType(shape, self.dtype)


def _pointwise(name, d):
    row = table.TABLE[name]
    count = sum("?" not in input_name for input_name in row.inputs)
    for attributes in _POINTWISE_ATTRIBUTES.get(name, [{}]):
        if count == 1:
            yield [d.edges(3 * 167).reshape(3, 167)], attributes
        elif count == 2:
            a, b = np.meshgrid(d.edges(), d.edges(), indexing="ij")
            yield [a, b[0] if name == "hip.bias_gelu" else b], attributes
        else:
            yield [Data(DType.I1, 0)(3, 67), d.edges(), d.spread(3, 67)], attributes


_POINTWISE_ATTRIBUTES = {
    "hip.mod": [{"fmod": 0}, {"fmod": 1}],
    "hip.gelu": [{}, {"approximate": "tanh"}],
    "hip.leaky_relu": [{}, {"alpha": -1.7}],
    "hip.swish": [{}, {"alpha": 1.702}],
    "hip.pow": [{"exponent": e} for e in (2.0, 3.0, 0.5, -1.0, -0.5, 0.0, 1.7)],
}


def _casts(d):
    for to in DType:
        yield [d.edges()], {"to": 9 if to.is_bool else 1, "result": TensorType((67,), to)}
    yield [d.edges()], {"to": 9, "result": TensorType((67,), DType.UI8)}


def _broadcasts(d):
    yield [d(5, 1), d(1, 37)], {}
    yield [d(2, 3, 1, 7), d(3, 5, 1)], {}
    yield [d(), d(3, 11)], {}
    yield [d(), d()], {}
    yield [d(3, 0, 5), d(5)], {}
    yield [d(1025), d(1)], {}
    yield [d(4, 16, 24), d(16, 1)], {}
    yield [d(3, 1), d(1)], {"result": d.typed(2, 3, 5)}


def _comparisons(d):
    yield [d(3, 1, 9), d(5, 9)], {"result": TensorType((3, 5, 9), DType.UI8)}


def _selections(d):
    yield [Data(DType.UI8, 0)(5, 1), d(3, 1, 7), d()], {}


def _slides(kernel, strides=None, pads=None, dilations=None, **others):
    ones = (1,) * len(kernel)
    geometry = {"kernel_shape": kernel, "strides": strides or ones, "dilations": dilations or ones}
    return {**geometry, "pads": pads or (0,) * 2 * len(kernel), **others}


def _pools(d):
    def pool(mode, *geometry, ceil_mode=0, **others):
        return _slides(*geometry, pool_mode=mode, ceil_mode=ceil_mode, storage_order=0, **others)

    yield [d.spoiled(2, 3, 9, 11)], pool(1, (3, 3), (2, 2), (1, 1, 1, 1))
    yield [d(1, 5, 13)], pool(1, (3,), (2,), (1, 0), (2,), ceil_mode=1)
    yield [d(1, 2, 4, 5, 6)], pool(1, (2, 2, 3), (1, 2, 2))
    yield [d(1, 2, 4, 4)], pool(1, (2, 2), (2, 2), (0, 0, 1, 1), ceil_mode=1)
    if d.dtype.is_float:
        for include in (0, 1):
            yield (
                [d.spoiled(2, 3, 7, 9)],
                pool(0, (3, 2), None, (1, 0, 2, 1), count_include_pad=include),
            )
            yield (
                [d(1, 3, 8, 10)],
                pool(0, (3, 3), (2, 2), (1, 1, 1, 1), ceil_mode=1, count_include_pad=include),
            )
        yield [d(1, 3, 11)], pool(0, (2,), (3,), None, (3,))
        for p in (1, 2, 3):
            yield [d(1, 3, 7, 6)], pool(2, (3, 2), (2, 1), (1, 0, 0, 1), p=p)


def _convs(d):
    def conv(x, w, *geometry, group=1, **others):
        return [d(*x), d(*w)], _slides(w[2:], *geometry, group=group, **others)

    def biased(inputs, attributes):
        return [*inputs, d(len(inputs[1]))], attributes

    yield biased(*conv((2, 5, 9, 11), (7, 5, 3, 3), None, (1, 1, 1, 1)))
    yield conv((1, 3, 17, 15), (10, 3, 7, 7), (2, 2), (3, 3, 3, 3))
    yield conv((1, 32, 7, 7), (48, 32, 1, 1), (2, 2))
    yield biased(*conv((2, 6, 8, 9), (9, 2, 3, 2), (1, 2), (2, 0, 1, 3), (2, 3), group=3))
    yield biased(*conv((1, 5, 7, 7), (5, 1, 3, 3), None, (1, 1, 1, 1), group=5))
    yield conv((1, 3, 6, 6), (6, 1, 2, 2), (2, 2), group=3)
    yield biased(*conv((3, 4, 21), (5, 4, 4), (3,), (2, 1), (2,)))
    yield conv((1, 3, 4, 5, 6), (4, 3, 2, 3, 2), (1, 2, 1), (0, 1, 1, 1, 0, 1))
    packed = {"rocfuse.channels_innermost": True}
    yield conv((1, 16, 6, 7), (24, 16, 3, 3), None, (1, 1, 1, 1), **packed)
    yield [d.spoiled(1, 4, 9, 9), d(3, 4, 3, 3)], _slides((3, 3), None, (1, 1, 1, 1), group=1)


def _transposed_convs(d):
    def conv(x, w, *geometry, group=1, **others):
        others = {"output_padding": (0,) * len(w[2:]), "group": group, **others}
        bias = [d(w[1] * group)] if x[0] > 1 else []
        return [d(*x), d(*w), *bias], _slides(w[2:], *geometry, **others)

    yield conv((2, 5, 5, 6), (5, 7, 4, 4), (2, 2), (1, 1, 1, 1))
    yield conv((2, 6, 4, 5), (6, 5, 3, 2), (2, 3), (1, 0, 0, 2), group=3, output_padding=(1, 2))
    yield conv((1, 3, 4, 5), (3, 4, 3, 4), (3, 4), (0, 5, 3, 1), (2, 6))
    yield conv((2, 5, 6, 5), (5, 1, 3, 3), (2, 1), (1, 1, 1, 1), group=5)
    yield conv((3, 4, 9), (4, 6, 2), (5,), (7, 2))
    yield conv((1, 3, 3, 2, 3), (3, 4, 2, 3, 1), (2, 1, 2), (0, 1, 0, 1, 0, 0))
    spoiled = [d.spoiled(1, 2, 9, 9), d(2, 4, 3, 3)]
    yield spoiled, _slides((3, 3), (2, 2), group=1, output_padding=(0, 1))


def _matmuls(d):
    yield [d(37, 53), d(53, 29)], {}
    yield [d(2, 1, 9, 17), d(3, 17, 5)], {}
    yield [d(3, 19, 32), d(32, 48)], {}
    yield [d(2, 21, 13), d(2, 7, 21)], {"transA": 1, "transB": 1}
    yield [d(1, 300), d(33, 300)], {"transB": 1}
    yield [d.spoiled(11, 5), d(5, 1)], {}
    yield [d(4, 0), d(0, 3)], {}
    yield [d(130, 72), d(72, 136)], {}


def _gemms(d):
    yield [d(19, 35), d(35, 23), d(23)], {}
    yield [d(35, 19), d(23, 35), d(19, 1)], {"transA": 1, "transB": 1, "alpha": 0.3, "beta": -2.0}
    yield [d(5, 7), d(7, 3), d.spoiled(5, 3)], {"beta": 0.0}
    yield [d(5, 7), d(7, 3)], {"alpha": 2.0}
    yield [d(1, 64), d(64, 10), d()], {}


def _reductions(d):
    yield [d.spoiled(13, 37), [-1]], {}
    yield [d(5, 7, 9), [0, 2]], {"keepdims": 0}
    yield [d(3, 11, 65), [1]], {}
    yield [d(7, 5), []], {"keepdims": 0}
    yield [d(7, 5), []], {"noop_with_empty_axes": 1}
    # Near 1, so that a long product stays in range.
    x = d(2, 4099)
    yield [(np.sign(x) + d(2, 4099) / 64).astype(x.dtype) if d.dtype.is_float else x, [1]], {}
    yield [d(3, 0), [1]], {}
    yield [d.spread(67, 3), [1]], {}


def _arg_extremes(d):
    def ties(*shape):
        return d.generator.choice(d(4), shape)

    yield [d.spoiled(9, 37)], {"axis": -1}
    yield [ties(5, 70, 3)], {"axis": 1, "keepdims": 0, "select_last_index": 1}
    yield [ties(11, 6)], {}
    yield [d(2, 2050)], {"axis": 1}


def _softmax_rows(d):
    masked = d(5, 70)
    masked[1, :65] = masked[3] = -np.inf
    return [d.spoiled(3, 5, 37), masked, d.spread(3, 1031), d(7, 1)]


def _off_centre(d, *shape):
    return (d(*shape).astype(float) + 30).astype(d.dtype.numpy)


def _layer_norms(d):
    yield [d.spoiled(3, 5, 37), d(37), d(37)], {}
    yield [_off_centre(d, 3, 768), d(768)], {"epsilon": 1e-12}
    yield [d(3, 5, 7), d(5, 7), d(7)], {"axis": 1, "results": 3}
    yield [d(4, 9), Data(DType.F32, 0)(9)], {"results": 2}


def _group_norms(d):
    yield [d(2, 5, 3, 12), d(12), d(12)], {"groups": 3}
    yield [d(2, 6, 5, 7), d(6), d(6)], {"groups": 2, "channels_last": 0, "activation": 1}
    yield [d.spoiled(7, 8), d(8), d(8)], {"groups": 2}


def _pads(d):
    yield [d(3, 5, 7), [0, 1, 2, 1, 0, 3]], {}
    yield [d(4, 9), [2, 1], d(), [-1]], {}
    yield [d(6, 9), [-2, 3, 1, -4], d(1)], {}
    yield [d(0, 3), [1, 0, 1, 0], d()], {}
    for mode in ("edge", "reflect", "wrap"):
        yield [d(3, 5, 6), [2, 3, 1, 4], None, [1, 2]], {"mode": mode}
        yield [d(2, 3), [0, 7, 1, 5]], {"mode": mode}
        yield [d(2, 7), [0, -3, 0, 3]], {"mode": mode}
    yield [d(2, 7), [0, 2, 0, -2]], {"mode": "wrap"}


def _slices(d):
    most = 2**63 - 1
    yield [d(7, 9, 11), [1, 2], [6, -1]], {}
    yield [d(7, 33), [-1], [-most], [1], [-2]], {}
    yield [d(9, 10), [100, -100], [0, most], [-1, 0], [-3, 4]], {}
    yield [d(9, 10), [1, 2], [8, 9], None, [2, 3]], {}
    yield [d(5, 4), [3], [2]], {}
    yield [d(5, 4), [-9], [-most], [0], [-1]], {}
    yield [d(3, 64), [8], [40], [1]], {}


def _box(offsets, sizes, strides, **others):
    return {"offsets": offsets, "sizes": sizes, "strides": strides, **others}


_EPSILON = {"epsilon": 1e-6}
_RMS = {"stash_type": 1, **_EPSILON}

# fmt: off
_VARIANTS = {
    "hip.add": _broadcasts,
    "hip.less": _comparisons,
    "hip.equal": _comparisons,
    "hip.where": _selections,
    "hip.fast_gelu": lambda d: [([d.spread(5, 33), d(33)], {})],
    "tensor.expand_shape": lambda d: [([d(6, 35)], {"shape": (2, 3, 5, 7)}),
                                      ([d()], {"shape": (1, 1)})],
    "tensor.collapse_shape": lambda d: [([d(2, 3, 5, 7)], {"shape": (6, 35)}),
                                        ([d(1, 1)], {"shape": ()})],
    "tensor.reshape": lambda d: [([d(6, 35)], {"shape": (15, 14)})],
    "hip.transpose": lambda d: [([d.edges(67 * 35).reshape(67, 35)], {"perm": (1, 0)}),
                                ([d(2, 33, 5, 7)], {"perm": (0, 2, 3, 1)}),
                                ([d(3, 5, 16)], {"perm": (1, 0, 2)}),
                                ([d(64, 128)], {"perm": (1, 0)}),
                                ([d(3, 1, 5, 2, 7)], {"perm": (4, 2, 1, 0, 3)})],
    "hip.expand": lambda d: [([d(3, 1), [2, 3, 7]], {"result": d.typed(2, 3, 7)}),
                             ([d(), [33]], {"result": d.typed(33)})],
    "hip.tile": lambda d: [([d(3, 5), [2, 3]], {}), ([d(2, 1, 8), [1, 3, 2]], {}),
                           ([d(3), [0]], {})],
    "hip.slice": _slices,
    "tensor.extract_slice": lambda d: [([d(9, 21)], _box((1, 2), (4, 6), (2, 3))),
                                       ([d(3, 4, 17)], _box((0, 2, 1), (3, 1, 16), (1, 1, 1),
                                                            shape=(3, 16)))],
    "tensor.insert_slice": lambda d: [([d(4, 6), d(9, 21)], _box((1, 2), (4, 6), (2, 3))),
                                      ([d(3, 16), d(3, 4, 17)],
                                       _box((0, 2, 1), (3, 1, 16), (1, 1, 1)))],
    "tensor.concat": lambda d: [([d(3, 5), d(3, 1), d(3, 11)], {"dim": 1}),
                                ([d(2, 16), d(0, 16), d(3, 16)], {"dim": 0}),
                                ([d(2, 3, 7), d(2, 4, 7)], {"dim": 1})],
    "hip.pad": _pads,
    "hip.gather": lambda d: [([d(11, 24), d.indices(11, 3, 5)], {}),
                             ([d(3, 7, 5), d.indices(7, dtype=np.int32)], {"axis": 1}),
                             ([d(3, 300), d.indices(250, 9, dtype=np.uint8)], {"axis": -1}),
                             ([d(300), Data(DType.I8, 0).edges()], {}),
                             ([d(7, 3), Data(DType.I64, 0).edges()], {}),
                             ([d(7, 3), Data(DType.UI64, 0).edges()], {})],
    "hip.gather_elements": lambda d: [([d(5, 9), d.indices(9, 4, 13)], {"axis": -1}),
                                      ([d(4, 5, 6), d.indices(4, 7, 5, 3, dtype=np.int32)], {})],
    "hip.gather_nd": lambda d: [([d(5, 5, 7), d.indices(5, 3, 4, 2)], {}),
                                ([d(3, 6, 5), d.indices(6, 3, 4, 1)], {"batch_dims": 1}),
                                ([d(4, 4), d.indices(4, 2)], {})],
    "hip.pool": _pools,
    "hip.global_pool": lambda d: [([d.spoiled(2, 5, 7, 7)], {"mode": 0}),
                                  ([d.spoiled(2, 5, 33)], {"mode": 1}),
                                  ([d(1, 3, 2, 3, 5)], {"mode": 2}),
                                  ([d(1, 3, 5, 5)], {"mode": 2, "p": 3})],
    "hip.lrn": lambda d: [([d.spread(2, 7, 3, 5)], {"size": 5}),
                          ([d(1, 6, 9)], {"size": 4, "alpha": 0.3, "beta": 0.6, "bias": 2.0})],
    "hip.batch_norm": lambda d: [([d.spoiled(2, 5, 3, 7), d(5), d(5), d(5), d.positive(5)], {}),
                                 ([d(3, 9), *(Data(DType.F32, n).positive(9) for n in range(4))],
                                  {"epsilon": 0.1})],
    **{f"hip.reduce_{fold}": _reductions for fold in ("sum", "prod", "max", "min", "mean", "l2")},
    "rocfuse.argmax": _arg_extremes,
    "rocfuse.argmin": _arg_extremes,
    "hip.miopen.softmax": lambda d: [([x], {}) for x in _softmax_rows(d)],
    "rocfuse.softmax": lambda d: [([d.spoiled(3, 11, 7)], {"axis": 1}), ([d(70, 9)], {"axis": 0}),
                                  ([d(4, 33)], {"axis": -1})],
    "hip.layer_norm": _layer_norms,
    "hip.rms_norm": lambda d: [([d.spoiled(7, 67), d(67)], {"axis": -1, **_RMS}),
                               ([d(2, 3, 512), d(512)], {"axis": 1, **_RMS})],
    "hip.skip_rms_norm": lambda d: [([d(2, 3, 67), d(2, 3, 67), d(67)], _EPSILON),
                                    ([d(2, 3, 40), d(3, 40), d(40), d(40)],
                                     {"results": 2, **_EPSILON})],
    "hip.instance_norm": lambda d: [([d.spoiled(2, 5, 7, 9), d(5), d(5)], {}),
                                    ([_off_centre(d, 1, 3, 130), d(3), d(3)], _EPSILON)],
    "hip.group_norm": _group_norms,
    "hip.matmul": _matmuls,
    "hip.gemm": _gemms,
    "hip.conv": _convs,
    "hip.conv_transpose": _transposed_convs,
}
# fmt: on

_COMMON = (DType.F16, DType.F32)


def cases_of(name):
    """Each legal type with some variant, and each variant in f16 and f32, where those are legal.

    A pointwise op meets every special value, or pair of them, in every type.
    """
    row = table.TABLE[name]
    for turn, dtype in enumerate(t for t in DType if t in row.dtypes):
        d = Data(dtype, [zlib.crc32(name.encode()), turn])
        chosen = []
        if row.kind == Kind.POINTWISE:
            chosen += _casts(d) if name == "hip.cast" else _pointwise(name, d)
        variants = list(_VARIANTS.get(name, lambda _: ())(d))
        if dtype in _COMMON or (row.kind == Kind.CONTRACTION and dtype == DType.BF16):
            chosen += variants
        elif variants and not chosen:
            chosen += [variants[n] for n in sorted({0, turn % len(variants)})]
        yield from (Case(name, tuple(inputs), attributes) for inputs, attributes in chosen)
