"""`rocfuse.roi_align`: pooling bilinear samples over the bins of boxes that are data."""

from dataclasses import dataclass
from itertools import product

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op
from rocfuse.dialects.demands import Demand
from rocfuse.dialects.ops.rules import require, require_equal, require_one_dtype
from rocfuse.dialects.ops.sources import number
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index, Var, constant
from rocfuse.elements.monoids import MAXIMUM, SUM
from rocfuse.elements.position import Position
from rocfuse.elements.site import Site
from rocfuse.elements.terms import Count, Fold, Literal, Term, apply, converted, keeping_checks
from rocfuse.elements.value import Value, select
from rocfuse.types.datatypes import FLOATS, INTEGERS, DType, TensorType

NAME = "rocfuse.roi_align"

_MOST_UNROLLED_SAMPLES = 2
_MOST_SAMPLES = 2**15


def _infer(op: Op) -> list[TensorType]:
    x, boxes, images = op.types
    require(x.rank == 4, f"needs an input of rank 4, not {x}")
    require(images.rank == 1 and images.dtype in INTEGERS, f"cannot number images by {images}")
    require_equal((*images.shape, 4), boxes.shape, f"needs four numbers for each box, not {boxes}")
    require_one_dtype(op, (0, 1))
    require(op["mode"] in ("avg", "max"), f'has mode = "{op["mode"]}", not "avg" or "max"')
    ratio, bins = op["sampling_ratio"], (op["output_height"], op["output_width"])
    require(0 <= ratio <= _MOST_SAMPLES, f"needs a sampling_ratio from 0 to {_MOST_SAMPLES}")
    require(min(bins) >= 1, "needs an output of at least one bin")
    for extent in (x.shape[0], *x.shape[2:]):
        require(images.size == 0 or extent >= 1, "samples an empty image")
    return [TensorType((*images.shape, x.shape[1], *bins), x.dtype)]


@dataclass(frozen=True)
class _Samples:
    """A bin's samples along one axis of the image. The terms after `steps` depend on `var`."""

    var: Var
    count: Term
    steps: Term | None
    is_counted: Term
    is_outside: Term
    neighbours: list[tuple[Index, Term]]
    """The two pixels around the sample, and their weights."""


def _samples(op: Op, site: Site, axis: int, ends: list[Term], *beside: Index) -> _Samples:
    """The arithmetic is onnxruntime's, step by step, as its rounding decides how many there are."""
    wide, extent, ratio = op.result.dtype.widened, op.types[0].shape[axis], op["sampling_ratio"]
    bins, length = op.result.shape[axis], number(wide, extent)

    def scaled(_: Hardware, x: Value) -> Value:
        return x * float(op["spatial_scale"]) - (0.5 if op["half_pixel"] else 0)

    def size_of_a_bin(_: Hardware, start: Value, end: Value) -> Value:
        return (end - start if op["half_pixel"] else (end - start).maximum(1)) / bins

    start, end = (apply(wide, scaled, x) for x in ends)
    size = apply(wide, size_of_a_bin, start, end)
    own = converted(Count(DType.I64, site.at.axes[axis]), wide)
    origin = apply(wide, lambda _, start, n, size: start + n * size, start, own, size)
    count: Term = Literal(wide, ratio)
    first: Term = Literal(wide, 0)
    most = ratio
    if not ratio:
        # Samples are then over half a pixel apart, so however large a box is, only so many meet
        # the image. One to spare at each end stands for the others, which are all 0.
        count = apply(wide, lambda _, size: size.apply("math.ceil"), size)
        first, most = apply(wide, _first_sample, origin, size, count), 2 * extent + 10
    left = apply(wide, lambda _, n, first: (n - first).at_least(0), count, first)
    steps = apply(DType.I64, lambda _, a, b: a.minimum(b), left, number(wide, most))
    var = site.fold_variable(most, *site.at.axes, *beside)
    step = converted(Count(DType.I64, var.index), wide)
    place = apply(wide, _place, origin, size, count, first, step)
    inside = apply(wide, lambda _, x, n: x.at_least(0).minimum(n - 1), place, length)
    below = apply(wide, lambda _, x: x.apply("math.floor"), inside)
    weight = apply(wide, lambda _, x, below: x - below, inside, below)
    above = apply(DType.I64, lambda _, x: x + 1, below)
    return _Samples(
        var,
        count,
        None if 0 < ratio <= _MOST_UNROLLED_SAMPLES else steps,
        apply(DType.I1, lambda _, step, left: step < left, step, left),
        apply(DType.I1, lambda _, x, n: ~((x >= -1) & (x <= n)), place, length),
        [
            (site.lookup(converted(below, DType.I64), extent), apply(wide, _complement, weight)),
            (site.lookup(above, extent), weight),
        ],
    )


def _first_sample(_: Hardware, origin: Value, size: Value, count: Value) -> Value:
    before = ((-1 - origin) / (size / count)).apply("math.floor") - 2
    return before.minimum(count - 1).at_least(0)


def _place(_: Hardware, origin: Value, size: Value, n: Value, first: Value, step: Value) -> Value:
    return origin + (first + step + 0.5) * size / n


def _complement(_: Hardware, weight: Value) -> Value:
    return 1 - weight


def _element(op: Op, site: Site) -> Element:
    x, boxes, images = op.types
    wide, (box, channel, _, _) = x.dtype.widened, site.at.axes
    monoid = MAXIMUM if op["mode"] == "max" else SUM
    given = site.within((yield site.read(2, Position.at(images.shape, [box]))), 0, x.shape[0] - 1)
    image, corners = site.lookup(given, x.shape[0]), []
    for n in range(4):
        corners.append((yield site.read(1, Position.at(boxes.shape, (box, constant(n))))))
    rows = _samples(op, site, 2, corners[1::2])
    columns = _samples(op, site, 3, corners[::2], rows.var.index)

    # As in ONNX, the maximum is that of the four weighted pixels, and not of their sum.
    total: Term = Literal(wide, monoid.identity(wide))
    for (row, a), (column, b) in product(rows.neighbours, columns.neighbours):
        pixel = yield site.read(0, Position.at(x.shape, (image, channel, row, column)))
        part = apply(wide, lambda _, a, b, pixel: a * b * pixel, a, b, pixel)
        total = apply(wide, lambda _, a, b: monoid.combine(a, b), total, part)

    def counted(_: Hardware, is_counted: Value, x: Value) -> Value:
        return select(is_counted, x, monoid.identity(wide))

    def finish(_: Hardware, total: Value, m: Value, n: Value) -> Value:
        return select((m > 0) & (n > 0), total if monoid is MAXIMUM else total / (m * n), 0)

    outside = rows.is_outside, columns.is_outside
    total = apply(wide, lambda _, a, b, x: select(a | b, 0, x), *outside, total)
    for axis in (columns, rows):
        body = apply(wide, counted, axis.is_counted, total)
        total = Fold(wide, monoid, axis.var, body, axis.steps)
    return keeping_checks(apply(x.dtype, finish, total, rows.count, columns.count), [given])


def _demand(op: Op) -> Demand:
    count = op.types[0].shape[0]
    return Demand(2, f"a box is of image {{}}, in a batch of {count}", ((0, count - 1),))


ROWS = (
    Definition(
        NAME,
        Kind.WINDOW,
        ("x", "boxes", "images"),
        _infer,
        _element,
        {
            "mode": Attribute("string", "avg"),
            "output_height": Attribute("i64", 1),
            "output_width": Attribute("i64", 1),
            "sampling_ratio": Attribute("i64", 0),
            "spatial_scale": Attribute("f32", 1.0),
            "half_pixel": Attribute("bool", True),
        },
        FLOATS,
        demand=_demand,
    ),
)
