"""Awkward extents and attributes to call each op with."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rocfuse.checking.selftest import ordered_variants, packed_variants, recurrence_variants
from rocfuse.checking.selftest.data import Data
from rocfuse.types.datatypes import FLOATS, Array, DType, Shape, TensorType

Input = Array | list[int] | None
"""An argument of the graph, a constant, or an optional input that is absent."""
Attributes = Mapping[str, Any]
Variant = tuple[Sequence[Input], Attributes]
_Filtered = tuple[list[Array], Attributes]


def _broadcasts(d: Data) -> Iterator[Variant]:
    yield [d(5, 1), d(1, 37)], {}
    yield [d(2, 3, 1, 7), d(3, 5, 1)], {}
    yield [d(), d(3, 11)], {}
    yield [d(), d()], {}
    yield [d(3, 0, 5), d(5)], {}
    yield [d(1025), d(1)], {}
    yield [d(4, 16, 24), d(16, 1)], {}
    yield [d(3, 1), d(1)], {"result": d.typed(2, 3, 5)}


def _comparisons(d: Data) -> Iterator[Variant]:
    yield [d(3, 1, 9), d(5, 9)], {"result": TensorType((3, 5, 9), DType.UI8)}


def _selections(d: Data) -> Iterator[Variant]:
    yield [Data(DType.UI8, 0)(5, 1), d(3, 1, 7), d()], {}
    yield [np.array([0, 1, -128, 2, 0], np.int8), d(3, 5), d(5)], {}


def _slides(
    kernel: Shape,
    strides: Shape | None = None,
    pads: Shape | None = None,
    dilations: Shape | None = None,
    **others: Any,
) -> Attributes:
    ones = (1,) * len(kernel)
    geometry = {"kernel_shape": kernel, "strides": strides or ones, "dilations": dilations or ones}
    return {**geometry, "pads": pads or (0,) * 2 * len(kernel), **others}


def _pools(d: Data) -> Iterator[Variant]:
    def pool(mode: int, *geometry: Any, ceil_mode: int = 0, **others: Any) -> Attributes:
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


def _convs(d: Data) -> Iterator[Variant]:
    def conv(x: Shape, w: Shape, *geometry: Any, group: int = 1, **others: Any) -> _Filtered:
        return [d(*x), d(*w)], _slides(w[2:], *geometry, group=group, **others)

    def biased(inputs: list[Array], attributes: Attributes) -> Variant:
        return [*inputs, d(len(inputs[1]))], attributes

    yield biased(*conv((2, 5, 9, 11), (7, 5, 3, 3), None, (1, 1, 1, 1)))
    yield conv((1, 3, 17, 15), (10, 3, 7, 7), (2, 2), (3, 3, 3, 3))
    yield conv((1, 32, 7, 7), (48, 32, 1, 1), (2, 2))
    yield biased(*conv((2, 6, 8, 9), (9, 2, 3, 2), (1, 2), (2, 0, 1, 3), (2, 3), group=3))
    yield biased(*conv((1, 5, 7, 7), (5, 1, 3, 3), None, (1, 1, 1, 1), group=5))
    yield conv((1, 3, 6, 6), (6, 1, 2, 2), (2, 2), group=3)
    yield biased(*conv((3, 4, 21), (5, 4, 4), (3,), (2, 1), (2,)))
    yield conv((1, 3, 4, 5, 6), (4, 3, 2, 3, 2), (1, 2, 1), (0, 1, 1, 1, 0, 1))
    packed: Attributes = {"rocfuse.channels_innermost": True}
    yield conv((1, 16, 6, 7), (24, 16, 3, 3), None, (1, 1, 1, 1), **packed)
    yield [d.spoiled(1, 4, 9, 9), d(3, 4, 3, 3)], _slides((3, 3), None, (1, 1, 1, 1), group=1)


def _transposed_convs(d: Data) -> Iterator[Variant]:
    def conv(x: Shape, w: Shape, *geometry: Any, group: int = 1, **others: Any) -> _Filtered:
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
    packed: Attributes = {"rocfuse.channels_innermost": True}
    yield conv((1, 40, 3, 4), (40, 5, 3, 5), (2, 3), (1, 2, 0, 1), **packed)


def _weight_gradients(d: Data) -> Iterator[Variant]:
    packed: Attributes = {"rocfuse.channels_innermost": True}
    yield [d(2, 5, 9, 11), d(2, 7, 5, 6)], _slides((3, 3), (2, 2), (1, 1, 1, 1), group=1)
    yield [d(3, 16, 21), d(3, 6, 6)], _slides((4,), (3,), (2, 1), (2,), group=2, **packed)
    yield [d.spoiled(2, 5, 4, 5, 3), d(2, 5, 3, 2, 3)], _slides((2, 3, 1), (1, 2, 1), group=5)


def _pool_indices(d: Data) -> Iterator[Variant]:
    yield [d.spoiled(2, 3, 9, 11)], _slides((3, 3), (2, 2), (1, 1, 1, 1))
    yield [d.edges().reshape(1, 1, -1)], _slides((3,), (2,), (1, 0), (2,), ceil_mode=1)


def _pool_gradients(d: Data) -> Iterator[Variant]:
    window = _slides((3, 2), (2, 3), (1, 0, 1, 0), (1, 2), result=d.typed(2, 3, 8, 10))
    rows, columns = np.ogrid[:4, :3]
    chosen = (rows * 2 + np.arange(6).reshape(2, 3, 1, 1) % 2) * 10 + columns * 3
    yield [d.spoiled(2, 3, 4, 3), chosen.astype(np.int64)], window
    yield [d(1, 2, 9)], _slides((4,), None, (2, 1), result=d.typed(1, 2, 9))


def _matmuls(d: Data) -> Iterator[Variant]:
    yield [d(37, 53), d(53, 29)], {}
    yield [d(2, 1, 9, 17), d(3, 17, 5)], {}
    yield [d(3, 19, 32), d(32, 48)], {}
    yield [d(2, 21, 13), d(2, 7, 21)], {"transA": 1, "transB": 1}
    yield [d(1, 300), d(33, 300)], {"transB": 1}
    yield [d.spoiled(11, 5), d(5, 1)], {}
    yield [d(4, 0), d(0, 3)], {}
    yield [d(130, 72), d(72, 136)], {}
    if d.dtype in FLOATS:
        yield [d(2, 9, 40), d(2, 40, 11)], {"rocfuse.scale": 0.3}


_OTHER_FP8 = {
    DType.F8E4M3FN: DType.F8E5M2,
    DType.F8E5M2: DType.F8E4M3FNUZ,
    DType.F8E4M3FNUZ: DType.F8E5M2FNUZ,
    DType.F8E5M2FNUZ: DType.F8E4M3FN,
}


def _over_whole_ranges(variants: Iterable[Variant], d: Data) -> Iterator[Variant]:
    """Fill two operands with any bytes. Every other right one has another type than the left."""
    for number, (inputs, attributes) in enumerate(variants):
        other = _OTHER_FP8.get(d.dtype, DType.UI8 if d.dtype.is_signed else DType.I8)
        right = d.dtype if number % 2 else other
        a, b = (np.asarray(x).shape for x in inputs[:2])
        yield [d.anything(*a), Data(right, number).anything(*b)], attributes


def _quantized_convs(d: Data) -> Iterator[Variant]:
    for number, (inputs, attributes) in enumerate(_over_whole_ranges(_convs(d), d)):
        yield [*inputs, None if number % 3 == 1 or d.dtype.is_fp8 else d.spread()], attributes


def _gemms(d: Data) -> Iterator[Variant]:
    yield [d(19, 35), d(35, 23), d(23)], {}
    yield [d(35, 19), d(23, 35), d(19, 1)], {"transA": 1, "transB": 1, "alpha": 0.3, "beta": -2.0}
    yield [d(5, 7), d(7, 3), d.spoiled(5, 3)], {"beta": 0.0}
    yield [d(5, 7), d(7, 3)], {"alpha": 2.0}
    yield [d(1, 64), d(64, 10), d()], {}


def _attentions(d: Data) -> Iterator[Variant]:
    def qkv(heads: int, queries: int, keys: int, size: int) -> list[Array]:
        return [d(2, heads, queries, size), d(2, 2, keys, size), d(2, 2, keys, size + 3)]

    yield qkv(2, 19, 37, 24), {"scale": 0.3}
    yield [*qkv(4, 5, 21, 7), Data(DType.I1, 0)(5, 21)], {"scale": -0.5, "causal": True}
    hidden_rows = {"causal": True, "diagonal": -2, "zero_hidden_rows": True}
    yield [*qkv(2, 9, 9, 1), d.spoiled(2, 1, 9, 9)], {"scale": 0.0, **hidden_rows}
    yield [d.spoiled(2, 3, 9, 5), d.spoiled(2, 3, 4, 5), d.spoiled(2, 3, 4, 6)], {"scale": 1.0}
    yield qkv(2, 3, 0, 4), {"scale": 1.0}


def _reductions(d: Data) -> Iterator[Variant]:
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


def _arg_extremes(d: Data) -> Iterator[Variant]:
    def ties(*shape: int) -> Array:
        return d.generator.choice(d(4), shape)

    yield [d.spoiled(9, 37)], {"axis": -1}
    yield [ties(5, 70, 3)], {"axis": 1, "keepdims": 0, "select_last_index": 1}
    yield [ties(11, 6)], {}
    yield [d(2, 2050)], {"axis": 1}


def _softmax_rows(d: Data) -> list[Array]:
    masked = d(5, 70)
    masked[1, :65] = masked[3] = -np.inf
    return [d.spoiled(3, 5, 37), masked, d.spread(3, 1031), d(7, 1)]


def _off_centre(d: Data, *shape: int) -> Array:
    shifted: Array = np.asarray(d(*shape).astype(float) + 30).astype(d.dtype.numpy)
    return shifted


def _layer_norms(d: Data) -> Iterator[Variant]:
    yield [d.spoiled(3, 5, 37), d(37), d(37)], {}
    yield [_off_centre(d, 3, 768), d(768)], {"epsilon": 1e-12}
    yield [d(3, 5, 7), d(5, 7), d(7)], {"axis": 1, "results": 3}
    yield [d(4, 9), Data(DType.F32, 0)(9)], {"results": 2}


def _group_norms(d: Data) -> Iterator[Variant]:
    yield [d(2, 5, 3, 12), d(12), d(12)], {"groups": 3}
    yield [d(2, 6, 5, 7), d(6), d(6)], {"groups": 2, "channels_last": 0, "activation": 1}
    yield [d.spoiled(7, 8), d(8), d(8)], {"groups": 2}


def _pads(d: Data) -> Iterator[Variant]:
    yield [d(3, 5, 7), [0, 1, 2, 1, 0, 3]], {}
    yield [d(4, 9), [2, 1], d(), [-1]], {}
    yield [d(6, 9), [-2, 3, 1, -4], d(1)], {}
    yield [d(0, 3), [1, 0, 1, 0], d()], {}
    for mode in ("edge", "reflect", "wrap"):
        yield [d(3, 5, 6), [2, 3, 1, 4], None, [1, 2]], {"mode": mode}
        yield [d(2, 3), [0, 7, 1, 5]], {"mode": mode}
        yield [d(2, 7), [0, -3, 0, 3]], {"mode": mode}
    yield [d(2, 7), [0, 2, 0, -2]], {"mode": "wrap"}


def _slices(d: Data) -> Iterator[Variant]:
    most = 2**63 - 1
    yield [d(7, 9, 11), [1, 2], [6, -1]], {}
    yield [d(7, 33), [-1], [-most], [1], [-2]], {}
    yield [d(9, 10), [100, -100], [0, most], [-1, 0], [-3, 4]], {}
    yield [d(9, 10), [1, 2], [8, 9], None, [2, 3]], {}
    yield [d(5, 4), [3], [2]], {}
    yield [d(5, 4), [-9], [-most], [0], [-1]], {}
    yield [d(3, 64), [8], [40], [1]], {}


def _draws(d: Data) -> Iterator[Variant]:
    def drawn(distribution: str, dtype: DType, **others: float) -> Variant:
        attributes = {"distribution": distribution, "result": TensorType((3, 67), dtype), **others}
        return [d.spread(), d.spread(3, 1), d.edges()], attributes

    yield drawn("normal", DType.F32)
    yield drawn("normal", DType.F64, location=-3.0, scale=0.3)
    yield drawn("gumbel", DType.F32)
    yield drawn("uniform", DType.BF16, location=100.0, scale=2.0)


def _roi_aligns(d: Data) -> Iterator[Variant]:
    def inputs(x: Array) -> list[Array]:
        """Some boxes hang over the edge, are empty or inside out, or dwarf the image."""
        odd = [[3, 3, 3, 3], [9, 8, 2, 1], [-300, -90, 200, 70], [40, 2, 70, 5]]
        boxes = np.concatenate([d.generator.uniform(-3, 8, (3, 4)) + np.array([0, 0, 6, 6]), odd])
        return [x, boxes.astype(x.dtype), d.indices(len(x), len(boxes))]

    bins = {"output_height": 2, "output_width": 3}
    yield inputs(d(2, 3, 9, 11)), bins
    if d.dtype is DType.F32:
        largest = {"mode": "max", "half_pixel": False, "sampling_ratio": 2, "spatial_scale": 0.7}
        yield inputs(d.spoiled(1, 3, 6, 5)), largest


def _updates(d: Data) -> Iterator[Variant]:
    firsts = np.array([0, 7, 9, -1, 11]).reshape(5, 1, 1)
    yield [d(5, 11, 8), d(5, 3, 8), firsts], {"axis": 1}
    yield [d(5, 11, 8), d(5, 3, 8), firsts.astype(np.int32)], {"axis": 1, "circular": True}
    yield [d(5, 11, 8), d(5, 3, 8), firsts], {"axis": 1, "clears": True}
    yield [d(3, 9), d(3, 5), np.array([[8, -2, 0, 9, 3]])], {"axis": -1}


def _box(offsets: Shape, sizes: Shape, strides: Shape, **others: Any) -> Attributes:
    return {"offsets": offsets, "sizes": sizes, "strides": strides, **others}


_EPSILON = {"epsilon": 1e-6}
_RMS = {"stash_type": 1, **_EPSILON}

# fmt: off
VARIANTS: Mapping[str, Callable[[Data], Iterable[Variant]]] = {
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
    "rocfuse.update": _updates,
    # Outside a Program with state, its cache is a result, which it must fill.
    "rocfuse.store": lambda d: [([d(3, 5, 8), np.zeros((3, 1, 1), np.int64)],
                                 {"axis": 1, "extent": 5})],
    "rocfuse.extents": lambda d: [([], {"values": (7, 0, 100, 3, 3, 1), "result": d.typed(2, 3)}),
                                  ([], {"values": (41,), "result": d.typed()})],
    "rocfuse.iota": lambda d: [([], {"start": 120, "step": -3, "result": d.typed(37)}),
                               ([], {"result": d.typed(1025)})],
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
    "rocfuse.roi_align": _roi_aligns,
    "rocfuse.random": _draws,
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
    "hip.matmul_nbits": packed_variants.products,
    "rocfuse.unpack": packed_variants.unpackings,
    "rocfuse.attention": _attentions,
    "rocfuse.lstm": recurrence_variants.lstms,
    "rocfuse.gru": recurrence_variants.grus,
    "rocfuse.rnn": recurrence_variants.rnns,
    "rocfuse.scan": ordered_variants.scans,
    "rocfuse.sort": ordered_variants.sorts,
    "rocfuse.search": ordered_variants.searches,
    "rocfuse.suppress": ordered_variants.suppressions,
    "hip.conv": _convs,
    "rocfuse.widening_matmul": lambda d: (x for x in _matmuls(d) if "rocfuse.scale" not in x[1]),
    "rocfuse.quantized_matmul": lambda d: _over_whole_ranges(_matmuls(d), d),
    "rocfuse.quantized_conv": _quantized_convs,
    "hip.conv_transpose": _transposed_convs,
    "rocfuse.conv_backward_weights": _weight_gradients,
    "rocfuse.max_pool_indices": _pool_indices,
    "rocfuse.pool_backward": _pool_gradients,
}
# fmt: on
