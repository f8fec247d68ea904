"""Every reduction of the op table, written with two-stage reductions and pointwise ops."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from rocfuse import mlir
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops import windows
from rocfuse.dialects.ops.gathers import CLAMPED
from rocfuse.elements import monoids
from rocfuse.elements.spaces import Rows
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import Symbolic, greatest, possibly, typical

VECTOR = 8
"""Parts that lie along memory start at multiples of this many elements, for wide loads."""
FEWEST_PIXELS = 128
"""A part of an image has at least this many, which a workgroup can keep in its registers."""
SHORTEST_RUN = 128
"""If a row has fewer neighbours in memory than this, a workgroup needs those of other rows."""

_MONOIDS = {
    "sum": monoids.SUM,
    "prod": monoids.PRODUCT,
    "max": monoids.MAXIMUM,
    "min": monoids.MINIMUM,
}


@dataclass(frozen=True)
class Split:
    """How to cut each row of a reduction."""

    parts: int
    """Roughly how many parts a row of the typical length has."""
    channels_last: bool = False
    """Whether the rows are an image's channels, which the first stage takes side by side."""


def with_channels_last(rows: Rows) -> Rows:
    """An image's channels, as the columns of [images, pixels, channels], or a whole batch's."""
    if 1 not in rows.kept:  # a norm whose input has its channels last already
        return rows
    if rows.kept == (1,):
        return Rows((rows.length, rows.shape[1]), (0,), rows.dtype)
    if rows.innermost == 2:  # the channels of a group
        images, groups, channels, pixels = rows.shape
        return Rows((images, pixels, groups, channels), (1, 3), rows.dtype)
    return Rows((rows.shape[0], rows.length, rows.shape[1]), (1,), rows.dtype)


class Stages:
    """Builds reductions over `rows` that go through a few partial results for each row.

    Tensors are seen with `shape`, in which neighbouring axes that are both kept or both reduced
    are one. The longest reduced axis, `axis`, is cut into `parts` of `part_length`. That length is
    fixed, so a longer row makes more workgroups and no slower ones.
    """

    def __init__(self, build: Builder, rows: Rows, split: Split) -> None:
        self.build, self.rows, self.length = build, rows, rows.length
        self.is_turned = split.channels_last and 1 in rows.kept
        rows = with_channels_last(rows) if split.channels_last else rows
        longer = [(axis in rows.axes, n) for axis, n in enumerate(rows.shape) if possibly(n != 1)]
        runs = [(key, math.prod(n for _, n in run)) for key, run in groupby(longer, lambda a: a[0])]
        self.shape = tuple(extent for _, extent in runs)
        self.axes = [axis for axis, (is_reduced, _) in enumerate(runs) if is_reduced]
        self.axis = max(self.axes, key=lambda axis: typical(self.shape[axis]))
        last = len(runs) - 1
        is_short = last != self.axis and typical(self.shape[last]) < SHORTEST_RUN
        self.late = [last] if last in self.axes and is_short else []
        """The reduced axis, if any, that the first stage keeps so as to take it side by side."""
        extent = self.shape[self.axis]
        multiple = VECTOR if self.axis == last else 1
        if split.channels_last:
            self.part_length = max(_ideal_length(extent, split.parts), FEWEST_PIXELS)
        elif isinstance(extent, Symbolic):
            self.part_length = max(_ideal_length(extent, split.parts), multiple)
        else:
            self.part_length = _dividing_length(extent, split.parts, multiple)
        self.parts = greatest(ceil_div(extent, self.part_length), 1)

    def enter(self, x: ir.Value, dtype: DType | None = None) -> ir.Value:
        """`x` with `shape`, and in `dtype` or else the type that its arithmetic is done in."""
        build = self.build
        x = build.cast(x, dtype or mlir.type_of(x).dtype.widened)
        if self.is_turned:
            x = build.transpose(x, (0, *range(2, mlir.type_of(x).rank), 1))
        return build.reshape(x, self.shape)

    def leave(self, y: ir.Value, result: TensorType) -> ir.Value:
        return self.build.reshape(self.build.cast(y, result.dtype), result.shape)

    def cut(self, x: ir.Value, kind: str) -> ir.Value:
        """`x` with `axis` made into two, padded with what a reduction of this kind ignores."""
        build, axis, tensor = self.build, self.axis, mlir.type_of(x)
        if possibly(self._padding != 0):
            pads = [0] * (2 * tensor.rank)
            pads[tensor.rank + axis] = self._padding
            identity = build.scalar(_MONOIDS[kind].identity(tensor.dtype), tensor.dtype)
            x = build.op("hip.pad", x, build.integers(pads), identity)
        shape = (*tensor.shape[:axis], self.parts, self.part_length, *tensor.shape[axis + 1 :])
        return build.reshape(x, shape)

    def partials(self, parts: ir.Value, kind: str) -> ir.Value:
        axes = self.build.integers([axis + (axis >= self.axis) for axis in self._early])
        return self.build.op(f"hip.reduce_{kind}", parts, axes)

    def combined(self, partials: ir.Value, kind: str, *, keepdims: int = 0) -> ir.Value:
        axes = self.build.integers([self.axis, *(axis + 1 for axis in self.late)])
        return self.build.op(f"hip.reduce_{kind}", partials, axes, keepdims=keepdims)

    def reduce(self, x: ir.Value, kind: str) -> ir.Value:
        """Reduce each row to one element, in a shape that broadcasts onto `x`."""
        totals = self.combined(self.partials(self.cut(x, kind), kind), kind)
        shape = [1 if axis in self.axes else n for axis, n in enumerate(self.shape)]
        return self.build.reshape(totals, shape)

    def mean(self, x: ir.Value) -> ir.Value:
        count = self.length if mlir.type_of(x).dtype.is_float else greatest(self.length, 1)
        return self.with_number("hip.div", self.reduce(x, "sum"), count)

    def moments(self, x: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Each row's mean and variance, from one pass over memory.

        A part's squares are taken about its own mean, and then moved to the row's, so that nothing
        cancels. This is Chan, Golub and LeVeque's update.
        """
        build, dtype = self.build, mlir.type_of(x).dtype

        def averaged(partials: ir.Value) -> ir.Value:
            total = self.combined(partials, "sum", keepdims=1)
            return self.with_number("hip.div", total, self.length)

        parts, counts = self.cut(x, "sum"), self._counts(dtype)
        sums = self.partials(parts, "sum")
        centres = build.op("hip.div", sums, counts)
        deviations = self._without_padding(build.op("hip.sub", parts, centres))
        within = self.partials(build.op("hip.mul", deviations, deviations), "sum")
        mean = averaged(sums)
        # From the sums and not the centres, so that the first stage has one result less to store.
        excess = build.op("hip.sub", sums, build.op("hip.mul", mean, counts))
        between = build.op("hip.mul", build.op("hip.div", excess, counts), excess)
        return mean, averaged(build.op("hip.add", within, between))

    def with_number(self, name: str, x: ir.Value, number: float) -> ir.Value:
        return self.build.op(name, x, self.build.scalar(number, mlir.type_of(x).dtype))

    @property
    def _early(self) -> list[int]:
        return [axis for axis in self.axes if axis not in self.late]

    @property
    def _padding(self) -> int:
        return self.parts * self.part_length - self.shape[self.axis]

    def _counts(self, dtype: DType) -> ir.Value:
        """How many of its row's elements each part has, in a shape that suits the partials."""
        build, extent = self.build, self.shape[self.axis]
        others = math.prod(self.shape[axis] for axis in self._early if axis != self.axis)
        if self._padding == 0:
            return build.scalar(self.part_length * others, dtype)
        left = build.iota(self.parts, start=extent, step=-self.part_length)
        places = self.with_number("hip.min", left, self.part_length)
        counts = build.cast(self.with_number("hip.mul", places, others), dtype)
        shape = (self.parts,) + (1,) * (len(self.shape) - self.axis)
        # With one for each partial of a row, the second stage stays one kernel.
        spread = (*shape[:-1], self.shape[-1]) if self.late else shape
        return build.expand(build.reshape(counts, shape), spread)

    def _without_padding(self, parts: ir.Value) -> ir.Value:
        """`parts` with zeros where `cut` has padded them."""
        if self._padding == 0:
            return parts
        build = self.build
        line = [n if axis == self.axis else 1 for axis, n in enumerate(self.shape)]
        is_real = self.cut(build.expand(build.scalar(True, DType.I1), line), "max")
        return build.op("hip.where", is_real, parts, build.scalar(0, mlir.type_of(parts).dtype))


def _ideal_length(extent: int, wanted: int) -> int:
    """A power of two near `extent / wanted`, which keeps every thread of a workgroup busy."""
    return 1 << round(math.log2(max(typical(extent) / wanted, 1)))


def _dividing_length(extent: int, wanted: int, multiple: int) -> int:
    """Near `extent / wanted`: a divisor of `extent` if there is one, so that nothing is padded."""
    counts = range(max(2, math.ceil(wanted / 2)), 2 * wanted + 1)
    if exact := [count for count in counts if extent % (count * multiple) == 0]:
        return extent // min(exact, key=lambda count: abs(math.log(count / wanted)))
    return math.ceil(extent / (wanted * multiple)) * multiple


def _fold(kind: str, stages: Stages, op: Op) -> list[ir.Value]:
    # An extreme is exact in any type.
    x = stages.enter(op.inputs[0], op.result.dtype if kind in ("max", "min") else None)
    return [stages.leave(stages.reduce(x, kind), op.result)]


def _mean(stages: Stages, op: Op) -> list[ir.Value]:
    dtype = op.result.dtype
    wide = dtype.widened if dtype.is_float else DType.I64 if dtype.is_signed else DType.UI64
    return [stages.leave(stages.mean(stages.enter(op.inputs[0], wide)), op.result)]


def _lp_norm(stages: Stages, op: Op, p: int = 2) -> list[ir.Value]:
    build = stages.build
    x = stages.enter(op.inputs[0], None if op.result.dtype.is_float else DType.F64)
    if p == 2:
        norm = build.op("hip.sqrt", stages.reduce(build.op("hip.mul", x, x), "sum"))
    else:
        powers = build.op("hip.pow", build.op("hip.abs", x), exponent=float(p))
        norm = build.op("hip.pow", stages.reduce(powers, "sum"), exponent=1 / p)
    return [stages.leave(norm, op.result)]


def _global_pool(stages: Stages, op: Op) -> list[ir.Value]:
    if op["mode"] == windows.LP:
        return _lp_norm(stages, op, op["p"])
    return _fold("max", stages, op) if op["mode"] == windows.MAX else _mean(stages, op)


def _arg_extreme(kind: str, stages: Stages, op: Op) -> list[ir.Value]:
    """The part that holds the extreme, and then the place of that part's own."""
    build, axis, last = stages.build, stages.axis, op["select_last_index"]
    parts = stages.cut(stages.enter(op.inputs[0], op.types[0].dtype), kind)
    places = build.op(op.name, parts, axis=axis + 1, select_last_index=last)
    part = build.op(op.name, stages.partials(parts, kind), axis=axis, select_last_index=last)
    start = stages.with_number("hip.mul", part, stages.part_length)
    own = build.op("hip.gather_elements", places, part, axis=axis, **CLAMPED)
    place = build.op("hip.add", start, own)
    if last:
        # The padding wins only if the whole row equals it.
        place = stages.with_number("hip.min", place, stages.length - 1)
    return [stages.leave(place, op.result)]


def _softmax(stages: Stages, op: Op) -> list[ir.Value]:
    build, x = stages.build, stages.enter(op.inputs[0])
    weights = build.op("hip.exp", build.op("hip.sub", x, stages.reduce(x, "max")))
    share = build.op("hip.reciprocal", stages.reduce(weights, "sum"))
    return [stages.leave(build.op("hip.mul", weights, share), op.result)]


def _inverse_deviation(stages: Stages, op: Op, variance: ir.Value) -> ir.Value:
    guarded = stages.with_number("hip.add", variance, op["epsilon"])
    return stages.build.op("hip.reciprocal", stages.build.op("hip.sqrt", guarded))


def _normalised(stages: Stages, op: Op, x: ir.Value) -> ir.Value:
    """`x` over its root mean square, in the op's own shape."""
    build = stages.build
    factor = _inverse_deviation(stages, op, stages.mean(build.op("hip.mul", x, x)))
    return build.reshape(build.op("hip.mul", x, factor), op.result.shape)


def _standardised(stages: Stages, op: Op) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The standardised input, each row's mean and its inverse deviation.

    The input keeps its own axes here, so that `--assign-layouts` can follow it through the norm.
    """
    build, rows = stages.build, stages.rows
    x = build.cast(op.inputs[0], op.result.dtype.widened)
    mean, variance = stages.moments(stages.enter(x))
    per_row = [1 if axis in rows.axes else n for axis, n in enumerate(rows.shape)]
    factor = build.reshape(_inverse_deviation(stages, op, variance), per_row)
    centred = build.op("hip.sub", build.reshape(x, rows.shape), build.reshape(mean, per_row))
    return build.reshape(build.op("hip.mul", centred, factor), op.result.shape), mean, factor


def _affine(build: Builder, y: ir.Value, parameters: list[ir.Value | None]) -> ir.Value:
    for name, parameter in zip(("hip.mul", "hip.add"), parameters):
        if parameter is not None:
            y = build.op(name, y, build.cast(parameter, mlir.type_of(y).dtype))
    return y


def _layer_norm(stages: Stages, op: Op) -> list[ir.Value]:
    y, *statistics = _standardised(stages, op)
    values = [_affine(stages.build, y, op.inputs[1:]), *statistics]
    return list(map(stages.leave, values, op.result_types))


def _rms_norm(stages: Stages, op: Op) -> list[ir.Value]:
    y = _normalised(stages, op, stages.enter(op.inputs[0]))
    return [stages.leave(_affine(stages.build, y, op.inputs[1:]), op.result)]


def _skip_rms_norm(stages: Stages, op: Op) -> list[ir.Value]:
    build, wide = stages.build, op.result.dtype.widened
    total = build.cast(op.inputs[0], wide)
    for n in filter(op.has, (1, 3)):
        total = build.op("hip.add", total, build.cast(op.inputs[n], wide))
    y = _normalised(stages, op, stages.enter(total))
    return list(map(stages.leave, [_affine(build, y, op.inputs[2:3]), total], op.result_types))


def _channel_norm(stages: Stages, op: Op) -> list[ir.Value]:
    build, (y, _, _) = stages.build, _standardised(stages, op)
    inner_axes = 0 if op.attributes.get("channels_last") else op.result.rank - 2
    shape = op.types[1].shape + (1,) * inner_axes
    y = _affine(build, y, [build.reshape(parameter, shape) for parameter in op.inputs[1:]])
    if op.attributes.get("activation"):
        y = build.op("hip.silu", y)
    return [stages.leave(y, op.result)]


EXPANSIONS: dict[str, Callable[[Stages, Op], list[ir.Value]]] = {
    **{f"hip.reduce_{kind}": partial(_fold, kind) for kind in _MONOIDS},
    "hip.reduce_mean": _mean,
    "hip.reduce_l2": _lp_norm,
    "hip.global_pool": _global_pool,
    "rocfuse.argmax": partial(_arg_extreme, "max"),
    "rocfuse.argmin": partial(_arg_extreme, "min"),
    "hip.miopen.softmax": _softmax,
    "rocfuse.softmax": _softmax,
    "hip.layer_norm": _layer_norm,
    "hip.rms_norm": _rms_norm,
    "hip.skip_rms_norm": _skip_rms_norm,
    "hip.instance_norm": _channel_norm,
    "hip.group_norm": _channel_norm,
}
