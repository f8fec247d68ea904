"""The size of a wave's work in attention, and the registers and LDS that it needs."""

import math
from dataclasses import dataclass
from functools import lru_cache

from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.access import ceil_div, largest_divisor
from rocfuse.lowering.families.attention.layered import joining_cells
from rocfuse.lowering.tile.staging import useful_stages
from rocfuse.lowering.tile.tiling import choose_unit, wants_copies
from rocfuse.targets.architectures import (
    REGISTER_BYTES,
    SIMDS,
    VECTOR_BYTES,
    Architecture,
    round_up,
)
from rocfuse.targets.matrix_units import MatrixUnit
from rocfuse.types.datatypes import DType

_FOR_A_LOOP = 36
_FOR_EACH_SUM, _FOR_EACH_QUERY, _FOR_EACH_COPY = 1.4, 0.6, 0.5
"""The registers that ptxas was seen to take. All but the first are for each one of data."""
_MOST_REGISTERS = 256


@dataclass(frozen=True)
class Resources:
    rows: int
    """The queries of one wave."""
    keys: int
    """The keys that one wave takes of each tile."""
    depth: int
    columns: int
    """The sizes of a head of keys and of values, padded to suit the matrix unit."""
    trips: int
    parts: int
    """How many workgroups share the keys of a tile of queries."""
    stages: int
    tile_bytes: int
    """The size of a tile of keys and its values."""
    read_bytes: int
    """What one wave reads from LDS on each trip."""
    lds_bytes: int
    registers: int
    """An estimate of one thread's registers."""

    def resident(self, waves: int, target: Architecture) -> int:
        """How many workgroups of so many waves a compute unit holds at once."""
        on_a_simd = target.occupancy(min(self.registers, _MOST_REGISTERS), 0, target.wave_size)
        by_registers = on_a_simd * SIMDS // waves
        by_lds = target.lds_pool_bytes // (self.lds_bytes + target.reserved_lds_bytes)
        return max(1, min(by_registers, by_lds))


def unit_of(config: AttentionConfig, dtype: DType, target: Architecture) -> MatrixUnit:
    keys = config.n // config.layers
    return _unit(keys, config.m, config.kpack, config.instruction_size, dtype, target)


@lru_cache(maxsize=1024)  # the search asks for the same few again and again
def _unit(
    keys: int, m: int, kpack: int, size: int, dtype: DType, target: Architecture
) -> MatrixUnit:
    tile = AttentionConfig(m, keys, keys, kpack, instruction_size=size)
    return choose_unit(tile, dtype, target)[1]


def resources_of(product: MatmulShape, config: AttentionConfig, target: Architecture) -> Resources:
    """Estimate for operands with no prologue, and a mask of one load."""
    assert product.scores is not None
    unit, size = unit_of(config, product.dtype, target), product.dtype.bytes
    rows = config.m // largest_divisor(config.m // unit.m, config.waves // config.layers)
    keys, slices = config.n // config.layers, ceil_div(product.k, config.n)
    depth = round_up(product.scores.depth, math.lcm(config.k, unit.k))
    columns = round_up(min(config.columns or product.n, product.n), unit.n)
    trips = ceil_div(slices, config.split_k)
    stages = useful_stages(config.stages, trips)
    tile_bytes, query_bytes = config.n * (depth + columns) * size, config.m * depth * size

    is_aligned = math.gcd(product.scores.depth, product.n) * size % VECTOR_BYTES == 0
    is_copied = is_aligned and wants_copies(config, target)
    staged = tile_bytes * (stages if is_copied else min(stages, 2))
    lds_bytes = max(staged, query_bytes) if config.hold_queries else staged + query_bytes
    if config.layers > 1:
        lds_bytes = max(lds_bytes, joining_cells(config, config.m, columns) * DType.F32.bytes)

    lane_queries = rows // unit.m * depth // unit.k * unit.a_slots * size
    lane_keys = keys * (depth + columns) // (unit.n * unit.k) * unit.b_slots * size
    read_bytes = (lane_keys + (0 if config.hold_queries else lane_queries)) * target.wave_size
    if is_copied:
        waiting = _FOR_EACH_COPY * tile_bytes / VECTOR_BYTES
    else:
        # Unaligned rows may be loaded an element to a register.
        waiting = tile_bytes / (REGISTER_BYTES if is_aligned else size)
    registers = (
        _FOR_A_LOOP * (trips > 1)
        + _FOR_EACH_SUM * rows * (keys + columns) / target.wave_size
        + _FOR_EACH_QUERY * config.hold_queries * lane_queries / REGISTER_BYTES
        + product.scores.masks_by_row * rows * keys / target.wave_size
        + waiting / (config.waves * target.wave_size)
    )
    parts = ceil_div(slices, trips)
    return Resources(
        *(rows, keys, depth, columns, trips, parts, stages),
        *(tile_bytes, read_bytes, lds_bytes, math.ceil(registers)),
    )
