"""Products and convolutions of bytes, with their sums by NumPy in 64 bits."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from support.checked import conv
from support.graphs import graph

from rocfuse import mlir
from rocfuse.checking.selftest.data import Data
from rocfuse.dialects import constants, dispatch
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType


def any_bytes(dtype, *shape):
    return Data(DType(dtype), shape).anything(*shape)


def _configured(result, keys):
    if keys:
        result.owner.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(f"contract:v1:{keys}")
    return result


def product(left, right, m, n, k, keys=None, layout="nt"):
    """The module, its inputs and its result. `layout` says which operands are transposed."""
    a, b = any_bytes(left, m, k), any_bytes(right, k, n)
    inputs = [x.T.copy() if form == "t" else x for x, form in zip((a, b), layout)]
    turned = {f"trans{name}": int(form == "t") for name, form in zip("AB", layout)}

    def body(builder, *operands):
        return _configured(builder.op("rocfuse.quantized_matmul", *operands, **turned), keys)

    return graph(body, *inputs), inputs, a.astype(np.int64) @ b.astype(np.int64)


def convolution(left, right, channels, padding, keys=None, *, requantizes=False):
    """3x3 and padded, on two channels-last images. It may be scaled back to the images' type."""
    images, filters = any_bytes(left, 2, 9, 7, channels), any_bytes(right, 48, channels, 3, 3)
    scales = np.linspace(1e-4, 4e-3, 48, dtype=np.float32)

    def body(b, x):
        x, w = b.transpose(x, (0, 3, 1, 2)), constants.create(filters, "w")
        y = _configured(conv(b, x, w, b.scalar(padding, DType(left)), pad=1), keys)
        y = b.transpose(y, (0, 2, 3, 1))
        if not requantizes:
            return y
        y = b.op("hip.mul", b.cast(y, DType.F32), constants.create(scales, "scales"))
        return b.cast(b.op("hip.round", y), mlir.type_of(x).dtype)

    borders = [(0, 0), (1, 1), (1, 1), (0, 0)]
    padded = np.pad(images.astype(np.int64), borders, constant_values=padding)
    result = np.einsum("nyxcij,fcij->nyxf", sliding_window_view(padded, (3, 3), (1, 2)), filters)
    if requantizes:
        limits = np.iinfo(images.dtype)
        result = np.rint(result.astype(np.float32) * scales).clip(limits.min, limits.max)
    return graph(body, images), [images], result


def every_float_by_every_other(dtype, depth=128):
    """Row n of the left matrix has the 8-bit float n at one place, and zeros elsewhere."""
    codes, numpy = np.arange(256, dtype=np.uint8), DType(dtype).numpy
    left, right = np.zeros((256, depth), np.uint8), np.repeat(codes[:, None], depth, 1)
    left[codes, codes % depth] = codes
    inputs = [left.view(numpy), right.view(numpy)]
    keys = "mPerBlock=64,nPerBlock=64,kPerBlock=128,kpack=2"

    def body(builder, *operands):
        return _configured(builder.op("rocfuse.quantized_matmul", *operands, transB=1), keys)

    with np.errstate(invalid="ignore"):
        return graph(body, *inputs), inputs, np.einsum("mk,nk", *(x.astype(float) for x in inputs))
