"""The tiles, patches and slices that are worth trying for a convolution with `patchWidth`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.spaces import MatmulShape, Window
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.families.gemm.model import part_count, tile_count
from rocfuse.lowering.tile.patch import CHANNEL_RUN, SPANNED_AXES, Patch, takes_patches
from rocfuse.lowering.tile.tiling import units_for, wants_copies, widest_kpack
from rocfuse.targets.architectures import SIMDS, VECTOR_BYTES, Architecture, round_up
from rocfuse.targets.banks import BANK_BYTES
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType

_SIDE = 16
"""Every matrix unit takes a tile and a slice whose extents are multiples of this."""
_PIXELS = (32, 64, 128, 256, 512)
_MOST_STEM_PIXELS = 256
"""A larger tile leaves no room for a second workgroup, which would hide its gather."""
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
    for (m, width), n in itertools.product(_blocks(window, target), columns or _FILTERS[-1:]):
        block = GemmConfig(m, n, async_copy=copies, patch_width=width)
        if _is_stem(window) and m > _MOST_STEM_PIXELS:
            continue
        tiles = tile_count(product, block)
        # A split sum of patches beats only a plain one that has to go through registers.
        split = units // tiles if may_split and not wants_copies(block, target) else 1
        for layers in (1, 2, 4) if tiles <= 2 * units else (1,):
            for tile in _with_waves(window, block, layers, target):
                whole_sums = _slices(window, tile, product.dtype, target)
                yield whole_sums
                if split > 1:
                    divisible = (x for x in whole_sums if part_count(product, x) >= split)
                    yield [replace(x, split_k=split) for x in divisible]


def _gains(window: Window) -> bool:
    """Whether a patch saves loads. Filters that are not packed load best in their own order."""
    pixels = _PIXELS[-1]
    patch = Patch.of(window, pixels, pixels if len(window.axes) == 1 else _WIDTHS[0], CHANNEL_RUN)
    taps = math.prod(x.taps for x in window.axes[-SPANNED_AXES:])
    saves = patch.cells * patch.loads_in_a_cell < pixels * taps * min(window.channels, CHANNEL_RUN)
    return saves and (window.is_channels_last or _is_gathered(window))


def _is_gathered(window: Window) -> bool:
    return window.channels % CHANNEL_RUN != 0


def _is_stem(window: Window) -> bool:
    return window.channels < CHANNEL_RUN


def _blocks(window: Window, target: Architecture) -> list[tuple[int, int]]:
    """List (pixels, width): for each size the one that needs the fewest tiles, and that trimmed."""
    *others, across = (x.outputs for x in window.axes)
    if not others:
        return [(m, m) for m in _PIXELS if m == _PIXELS[0] or m < 2 * across]
    down, found = others[-1], list[tuple[int, int]]()
    # A fragment's rows that LDS serves together must lie in one line, or their banks conflict.
    widths = [x for x in _WIDTHS if x * VECTOR_BYTES >= target.lds_banks * BANK_BYTES]

    def covering(m: int, width: int) -> tuple[int, int, int]:
        bands = ceil_div(down, m // width)
        trimmed = round_up(ceil_div(down, bands) * width, 2 * _SIDE)
        return bands * ceil_div(across, width), trimmed, width

    for m in (m for m in _PIXELS if m == _PIXELS[0] or m < 2 * down * across):
        _, trimmed, width = min((covering(m, x) for x in widths), key=lambda x: x[:2])
        found += (m, width), (trimmed, width)
    return list(dict.fromkeys(found))


def _with_waves(
    window: Window, block: GemmConfig, layers: int, target: Architecture
) -> list[GemmConfig]:
    """The fewest waves that fill the SIMDs, hold the sums and all have work. Gathers try more."""
    sums, fragments = block.m * block.n * layers, block.m * block.n // _SIDE**2
    counts = [
        waves
        for waves in (SIMDS, 2 * SIMDS)
        if sums // (waves * target.wave_size) in _SUMS and fragments % (waves // layers) == 0
    ]
    return [replace(block, waves=n, layers=layers) for n in counts[: 1 + _is_gathered(window)]]


def _slices(
    window: Window, tile: GemmConfig, dtype: DType, target: Architecture
) -> list[GemmConfig]:
    step, total = units_for(dtype, target)[0].k * tile.layers, window.channels
    found: dict[tuple[int, int], int] = {}
    for count in dict.fromkeys(ceil_div(total, most) for most in _CHANNELS):
        channels = round_up(ceil_div(total, count), CHANNEL_RUN if count == 1 else _SIDE)
        patch = Patch.of(window, tile.m, tile.patch_width, channels)
        for packs in sorted({1, widest_kpack(dtype, target)}):
            found |= {(channels, k): packs for k in _depths(patch, step * packs)}
    return [replace(tile, k=k, kpack=n, patch_channels=c) for (c, k), n in sorted(found.items())]


def _depths(patch: Patch, step: int) -> list[int]:
    """Prefer slices of whole taps, or of equal parts of one, since all lanes then read one tap."""
    whole = round_up(patch.depth, step)
    if _is_stem(patch.window) and whole <= _DEPTHS[-1]:
        return [whole]  # a pipeline only adds to the gather's index arithmetic
    divisors = (k for k in range(step, _DEPTHS[-1] + 1, step) if patch.depth % k == 0)
    even = [k for k in divisors if max(k, patch.channels) % min(k, patch.channels) == 0]
    if not even or even[-1] < min(_DEPTHS[0], patch.depth):
        even = [round_up(ceil_div(whole, ceil_div(whole, k)), step) for k in _DEPTHS]
    return sorted({min(even, key=lambda k: max(k / wanted, wanted / k)) for wanted in _DEPTHS})
