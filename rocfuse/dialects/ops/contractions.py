"""Matrix products and convolutions. Each element is one `Dot`, summed in 32 bits or more."""

import math
from collections.abc import Sequence

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Trait, Unsupported
from rocfuse.dialects.ops import sliding
from rocfuse.dialects.ops.rules import (
    broadcast,
    require,
    require_broadcasts_to,
    require_equal,
    require_one_dtype,
    spell,
)
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index
from rocfuse.elements.position import Position, unflatten
from rocfuse.elements.site import Site
from rocfuse.elements.spaces import MatmulShape, Window, WindowAxis
from rocfuse.elements.terms import Dot, Literal, Term, apply, choose, converted
from rocfuse.elements.value import Value, fma
from rocfuse.types.datatypes import BYTES, FLOATS, FP8, NUMBERS, DType, Shape, TensorType
from rocfuse.types.extents.symbolic import as_divisor, possibly, symbols_in

_LEAST_CHANNEL_VECTOR = 4
CHANNELS_INNERMOST = "rocfuse.channels_innermost"
"""Marks a conv that sums over channels fastest, which suits weights packed channels-last."""
SCALE = "rocfuse.scale"
"""A float matmul's factor for its sums, applied before they are rounded."""
QUANTIZED_MATMUL, QUANTIZED_CONV = "rocfuse.quantized_matmul", "rocfuse.quantized_conv"
"""These give the raw sums of 8-bit operands. Zero points and scales are for their epilogues."""
WIDENING_MATMUL = "rocfuse.widening_matmul"
"""This gives the f32 sums of 16-bit floats, without rounding them."""
CONVS = ("hip.conv", QUANTIZED_CONV)
CONV_BACKWARD = "rocfuse.conv_backward_weights"


def _matrices(op: Op) -> tuple[Shape, Shape]:
    """The shapes [..., M, K] and [..., K, N], with the transposition flags applied."""
    a, b = op.types[0].shape, op.types[1].shape
    require(min(len(a), len(b)) >= 2, "needs matrices of rank 2 or more")
    return (
        (*a[:-2], a[-1], a[-2]) if op["transA"] else a,
        (*b[:-2], b[-1], b[-2]) if op["transB"] else b,
    )


def require_uniform(op: Op, numbers: Sequence[int] | None = None) -> None:
    require_one_dtype(op, numbers)
    if op.result_types and op.result.dtype != op.types[0].dtype:
        raise Unsupported(f"gives {op.result.dtype} from {op.types[0].dtype}")


def _product_shape(op: Op) -> Shape:
    a, b = _matrices(op)
    require_equal(
        [a[-1]], [b[-2]], f"cannot multiply {spell(a)} by {spell(b)}: the inner extents differ"
    )
    return (*broadcast([a[:-2], b[:-2]]), a[-2], b[-1])


def _infer_matmul(op: Op) -> list[TensorType]:
    require_uniform(op)
    is_scaled = op.attributes.get(SCALE, 1) != 1
    require(op.types[0].dtype.is_float or not is_scaled, f"takes '{SCALE}' only for floats")
    return [TensorType(_product_shape(op), op.types[0].dtype)]


def _quantized_sums(op: Op) -> DType:
    a, b = op.types[0].dtype, op.types[1].dtype
    require(b in (FP8 if a.is_fp8 else BYTES), f"cannot multiply {a} by {b}")
    return a.summed


def _factors(op: Op) -> DType:
    """The type that picks the matrix unit. Two different 8-bit floats meet as 16-bit ones."""
    a, b = op.types[0].dtype, op.types[1].dtype
    return DType.F16 if a.is_fp8 and a is not b else a


def _infer_quantized_matmul(op: Op) -> list[TensorType]:
    return [TensorType(_product_shape(op), _quantized_sums(op))]


def _infer_widening_matmul(op: Op) -> list[TensorType]:
    require_one_dtype(op)
    return [TensorType(_product_shape(op), DType.F32)]


def _infer_gemm(op: Op) -> list[TensorType]:
    require(op.types[0].rank == op.types[1].rank == 2, "needs matrices of rank 2")
    [result] = _infer_matmul(op)
    if op.has(2):
        require_broadcasts_to(op.types[2].shape, result.shape, "c")
    return [result]


def _matrix_product(op: Op) -> MatmulShape:
    a, b = _matrices(op)
    shape = op.result.shape
    # One right-hand matrix for all batches makes one tall product.
    batch = 1 if math.prod(b[:-2]) == 1 else math.prod(shape[:-2])
    m = math.prod(shape[:-1]) // as_divisor(batch)

    def position(*axes: Index) -> Position:
        return Position.at((batch, m, b[-1]), axes).reshaped(shape)

    return MatmulShape(batch, m, b[-1], a[-1], _factors(op), position)


def _dot_of_matrices(op: Op, site: Site) -> Element:
    *batch, m, n = site.at.axes
    k = site.fold_variable(_matrices(op)[0][-1], *site.at.axes)
    operands = []
    for number, flag, axes in ((0, "transA", (m, k.index)), (1, "transB", (k.index, n))):
        shape = op.types[number].shape
        outer = batch[len(batch) - len(shape) + 2 :]
        position = Position.at(shape, (*outer, *(reversed(axes) if op[flag] else axes)))
        operands.append((yield site.read(number, position)))
    return Dot(op.result.dtype.summed, k, *operands)


def _matmul(op: Op, site: Site) -> Element:
    dot, scale = (yield from _dot_of_matrices(op, site)), op[SCALE]
    if scale == 1:
        return converted(dot, op.result.dtype)
    return apply(op.result.dtype, lambda _, total: total * scale, dot)


def _gemm(op: Op, site: Site) -> Element:
    alpha, beta = op["alpha"], op["beta"]

    def scale_and_add(_: Hardware, product: Value, c: Value | None = None) -> Value:
        product = product if alpha == 1 else product * alpha
        return product if c is None else product + (c if beta == 1 else c * beta)

    terms = [(yield from _dot_of_matrices(op, site))]
    if op.has(2) and beta != 0:
        terms.append((yield site.read(2, site.at.broadcast_from(op.types[2].shape))))
    return apply(op.result.dtype, scale_and_add, *terms)


def require_filters(op: Op, *, transposed: bool) -> None:
    """Check a convolution's weights against its input and its attributes."""
    x, w, group = op.types[0], op.types[1], op["group"]
    require(w.rank == x.rank, f"has weights of rank {w.rank} for an input of rank {x.rank}")
    require_equal(w.shape[2:], op["kernel_shape"], f"has a kernel_shape that differs from {w}")
    require(group >= 1 and w.shape[0] % group == 0, f"cannot split {w} into {group} groups")
    given, taken = x.shape[1], w.shape[0] if transposed else w.shape[1] * group
    require_equal([given], [taken], f"has {given} input channels, but its weights take {taken}")


def _conv_shape(op: Op) -> Shape:
    extents = sliding.output_extents(sliding.slides(op))
    require_filters(op, transposed=False)
    return (op.types[0].shape[0], op.types[1].shape[0], *extents)


def _infer_conv(op: Op) -> list[TensorType]:
    require_uniform(op, (0, 1) if op.has(3) else None)
    (x, w), shape = op.types[:2], _conv_shape(op)
    if op.has(2):
        require_equal(w.shape[:1], op.types[2].shape, f"needs a bias of {w.shape[0]} elements")
    if op.has(3):
        require_equal(w.shape[:1], op.types[3].shape, f"needs a scale of {w.shape[0]} elements")
        wide = x.dtype.widened
        require(op.types[2].dtype is op.types[3].dtype is wide, f"needs a scale and bias of {wide}")
    return [TensorType(shape, x.dtype)]


def _infer_quantized_conv(op: Op) -> list[TensorType]:
    if op.has(2):
        require(not op.types[0].dtype.is_fp8, "takes a padding only for integers")
        wanted = TensorType((), op.types[0].dtype)
        require(op.types[2] == wanted, f"needs a padding of {wanted}, not {op.types[2]}")
    return [TensorType(_conv_shape(op), _quantized_sums(op))]


def _types_without_scale(op: Op) -> list[TensorType]:
    """Give the inputs' types without a scale, when the bias has the result's element type."""
    return [TensorType(tensor.shape, op.result.dtype) for tensor in op.types[:3]]


def has_channel_vectors(per_group: int, groups: int) -> bool:
    """Whether a convolution gains from channels-last. A depthwise one runs along its groups."""
    return (groups if per_group == 1 else per_group) % _LEAST_CHANNEL_VECTOR == 0


def is_image(tensor: TensorType) -> bool:
    """Whether it has several channels and several pixels, so that their order matters."""
    is_long = [possibly(extent > 1) for extent in tensor.shape]
    return tensor.rank >= 3 and is_long[1] and any(is_long[2:])


def turned_input(op: Op) -> int | None:
    """The input that a convolution reads in another order than its axes have, if there is one.

    That is its weights, or for the gradient of the weights, the image.
    """
    if Trait.CONVOLUTION not in op.traits or not op[CHANNELS_INNERMOST]:
        return None
    if op.name == CONV_BACKWARD:
        return 0 if max(*op["kernel_shape"], *op["strides"]) > 1 else None
    return 1 if math.prod(op["kernel_shape"]) > 1 else None


def turned_order(op: Op) -> tuple[int, ...]:
    """The axes of a channels-last convolution's `turned_input`, outermost first."""
    # A depthwise kernel's threads run along the filters, and a transposed convolution's
    # weights begin with the channels.
    filters = op.types[1]
    if (filters.shape[1] == 1 and op.name in CONVS) or op.name == "hip.conv_transpose":
        return (*range(1, filters.rank), 0)
    return (0, *range(2, filters.rank), 1)


def finds_input_turned(op: Op, producer: Op) -> bool:
    """Whether the op that gives a conv its `turned_input` transposes a tensor that suits it."""
    if producer.name != "hip.transpose":
        return False
    shape, orders = producer.result.shape, [turned_order(op)]
    if op.name == "hip.conv_transpose":  # the forward convolution's order gives vectors too
        orders.append((0, *range(2, len(shape)), 1))
    stored = ([producer["perm"][n] for n in order if possibly(shape[n] > 1)] for order in orders)
    return any(axes == sorted(axes) for axes in stored)


def _conv_product(op: Op) -> MatmulShape:
    images, filters, *extents = op.result.shape
    per_group = filters // op["group"]

    def position(group: Index, pixel: Index, filter_: Index) -> Position:
        image, *place = unflatten(pixel, (images, *extents))
        return Position.at(op.result.shape, (image, group * per_group + filter_, *place))

    pixels, depth = images * math.prod(extents), math.prod(op.types[1].shape[1:])
    sizes = op["group"], pixels, per_group, depth
    return MatmulShape(*sizes, _factors(op), position, window=_conv_window(op))


def _conv_window(op: Op) -> Window | None:
    (filters, channels, *taps), slides = op.types[1].shape, sliding.slides(op)
    if op.name == QUANTIZED_CONV or symbols_in(channels, *taps):
        return None
    per_group, (images, _, *outputs) = filters // op["group"], op.result.shape

    def sample(group: Index, image: Index, channel: Index, *places: Index) -> list[Index]:
        return [image, group * channels + channel, *(n - x.lead for n, x in zip(places, slides))]

    def weight(group: Index, filter_: Index, *terms: Index) -> list[Index]:
        return [group * per_group + filter_, *terms]

    axes = tuple(WindowAxis(n, x.taps, x.stride, x.dilation) for n, x in zip(outputs, slides))
    return Window(images, channels, axes, op[CHANNELS_INNERMOST], sample, weight)


def _dot_of_window(op: Op, site: Site, padding: Term) -> Element:
    x, w = op.types[0].shape, op.types[1].shape
    image, filter_, *pixel = site.at.axes
    k = site.fold_variable(math.prod(w[1:]), *site.at.axes)
    if op[CHANNELS_INNERMOST]:
        *taps, channel = unflatten(k.index, (*w[2:], w[1]))
    else:
        channel, *taps = unflatten(k.index, w[1:])
    places, inside = sliding.tap_places(sliding.slides(op), pixel, taps)
    first_channel = filter_ // (w[0] // op["group"]) * w[1]
    sample = yield site.read(0, Position.at(x, (image, first_channel + channel, *places)), inside)
    weight = yield site.read(1, Position.at(w, (filter_, channel, *taps)))
    return Dot(op.result.dtype.summed, k, choose(inside, sample, padding), weight)


def _quantized_conv(op: Op, site: Site) -> Element:
    padding: Term = Literal(op.types[0].dtype, 0)
    if op.has(2):
        padding = yield site.read(2, Position.at((), ()))
    return (yield from _dot_of_window(op, site, padding))


def _conv(op: Op, site: Site) -> Element:
    dot = yield from _dot_of_window(op, site, Literal(op.result.dtype, 0))
    if not op.has(2):
        return converted(dot, op.result.dtype)
    of_filter = Position.at(op.types[2].shape, site.at.axes[1:2])
    bias = yield site.read(2, of_filter)
    if not op.has(3):
        return apply(op.result.dtype, lambda _, total, b: total + b, dot, bias)
    scale = yield site.read(3, of_filter)
    return apply(op.result.dtype, lambda _, total, s, b: fma(total, s, b), dot, scale, bias)


_TRANSPOSES = dict.fromkeys(("transA", "transB"), Attribute("i64", 0))
_WINDOW = {
    **sliding.ATTRIBUTES,
    "group": Attribute("i64"),
    CHANNELS_INNERMOST: Attribute("bool", False),
}

ROWS = (
    Definition(
        "hip.matmul",
        Kind.CONTRACTION,
        ("a", "b"),
        _infer_matmul,
        _matmul,
        {**_TRANSPOSES, SCALE: Attribute("f32", 1.0)},
        NUMBERS,
        product=_matrix_product,
        traits=Trait.CHAINED,
    ),
    Definition(
        "hip.gemm",
        Kind.CONTRACTION,
        ("a", "b", "c?"),
        _infer_gemm,
        _gemm,
        {"alpha": Attribute("f32", 1.0), "beta": Attribute("f32", 1.0), **_TRANSPOSES},
        FLOATS,
        product=_matrix_product,
        traits=Trait.CHAINED | Trait.LINEAR,
    ),
    Definition(
        "hip.conv",
        Kind.CONTRACTION,
        ("x", "w", "bias?", "scale?"),
        _infer_conv,
        _conv,
        _WINDOW,
        FLOATS,
        product=_conv_product,
        planned_types=_types_without_scale,
        traits=Trait.CHAINED | Trait.CONVOLUTION,
    ),
    Definition(
        WIDENING_MATMUL,
        Kind.CONTRACTION,
        ("a", "b"),
        _infer_widening_matmul,
        _dot_of_matrices,
        _TRANSPOSES,
        frozenset({DType.F16, DType.BF16}),
        product=_matrix_product,
        traits=Trait.RAW_SUMS,
    ),
    Definition(
        QUANTIZED_MATMUL,
        Kind.CONTRACTION,
        ("a", "b"),
        _infer_quantized_matmul,
        _dot_of_matrices,
        _TRANSPOSES,
        BYTES | FP8,
        product=_matrix_product,
        traits=Trait.QUANTIZED | Trait.RAW_SUMS,
    ),
    Definition(
        QUANTIZED_CONV,
        Kind.CONTRACTION,
        ("x", "w", "padding?"),
        _infer_quantized_conv,
        _quantized_conv,
        _WINDOW,
        BYTES | FP8,
        product=_conv_product,
        traits=Trait.QUANTIZED | Trait.RAW_SUMS | Trait.CONVOLUTION,
    ),
)
