"""Single TOSA ops, with the results that the specification's pseudocode gives."""

import itertools
from dataclasses import dataclass

import numpy as np

from rocfuse.types.datatypes import DYNAMIC, TensorType

NAN, INF = np.nan, np.inf
RANDOM = np.random.default_rng(0)


@dataclass
class Const:
    array: np.ndarray


@dataclass
class Case:
    """An operand is an array (an argument), a Const, or a list (a shape)."""

    op: str
    operands: list
    expected: np.ndarray
    attributes: str = ""

    @property
    def arguments(self):
        return [x for x in self.operands if isinstance(x, np.ndarray)]

    def text(self, open_axes=()):
        """With `open_axes`, the arguments have a `?` there, and the result wherever it can."""

        def declared(x, axes):
            shape = (DYNAMIC if n != 1 and axis in axes else n for axis, n in enumerate(x.shape))
            return TensorType(tuple(shape), TensorType.of(x).dtype)

        lines, parameters, types = [], [], []
        for number, x in enumerate(self.operands):
            if isinstance(x, list):
                types.append(f"!tosa.shape<{len(x)}>")
                op, values = "const_shape", f"dense<{x}> : tensor<{len(x)}xindex>"
            elif isinstance(x, Const):
                types.append(str(TensorType.of(x.array)))
                op, values = "const", f'dense<"0x{x.array.tobytes().hex()}"> : {types[-1]}'
            else:
                types.append(str(declared(x, open_axes)))
                parameters.append(f"%v{number}: {types[-1]}")
                continue
            lines.append(f'%v{number} = "tosa.{op}"() <{{values = {values}}}> : () -> {types[-1]}')
        names = (f"%v{n}" for n in range(len(types)))
        result = declared(self.expected, range(self.expected.ndim) if open_axes else ())
        lines.append(
            f"%y = tosa.{self.op} {', '.join(names)} {{{self.attributes}}}"
            f" : ({', '.join(types)}) -> {result}"
        )
        body = "\n  ".join([*lines, f"return %y : {result}"])
        return f"func.func @main({', '.join(parameters)}) -> {result} {{\n  {body}\n}}\n"


def f32(*values):
    return np.array(values, np.float32)


def ints(dtype, *values):
    return np.array(values, dtype)


def one(value, dtype=np.float32):
    return Const(np.array([value], dtype))


def floats(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def whole(dtype, *shape):
    limits = np.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def array(name, values, bits=64):
    return f"{name} = array<i{bits}: {', '.join(map(str, values))}>"


IGNORE = "nan_mode = IGNORE"
I8, I16, I32 = np.int8, np.int16, np.int32


def _elementwise():
    x, y = floats(2, 5), floats(1, 5)
    positive = np.abs(x)
    for op, function in {"abs": np.abs, "ceil": np.ceil, "floor": np.floor, "exp": np.exp}.items():
        yield Case(op, [x], function(x))
    for op, function in {
        "sin": np.sin,
        "cos": np.cos,
        "tanh": np.tanh,
        "identity": np.copy,
    }.items():
        yield Case(op, [x], function(x))
    yield Case("log", [positive], np.log(positive))
    yield Case("erf", [f32(0, 0.5, -1)], f32(0, 0.52049988, -0.84270079))
    yield Case("sigmoid", [x], 1 / (1 + np.exp(-x)))
    yield Case("reciprocal", [x], 1 / x)
    yield Case("rsqrt", [f32(4, 0, -0.0, -1, INF)], f32(0.5, INF, -INF, NAN, 0))
    yield Case("add", [x, y], x + y)
    yield Case("sub", [y, x], y - x)
    yield Case("pow", [positive, y], positive**y)
    yield Case("pow", [one(2), one(0.5)], f32(2**0.5))
    yield Case("mul", [x, y, one(0, I8)], x * y)
    yield Case("mul", [ints(I8, -128, 100), ints(I8, -128, 3), one(0, I8)], ints(I32, 16384, 300))
    big = ints(I32, 2**30, -5, 7)
    yield Case("mul", [big, ints(I32, 6, 2, 2), one(2, I8)], ints(I32, 3 * 2**29, -2, 4))
    yield Case("intdiv", [ints(I32, -7, 7), ints(I32, 2, 2)], ints(I32, -3, 3))
    yield Case("negate", [x, one(0), one(0)], -x)
    yield Case("negate", [ints(I8, -128, 0, 127), one(3, I8), one(1, I8)], ints(I8, 127, 4, -123))
    a, b = f32(NAN, 1, NAN, 2, 3), f32(5, NAN, NAN, 2, -3)
    yield Case("maximum", [a, b], f32(NAN, NAN, NAN, 2, 3))
    yield Case("maximum", [a, b], f32(5, 1, NAN, 2, 3), IGNORE)
    yield Case("minimum", [a, b], f32(NAN, NAN, NAN, 2, -3))
    yield Case("minimum", [a, b], f32(5, 1, NAN, 2, -3), IGNORE)
    yield Case("equal", [a, b], a == b)
    yield Case("greater", [a, b], a > b)
    yield Case("greater_equal", [a, b], a >= b)
    limits, edges = "min_val = -1.0 : f32, max_val = 2.0 : f32", f32(NAN, -INF, 0.5, 9)
    yield Case("clamp", [edges], f32(NAN, -1, 0.5, 2), limits)
    yield Case("clamp", [edges], f32(-1, -1, 0.5, 2), f"{limits}, {IGNORE}")
    limits = "min_val = -3 : i8, max_val = 100 : i8"
    yield Case("clamp", [ints(I8, -128, 5, 127)], ints(I8, -3, 5, 100), limits)
    p, q = np.array([False, False, True, True]), np.array([False, True, False, True])
    yield Case("logical_and", [p, q], p & q)
    yield Case("logical_or", [p, q], p | q)
    yield Case("logical_xor", [p, q], p ^ q)
    yield Case("logical_not", [p], ~p)
    yield Case("select", [y > 0, x, y], np.where(y > 0, x, y))
    m, n = whole(I16, 7), whole(I16, 7)
    yield Case("bitwise_and", [m, n], m & n)
    yield Case("bitwise_or", [m, n], m | n)
    yield Case("bitwise_xor", [m, n], m ^ n)
    yield Case("bitwise_not", [m], ~m)
    bits, by = ints(I8, -7, -7, 7, 6, -128), ints(I8, 0, 1, 1, 2, 7)
    yield Case("logical_left_shift", [bits, by], ints(I8, -7, -14, 14, 24, 0))
    yield Case("logical_right_shift", [bits, by], ints(I8, -7, 124, 3, 1, 1))
    yield Case("arithmetic_right_shift", [bits, by], ints(I8, -7, -4, 3, 1, -1), "round = false")
    yield Case("arithmetic_right_shift", [bits, by], ints(I8, -7, -3, 4, 2, -1), "round = true")
    yield Case("clz", [ints(I32, 0, 1, -1, 255, 256, 2**30)], ints(I32, 32, 31, 0, 24, 23, 1))
    yield Case("cast", [f32(0.5, 1.5, 2.5, -2.7, 1e9)], ints(I8, 0, 2, 2, -3, 127))
    yield Case("cast", [ints(I32, 0, 256, -1)], np.array([False, True, True]))
    yield Case("cast", [ints(I32, 257, -1)], ints(I8, 1, -1))
    yield Case("cast", [ints(I8, 1, -1)], ints(I32, 1, 255), "input_unsigned = true")
    yield Case("cast", [x], x.astype(np.float16))


def _reductions():
    x, axis = floats(2, 3, 4), "axis = 1 : i32"
    for op, fold in {"sum": np.sum, "product": np.prod, "max": np.max, "min": np.min}.items():
        yield Case(f"reduce_{op}", [x], fold(x, 1, keepdims=True), axis)
    yield Case("reduce_all", [x > -1], (x > -1).all(1, keepdims=True), axis)
    yield Case("reduce_any", [x > 1], (x > 1).any(1, keepdims=True), axis)
    rows = np.array([[1, NAN, 3], [NAN, NAN, NAN], [NAN, -INF, -INF], [INF, NAN, INF]], np.float32)
    yield Case("reduce_max", [rows], f32([NAN], [NAN], [NAN], [NAN]), axis)
    yield Case("reduce_max", [rows], f32([3], [NAN], [-INF], [INF]), f"{axis}, {IGNORE}")
    yield Case("reduce_min", [rows], f32([1], [NAN], [-INF], [INF]), f"{axis}, {IGNORE}")
    yield Case("argmax", [rows], ints(I32, 1, 0, 0, 1), axis)
    yield Case("argmax", [rows], ints(I32, 2, 0, 1, 0), f"{axis}, {IGNORE}")
    yield Case("argmax", [x], x.argmax(1).astype(I32), axis)


def _layout():
    x = floats(2, 3, 4)
    yield Case("reshape", [x, [4, -1]], x.reshape(4, 6))
    yield Case("transpose", [x], x.transpose(2, 0, 1), array("perms", [2, 0, 1], 32))
    yield Case("concat", [x, x[:, :1] + 1], np.concatenate([x, x[:, :1] + 1], 1), "axis = 1 : i32")
    yield Case("slice", [x, [1, 0, 1], [1, 3, 2]], x[1:, :, 1:3])
    padded = np.pad(x, [(0, 1), (2, 0), (1, 3)], constant_values=7)
    yield Case("pad", [x, [0, 1, 2, 0, 1, 3], one(7)], padded)
    yield Case("tile", [x, [2, 1, 3]], np.tile(x, (2, 1, 3)))
    yield Case("tile", [x[:1], [3, 1, 1]], np.tile(x[:1], (3, 1, 1)))
    yield Case("reverse", [x], x[:, ::-1], "axis = 1 : i32")
    for indices in (ints(I32, [2, 0], [1, 2]), ints(I32, [1, 2])):
        values, updates = x[: len(indices)], floats(len(indices), 2, 4)
        yield Case("gather", [values, indices], np.take_along_axis(values, indices[..., None], 1))
        scattered = values.copy()
        np.put_along_axis(scattered, indices[..., None], updates, 1)
        yield Case("scatter", [values, indices, updates], scattered)
    for image, mode in itertools.product(
        (floats(2, 3, 4, 2), whole(I8, 1, 3, 4, 2)), ("NEAREST_NEIGHBOR", "BILINEAR")
    ):
        scale, offset, border = [4, 2, 3, 2], [-1, 0], [1, 1]
        expected = _resized(image, scale, offset, border, mode)
        yield Case("resize", [image, scale, offset, border], expected, f"mode = {mode}")


def _resized(x, scale, offset, border, mode):
    ups, downs = scale[::2], scale[1::2]
    axes = zip(x.shape[1:3], ups, downs, offset, border)
    extents = [((n - 1) * up - start + extra) // down + 1 for n, up, down, start, extra in axes]
    is_scaled = mode == "BILINEAR" and x.dtype == I8
    y = np.zeros((len(x), *extents, x.shape[3]), I32 if is_scaled else x.dtype)
    for pixel in np.ndindex(*extents):
        sides = []
        for place, n, up, down, start in zip(pixel, x.shape[1:3], ups, downs, offset):
            low, part = divmod(place * down + start, up)
            part = up * (2 * part >= up) if mode != "BILINEAR" else part
            sides.append([(max(low, 0), up - part), (min(low + 1, n - 1), part)])
        corners = itertools.product(*sides)
        total = sum(x[:, i, j].astype(float) * (u * v) for (i, u), (j, v) in corners)
        y[:, *pixel] = total if is_scaled else total / np.prod(ups)
    return y


def _windows(x, kernel, pad, stride, dilation, fill=0.0):
    """[image, *pixel, channel, *tap]"""
    rank = len(kernel)
    widths = [(0, 0), *zip(pad[::2], pad[1::2]), (0, 0)]
    padded = np.pad(x.astype(float), widths, constant_values=fill)
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation)]
    views = np.lib.stride_tricks.sliding_window_view(padded, reach, tuple(range(1, rank + 1)))
    steps = (1, *stride, 1, *dilation)
    return views[tuple(slice(None, None, step) for step in steps)]


def _convolution(op, x, w, bias, zeros, pad, stride, dilation):
    kernel = w.shape[:2] if op == "depthwise_conv2d" else w.shape[1:-1]
    near = _windows(x.astype(float) - zeros[0], kernel, pad, stride, dilation)
    pattern = {
        "conv2d": "nhwcij,oijc->nhwo",
        "conv3d": "ndhwcijk,oijkc->ndhwo",
        "depthwise_conv2d": "nhwcij,ijcm->nhwcm",
    }[op]
    y = np.einsum(pattern, near, w.astype(float) - zeros[1])
    expected = (y.reshape(*y.shape[: x.ndim - 1], -1) + bias).astype(bias.dtype)
    lists = map(array, ("pad", "stride", "dilation"), (pad, stride, dilation))
    attributes = ", ".join([*lists, f"acc_type = {'i32' if x.dtype == I8 else 'f32'}"])
    operands = [x, Const(w), Const(bias), *(one(zero, x.dtype) for zero in zeros)]
    return Case(op, operands, expected, attributes)


def _transposed_convolution(x, w, bias, zeros, pad, stride):
    (top, bottom, left, right), (_, height, width, _), margin = pad, x.shape, 4
    rows, columns = (height - 1) * stride[0] + w.shape[1], (width - 1) * stride[1] + w.shape[2]
    y = np.zeros((len(x), rows + 2 * margin, columns + 2 * margin, len(w)))
    for i, j, u, v in np.ndindex(height, width, *w.shape[1:3]):
        part = (x[:, i, j].astype(float) - zeros[0]) @ (w[:, u, v].astype(float) - zeros[1]).T
        y[:, margin + i * stride[0] + u, margin + j * stride[1] + v] += part
    y = y[:, margin - top : margin + rows + bottom, margin - left : margin + columns + right]
    attributes = [array("out_pad", pad), array("stride", stride)]
    attributes.append(f"acc_type = {'i32' if x.dtype == I8 else 'f32'}")
    operands = [x, Const(w), Const(bias), *(one(zero, x.dtype) for zero in zeros)]
    return Case("transpose_conv2d", operands, (y + bias).astype(bias.dtype), ", ".join(attributes))


def _contractions():
    a, b = floats(2, 3, 5), floats(2, 5, 4)
    yield Case("matmul", [a, b, one(0), one(0)], a @ b)
    a, b, zero = a.astype(np.float16), b.astype(np.float16), one(0, np.float16)
    yield Case("matmul", [a, b, zero, zero], a.astype(np.float32) @ b.astype(np.float32))
    a, b = whole(I8, 1, 3, 5), whole(I8, 1, 5, 4)
    yield Case("matmul", [a, b, one(-9, I8), one(4, I8)], (a.astype(I32) + 9) @ (b.astype(I32) - 4))
    window = [1, 2, 0, 1], [2, 1], [1, 2]
    x, q, none = floats(2, 6, 5, 3), whole(I8, 1, 6, 5, 3), (0, 0)
    yield _convolution("conv2d", x, floats(4, 3, 2, 3), floats(4), none, *window)
    yield _convolution("conv2d", x, floats(4, 3, 2, 3), floats(1), none, *window)
    yield _convolution("depthwise_conv2d", x, floats(3, 2, 3, 2), f32(0), none, *window)
    bias = ints(I32, 2**30 + 1, -5, 0, 7)
    yield _convolution("conv2d", q, whole(I8, 4, 3, 2, 3), bias, (-7, 2), *window)
    yield _convolution("depthwise_conv2d", q, whole(I8, 3, 2, 3, 1), bias[:3], (5, 0), *window)
    deep, w = np.full((1, 1, 1, 301), 127, I8), np.full((4, 1, 1, 301), 127, I8)
    yield _convolution("conv2d", deep, w, bias, (-128, -128), [0] * 4, [1, 1], [1, 1])
    volume = [0, 1, 1, 0, 0, 0], [1, 2, 1], [1, 1, 1]
    x3, w3 = floats(1, 3, 4, 3, 2), floats(3, 2, 3, 1, 2)
    yield _convolution("conv3d", x3, w3, floats(3), none, *volume)
    for pad in ([0, 0, 0, 0], [-1, 1, 0, -1], [3, -2, 1, 4]):
        yield _transposed_convolution(x, floats(2, 3, 2, 3), floats(2), none, pad, [2, 1])
    yield _transposed_convolution(q, whole(I8, 4, 3, 2, 3), bias, (6, -1), [1, 0, -1, 0], [2, 2])


@np.vectorize
def _fixed_point_average(total, count):
    bits = (int(count) - 1).bit_length()
    reciprocal = ((2**30 + 1) << bits) // int(count)
    return (int(total) * reciprocal + (1 << (29 + bits))) >> (30 + bits)


def _pools():
    x, zeros = floats(2, 6, 5, 3), [one(0), one(0)]
    for kernel, pad, stride in (([3, 2], [1, 2, 1, 0], [2, 1]), ([6, 5], [0] * 4, [1, 1])):
        attributes = ", ".join(map(array, ("kernel", "pad", "stride"), (kernel, pad, stride)))
        near = _windows(x, kernel, pad, stride, [1, 1], NAN).astype(np.float32)
        yield Case("max_pool2d", [x], np.nanmax(near, (4, 5)), attributes)
        average = np.nanmean(near, (4, 5))
        yield Case("avg_pool2d", [x, *zeros], average, f"{attributes}, acc_type = f32")
        q, points = whole(I8, *x.shape), [one(-100, I8), one(30, I8)]
        near = _windows(q + 100.0, kernel, pad, stride, [1, 1], NAN)
        average = _fixed_point_average(np.nansum(near, (4, 5)), (near == near).sum((4, 5)))
        average = (average + 30).clip(-128, 127).astype(I8)
        yield Case("avg_pool2d", [q, *points], average, f"{attributes}, acc_type = i32")
    attributes = ", ".join(map(array, ("kernel", "pad", "stride"), ([1, 2], [0] * 4, [1, 2])))
    row = f32(1, NAN, NAN, NAN, 2, 3).reshape(1, 1, 6, 1)
    yield Case("max_pool2d", [row], f32(NAN, NAN, 3).reshape(1, 1, 3, 1), attributes)
    yield Case("max_pool2d", [row], f32(1, NAN, 3).reshape(1, 1, 3, 1), f"{attributes}, {IGNORE}")
    q = whole(I8, 1, 1, 6, 1)
    yield Case("max_pool2d", [q], q.reshape(1, 1, 3, 2).max(3, keepdims=True), attributes)


def _rescale(x, multipliers, shifts, zeros, dtype, mode="SINGLE_ROUND", unsigned=(False, False)):
    read = x.view(f"u{x.itemsize}") if unsigned[0] else x
    limits = np.iinfo(f"{'u' if unsigned[1] else 'i'}{np.dtype(dtype).itemsize}")
    y = np.zeros(x.shape, np.int64)
    for at in np.ndindex(x.shape):
        value, channel = int(read[at]) - zeros[0], at[-1] % len(shifts)
        half = 1 << (shifts[channel] - 1)
        if mode == "DOUBLE_ROUND" and shifts[channel] > 31:
            half += 2**30 if value >= 0 else -(2**30)
        y[at] = ((value * int(multipliers[channel]) + half) >> shifts[channel]) + zeros[1]
    flags = {"scale32": multipliers.dtype == I32, "per_channel": len(shifts) > 1}
    flags |= dict(zip(("input_unsigned", "output_unsigned"), unsigned))
    attributes = [f"{name} = {str(flag).lower()}" for name, flag in flags.items()]
    points = (Const(np.array([zero]).astype(t)) for zero, t in zip(zeros, (x.dtype, dtype)))
    operands = [x, Const(multipliers), Const(ints(I8, *shifts)), *points]
    expected = y.clip(limits.min, limits.max).astype(dtype)
    return Case("rescale", operands, expected, ", ".join([*attributes, f"rounding_mode = {mode}"]))


def _quantized():
    sums, factors = np.arange(-600, 600, 5, I32).reshape(-1, 2), ints(I32, 2**30, 1234567890)
    for mode in ("SINGLE_ROUND", "DOUBLE_ROUND"):
        yield _rescale(sums, factors, [32, 33], (0, -3), I8, mode)
    x = whole(I8, 40)
    yield _rescale(x, factors[:1], [30], (200, 0), I8, unsigned=(True, False))
    yield _rescale(x, ints(I16, 20000), [14], (-4, 130), I8, unsigned=(False, True))
    entries = whole(I8, 256)
    yield Case("table", [x, Const(entries)], entries[x.astype(int) + 128])
    x, entries = np.append(whole(I16, 40), ints(I16, -32768, 32767)), whole(I16, 513) // 4
    index, fraction = np.divmod(x.astype(I32) + 32768, 128)
    base, following = entries[index].astype(I32), entries[index + 1].astype(I32)
    yield Case("table", [x, Const(entries)], base * 128 + (following - base) * fraction)


_FAMILIES = (_elementwise, _reductions, _layout, _contractions, _pools, _quantized)
CASES = [case for family in _FAMILIES for case in family()]
