"""The config that a product by packed weights gets when it has none."""

import math
from dataclasses import replace

from rocfuse.dialects.perf_config import Config, DirectConfig, GemmConfig, PackedVectorConfig
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above, power_of_two_below
from rocfuse.lowering.families.few_rows.direct import has_direct_path, lanes_in_a_row
from rocfuse.lowering.families.few_rows.vector import ROWS_TO_PREFETCH
from rocfuse.lowering.families.gemm.defaults import gemm_config, lds_room
from rocfuse.lowering.families.gemm.model import tile_count
from rocfuse.lowering.tile.tiling import units_for, wants_copies
from rocfuse.targets.architectures import KIB, Architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.datatypes import DType

TILE = 16
_MOST_DIRECT_ROWS = 64
_MOST_DIRECT_LDS = 64 * KIB
_THREADS = 512
"""A compute unit needs about this many to keep enough loads in flight."""
_MOST_IDLE = 1 / 8
"""The share of a team that the ragged end of a row may leave without work."""
_DEEPEST_PIPELINE = 4


def packed_config(product: MatmulShape, target: Architecture, plain_abi: bool) -> Config:
    if product.m == 1:
        return _vector(product, target)
    if product.m <= _MOST_DIRECT_ROWS and has_direct_path(product.dtype, target):
        return _direct(product, target)
    config = gemm_config(product, target, may_split=not plain_abi)
    if not wants_copies(config, target):
        return config
    return _deepened(_heightened(config, product, target), product, target)


def runs_in_a_row(product: MatmulShape) -> int:
    assert product.packing is not None
    return product.k // product.packing.run


def _vector(product: MatmulShape, target: Architecture) -> PackedVectorConfig:
    """A wide team reads long stretches of memory, and leaves many workgroups to even out."""
    runs = runs_in_a_row(product)
    wide = (n for n in (128, 64) if -runs % n <= _MOST_IDLE * runs)
    lanes = next(wide, min(32, power_of_two_above(runs)))
    filling = product.n * lanes / (_THREADS * typical_gpu(target.name).processors)
    rows = math.gcd(product.n, 4, power_of_two_below(round(filling)))
    chunks, most = ceil_div(runs, lanes), 2 if rows > 1 else 4
    stages = 1 if chunks > most and rows >= ROWS_TO_PREFETCH else min(chunks, most)
    return PackedVectorConfig(lanes, rows, 128 // target.wave_size, stages)


def _direct(product: MatmulShape, target: Architecture) -> DirectConfig:
    """Each tile reads all of its activations, so take the widest that keeps the GPU busy."""
    m, units = TILE * (1 + (product.m > TILE)), typical_gpu(target.name).processors

    def tiles(n: int) -> int:
        return ceil_div(product.m, m) * ceil_div(product.n, n)

    n = next((n for n in (4 * TILE, 2 * TILE) if 4 * tiles(n) >= 3 * units), TILE)
    steps = ceil_div(runs_in_a_row(product), lanes_in_a_row(units_for(product.dtype, target)[0]))
    filling = max(units * _THREADS // (tiles(n) * target.wave_size), 4)
    fitting = _MOST_DIRECT_LDS // (m * n * DType.F32.bytes)
    waves = power_of_two_below(min(filling, fitting, steps, 16))
    return DirectConfig(
        m, n, waves, min(ceil_div(steps, waves), max(1, 4 * TILE * TILE // (m * n)))
    )


def _heightened(config: GemmConfig, product: MatmulShape, target: Architecture) -> GemmConfig:
    """Join two large tiles along M if the GPU stays full, since they unpack the same weights."""
    joined = replace(config, m=2 * config.m, waves=2 * config.waves) if config.m == 128 else config
    fills = tile_count(product, joined) >= typical_gpu(target.name).processors
    lds_bytes = joined.stages * (joined.m + joined.n) * joined.k * product.dtype.bytes
    return joined if fills and joined.waves <= 8 and lds_bytes <= lds_room(target) else config


def _deepened(config: GemmConfig, product: MatmulShape, target: Architecture) -> GemmConfig:
    """Packed weights wait in a few registers, so the LDS that they spare buys more stages."""
    row = config.k * product.dtype.bytes
    dense = config.stages * (config.m + config.n) * row
    resident = max(1, target.lds_pool_bytes // (dense + target.reserved_lds_bytes))
    room = min(lds_room(target), target.lds_pool_bytes // resident - target.reserved_lds_bytes)
    fitting = (room // row - 2 * config.n) // config.m
    return replace(config, stages=max(config.stages, min(fitting, _DEEPEST_PIPELINE)))
