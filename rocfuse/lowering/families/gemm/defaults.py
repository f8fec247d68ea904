"""The tile, pipeline and split that a contraction gets when it has no config.

They depend on the product alone, never on what is fused with it, since they fix the bits. Every
target has the same candidates, less those that its registers and LDS cannot hold.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.position import Position
from rocfuse.elements.spaces import MatmulShape, Window
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above
from rocfuse.lowering.families.gemm.model import (
    is_aligned,
    loop_length,
    modelled_seconds,
    part_count,
    resources_for,
    tile_count,
)
from rocfuse.lowering.families.gemm.patch_tiles import patch_tiles
from rocfuse.lowering.tile.tiling import packed, units_for, widest_kpack
from rocfuse.targets.architectures import CACHE_LINE, KIB, Architecture, round_up
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType

_TILES = (
    *((128, 128), (64, 128), (128, 64), (64, 64), (32, 64), (64, 32), (32, 32)),
    *((256, 128), (128, 256), (256, 256), (256, 64)),
    *((96, 128), (96, 64), (48, 256), (48, 128), (48, 64), (48, 32)),
    *((16, 64), (16, 32), (16, 16)),
)
_NARROW, _ROWS_OF_THE_NARROW = 128, (16, 32, 64, 128, 256)
_LAYERED = ((256, 4, 2), (256, 4, 4), (512, 4, 4), (1024, 4, 4))
"""The bytes in a row of a slice, the waves, and the layers that they form."""
_MOST_SUMS = 192
"""The most accumulators in one thread. This rules out many tiles without a closer look."""
_SHALLOWEST_PART = 256
"""K is not split into parts shallower than this."""
_LEADING_TILES = 6
_MOST_PREFETCHED = 5
"""A sum of up to this many slices can request them all at once."""
_PORTABLE_LDS = {"sm_80": 96 * KIB}
"""An LDS limit for targets whose code also runs on cards with far less LDS."""


def gemm_config(product: MatmulShape, architecture: Architecture, *, may_split: bool) -> GemmConfig:
    """The one modelled to be fastest, among those that keep half the GPU busy if any does."""
    # Batches that sum only a part of K count as fewer whole ones.
    batch = math.ceil(product.batch * sum(product.shares_of_k) / len(product.shares_of_k))
    shape = max(batch, 1), product.m, product.n, product.k
    return _best(shape, product.window, product.dtype, architecture, may_split)


@functools.lru_cache(maxsize=4096)  # a planner asks again for each group that it tries
def _best(
    shape: tuple[int, int, int, int],
    window: Window | None,
    dtype: DType,
    target: Architecture,
    may_split: bool,
) -> GemmConfig:
    product = MatmulShape(*shape, dtype, lambda *x: Position.at(shape[:3], x), window=window)
    card = typical_gpu(target.name)

    def rank(config: GemmConfig) -> tuple[int, float]:
        whole = part_count(product, config)
        parts = ceil_div(whole, ceil_div(whole, config.split_k))
        busy = min(tile_count(product, config) * parts, ceil_div(card.processors, 2))
        return -busy, modelled_seconds(product, config, card)

    def staged(configs: list[GemmConfig]) -> Iterator[GemmConfig]:
        return (x for config in configs for x in _pipelines(product, config, target))

    # Patches have too many shapes to try them all, so tiles first compete with their smallest.
    tiles = patch_tiles(product, target, may_split=may_split)
    firsts = [(rank(first), x) for x in tiles if (first := next(staged(x), None))]
    leaders = (staged(x) for _, x in heapq.nsmallest(_LEADING_TILES, firsts, key=itemgetter(0)))
    plain = candidates(product, target, may_split=may_split)
    return min(itertools.chain(plain, *leaders), key=rank)


def candidates(
    product: MatmulShape, target: Architecture, *, may_split: bool
) -> Iterator[GemmConfig]:
    units = typical_gpu(target.name).processors
    deepest = max(1, product.k // _SHALLOWEST_PART) if may_split else 1
    for tile in _tile_configs(product, target):
        tiles = tile_count(product, tile)
        splits = (1, ceil_div(units, 2 * tiles), units // tiles, 2 * units // tiles)
        for split in sorted({max(1, min(n, deepest)) for n in splits}):
            yield from _pipelines(product, _varied(tile, split_k=split), target)


@functools.lru_cache(maxsize=4096)  # making a config checks all its keys
def _varied(config: GemmConfig, **changes: int) -> GemmConfig:
    return replace(config, **changes)


def _tile_configs(
    product: MatmulShape, target: Architecture, copies: int = -1
) -> Iterator[GemmConfig]:
    """`copies` is the `useAsyncCopy` of every config."""
    dtype = product.dtype
    packs = widest_kpack(dtype, target)
    unit = packed(units_for(dtype, target)[0], packs, dtype)
    # LLVM loads all of an FMA slice's operands at once, so a larger one would spill.
    largest, deepest = (64, 16) if unit.instruction == "fma" else (256, 512)
    if dtype.bytes == 1 and product.k <= CACHE_LINE:
        # Such a product is nearly all epilogue, whose waits only other workgroups can hide.
        largest = 64
    most_m, most_n = (min(largest, max(16, power_of_two_above(x))) for x in (product.m, product.n))
    shapes, deepest = [*_TILES], min(deepest, power_of_two_above(product.k))
    if dtype.bytes == 2 and unit.has_matrix_instruction and is_aligned(product):
        # A narrow product takes all its columns, or all of K, with as little padding as can be.
        columns, deepest = round_up(product.n, unit.n), min(deepest, round_up(product.k, unit.k))
        if columns < _NARROW and columns.bit_count() > 1:
            shapes += ((m, columns) for m in _ROWS_OF_THE_NARROW)
    for m, n in dict.fromkeys((min(m, most_m), min(n, most_n)) for m, n in shapes):
        if m % unit.m or n % unit.n:
            continue
        blocks = m * n // (unit.m * unit.n)
        for row_bytes, waves, layers in _slices_and_waves(product, m, n, target):
            k = max(unit.k, min(row_bytes // dtype.bytes, deepest))
            if layers > 1 and (blocks % (waves // layers) or k % (unit.k * layers)):
                continue
            # More waves each have less of the tile, but together they read more from LDS.
            for count in (waves, 2 * waves) if layers == 1 else (waves,):
                count = min(count, blocks * layers)
                tile = GemmConfig(m, n, k, packs, waves=count, layers=layers, async_copy=copies)
                if _has_registers(product, tile, target):
                    yield tile
                    break


def _has_registers(product: MatmulShape, tile: GemmConfig, target: Architecture) -> bool:
    if tile.m * tile.n * tile.layers > _MOST_SUMS * tile.waves * target.wave_size:
        return False
    needs = resources_for(product, _varied(tile, stages=2), 2, target)
    return needs.registers <= needs.most_registers


def _slices_and_waves(
    product: MatmulShape, m: int, n: int, target: Architecture
) -> list[tuple[int, int, int]]:
    """List the choices of (bytes in a row of a K slice, waves, layers of waves along K)."""
    area, unit = m * n, units_for(product.dtype, target)[0]
    if unit.instruction == "fma":
        # LLVM loads all of such a slice's operands at once, which the estimate does not count.
        return [(CACHE_LINE, 4 * target.compute_units_in_a_pool if area >= 64 * 64 else 4, 1)]
    if not is_aligned(product):
        # Operands are gathered through registers, of which a thread has too few for a deep slice.
        row_bytes = CACHE_LINE // 4 * min(product.dtype.bytes, 2)
        return [(row_bytes, 8 if area >= 64 * 64 else 4, 1)] if area <= 128 * 128 else []
    waves = (2, 4) if area <= 32 * 64 else (4,) if area <= 128 * 128 else (8,)
    rows = (CACHE_LINE, 2 * CACHE_LINE) if m + n <= 192 else (CACHE_LINE,)
    if product.dtype.bytes == 1 and product.k in range(CACHE_LINE // 2, 8 * CACHE_LINE, CACHE_LINE):
        # With 64 channels, a deeper slice of a convolution would straddle two taps.
        rows = (CACHE_LINE // 2,)
    # Without layers the least tile has one wave, which is slower than it is modelled to be.
    needs_layers = max(m, n) <= 16 < max(product.m, product.n)
    choices = [] if needs_layers else [(*x, 1) for x in itertools.product(rows, waves)]
    tiles = product.batch * ceil_div(product.m, m) * ceil_div(product.n, n)
    if unit.has_matrix_instruction and tiles <= 2 * typical_gpu(target.name).processors:
        choices += (x for x in _LAYERED if 2 * x[0] <= product.k * product.dtype.bytes)
    return choices


def lds_room(target: Architecture) -> int:
    return _PORTABLE_LDS.get(target.name, target.lds_bytes)


def _pipelines(
    product: MatmulShape, config: GemmConfig, target: Architecture
) -> Iterator[GemmConfig]:
    slices = loop_length(product, config)
    depths = {min(n, slices + 1) for n in (2, 3, 4)}
    depths |= {slices + 1} if slices <= _MOST_PREFETCHED else set()
    room = lds_room(target)
    # Fetching a sum whole shortens one workgroup's wait and spares a gather its loop. Otherwise
    # its LDS is better spent on more workgroups.
    units = typical_gpu(target.name).processors
    is_crowded = is_aligned(product) and tile_count(product, config) * config.split_k > 2 * units
    for staged in (_varied(config, stages=n) for n in sorted(depths)):
        needs = resources_for(product, staged, slices, target)
        # Without a matrix unit, one slice's arithmetic is long enough to hide the next one's loads.
        is_needless = (
            needs.staging.register_sets > 1 and not needs.layers.one.unit.has_matrix_instruction
        )
        if needs.fits(room) and not is_needless and not (needs.staging.is_whole and is_crowded):
            yield staged
