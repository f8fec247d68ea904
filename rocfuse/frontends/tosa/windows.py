"""TOSA's products, convolutions and pools. Its images have their channels last; ours, second."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.ops.rules import require_equal, require_fixed
from rocfuse.dialects.ops.windows import AVERAGE, MAX
from rocfuse.frontends.tosa.node import Rules, TosaNode, dtype_of, static_type
from rocfuse.frontends.tosa.reductions import extreme
from rocfuse.frontends.vocabulary import integer_products
from rocfuse.frontends.vocabulary.emission import emit
from rocfuse.frontends.vocabulary.quantization import Quantized, per_tensor
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant
from rocfuse.mlir import ir
from rocfuse.types.arrays import bounds
from rocfuse.types.datatypes import BYTES, DType
from rocfuse.types.extents.symbolic import possibly, symbols_in

_EXACT_IN_F32 = 2**24


def unbatched(node: TosaNode, x: ir.Value) -> ir.Value:
    """Undo the tile that repeats a matrix over the batch, as TOSA's matmul cannot broadcast."""
    tile = node.producer(x, "tosa.tile")
    is_repeated = tile and static_type(tile.x).shape == (1, *static_type(x).shape[1:])
    return tile.x if tile and is_repeated else x


def product(node: TosaNode, a: ir.Value, b: ir.Value) -> ir.Value:
    """Multiply two tensors of rank 3. A lone right matrix is given as weights are elsewhere."""
    batch, *matrix = static_type(b).shape
    return node.apply("hip.matmul", a, node.build.reshape(b, matrix) if batch == 1 else b)


def _multiplies_bytes(node: TosaNode) -> bool:
    return node.dtype is DType.I32 and all(dtype_of(x) in BYTES for x in node.inputs[:2])


def _in_integers(
    node: TosaNode, multiply: Callable[[Quantized, Quantized], Quantized], *operands: ir.Value
) -> ir.Value:
    """The op's last two inputs are the operands' zero points."""
    arguments: dict[Tensor, ir.Value] = {}

    def quantized(value: ir.Value, zero_point: ir.Value) -> Quantized:
        x, zero = Tensor(static_type(value)), Tensor(static_type(zero_point))
        arguments.update({x: value, zero: zero_point})
        number = node.number(zero_point)
        zero = zero if number is None else constant(number, x.dtype)
        return Quantized(x, None, per_tensor(zero, "zero point"))

    sums = multiply(*map(quantized, operands, node.inputs[-2:]))
    return emit(node.build, arguments, [sums.values])[0]


def _convolved_bytes(name: str, window: dict[str, Any], x: Quantized, w: Quantized) -> Quantized:
    if name == "hip.conv":
        return integer_products.conv(x, w, None, window)
    shape = apply(name, x.real(), w.real(), **window).shape
    return integer_products.conv_transpose(x, w, window, shape)


def _matmul(node: TosaNode) -> ir.Value:
    a, b, zero_a, zero_b = node.inputs
    dtype = node.dtype
    if _multiplies_bytes(node):
        b = unbatched(node, b)
        batch, *matrix = static_type(b).shape
        b = node.build.reshape(b, matrix) if batch == 1 else b
        return _in_integers(node, integer_products.matmul, a, b)
    a, b = node.centred(a, zero_a, dtype), node.centred(unbatched(node, b), zero_b, dtype)
    return product(node, a, b)


def _channels_second(node: TosaNode, x: ir.Value) -> ir.Value:
    last = static_type(x).rank - 1
    return node.build.transpose(x, (0, last, *range(1, last)))


def _channels_last(node: TosaNode, x: ir.Value) -> ir.Value:
    return node.build.transpose(x, (0, *range(2, static_type(x).rank), 1))


def _geometry(node: TosaNode, kernel: Sequence[int]) -> dict[str, Any]:
    pads, dilations = node["pad"] or (0, 0) * len(kernel), node["dilation"] or (1,) * len(kernel)
    require_fixed(kernel, "a window")
    image = static_type(node.x).shape[1:-1]
    axes = zip(image, pads[::2], pads[1::2], kernel, dilations, node["stride"])
    for extent, before, after, size, dilation, stride in axes:
        # Uneven pads were chosen to make the last window end at the edge, as TOSA demands. At other
        # sizes the model would have had other pads, so those are ruled out.
        if symbols_in(extent) and before != after:
            travel = extent + before + after - (size - 1) * dilation - 1
            complaint = "has uneven pads, and windows that do not end at the edge"
            require_equal([travel // stride * stride], [travel], complaint)
    return {
        "kernel_shape": tuple(kernel),
        "strides": node["stride"],
        "pads": (*pads[::2], *pads[1::2]),
        "dilations": dilations,
    }


def _untrimmed(node: TosaNode) -> ir.Value:
    """Undo the slice that TOSA needs to drop the pixels that no window reaches."""
    x, used = node.x, static_type(node.x).shape
    steps = [stride if pad == 0 else 1 for stride, pad in zip(node["stride"], node["pad"][1::2])]
    while (cut := node.producer(x, "tosa.slice")) and set(node.extents(cut.inputs[1])) <= {0}:
        extents = zip(static_type(cut.x).shape, used, (1, *steps, 1))
        if any(possibly(whole - kept >= step) for whole, kept, step in extents):
            break
        x = cut.x
    return x


def _convolve(
    node: TosaNode, name: str, x: ir.Value, weights: ir.Value, **options: Any
) -> ir.Value:
    """`weights` have their axes in our order, and `x` and the result have theirs in TOSA's."""
    _, _, bias, zero_x, zero_weights = node.inputs
    if _multiplies_bytes(node):
        convolve = partial(_convolved_bytes, name, options)
        y = _channels_last(node, _in_integers(node, convolve, _channels_second(node, x), weights))
        return y if node.number(bias) == 0 else node.apply("hip.add", y, bias)
    channels = static_type(weights).shape[name == "hip.conv_transpose"]
    build, dtype, wanted = node.build, _arithmetic_type(node, channels), node.dtype
    inputs = [_channels_second(node, node.centred(x, zero_x, dtype))]
    inputs.append(node.centred(weights, zero_weights, dtype))
    has_bias = node.number(bias) != 0
    if has_bias and wanted.is_float:
        inputs.append(build.expand(build.cast(bias, dtype), [channels]))
    y = build.cast(_channels_last(node, node.apply(name, *inputs, **options)), wanted)
    return node.apply("hip.add", y, bias) if has_bias and not wanted.is_float else y


def _arithmetic_type(node: TosaNode, channels: int) -> DType:
    """Integers that are wider than bytes go in a float that holds every possible sum exactly."""
    x, weights = static_type(node.x), static_type(node.inputs[1])
    if x.dtype.is_float:
        return node.dtype
    if x.dtype.bits + weights.dtype.bits > 24:
        raise Unsupported(f"multiplies {x.dtype} by {weights.dtype}")
    require_fixed(weights.shape, "a shape of its weights")
    terms = weights.size // max(channels, 1)
    return DType.F32 if terms << (x.dtype.bits + weights.dtype.bits) <= _EXACT_IN_F32 else DType.F64


def _conv(node: TosaNode) -> ir.Value:
    weights = _channels_second(node, node.inputs[1])
    geometry = _geometry(node, static_type(weights).shape[2:])
    group = 1 if node["group"] is None else node["group"]  # rocMLIR's addition to TOSA
    if not isinstance(group, int):
        raise Unsupported("needs an integer for 'group'")
    return _convolve(node, "hip.conv", _untrimmed(node), weights, group=group, **geometry)


def _depthwise_conv(node: TosaNode) -> ir.Value:
    *kernel, channels, multiplier = static_type(node.inputs[1]).shape
    weights = node.build.transpose(node.inputs[1], (2, 3, 0, 1))
    weights = node.build.reshape(weights, (channels * multiplier, 1, *kernel))
    geometry = _geometry(node, kernel)
    return _convolve(node, "hip.conv", _untrimmed(node), weights, group=channels, **geometry)


def _transpose_conv(node: TosaNode) -> ir.Value:
    """`out_pad` adds pixels or, if negative, removes them. Ours can add them only at the end."""
    x, weights = node.x, node.build.transpose(node.inputs[1], (3, 0, 1, 2))
    before, after = node["out_pad"][::2], node["out_pad"][1::2]
    if max(before) > 0:
        # Each pixel of zero that is put in front of the input moves the image on by a stride.
        added = [-(-max(n, 0) // stride) for n, stride in zip(before, node["stride"])]
        x = node.apply("hip.pad", x, [0, *added, 0, 0, 0, 0, 0], node.inputs[3])
        before = [n - count * stride for n, count, stride in zip(before, added, node["stride"])]
    options = _geometry(node, static_type(weights).shape[2:])
    options["pads"] = tuple(max(-n, 0) for n in (*before, *after))
    options["output_padding"] = tuple(max(n, 0) for n in after)
    return _convolve(node, "hip.conv_transpose", x, weights, group=1, **options)


def _pool(node: TosaNode, x: ir.Value, mode: int) -> ir.Value:
    image = _channels_second(node, x)
    is_whole = static_type(image).shape[2:] == node["kernel"] and not any(node["pad"])
    if is_whole and dtype_of(x).is_float:
        return _channels_last(node, node.apply("hip.global_pool", image, mode=mode))
    options = {"pool_mode": mode, "ceil_mode": 0, "storage_order": 0}
    y = node.apply("hip.pool", image, **options, **_geometry(node, node["kernel"]))
    return _channels_last(node, y)


def _max_pool(node: TosaNode) -> ir.Value:
    return extreme(node, _untrimmed(node), lambda x: _pool(node, x, MAX), -math.inf)


def _avg_pool(node: TosaNode) -> ir.Value:
    if node.dtype.is_float:
        return _pool(node, _untrimmed(node), AVERAGE)
    if node.dtype.bits > 16:
        raise Unsupported(f"averages {node.dtype}; integers may have 16 bits at most")
    return _fixed_point_average(node)


def _fixed_point_average(node: TosaNode) -> ir.Value:
    """TOSA multiplies each window's sum by a reciprocal of its count that has 31 bits."""
    x, (_, zero_in, zero_out), build = _untrimmed(node), node.inputs, node.build
    taps = math.prod(node["kernel"])
    exact = DType.F32 if taps << node.dtype.bits <= _EXACT_IN_F32 // 8 else DType.F64
    options = {"pool_mode": AVERAGE, "ceil_mode": 0, "storage_order": 0, "count_include_pad": 1}

    def sums(image: ir.Value) -> ir.Value:
        image = _channels_second(node, image)
        means = node.apply("hip.pool", image, **options, **_geometry(node, node["kernel"]))
        return node.apply("hip.round", node.apply("hip.mul", _channels_last(node, means), taps))

    counts = sums(build.expand(build.scalar(1, exact), (1, *static_type(x).shape[1:3], 1)))
    bits = node.apply("hip.ceil", node.apply("rocfuse.log2", node.apply("hip.sub", counts, 0.25)))
    totals = sums(node.centred(x, zero_in, exact))
    counts, bits, totals = (build.cast(y, DType.I64) for y in (counts, bits, totals))
    numerator = node.apply("rocfuse.shift_left", 2**30 + 1, bits)
    reciprocal = node.apply("hip.div", numerator, node.apply("hip.max", counts, 1))
    half = node.apply("rocfuse.shift_left", 2**29, bits)
    scaled = node.apply("hip.add", node.apply("hip.mul", totals, reciprocal), half)
    y = node.apply("rocfuse.shift_right", scaled, node.apply("hip.add", bits, 30))
    y = node.apply("hip.add", y, build.cast(zero_out, DType.I64))
    return build.cast(node.clamped(y, *bounds(node.dtype)), node.dtype)


RULES: Rules = {
    "matmul": _matmul,
    "conv2d": _conv,
    "conv3d": _conv,
    "depthwise_conv2d": _depthwise_conv,
    "transpose_conv2d": _transpose_conv,
    "max_pool2d": _max_pool,
    "avg_pool2d": _avg_pool,
}
