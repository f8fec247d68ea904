"""What a decoder's layer fuses for one token: norms ahead of products, and paired columns."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rocfuse import mlir
from rocfuse.checking.selftest.graphs import graph
from rocfuse.checking.selftest.recipe import Named, Recipe, random_arrays
from rocfuse.dialects import constants
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.ops import packed
from rocfuse.mlir import ir

_BLOCK = 32


def cases() -> Iterator[Named]:
    for rows, weights in ((1, "f16"), (1, "int4"), (5, "int4"), (40, "f16")):
        yield f"decoder/{weights}/rows{rows}", partial(_recipe, rows, weights == "int4")
    for rows, weights in ((1, "int4"), (40, "f16")):
        yield f"persistent/{weights}/rows{rows}", partial(_layers, rows, weights == "int4")


def _recipe(rows: int, is_packed: bool) -> Recipe:
    def body(b: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value) -> list[ir.Value]:
        heads = b.reshape(projected(b, normed(b, x), 64, is_packed), (rows, 2, 32))
        return [rotated(b, heads, cos, sin), gated(b, normed(b, x, 1), 40, is_packed)]

    types = f"{rows}x160xf16", f"{rows}x1x32xf16", f"{rows}x1x32xf16"
    return Recipe(graph(body, *types), random_arrays(*types), None)


def _layers(rows: int, is_packed: bool) -> Recipe:
    """Workgroups hand each layer's results on within one launch, which tests the GPU's fences."""

    def body(b: Builder, x: ir.Value) -> list[ir.Value]:
        for seed in range(3):
            x = b.op("hip.add", x, projected(b, normed(b, x, seed), 160, is_packed, seed))
        return [x]

    tensor = f"{rows}x160xf16"
    return Recipe(graph(body, tensor), random_arrays(tensor), None, fusion="persistent")


def normed(b: Builder, x: ir.Value, seed: int = 0) -> ir.Value:
    tensor = mlir.type_of(x)
    scale = np.random.default_rng(seed).uniform(0.5, 1.5, tensor.shape[-1])
    gain = constants.create(scale.astype(tensor.dtype.numpy))
    return b.op("hip.rms_norm", x, gain, axis=-1, epsilon=1e-5, stash_type=1)


def projected(b: Builder, x: ir.Value, n: int, is_packed: bool, seed: int = 0) -> ir.Value:
    """`x` times seeded weights, which keep its size."""
    tensor, random = mlir.type_of(x), np.random.default_rng(seed)
    k, dtype = tensor.shape[-1], tensor.dtype.numpy
    if not is_packed:
        weights = random.normal(0, k**-0.5, (k, n)).astype(dtype)
        return b.op("hip.matmul", x, constants.create(weights))
    codes = random.integers(0, 256, (n, k // _BLOCK, _BLOCK // 2), np.uint8)
    scales = random.normal(0, k**-0.5 / 4, (n, k // _BLOCK)).astype(dtype)
    sizes = {"K": k, "N": n, "bits": 4, "block_size": _BLOCK}
    return b.op(packed.MATMUL, x, constants.create(codes), constants.create(scales), **sizes)


def halves(b: Builder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    *outer, size = mlir.type_of(x).shape
    return b.slice(x, len(outer), 0, size // 2), b.slice(x, len(outer), size // 2, size)


def rotated(b: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value) -> ir.Value:
    first, second = halves(b, x)
    turned = b.concat([b.op("hip.neg", second), first], mlir.type_of(x).rank - 1)
    return b.op("hip.add", b.op("hip.mul", x, cos), b.op("hip.mul", turned, sin))


def gated(b: Builder, x: ir.Value, n: int, is_packed: bool) -> ir.Value:
    gate, up = (projected(b, x, n, is_packed, seed) for seed in (1, 2))
    return b.op("hip.mul", b.op("hip.silu", gate), up)
