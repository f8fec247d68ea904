"""Ops whose elements come from a small neighbourhood: pools and their relatives."""

import math
from collections.abc import Callable

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Unsupported
from rocfuse.dialects.ops import sliding
from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.elements import arithmetic
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Mask, Var, mask_of, within
from rocfuse.elements.monoids import MAXIMUM, SUM
from rocfuse.elements.position import Position, unflatten
from rocfuse.elements.site import Site
from rocfuse.elements.terms import Fold, Literal, Monoid, Term, apply, choose, converted
from rocfuse.elements.value import Value
from rocfuse.types.datatypes import FLOATS, NUMBERS, DType, TensorType

AVERAGE, MAX, LP = 0, 1, 2


def check_pool_mode(op: Op, mode: int) -> None:
    require(mode in (AVERAGE, MAX, LP), f"has the unknown mode {mode}")
    require(mode == MAX or op.types[0].dtype.is_float, "can only max-pool integers")
    require(mode != LP or op["p"] >= 1, f"has p = {op['p']}, which is below 1")


def pooled(op: Op, mode: int, var: Var, x: Term, inside: Mask, count: Term) -> Term:
    """Pool `x` over `var` where `inside` holds. An average divides by `count`."""
    wide, dtype = x.dtype.widened, op.result.dtype

    def fold(monoid: Monoid, term: Term) -> Term:
        return Fold(wide, monoid, var, choose(inside, term, Literal(wide, monoid.identity(wide))))

    if mode == MAX:
        return converted(fold(MAXIMUM, converted(x, wide)), dtype)
    if mode == AVERAGE:
        return apply(dtype, lambda _, total, n: total / n, fold(SUM, converted(x, wide)), count)
    return apply(dtype, _power(1 / op["p"]), fold(SUM, apply(wide, _power(op["p"]), x)))


def _power(exponent: float) -> Callable[[Hardware, Value], Value]:
    return lambda hardware, x: arithmetic.fixed_power(hardware, abs(x), exponent)


def _infer_pool(op: Op) -> list[TensorType]:
    check_pool_mode(op, op["pool_mode"])
    x = op.types[0]
    shape = (*x.shape[:2], *sliding.output_extents(sliding.slides(op), bool(op["ceil_mode"])))
    if len(op.result_types) > 1:
        raise Unsupported("also gives the indices of its maxima")
    return [TensorType(shape, x.dtype)]


def _pool(op: Op, site: Site) -> Element:
    slides, wide = sliding.slides(op), op.result.dtype.widened
    image, channel, *pixel = site.at.axes
    tap = site.fold_variable(math.prod(op["kernel_shape"]), *site.at.axes)
    places, inside = sliding.tap_places(slides, pixel, unflatten(tap.index, op["kernel_shape"]))
    x = yield site.read(0, Position.at(op.types[0].shape, (image, channel, *places)), inside)
    counted = inside
    if op["count_include_pad"]:
        counted = mask_of(*(s.extent + s.trail - 1 - place for s, place in zip(slides, places)))
    count: Term = Literal(wide, tap.extent)
    if counted:
        count = Fold(wide, SUM, tap, choose(counted, Literal(wide, 1), Literal(wide, 0)))
    return pooled(op, op["pool_mode"], tap, x, inside, count)


def _infer_lrn(op: Op) -> list[TensorType]:
    require(op.types[0].rank >= 2, "needs an input of rank 2 or more")
    require(op["size"] >= 1, f"has size = {op['size']}, which is below 1")
    return [op.types[0]]


def _lrn(op: Op, site: Site) -> Element:
    shape, wide, size = op.result.shape, op.result.dtype.widened, op["size"]
    image, channel, *pixel = site.at.axes
    tap = site.fold_variable(size, *site.at.axes)
    neighbour = channel + tap.index - (size - 1) // 2
    inside = within(neighbour, shape[1])
    near = yield site.read(0, Position.at(shape, (image, neighbour, *pixel)), inside)
    square = choose(inside, apply(wide, lambda _, v: v * v, near), Literal(wide, 0))

    def normalise(hardware: Hardware, x: Value, squares: Value) -> Value:
        base: Value = squares * (op["alpha"] / size) + op["bias"]
        return x * arithmetic.fixed_power(hardware, base, -op["beta"])

    x = yield site.read(0, site.at)
    return apply(op.result.dtype, normalise, x, Fold(wide, SUM, tap, square))


def require_per_channel(op: Op, channels: int) -> None:
    """Every input but the first must be a float vector with one element for each channel."""
    for name, tensor in list(zip(op.definition.inputs, op.types))[1:]:
        complaint = f"needs {channels} floats for '{name}', not {tensor}"
        require(tensor.dtype.is_float, complaint)
        require_equal([channels], tensor.shape, complaint)


def _infer_batch_norm(op: Op) -> list[TensorType]:
    require(op.types[0].rank >= 2, "needs an input of rank 2 or more")
    require_per_channel(op, op.types[0].shape[1])
    return [op.types[0]]


def _batch_norm(op: Op, site: Site) -> Element:
    wide: DType = op.result.dtype.widened
    channel = Position.at(op.types[1].shape, site.at.axes[1:2])
    terms = [(yield site.read(0, site.at))]
    for number in range(1, 5):
        terms.append(converted((yield site.read(number, channel)), wide))

    def normalise(
        hardware: Hardware, x: Value, scale: Value, bias: Value, mean: Value, variance: Value
    ) -> Value:
        return (x - mean) * (scale / hardware.sqrt(variance + float(op["epsilon"]))) + bias

    return apply(op.result.dtype, normalise, *terms)


EPSILON = {"epsilon": Attribute("f32", 1e-5)}

ROWS = (
    Definition(
        "hip.pool",
        Kind.WINDOW,
        ("x",),
        _infer_pool,
        _pool,
        {
            **sliding.ATTRIBUTES,
            **dict.fromkeys(("pool_mode", "ceil_mode", "storage_order"), Attribute("i64")),
            "count_include_pad": Attribute("i64", 0),
            "p": Attribute("i64", 2),
        },
        NUMBERS,
    ),
    Definition(
        "hip.lrn",
        Kind.WINDOW,
        ("x",),
        _infer_lrn,
        _lrn,
        {
            "size": Attribute("i64"),
            "alpha": Attribute("f64", 1e-4),
            "beta": Attribute("f64", 0.75),
            "bias": Attribute("f64", 1.0),
        },
        FLOATS,
    ),
    Definition(
        "hip.batch_norm",
        Kind.WINDOW,
        ("x", "scale", "bias", "mean", "variance"),
        _infer_batch_norm,
        _batch_norm,
        EPSILON,
        FLOATS,
        forward=lambda _, at: (at, ()),
    ),
)
