"""Matrix products and convolutions, on each matrix unit of the target."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from rocfuse.checking.selftest.data import Data
from rocfuse.checking.selftest.graphs import conv, graph, relu, single, tensor
from rocfuse.checking.selftest.recipe import Named, Recipe, by_reference, checked, random_arrays
from rocfuse.dialects import constants
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.ops.contractions import QUANTIZED_MATMUL
from rocfuse.dialects.perf_config import GemmConfig, WindowConfig
from rocfuse.lowering.tile.patch import takes_patches
from rocfuse.lowering.tile.subnormals import needs_guard
from rocfuse.mlir import ir
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.types.datatypes import DType

_TYPES = (DType.F16, DType.BF16, DType.F32)
_BYTES = ((DType.I8, DType.UI8), (DType.UI8, DType.I8), *((t, t) for t in DType if t.is_fp8))

_CONVOLUTIONS: Mapping[str, tuple[str, str, Mapping[str, Any]]] = {
    "3x3": ("2x16x14x14", "24x16x3x3", {"pad": 1}),
    "1x1": ("1x32x16x16", "40x32x1x1", {}),
    "stem": ("1x3x33x33", "16x3x7x7", {"pad": 3, "stride": 2}),
    "dilated": ("1x8x15x13", "8x8x3x2", {"pad": (2, 0, 1, 3), "dilation": 2}),
    "grouped": ("1x48x9x9", "18x16x3x3", {"pad": 1, "group": 3}),
    "depthwise": ("2x16x12x12", "16x1x3x3", {"pad": 1, "group": 16, "stride": 2}),
    "1d": ("2x8x50", "12x8x5", {"pad": 2, "stride": 2}),
    "3d": ("1x4x6x7x8", "10x4x3x3x3", {"pad": 1}),
    "narrow-groups": ("1x24x9x9", "18x8x3x3", {"pad": 1, "group": 3}),
    "depthwise-7x7": ("1x24x9x12", "24x1x7x7", {"pad": 3, "group": 24}),
}
_PATCHES = {
    "3x3": "kPerBlock=48,patchWidth=8,patchChannels=8,splitKFactor=2",
    "stem": "kPerBlock=64,patchWidth=16",
    "1d": "kPerBlock=16,patchWidth=32",
    "3d": "kPerBlock=48,patchWidth=8",
}


def cases(target: Architecture) -> Iterator[Named]:
    for dtype in _TYPES:
        yield f"matmul/ragged/{dtype}", partial(_ragged, dtype)
    for number, (trans_a, trans_b) in enumerate(((0, 0), (0, 1), (1, 0), (1, 1))):
        for dtype in (DType.F16, _TYPES[1 + number % 2]):
            name = f"matmul/transA={trans_a},transB={trans_b}/{dtype}"
            yield name, partial(_transposed, trans_a, trans_b, dtype)
    # The compiler picks tiles this large only for products that are too big for a bundle.
    stages = 4 if target.copy_bytes == VECTOR_BYTES else 2
    large = GemmConfig(128, 128, 32, waves=256 // target.wave_size, stages=stages)
    types = "136x200xf16", "200x152xf16"
    product = partial(by_reference, single("hip.matmul"), *types, gemm_config=str(large))
    yield "matmul/large-tile/f16", product
    yield "conv/large-tile/f16", partial(_convolution, "3x3", DType.F16, True, str(large))
    block = str(WindowConfig(vector=4, rows=2, columns=4, lanes=2, unroll=14))
    yield "conv/large-block/f16", partial(_convolution, "depthwise-7x7", DType.F16, True, block)
    for name, keys in _PATCHES.items() if takes_patches(DType.F16, target) else ():
        config = f"contract:v1:numWaves=2,numStages=2,{keys}"
        yield f"conv/{name}/patch/f16", partial(_convolution, name, DType.F16, True, config)
    yield "conv/normed/f16", partial(by_reference, _normed_convolution, "1x5x9x24xf16")

    for number, name in enumerate(_CONVOLUTIONS):
        other = _TYPES[1 + number % 2]
        yield f"conv/{name}/f16", partial(_convolution, name, DType.F16, True)
        yield f"conv/{name}/{other}", partial(_convolution, name, other, False)
    for widths in ((64, 128), (8, 40, 16)):
        yield f"conv/concat-of-{len(widths)}/f16", partial(_of_concat, widths)
    yield "conv/squeeze-excite/f16", _squeeze_excite

    for unit in target.matrix_units:
        # With K at the unit's own depth, a deeper unit of the same size does not fit.
        config = str(GemmConfig(64, 64, unit.k, instruction_size=unit.m))
        for dtype in (t for t in _TYPES if t in unit.dtypes):
            stem = f"matrix-unit/{unit.instruction}-{unit.m}x{unit.n}x{unit.k}/{dtype}"
            yield f"{stem}/matmul", partial(_ragged, dtype, config)
            yield f"{stem}/conv", partial(_convolution, "3x3", dtype, True, config)
            if unit.instruction == "dot2" or needs_guard(dtype, target, fast=False):
                yield f"{stem}/subnormals", partial(_subnormals, dtype, config)
        for left, right in (pair for pair in _BYTES if unit.dtypes.issuperset(pair)):
            stem = f"matrix-unit/{unit.instruction}-{unit.m}x{unit.n}x{unit.k}/{left}"
            yield f"{stem}/matmul", partial(_quantized, left, right, config)
    for name in ("3x3", "stem", "depthwise"):
        yield f"conv/{name}/i8", partial(_requantized_convolution, name)


def _filters(name: str, shape: str) -> ir.Value:
    return constants.create(random_arrays(f"{shape}xf16")[0], name)


def _of_concat(widths: tuple[int, ...]) -> Recipe:
    def body(b: Builder, *parts: ir.Value) -> ir.Value:
        image = b.transpose(b.concat(parts, 3), (0, 3, 1, 2))
        return conv(b, image, _filters("filters", f"16x{sum(widths)}x3x3"), pad=1)

    return by_reference(body, *(f"1x7x9x{width}xf16" for width in widths))


def _squeeze_excite() -> Recipe:
    def body(b: Builder, x: ir.Value) -> ir.Value:
        squeezed = relu(b, conv(b, x, _filters("squeeze", "20x240x1x1")))
        return conv(b, squeezed, _filters("excite", "240x20x1x1"))

    return by_reference(body, "1x240x1x1xf16")


def _normed_convolution(b: Builder, x: ir.Value) -> ir.Value:
    arrays = random_arrays("24x1x5x5xf16", "24xf32", "24xf32")
    w, scale, bias = map(constants.create, arrays, ("filters", "scale", "bias"))
    y = b.transpose(conv(b, b.transpose(x, (0, 3, 1, 2)), w, pad=2, group=24), (0, 2, 3, 1))
    return b.op("hip.layer_norm", y, scale, bias, axis=3, epsilon=1e-6)


def _quantized(left: DType, right: DType, config: str) -> Recipe:
    inputs = [Data(left, 0).anything(37, 150), Data(right, 1).anything(150, 77)]
    return checked(graph(single(QUANTIZED_MATMUL), *inputs), inputs, gemm_config=config)


def _requantized_convolution(name: str) -> Recipe:
    shapes, options = _CONVOLUTIONS[name][:2], _CONVOLUTIONS[name][2]
    image, filters = (Data(DType.I8, 0).anything(*tensor(f"{x}xi8").shape) for x in shapes)

    def body(b: Builder, x: ir.Value) -> ir.Value:
        w, padding = constants.create(filters, "filters"), b.scalar(-7, DType.I8)
        sums = b.cast(conv(b, b.op("hip.neg", x), w, padding, **options), DType.F32)
        scaled = b.op("hip.mul", sums, b.scalar(2**-9, DType.F32))
        return b.cast(b.op("hip.round", scaled), DType.I8)

    return checked(graph(body, image), [image])


def _subnormals(dtype: DType, config: str) -> Recipe:
    """The ISA guide does not say outright that dot2 keeps them, and gfx90a needs help to.

    Each operand has its turn. In f16 only the last tile has numbers too large to be guarded.
    """
    types = f"128x64x{dtype}", f"64x32x{dtype}"
    a, b = random_arrays(*types)
    tiny = 2.0 ** (-17 if dtype is DType.F16 else -129)
    scales = np.resize(np.array([tiny, 8], dtype.numpy), 128)
    scales[-1] = 256
    inputs = [a * scales[:, None], b * scales[:32]]
    return checked(graph(single("hip.matmul"), *types), inputs, gemm_config=config)


def _ragged(dtype: DType, config: str | None = None) -> Recipe:
    def body(b: Builder, x: ir.Value, w: ir.Value, bias: ir.Value) -> ir.Value:
        return relu(b, b.op("hip.add", b.op("hip.matmul", x, w), bias))

    types = (f"{shape}x{dtype}" for shape in ("2x37x150", "150x77", "77"))
    return by_reference(body, *types, gemm_config=config)


def _transposed(trans_a: int, trans_b: int, dtype: DType) -> Recipe:
    body = single("hip.gemm", transA=trans_a, transB=trans_b, alpha=0.5, beta=2.0)
    shapes = "200x72" if trans_a else "72x200", "40x200" if trans_b else "200x40", "72x1"
    return by_reference(body, *(f"{shape}x{dtype}" for shape in shapes))


def _convolution(name: str, dtype: DType, packed: bool, config: str | None = None) -> Recipe:
    """Filters that are constants get `packed` at compile time; an input's stay as they are."""
    image, filters, options = _CONVOLUTIONS[name]
    shapes = [image, filters.partition("x")[0], *([] if packed else [filters])]

    def body(b: Builder, x: ir.Value, bias: ir.Value, w: ir.Value | None = None) -> ir.Value:
        if w is None:
            w = constants.create(random_arrays(f"{filters}x{dtype}")[0], "filters")
        # After an op, the image's layout is the compiler's to choose.
        return relu(b, conv(b, b.op("hip.neg", x), w, bias, **options))

    return by_reference(body, *(f"{shape}x{dtype}" for shape in shapes), gemm_config=config)
