"""The tile, pipeline and split that a contraction gets when it has no config.

They depend on the product alone, never on what is fused with it, since they fix the bits.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from rocfuse.datatypes import DType
from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.position import Position
from rocfuse.elements.spaces import Product
from rocfuse.lowering.access import ceil_div, power_of_two_above
from rocfuse.lowering.gemm_model import layer_bytes, modelled_seconds, tile_count
from rocfuse.lowering.schedules.contraction.tiling import packed, units_for
from rocfuse.targets.architectures import KIB, VECTOR_BYTES, Architecture
from rocfuse.targets.products import typical_product

_TILES = ((128, 128), (64, 128), (128, 64), (64, 64), (32, 64), (64, 32), (32, 32))
"""None of these spills on any target."""
_MEASURED_TILES = (
    *_TILES,
    *((128, 256), (256, 64), (96, 128), (96, 64), (48, 256), (48, 128), (48, 64), (48, 32)),
    *((16, 64), (16, 32), (16, 16)),
)
"""With those that won on an H200."""
_CACHE_LINE = 128
_SHALLOWEST_PART = 256
"""K is not split into parts shallower than this."""
_MOST_PREFETCHED = 5
"""A sum of up to this many slices can request them all at once."""
_MOST_REGISTERS = 224
"""Of an NVIDIA thread's 255. The rest are for fragments and addresses."""


class _Choice(NamedTuple):
    row_bytes: int
    """Of a slice."""
    waves: int
    layers: int = 1

    def registers(self, m: int, n: int, target: Architecture) -> int:
        """For the sums, and for a slice if prologues have to hold it."""
        words = m * n * self.layers + (m + n) * self.row_bytes // 4
        return words // (self.waves * target.wave_size)


_LAYERED = (_Choice(256, 4, 2), _Choice(256, 4, 4), _Choice(512, 4, 4), _Choice(1024, 4, 4))


def gemm_config(product: Product, architecture: Architecture, *, may_split: bool) -> GemmConfig:
    """The one modelled to be fastest, among those that keep half the GPU busy if any does."""
    shape = product.batch, product.m, product.n, product.k
    return _best(shape, product.dtype, architecture, may_split)


@functools.lru_cache(maxsize=4096)  # a planner asks again for each group that it tries
def _best(
    shape: tuple[int, int, int, int], dtype: DType, architecture: Architecture, may_split: bool
) -> GemmConfig:
    product = Product(*shape, dtype, lambda *place: Position.at(shape[:3], place))
    card = typical_product(architecture.name)
    units, deepest = card.compute_units, max(1, product.k // _SHALLOWEST_PART) if may_split else 1
    candidates = []
    for tile in _tile_configs(product, architecture):
        tiles = tile_count(product, tile)
        splits = {1, ceil_div(units, 2 * tiles)}
        if not architecture.is_amd:
            splits |= {units // tiles, 2 * units // tiles}
        elif 2 * tiles <= units:
            splits.add(units // tiles)  # no more: the workspace is certain, and the gain is not
        for split in sorted({max(1, min(n, deepest)) for n in splits}):
            candidates += _pipelines(product, _varied(tile, split_k=split), architecture)

    def rank(config: GemmConfig) -> tuple[int, float]:
        parts = ceil_div(ceil_div(product.k, config.k), _slices_in_a_part(product, config))
        busy = min(tile_count(product, config) * parts, ceil_div(units, 2))
        return -busy, modelled_seconds(product, config, card)

    return min(candidates, key=rank)


@functools.lru_cache(maxsize=4096)  # making a config checks all its keys
def _varied(config: GemmConfig, **changes: int) -> GemmConfig:
    return replace(config, **changes)


def _tile_configs(product: Product, architecture: Architecture) -> Iterator[GemmConfig]:
    dtype = product.dtype
    instruction = units_for(dtype, architecture)[0]
    kpack = max(1, VECTOR_BYTES // (instruction.a_slots * dtype.bytes))
    unit = packed(instruction, kpack, dtype)
    is_measured = unit.instruction == "mma.sync"
    # LLVM loads all of an FMA slice's operands at once, so a larger one would spill.
    largest, deepest = (64, 16) if unit.instruction == "fma" else (256, 512)
    packs = kpack if unit.instruction == "mfma" else 1
    most_m, most_n = (min(largest, max(16, power_of_two_above(x))) for x in (product.m, product.n))
    tiles = _MEASURED_TILES if is_measured else _TILES
    choices = _measured_choices if is_measured else _safe_choice
    for m, n in dict.fromkeys((min(m, most_m), min(n, most_n)) for m, n in tiles):
        for row_bytes, waves, layers in choices(product, m, n, architecture):
            k = max(unit.k, min(row_bytes // dtype.bytes, deepest, power_of_two_above(product.k)))
            blocks = m * n // (unit.m * unit.n)
            if layers == 1 or blocks % (waves // layers) == 0:
                yield GemmConfig(m, n, k, packs, waves=min(waves, blocks * layers), layers=layers)


def _safe_choice(product: Product, m: int, n: int, target: Architecture) -> list[_Choice]:
    has_room = m + n <= 128 or target.lds_bytes > 64 * 1024
    is_rdna = target.is_amd and target.wave_size == 32
    row_bytes = min(_CACHE_LINE if has_room else _CACHE_LINE // 2, 64 * product.dtype.bytes)
    return [_Choice(row_bytes, 8 if is_rdna and m * n >= 64 * 64 else 4)]


def _measured_choices(product: Product, m: int, n: int, target: Architecture) -> list[_Choice]:
    depth = product.k * product.dtype.bytes
    if depth % VECTOR_BYTES:
        # Operands are gathered through registers, of which a thread has too few for a deep slice.
        shallow = _Choice(_CACHE_LINE // 2, 8 if m * n >= 64 * 64 else 4)
        return [shallow] if m * n <= 128 * 128 else []
    waves = (2, 4) if m * n <= 32 * 64 else (4,) if m * n <= 128 * 128 else (8,)
    rows = (_CACHE_LINE, 2 * _CACHE_LINE) if m + n <= 192 else (_CACHE_LINE,)
    # Without layers the least tile has one wave, which is slower than it is modelled to be.
    needs_layers = max(m, n) <= 16 < max(product.m, product.n)
    choices = [] if needs_layers else [_Choice(*x) for x in itertools.product(rows, waves)]
    tiles = product.batch * ceil_div(product.m, m) * ceil_div(product.n, n)
    if tiles <= 2 * typical_product(target.name).compute_units:
        choices += (x for x in _LAYERED if 2 * x.row_bytes <= depth)
    return [x for x in choices if x.registers(m, n, target) <= _MOST_REGISTERS]


def _pipelines(
    product: Product, config: GemmConfig, architecture: Architecture
) -> list[GemmConfig]:
    """On AMD a slice passes through registers, so a third stage would have nothing to hold."""
    if architecture.is_amd:
        return [_varied(config, stages=2)]
    slices = _slices_in_a_part(product, config)
    depths = {min(n, slices + 1) for n in (2, 3, 4)}
    depths |= {slices + 1} if slices <= _MOST_PREFETCHED else set()
    # Code for sm_80 also runs on cards that have far less LDS than its own.
    room = 96 * KIB if architecture.name == "sm_80" else architecture.lds_bytes
    if layer_bytes(config) > room:
        return []
    stage_bytes = (config.m + config.n) * config.k * product.dtype.bytes
    return [_varied(config, stages=n) for n in sorted(depths) if n * stage_bytes <= room]


def _slices_in_a_part(product: Product, config: GemmConfig) -> int:
    return ceil_div(ceil_div(product.k, config.k), config.split_k)
