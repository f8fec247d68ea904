"""Elementwise and reduction workloads, which should run at the rate of a copy."""

from typing import Any

from rocfuse.types.datatypes import DType
from workloads.workload import Workload

F16 = DType.F16


def _add(b: Any, x: Any, y: Any) -> Any:
    return b.op("hip.add", x, y)


def _mul(b: Any, x: Any, y: Any) -> Any:
    return b.op("hip.mul", x, y)


def _relu(b: Any, x: Any, dtype: DType = F16) -> Any:
    return b.op("hip.max", x, b.scalar(0, dtype))


def _normalise(b: Any, x: Any, mean: Any, scale: Any) -> Any:
    return _mul(b, b.op("hip.sub", x, mean), scale)


# fmt: off
WORKLOADS = (
    Workload(
        "silu_gate", "elementwise", "silu(x+b)*y+x",
        "16x64x256x256xf16 64x1x1xf16 16x64x256x256xf16",
        lambda b, x, c, y: _add(b, _mul(b, b.op("hip.silu", _add(b, x, c)), y), x),
        lambda t, x, c, y: t.nn.functional.silu(x + c) * y + x,
    ),
    Workload(
        "transpose_add", "elementwise", "relu(x.T+y)", "8192x8192xf16 8192x8192xf16",
        lambda b, x, y: _relu(b, _add(b, b.transpose(x, (1, 0)), y)),
        lambda t, x, y: t.relu(x.T + y).contiguous(),
    ),
    Workload(
        "nchw_to_nhwc", "elementwise", "nhwc(x)+b", "64x128x112x112xf16 128xf16",
        lambda b, x, c: _add(b, b.transpose(x, (0, 2, 3, 1)), c),
        lambda t, x, c: (x.permute(0, 2, 3, 1) + c).contiguous(),
    ),
    Workload(
        "transpose_f32", "elementwise", "x.T*y", "4096x12288xf32 12288x4096xf32",
        lambda b, x, y: _mul(b, b.transpose(x, (1, 0)), y),
        lambda t, x, y: (x.T * y).contiguous(),
    ),
    Workload(
        "erf_gelu", "elementwise", "gelu(x)", "16384x8192xbf16",
        lambda b, x: b.op("hip.gelu", x),
        lambda t, x: t.nn.functional.gelu(x),
    ),
    Workload(
        "bias_tanh_gelu", "elementwise", "gelu_tanh(x+b)", "32768x4096xf16 4096xf16",
        lambda b, x, c: b.op("hip.gelu", _add(b, x, c), approximate="tanh"),
        lambda t, x, c: t.nn.functional.gelu(x + c, approximate="tanh"),
    ),
    Workload(
        "swiglu", "elementwise", "silu(x)*y", "8192x11008xbf16 8192x11008xbf16",
        lambda b, x, y: _mul(b, b.op("hip.silu", x), y),
        lambda t, x, y: t.nn.functional.silu(x) * y,
    ),
    Workload(
        "tanh_f32", "elementwise", "tanh(x)*y+x", "8192x8192xf32 8192x8192xf32",
        lambda b, x, y: _add(b, _mul(b, b.op("hip.tanh", x), y), x),
        lambda t, x, y: t.tanh(x) * y + x,
    ),
    Workload(
        "where_cast", "elementwise", "where(m, f16(x), f16(y))",
        "8192x8192xi1 8192x8192xf32 8192x8192xf32",
        lambda b, m, x, y: b.op("hip.where", m, b.cast(x, F16), b.cast(y, F16)),
        lambda t, m, x, y: t.where(m, x.half(), y.half()),
    ),
    Workload(
        "odd_large", "elementwise", "x*y+b", "8191x8193xf16 8191x8193xf16 8193xf16",
        lambda b, x, y, c: _add(b, _mul(b, x, y), c),
        lambda t, x, y, c: x * y + c,
    ),
    Workload(
        "inner_3", "elementwise", "(x-m)*s", "64x512x768x3xf32 3xf32 3xf32",
        _normalise,
        lambda t, x, m, s: (x - m) * s,
    ),
    Workload(
        "odd", "elementwise", "relu(x+b)*r", "1023x4097xf16 4097xf16 1023x1xf16",
        lambda b, x, c, r: _mul(b, _relu(b, _add(b, x, c)), r),
        lambda t, x, c, r: t.relu(x + c) * r,
    ),
    Workload(
        "million", "elementwise", "relu(x+y)", "1000x1000xf16 1000x1000xf16",
        lambda b, x, y: _relu(b, _add(b, x, y)),
        lambda t, x, y: t.relu(x + y),
    ),
    Workload(
        "ten_thousand", "elementwise", "sigmoid(x)*y", "100x100xf32 100x100xf32",
        lambda b, x, y: _mul(b, b.op("hip.sigmoid", x), y),
        lambda t, x, y: t.sigmoid(x) * y,
    ),
    Workload(
        "residual_layer_norm", "reduction", "layer_norm(x+r)",
        "16384x4096xf16 16384x4096xf16 4096xf16 4096xf16",
        lambda b, x, r, g, c: b.op("hip.layer_norm", _add(b, x, r), g, c),
        lambda t, x, r, g, c: t.nn.functional.layer_norm(x + r, (4096,), g, c),
    ),
    Workload(
        "softmax", "reduction", "softmax(x)", "16384x4096xf16",
        lambda b, x: b.op("hip.miopen.softmax", x),
        lambda t, x: t.softmax(x, -1),
    ),
    Workload(
        "rms_norm", "reduction", "rms_norm(x)", "16384x4096xf16 4096xf16",
        lambda b, x, g: b.op("hip.rms_norm", x, g, axis=-1, epsilon=1e-5, stash_type=1),
        lambda t, x, g: t.nn.functional.rms_norm(x, (4096,), g, 1e-5),
    ),
    Workload(
        "column_sum", "reduction", "sum(x, 0)", "16384x4096xf16",
        lambda b, x: b.op("hip.reduce_sum", x, b.integers([0]), keepdims=0),
        lambda t, x: x.sum(0),
    ),
)
# fmt: on
