"""The tiles, patches and slices that are worth trying for a convolution with `patchWidth`."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.spaces import MatmulShape, Window
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.families.gemm.model import part_count, tile_count
from rocfuse.lowering.tile.patch import CHANNEL_RUN, SPANNED_AXES, Patch, takes_patches
from rocfuse.lowering.tile.tiling import layer_of, units_for, widest_kpack
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import SIMDS, Architecture, round_up
from rocfuse.targets.products import typical_gpu

_SIDE = 16
"""Every matrix unit takes a tile and a slice whose extents are multiples of this."""
_PIXELS = (32, 64, 128, 256, 512)
_WIDTHS = (16, 32, 8)
_FILTERS = (16, 32, 64, 128)
_CHANNELS = (64, 128, 256)
_SUMS = range(8, 129)
"""The accumulators that a thread may have."""
_DEPTHS = (64, 128, 256, 512)


def patch_tiles(
    product: MatmulShape, target: Architecture, *, may_split: bool, copies: int = -1
) -> Iterator[list[GemmConfig]]:
    """For each tile, list its patches and slices, the smallest first. They have one stage."""
    window, units = product.window, typical_gpu(target.name).processors
    if window is None or not _gains(window) or product.dtype.bytes != 2:
        return
    if not takes_patches(product.dtype, target):
        return
    whole = round_up(product.n, _SIDE)
    columns = [n for n in _FILTERS if n < whole <= 16 * n] + [whole] * (whole <= _FILTERS[-1])
    for (m, width), n in itertools.product(_blocks(window), columns or _FILTERS[-1:]):
        block = GemmConfig(m, n, async_copy=copies, patch_width=width)
        tiles = tile_count(product, block)
        for layers in (1, 2, 4) if tiles <= 2 * units else (1,):
            if tile := _with_waves(product, block, layers, target):
                whole_sums = list(_slices(product, tile, target))
                yield whole_sums
                if may_split and (split := units // tiles) > 1:
                    divisible = (x for x in whole_sums if part_count(product, x) >= split)
                    yield [replace(x, split_k=split) for x in divisible]


def _gains(window: Window) -> bool:
    """Whether taps share pixels. Filters that are not packed load well only in their own order."""
    overlaps = any(x.taps > x.stride for x in window.axes[-SPANNED_AXES:])
    is_gathered = window.channels % CHANNEL_RUN != 0
    return overlaps and (window.is_channels_last or is_gathered)


def _blocks(window: Window) -> list[tuple[int, int]]:
    """List (pixels, width): for each size the one that needs the fewest tiles, and that trimmed."""
    *others, across = (x.outputs for x in window.axes)
    if not others:
        return [(m, m) for m in _PIXELS if m == _PIXELS[0] or m < 2 * across]
    down, found = others[-1], list[tuple[int, int]]()

    def covering(m: int, width: int) -> tuple[int, int, int]:
        bands = ceil_div(down, m // width)
        trimmed = round_up(ceil_div(down, bands) * width, 2 * _SIDE)
        return bands * ceil_div(across, width), trimmed, width

    for m in (m for m in _PIXELS if m == _PIXELS[0] or m < 2 * down * across):
        _, trimmed, width = min((covering(m, x) for x in _WIDTHS), key=lambda x: x[:2])
        found += (m, width), (trimmed, width)
    return list(dict.fromkeys(found))


def _with_waves(
    product: MatmulShape, block: GemmConfig, layers: int, target: Architecture
) -> GemmConfig | None:
    """The fewest waves that fill the SIMDs, hold the sums, and all have work."""
    assert product.window is not None
    is_gathered = product.window.channels % CHANNEL_RUN != 0
    for waves in (2 * SIMDS, SIMDS) if is_gathered else (SIMDS, 2 * SIMDS):
        if block.m * block.n * layers // (waves * target.wave_size) in _SUMS:
            tile = replace(block, k=_SIDE * layers, waves=waves, layers=layers)
            try:
                tiling = layer_of(tile, product.dtype, target)
            except Error:
                continue
            if tiling.waves_m * tiling.waves_n * layers == waves:
                return tile
    return None


def _slices(product: MatmulShape, tile: GemmConfig, target: Architecture) -> Iterator[GemmConfig]:
    assert product.window is not None
    instruction, total = units_for(product.dtype, target)[0], product.window.channels
    kpack, step = widest_kpack(product.dtype, target), _SIDE * tile.layers
    for count in dict.fromkeys(ceil_div(total, most) for most in _CHANNELS):
        channels = round_up(ceil_div(total, count), CHANNEL_RUN if count == 1 else _SIDE)
        patch = Patch.of(product.window, tile.m, tile.patch_width, channels)
        for k in _depths(patch, step):
            packs = kpack if k % (instruction.k * kpack * tile.layers) == 0 else 1
            yield replace(tile, k=k, kpack=packs, patch_channels=channels)


def _depths(patch: Patch, step: int) -> list[int]:
    """Prefer slices of whole taps, or of equal parts of one, since all lanes then read one tap."""
    divisors = (k for k in range(step, _DEPTHS[-1] + 1, step) if patch.depth % k == 0)
    even = [k for k in divisors if max(k, patch.channels) % min(k, patch.channels) == 0]
    if not even or even[-1] < min(_DEPTHS[0], patch.depth):
        whole = round_up(patch.depth, step)
        even = [round_up(ceil_div(whole, ceil_div(whole, k)), step) for k in _DEPTHS]
    return sorted({min(even, key=lambda k: max(k / wanted, wanted / k)) for wanted in _DEPTHS})
