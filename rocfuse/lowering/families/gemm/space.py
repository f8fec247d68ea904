"""Tiles, pipelines and ways to share K, for a tiled product."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.families.gemm.model import (
    loop_length,
    modelled_seconds,
    resources_for,
    tile_count,
)
from rocfuse.lowering.families.gemm.patch_tiles import patch_tiles
from rocfuse.lowering.tile.tiling import layer_of, units_for, wants_copies, widest_kpack
from rocfuse.support.errors import Error
from rocfuse.targets import products
from rocfuse.targets.architectures import SIMDS, Architecture, architecture

_EXTENTS = (16, 32, 48, 64, 96, 128, 256)
_SLICE_BYTES = (64, 128, 256, 512, 1024)
_DEEPEST_IN_A_LAYER = 256
"""The most bytes in one row of a layer's slice."""
_SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_STAGES = (2, 3, 4, 6)
_SHALLOWEST_PART = 128


def space(
    product: MatmulShape, default: GemmConfig, card: products.Gpu
) -> Iterator[tuple[GemmConfig, float]]:
    target = architecture(card.arch)
    tiles = _tiles(product, default, target)
    plain = (x for tile in tiles for x in _distributions(product, tile, card.processors))
    patches = patch_tiles(product, target, may_split=True, copies=default.async_copy)
    for config in itertools.chain(plain, *patches):
        slices = loop_length(product, config)
        for stages in {min(n, slices + 1) if slices > 1 else 1 for n in _STAGES}:
            staged = replace(config, stages=stages)
            if resources_for(product, staged, slices, target).fits(target.lds_bytes):
                yield staged, modelled_seconds(product, staged, card)
    for other in _other_instructions(default, target):
        yield other, modelled_seconds(product, other, card)


def _other_instructions(default: GemmConfig, target: Architecture) -> Iterator[GemmConfig]:
    """The default with each switch set, since the model cannot tell what these are worth."""
    if target.copy_bytes:
        yield replace(default, async_copy=int(not wants_copies(default, target)), stages=2)
    if target.has_buffer_loads:
        yield replace(default, buffer_ops=0)
    if target.counts_barrier_arrivals and default.waves >= 2 * SIMDS and default.stages > 1:
        yield from (replace(default, ping_pong=switch) for switch in (0, 1))


def covering(extents: tuple[int, ...], size: int) -> list[int]:
    """Keep the extents up to the first that holds all of `size`."""
    return [x for x, before in zip(extents, (0, *extents)) if before < size]


def _tiles(product: MatmulShape, default: GemmConfig, target: Architecture) -> Iterator[GemmConfig]:
    """Yield the tiles in which every wave has work."""
    depths = tuple(size // product.dtype.bytes for size in _SLICE_BYTES)
    best, kpack = units_for(product.dtype, target)[0], widest_kpack(product.dtype, target)
    sizes = (0, 32) if any(unit.m == 32 for unit in target.matrix_units) else (0,)
    for m, n, k, waves, layers, size in itertools.product(
        covering(_EXTENTS, product.m),
        covering(_EXTENTS, product.n),
        covering(depths, max(product.k, default.k)),
        (1, 2, 4, 8, 16),
        (1, 2, 4, 8),
        sizes,
    ):
        is_too_deep = k * product.dtype.bytes > layers * _DEEPEST_IN_A_LAYER or k > 512
        if (waves == 1 and m * n > 16 * 32) or waves < layers or is_too_deep:
            continue
        config = GemmConfig(m, n, k, kpack, waves=waves, instruction_size=size, layers=layers)
        config = replace(config, async_copy=default.async_copy)
        try:
            tiling = layer_of(config, product.dtype, target)
        except Error:
            continue
        has_the_unit = tiling.unit.instruction == best.instruction
        if has_the_unit and tiling.waves_m * tiling.waves_n * layers == waves:
            yield config


def _distributions(product: MatmulShape, tile: GemmConfig, units: int) -> Iterator[GemmConfig]:
    tiles, slices = tile_count(product, tile), ceil_div(product.k, tile.k)
    deepest = product.k // max(_SHALLOWEST_PART, tile.k)
    yield tile
    splits = {n for n in (*_SPLITS, units // tiles) if 1 < n <= min(deepest, 3 * units // tiles)}
    for parts in sorted({ceil_div(slices, ceil_div(slices, n)) for n in splits}):
        yield replace(tile, split_k=parts)
        yield replace(tile, split_k=parts, fixup_kernel=1)
    for workgroups in (units, 2 * units):
        shares_tiles = ceil_div(tiles * slices, workgroups) % slices
        if shares_tiles and workgroups <= tiles * deepest and tiles < 16 * workgroups:
            for fixup_kernel in (0, 1):
                yield replace(tile, stream_k=1, workgroups=workgroups, fixup_kernel=fixup_kernel)
        if tiles > 2 * workgroups:
            yield replace(tile, workgroups=workgroups)
