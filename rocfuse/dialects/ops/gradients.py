"""The gradients of convolutions and pools. Each element gathers its terms, so none needs atomics.

A convolution's gradient for its input is `hip.conv_transpose`.
"""

import math

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Trait
from rocfuse.dialects.ops import sliding
from rocfuse.dialects.ops.contractions import CHANNELS_INNERMOST, CONV_BACKWARD, require_uniform
from rocfuse.dialects.ops.conv_transpose import TransposedAxis
from rocfuse.dialects.ops.rules import require, require_equal, spell
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import ZERO, Index, mask_of, within
from rocfuse.elements.monoids import MAXIMUM, SUM
from rocfuse.elements.position import Position, flatten, unflatten
from rocfuse.elements.site import Site, extent_term
from rocfuse.elements.spaces import MatmulShape
from rocfuse.elements.terms import Count, Dot, Fold, Literal, Term, apply, choose, converted
from rocfuse.elements.value import Value, select
from rocfuse.types.datatypes import FLOATS, NUMBERS, DType, TensorType
from rocfuse.types.extents.symbolic import as_divisor, surely

POOL_INDICES, POOL_BACKWARD = "rocfuse.max_pool_indices", "rocfuse.pool_backward"


def _infer_weights(op: Op) -> list[TensorType]:
    require_uniform(op)
    (x, dy), group = op.types, op["group"]
    extents = sliding.output_extents(sliding.slides(op))
    require(dy.rank == x.rank, f"has a gradient of rank {dy.rank} for an input of rank {x.rank}")
    wanted = (x.shape[0], dy.shape[1], *extents)
    require_equal(wanted, dy.shape, f"needs a gradient of {spell(wanted)}, not {spell(dy.shape)}")
    for tensor in x, dy:
        complaint = f"cannot split {tensor} into {group} groups"
        require(group >= 1 and tensor.shape[1] % group == 0, complaint)
    return [TensorType((dy.shape[1], x.shape[1] // group, *op["kernel_shape"]), x.dtype)]


def _weights_product(op: Op) -> MatmulShape:
    """K runs over every pixel of every image, so it is long and is usually split."""
    (filters, channels, *window), dy = op.result.shape, op.types[1].shape
    per_group, pixels = filters // op["group"], dy[0] * math.prod(dy[2:])

    def depthwise(batch: Index, _: Index, __: Index) -> Position:
        *taps, filter_ = unflatten(batch, (*window, filters))
        return Position.at(op.result.shape, (filter_, ZERO, *taps))

    if channels == per_group == 1:  # its neighbouring sums can share vectors of channels
        return MatmulShape(op.result.size, 1, 1, pixels, op.result.dtype, depthwise)

    def position(group: Index, filter_: Index, column: Index) -> Position:
        if op[CHANNELS_INNERMOST]:
            *taps, channel = unflatten(column, (*window, channels))
        else:
            channel, *taps = unflatten(column, (channels, *window))
        return Position.at(op.result.shape, (group * per_group + filter_, channel, *taps))

    columns = channels * math.prod(window)
    return MatmulShape(op["group"], per_group, columns, pixels, op.result.dtype, position)


def _weights(op: Op, site: Site) -> Element:
    x, dy, w = op.types[0].shape, op.types[1].shape, op.result.shape
    filter_, channel, *taps = site.at.axes
    k = site.fold_variable(dy[0] * math.prod(dy[2:]), *site.at.axes)
    image, *pixel = unflatten(k.index, (dy[0], *dy[2:]))
    places, inside = sliding.tap_places(sliding.slides(op), pixel, taps)
    channel += filter_ // as_divisor(w[0] // op["group"]) * w[1]
    slope = yield site.read(1, Position.at(dy, (image, filter_, *pixel)))
    sample = yield site.read(0, Position.at(x, (image, channel, *places)), inside)
    sample = choose(inside, sample, Literal(sample.dtype, 0))
    return converted(Dot(op.result.dtype.summed, k, slope, sample), op.result.dtype)


def _infer_indices(op: Op) -> list[TensorType]:
    extents = sliding.output_extents(sliding.slides(op), bool(op["ceil_mode"]))
    return [TensorType((*op.types[0].shape[:2], *extents), DType.I64)]


def _indices(op: Op, site: Site) -> Element:
    """Find the last NaN, or else the first maximum. The result is an offset into one channel."""
    shape, wide = op.types[0].shape, op.types[0].dtype.widened
    image, channel, *pixel = site.at.axes
    tap = site.fold_variable(math.prod(op["kernel_shape"]), *site.at.axes)
    taps = unflatten(tap.index, op["kernel_shape"])
    places, inside = sliding.tap_places(sliding.slides(op), pixel, taps)
    x = converted((yield site.read(0, Position.at(shape, (image, channel, *places)), inside)), wide)
    peak = Fold(wide, MAXIMUM, tap, choose(inside, x, Literal(wide, MAXIMUM.identity(wide))))
    pixels = math.prod(shape[2:])
    whole = DType.I32 if surely(pixels < 2**31) else DType.I64
    offset = Count(whole, flatten(places, shape[2:]))
    nowhere = apply(whole, lambda _, count: -1 - count, extent_term(pixels))

    def merit(_: Hardware, x: Value, peak: Value, offset: Value, nowhere: Value) -> Value:
        return select(x.differs(x), offset, select(x.equals(peak), -1 - offset, nowhere))

    merits = choose(inside, apply(whole, merit, x, peak, offset, nowhere), nowhere)
    best = Fold(whole, MAXIMUM, tap, merits)
    return apply(DType.I64, lambda _, best: select(best < 0, -1 - best, best), best)


def _infer_pool_backward(op: Op) -> list[TensorType]:
    dy, slides = op.types[0], sliding.slides(op)
    require(bool(op.result_types), "needs the type of its result")
    extents = op.result.shape[2:]
    require(len(extents) == len(slides), f"cannot give {op.result} from {dy}")
    if op.has(1):
        complaint = f"needs indices of {TensorType(dy.shape, DType.I64)}, not {op.types[1]}"
        require(op.types[1].dtype is DType.I64, complaint)
        require_equal(dy.shape, op.types[1].shape, complaint)
    return [TensorType((*dy.shape[:2], *extents), dy.dtype)]


def _pool_backward(op: Op, site: Site) -> Element:
    """Sum over the windows that hold this pixel, and with indices, only those that chose it."""
    shape, extents, wide = op.types[0].shape, op.result.shape[2:], op.result.dtype.widened
    axes = list(map(TransposedAxis, sliding.slides(op), extents))
    image, channel, *pixel = site.at.axes
    counts = [axis.phase_taps for axis in axes]
    tap = site.fold_variable(math.prod(counts), *site.at.axes)
    places, _, masks = zip(*map(TransposedAxis.source, axes, pixel, unflatten(tap.index, counts)))
    masks += tuple(map(within, places, shape[2:]))
    inside = mask_of(*(condition for mask in masks for condition in mask))
    window = Position.at(shape, (image, channel, *places))
    share: Term = converted((yield site.read(0, window, inside)), wide)
    if op.has(1):
        chosen = yield site.read(1, window, inside)
        own = Count(DType.I64, flatten(pixel, extents))
        share = apply(wide, lambda _, dy, a, b: select(a.equals(b), dy, 0), share, chosen, own)
    total = Fold(wide, SUM, tap, choose(inside, share, Literal(wide, 0)))
    return converted(total, op.result.dtype)


ROWS = (
    Definition(
        CONV_BACKWARD,
        Kind.CONTRACTION,
        ("x", "dy"),
        _infer_weights,
        _weights,
        {
            **sliding.ATTRIBUTES,
            "group": Attribute("i64"),
            CHANNELS_INNERMOST: Attribute("bool", False),
        },
        FLOATS,
        product=_weights_product,
        traits=Trait.CONVOLUTION,
    ),
    Definition(
        POOL_INDICES,
        Kind.WINDOW,
        ("x",),
        _infer_indices,
        _indices,
        {**sliding.ATTRIBUTES, "ceil_mode": Attribute("i64", 0)},
        NUMBERS,
    ),
    Definition(
        POOL_BACKWARD,
        Kind.WINDOW,
        ("dy", "indices?"),
        _infer_pool_backward,
        _pool_backward,
        sliding.ATTRIBUTES,
        FLOATS,
    ),
)
