"""Softmax and the norms: ops that scale each row by statistics of that row."""

import math
from collections.abc import Callable, Generator
from dataclasses import replace

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Syntax, Trait
from rocfuse.dialects.ops.reductions import (
    LAYOUT,
    mean,
    read_own_row,
    read_row,
    rows_of,
    rows_over_pixels,
    square,
)
from rocfuse.dialects.ops.rules import axis_in, require, require_broadcasts_to, require_one_dtype
from rocfuse.dialects.ops.windows import EPSILON, require_per_channel
from rocfuse.elements import activations, functions
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Var
from rocfuse.elements.monoids import MAXIMUM, SUM
from rocfuse.elements.position import Position
from rocfuse.elements.site import Read, Site
from rocfuse.elements.spaces import Rows
from rocfuse.elements.terms import Fold, Term, apply, converted
from rocfuse.elements.value import Value, fma
from rocfuse.types.datatypes import FLOATS, TensorType


def _rows_from(op: Op, axis: int) -> Rows:
    x = op.types[0]
    return rows_of(op, range(axis_in(axis, x.rank), x.rank))


def _last_axis(op: Op) -> Rows:
    return _rows_from(op, -1)


def _trailing_axes(op: Op) -> Rows:
    return _rows_from(op, op["axis"])


def _one_axis(op: Op) -> Rows:
    return rows_of(op, [axis_in(op["axis"], op.types[0].rank)])


def _here_and_along_row(
    op: Op, site: Site, rows: Rows
) -> Generator[Read, Term, tuple[Term, Var, Term]]:
    """Read the site's element, and the row's variable and element. The two may be one term."""
    here = yield site.read(0, site.at)
    column, x = yield from read_row(op, site, rows, rows.row_of(site.at))
    wide = converted(x, x.dtype.widened)
    return wide if here is x else converted(here, wide.dtype), column, wide


def _softmax(
    name: str, rows: Callable[[Op], Rows], syntax: Syntax, **attributes: Attribute
) -> Definition:
    def infer(op: Op) -> list[TensorType]:
        rows(op)
        return [op.types[0]]

    def element(op: Op, site: Site) -> Element:
        here, column, x = yield from _here_and_along_row(op, site, rows(op))
        peak = Fold(x.dtype, MAXIMUM, column, x)

        def weight(term: Term) -> Term:
            return apply(x.dtype, functions.softmax_weight(op.result.dtype), term, peak)

        weights = weight(x)
        share = apply(x.dtype, lambda _, total: 1 / total, Fold(x.dtype, SUM, column, weights))
        own = weights if here is x else weight(here)
        return apply(op.result.dtype, lambda _, w, s: w * s, own, share)

    row = Definition(
        name, Kind.REDUCTION, ("x",), infer, element, attributes | LAYOUT, FLOATS, syntax
    )
    return replace(row, rows=rows, traits=Trait.SOFTMAX | Trait.BOUNDED)


def _inverse_deviation(op: Op, column: Var, deviation: Term) -> Term:
    def invert(hardware: Hardware, variance: Value) -> Value:
        return 1 / hardware.sqrt(variance + float(op["epsilon"]))

    return apply(deviation.dtype, invert, mean(column, square(deviation)))


def _minus(x: Term, centre: Term) -> Term:
    return apply(x.dtype, lambda _, a, b: a - b, x, centre)


def _standardised(op: Op, site: Site, rows: Rows) -> Element:
    """The variance is taken about the mean, in a second pass, so that nothing cancels."""
    here, column, x = yield from _here_and_along_row(op, site, rows)
    centre = mean(column, x)
    deviation = _minus(x, centre)
    own = deviation if here is x else _minus(here, centre)
    return apply(x.dtype, lambda _, d, s: d * s, own, _inverse_deviation(op, column, deviation))


def _scaled(site: Site, op: Op, y: Term, places: dict[int, Position]) -> Element:
    """`y * scale + bias`, still widened. `places` holds the scale's input, then any bias's."""
    terms = []
    for number, position in places.items():
        if op.has(number):
            terms.append(converted((yield site.read(number, position)), y.dtype))
    return apply(
        y.dtype, lambda _, v, scale, *bias: fma(v, scale, *bias) if bias else v * scale, y, *terms
    )


def _broadcast_places(op: Op, site: Site, *numbers: int) -> dict[int, Position]:
    return {n: site.at.broadcast_from(op.types[n].shape) for n in numbers if op.has(n)}


def _require_parameters(op: Op) -> None:
    for number, name in enumerate(op.definition.inputs):
        if number and op.has(number):
            tensor, what = op.types[number], f"'{name.rstrip('?')}'"
            require(tensor.dtype.is_float, f"needs floats for {what}, not {tensor}")
            require_broadcasts_to(tensor.shape, op.types[0].shape, what)


def _infer_layer_norm(op: Op) -> list[TensorType]:
    _require_parameters(op)
    x, rows = op.types[0], _trailing_axes(op)
    statistic = TensorType(x.shape[: len(rows.kept)] + (1,) * len(rows.axes), x.dtype.widened)
    declared = [
        given if given.size == rows.count and given.dtype.is_float else statistic
        for given in op.result_types[1:3]
    ]
    return [x, *declared, statistic, statistic][:3]


def _layer_norm(op: Op, site: Site) -> Element:
    rows, dtype = _trailing_axes(op), op.result_types[site.result].dtype
    if site.result == 0:
        y = yield from _standardised(op, site, rows)
        scaled = yield from _scaled(site, op, y, _broadcast_places(op, site, 1, 2))
        return converted(scaled, dtype)
    column, x = yield from read_own_row(op, site, rows)
    x = converted(x, x.dtype.widened)
    centre = mean(column, x)
    if site.result == 1:
        return converted(centre, dtype)
    return converted(_inverse_deviation(op, column, _minus(x, centre)), dtype)


def _infer_rms_norm(op: Op) -> list[TensorType]:
    _require_parameters(op)
    _trailing_axes(op)
    return [op.types[0]]


def _root_mean_squared(op: Op, site: Site, here: Term, column: Var, x: Term, scale: int) -> Element:
    y = apply(x.dtype, lambda _, v, s: v * s, here, _inverse_deviation(op, column, x))
    scaled = yield from _scaled(site, op, y, _broadcast_places(op, site, scale))
    return converted(scaled, op.result.dtype)


def _rms_norm(op: Op, site: Site) -> Element:
    here, column, x = yield from _here_and_along_row(op, site, _trailing_axes(op))
    return (yield from _root_mean_squared(op, site, here, column, x, scale=1))


def _infer_skip_rms_norm(op: Op) -> list[TensorType]:
    _require_parameters(op)
    require_one_dtype(op, (0, 1, 3))
    _last_axis(op)
    return [op.types[0], op.types[0]]


def _skip_sum(op: Op, site: Site, at: Position) -> Element:
    terms = []
    for number in (0, 1, 3):
        if op.has(number):
            terms.append((yield site.read(number, at.broadcast_from(op.types[number].shape))))
    return apply(op.result.dtype.widened, lambda _, x, *rest: sum(rest, x), *terms)


def _skip_rms_norm(op: Op, site: Site) -> Element:
    here = yield from _skip_sum(op, site, site.at)
    if site.result == 1:
        return converted(here, op.result.dtype)
    rows = _last_axis(op)
    row = rows.row_of(site.at)
    column = site.fold_variable(rows.length, row)
    x = yield from _skip_sum(op, site, rows.position(row, column.index, site.at.shape))
    return (yield from _root_mean_squared(op, site, here, column, x, scale=2))


def _infer_instance_norm(op: Op) -> list[TensorType]:
    rows_over_pixels(op)
    require_per_channel(op, op.types[0].shape[1])
    return [op.types[0]]


def _per_channel(op: Op, site: Site, rows: Rows, axis: int) -> Element:
    channel = Position.at(op.types[1].shape, [site.at.axes[axis]])
    y = yield from _standardised(op, site, rows)
    return (yield from _scaled(site, op, y, {1: channel, 2: channel}))


def _instance_norm(op: Op, site: Site) -> Element:
    return converted((yield from _per_channel(op, site, rows_over_pixels(op), 1)), op.result.dtype)


def _channel_axis(op: Op) -> int:
    return -1 if op["channels_last"] else 1


def _rows_over_groups(op: Op) -> Rows:
    x, groups = op.types[0], op["groups"]
    require(x.rank >= 2, "needs an input of rank 2 or more")
    channels = x.shape[_channel_axis(op)]
    require(groups >= 1 and channels % groups == 0, f"cannot make {groups} groups of {channels}")
    if op["channels_last"]:
        shape = (x.shape[0], math.prod(x.shape[1:-1]), groups, channels // groups)
        return Rows(shape, (1, 3), x.dtype)
    shape = (x.shape[0], groups, channels // groups, math.prod(x.shape[2:]))
    if rows_of(op, ()).innermost != 1:
        return Rows(shape, (2, 3), x.dtype)
    return Rows(shape, (2, 3), x.dtype, innermost=1 if channels == groups else 2)


def _infer_group_norm(op: Op) -> list[TensorType]:
    _rows_over_groups(op)
    require_per_channel(op, op.types[0].shape[_channel_axis(op)])
    require(op["activation"] in (0, 1), f"has the unknown activation {op['activation']}")
    return [op.types[0]]


def _group_norm(op: Op, site: Site) -> Element:
    y = yield from _per_channel(op, site, _rows_over_groups(op), _channel_axis(op))
    if op["activation"]:
        return apply(op.result.dtype, activations.silu, y)
    return converted(y, op.result.dtype)


def _norm(
    name: str,
    inputs: str,
    infer: Callable[[Op], list[TensorType]],
    element: Callable[[Op, Site], Element],
    rows: Callable[[Op], Rows],
    segments: bool = False,
    **attributes: Attribute,
) -> Definition:
    names, syntax = tuple(inputs.split()), Syntax(segments=segments)
    row = Definition(
        name, Kind.REDUCTION, names, infer, element, attributes | LAYOUT, FLOATS, syntax
    )
    return replace(row, rows=rows, traits=Trait.NORM)


# fmt: off
ROWS = (
    _softmax("hip.miopen.softmax", _last_axis, Syntax(separator="->")),
    _softmax("rocfuse.softmax", _one_axis, Syntax(), axis=Attribute("i64")),
    _norm("hip.layer_norm", "x scale bias?", _infer_layer_norm, _layer_norm, _trailing_axes, True,
          axis=Attribute("i64", -1), epsilon=EPSILON["epsilon"], stash_type=Attribute("i64", 1)),
    _norm("hip.rms_norm", "x scale", _infer_rms_norm, _rms_norm, _trailing_axes,
          axis=Attribute("i64"), epsilon=Attribute("f32"), stash_type=Attribute("i64")),
    _norm("hip.skip_rms_norm", "x skip gamma bias?", _infer_skip_rms_norm, _skip_rms_norm,
          _last_axis, True, epsilon=Attribute("f32")),
    _norm("hip.instance_norm", "x scale bias", _infer_instance_norm, _instance_norm,
          rows_over_pixels, epsilon=EPSILON["epsilon"]),
    _norm("hip.group_norm", "x scale bias", _infer_group_norm, _group_norm, _rows_over_groups,
          groups=Attribute("i64"), activation=Attribute("i64", 0),
          channels_last=Attribute("i64", 1), epsilon=EPSILON["epsilon"]),
)
# fmt: on
