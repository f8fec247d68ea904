"""Attention: head sizes, types, masks, grouped heads, and lengths that fill no tile."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from rocfuse.checking.compare import Expectation
from rocfuse.checking.selftest.data import Data
from rocfuse.checking.selftest.graphs import graph, single
from rocfuse.checking.selftest.recipe import Named, Recipe, by_reference, checked
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.ops.attention import NAME
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array, DType

_TYPES = (DType.F16, DType.BF16, DType.F32)
_HEAD_SIZES = (32, 64, 80, 96, 128, 256)
_QUERIES, _KEYS = 70, 300
"""These give any config several tiles of keys, with a ragged last one."""

Masking = Callable[[Data], Array]


def _boolean(d: Data) -> Array:
    """Row 1 sees nothing, row 2 only the last key, and row 3 only the first."""
    visible: Array = d.generator.random((2, 1, _QUERIES, _KEYS)) < 0.7
    visible[..., 1:4, :] = False
    visible[..., 2, -1] = visible[..., 3, 0] = True
    return visible


def _additive(d: Data, fill: float | None = None, dtype: DType | None = None) -> Array:
    """Make a float mask with `fill` where the boolean one is false. The default is the lowest."""
    numpy = (dtype or d.dtype).numpy
    lowest = float(ml_dtypes.finfo(numpy).min)  # type: ignore[no-untyped-call]
    bias = d.generator.standard_normal((2, 1, _QUERIES, _KEYS))
    return np.where(_boolean(d), bias, lowest if fill is None else fill).astype(numpy)


_MASKS: Mapping[str, tuple[Masking, Mapping[str, Any]]] = {
    "boolean": (_boolean, {}),
    "boolean-zeroed": (_boolean, {"zero_hidden_rows": True}),
    "boolean-causal": (_boolean, {"causal": True, "diagonal": 100, "zero_hidden_rows": True}),
    "infinite": (partial(_additive, fill=-np.inf), {}),
    "infinite-zeroed": (partial(_additive, fill=-np.inf), {"zero_hidden_rows": True}),
    "lowest": (_additive, {}),
    "lowest-f32": (partial(_additive, dtype=DType.F32), {"zero_hidden_rows": True}),
    "ten-thousand": (partial(_additive, fill=-1e4, dtype=DType.F32), {}),
    "key-lengths": (lambda _: np.arange(_KEYS) < np.reshape([_KEYS, 37], (2, 1, 1, 1)), {}),
    "per-head": (lambda d: d(2, 1, _KEYS), {"causal": True, "diagonal": _KEYS - _QUERIES}),
    "mild-fill": (_boolean, {"causal": True, "diagonal": 100, "fill": -2.0, "adds_fill": True}),
}

# fmt: off
_SHAPES: Mapping[str, tuple[tuple[int, ...], Mapping[str, Any]]] = {
    # batch, heads, key heads, queries, keys, head size, value size
    "whole-tiles": ((1, 2, 2, 256, 256, 64, 64), {}),
    "whole-tiles-causal": ((1, 2, 2, 256, 256, 64, 64), {"causal": True}),
    "grouped": ((2, 6, 2, 67, 131, 32, 32), {}),
    "grouped-causal": ((1, 8, 2, 150, 150, 64, 64), {"causal": True}),
    "one-key-head": ((2, 5, 1, 33, 70, 32, 32), {"causal": True, "diagonal": 37}),
    "more-queries": ((1, 2, 2, 200, 45, 32, 32), {"causal": True}),
    "hidden-rows": ((1, 1, 1, 200, 45, 32, 32), {"causal": True, "diagonal": -155}),
    "hidden-rows-zeroed": ((1, 1, 1, 200, 45, 32, 32),
                           {"causal": True, "diagonal": -155, "zero_hidden_rows": True}),
    "odd-sizes": ((1, 3, 3, 19, 77, 13, 41), {}),
    "long-cache": ((1, 8, 2, 1, 4099, 64, 64), {}),
    "long-cache-causal": ((1, 2, 1, 5, 2500, 128, 128), {"causal": True, "diagonal": 2495}),
    "long-cache-unfilled": ((1, 2, 2, 3, 2500, 32, 32), {"causal": True, "diagonal": 200}),
    "one-token": ((2, 6, 2, 1, 150, 80, 41), {"causal": True, "diagonal": 149, "fill": -2.0}),
}
# fmt: on


def cases() -> Iterator[Named]:
    for turn, dtype in enumerate(_TYPES):
        for place, size in enumerate(_HEAD_SIZES):
            extents, causal = (1, 2, 2, 70, 135, size, size), bool((turn + place) % 2)
            recipe = partial(_random, dtype, extents, None, causal=causal, diagonal=65 * causal)
            yield f"attention/head-{size}/{dtype}", recipe
        yield f"attention/hidden-first-tile/{dtype}", partial(_hidden_first_tile, dtype)
        yield f"attention/large-scores/{dtype}", partial(_large_scores, dtype)
        yield f"attention/packed/{dtype}", partial(by_reference, _packed, f"2x70x3x4x32x{dtype}")
    for turn, (name, (masking, attributes)) in enumerate(_MASKS.items()):
        for dtype in _two_types(turn):
            extents = (2, 2, 1, _QUERIES, _KEYS, 32, 32)
            recipe = partial(_random, dtype, extents, masking, **attributes)
            yield f"attention/mask-{name}/{dtype}", recipe
    for turn, (name, (shape, attributes)) in enumerate(_SHAPES.items()):
        for dtype in _two_types(turn):
            yield f"attention/{name}/{dtype}", partial(_random, dtype, shape, None, **attributes)


def _two_types(turn: int) -> tuple[DType, DType]:
    """Always take f32, whose bounds are tightest, and alternate the similar 16-bit types."""
    return _TYPES[turn % 2], DType.F32


def _random(
    dtype: DType, extents: tuple[int, ...], masking: Masking | None, **attributes: Any
) -> Recipe:
    """The scale is large enough that a few keys stand out, and a lost one shows."""
    batch, heads, shared, queries, keys, size, value_size = extents
    d = Data(dtype, extents)
    inputs = [
        d(batch, heads, queries, size),
        d(batch, shared, keys, size),
        d(batch, shared, keys, value_size),
        *([masking(d)] if masking else []),
    ]
    return checked(graph(single(NAME, scale=2 * size**-0.5, **attributes), *inputs), inputs)


def _hidden_first_tile(dtype: DType) -> Recipe:
    """The running maximum is still -inf after a tile, and after a workgroup's share of keys."""
    d, keys = Data(dtype, 0), 2100
    mask = np.where(np.arange(keys) < np.c_[[0, 300, 2000, keys - 1]], -np.inf, 0)
    inputs = d(1, 1, 4, 32), d(1, 1, keys, 32), d(1, 1, keys, 32), mask.astype(dtype.numpy)
    return checked(graph(single(NAME, scale=0.25), *inputs), inputs)


def _large_scores(dtype: DType) -> Recipe:
    """Each q·k is 131,072, which f16 cannot hold. The identity as values shows the weights."""
    same, identity = np.full((1, 1, 4, 128), 32, dtype.numpy), np.eye(4, dtype=dtype.numpy)
    inputs = [same, same, identity[None, None]]
    quarters = np.full((1, 1, 4, 4), 0.25)
    wanted = Expectation(quarters.astype(dtype.numpy), quarters - 1e-6, quarters + 1e-6)
    return Recipe(graph(single(NAME, scale=128**-0.5), *inputs), inputs, [wanted])


def _packed(b: Builder, qkv: ir.Value) -> ir.Value:
    """Heads are split before and joined after, as in a transformer's layer."""
    parts = (b.reshape(b.slice(qkv, 2, n, n + 1), (2, 70, 4, 32)) for n in range(3))
    y = b.op(NAME, *(b.transpose(x, (0, 2, 1, 3)) for x in parts), scale=0.3, causal=True)
    return b.reshape(b.transpose(y, (0, 2, 1, 3)), (2, 70, 128))
