"""What an `attn:` config means on one architecture: two products, the first feeding the second.

A wave has whole rows of both, so a row's softmax never leaves it.
"""

import math
from dataclasses import dataclass, replace

from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.lowering.analysis.access import largest_divisor
from rocfuse.lowering.emit.schedule import thread_count
from rocfuse.lowering.families.attention.rows import RowLayout
from rocfuse.lowering.tile.tiling import Tiling, choose_unit, require_accumulators
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture, round_up
from rocfuse.targets.matrix_units import MatrixUnit
from rocfuse.types.datatypes import DType


@dataclass(frozen=True)
class Tilings:
    scores: Tiling
    """Queries by keys, over a whole head."""
    sums: Tiling
    """Weights by values, over one tile of keys."""
    rows: RowLayout


def tilings_of(
    config: AttentionConfig, depth: int, size: int, dtype: DType, architecture: Architecture
) -> Tilings:
    """`depth` is the head size of queries and keys, and `size` that of values."""
    threads = thread_count(config.waves, architecture)
    # Heads are padded to suit the unit, so it is the tile of keys that has to be deep enough.
    instruction, unit = map(_by_rows, choose_unit(replace(config, k=config.n), dtype, architecture))
    if config.columns % unit.n:
        raise Error(
            f"nPerBlockG1 must be a multiple of {unit.n} for {dtype} on {architecture.name}"
        )
    bands, rows = config.m // unit.m, RowLayout(unit, architecture.wave_size)
    waves = largest_divisor(bands, config.waves)
    depth = round_up(depth, math.lcm(config.k, unit.k))
    columns = round_up(min(config.columns or size, size), unit.n)
    scores, sums = (
        Tiling(replace(config, n=n, k=k), threads, instruction, own, waves, 1)
        for n, k, own in ((config.n, depth, rows.unit), (columns, config.n, rows.sums_unit))
    )
    require_accumulators((scores.accumulators + sums.accumulators) * unit.d_slots)
    return Tilings(scores, sums, rows)


def _by_rows(unit: MatrixUnit) -> MatrixUnit:
    """AMD's units leave a lane a column of the result. Swapped, they leave it a part of a row."""
    return unit if unit.d(0, 0)[0] == unit.d(0, 1)[0] else unit.swapped()
