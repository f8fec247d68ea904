"""What an `attn:` config means on one architecture: two products, the first feeding the second.

A wave has whole rows of both, so a row's softmax never leaves it.
"""

import math
from dataclasses import dataclass, replace

from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.elements.index import ZERO, Index
from rocfuse.lowering.analysis.access import largest_divisor
from rocfuse.lowering.emit.schedule import thread_count
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.families.attention.rows import RowLayout
from rocfuse.lowering.tile.tiling import Tiling, choose_unit, require_accumulators
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture, round_up
from rocfuse.targets.matrix_units import MatrixUnit
from rocfuse.targets.products import Gpu
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import symbols_in, typical

_TILES_FOR_EACH_UNIT = 4
"""The tiles per compute unit in a group of heads. With fewer, the last long tiles would lag."""


@dataclass(frozen=True)
class Tilings:
    scores: Tiling
    """The tiling of queries times keys, summed over a whole head."""
    sums: Tiling
    """The tiling of weights times values, summed over one tile of keys."""
    rows: RowLayout
    layers: int
    """How many waves share a tile of keys. The two tilings are of one wave's part."""
    own_keys: int
    """The keys in each of those parts."""

    def first_key(self, thread: Thread) -> Index:
        """Where this wave's part starts in a tile of keys."""
        if self.layers == 1:
            return ZERO
        return thread.uniform_wave() // self.sums.waves_m * self.own_keys


def tilings_of(
    config: AttentionConfig, depth: int, size: int, dtype: DType, architecture: Architecture
) -> Tilings:
    """`depth` is the head size of queries and keys, and `size` that of values."""
    threads = thread_count(config.waves, architecture)
    if config.waves % config.layers or config.n % config.layers:
        raise Error("wavesAlongK must divide numWaves and nPerBlockG0")
    config = replace(config, n=config.n // config.layers)
    # Heads are padded to suit the unit, so it is the tile of keys that has to be deep enough.
    instruction, unit = map(_by_rows, choose_unit(replace(config, k=config.n), dtype, architecture))
    if config.columns % unit.n:
        raise Error(
            f"nPerBlockG1 must be a multiple of {unit.n} for {dtype} on {architecture.name}"
        )
    bands, rows = config.m // unit.m, RowLayout(unit, architecture.wave_size)
    waves = largest_divisor(bands, config.waves // config.layers)
    if config.layers > 1 and waves * config.layers < config.waves:
        raise Error("the waves that share their keys cannot divide mPerBlockG0 equally")
    depth = round_up(depth, math.lcm(config.k, unit.k))
    columns = round_up(min(config.columns or size, size), unit.n)
    scores, sums = (
        Tiling(replace(config, n=n, k=k), threads, instruction, own, waves, 1)
        for n, k, own in ((config.n, depth, rows.unit), (columns, config.n, rows.sums_unit))
    )
    require_accumulators((scores.accumulators + sums.accumulators) * unit.d_slots)
    return Tilings(scores, sums, rows, config.layers, config.n)


def _by_rows(unit: MatrixUnit) -> MatrixUnit:
    """Swap the operands if needed, so that a lane holds part of a row rather than a column."""
    return unit if unit.d(0, 0)[0] == unit.d(0, 1)[0] else unit.swapped()


def causal_place(
    thread: Thread, tile: Index, heads: int, down: int, card: Gpu
) -> tuple[Index, Index]:
    """The head of a tile, and its place among the `down` tiles of that head.

    The last rows see the most keys. They start first, so that short tiles fill the tail.
    The GPU deals workgroups to its chiplets in turn. Heads go in groups of a multiple of that many,
    so that each stays on one chiplet, whose cache then serves only a few of them at a time.
    The heads that are left over go first, and are spread over the chiplets.
    """
    if card.chiplets == 1 or symbols_in(heads) or heads < card.chiplets:
        return tile % heads, down - 1 - tile // heads
    spare = heads % card.chiplets
    sizes = [n for n in range(card.chiplets, heads + 1, card.chiplets) if (heads - spare) % n == 0]
    enough = _TILES_FOR_EACH_UNIT * card.compute_units
    size = next((n for n in sizes if n * typical(down) >= enough), sizes[-1])

    late = (tile - spare * down).at_least(0)
    head, rank = late // (size * down) * size + late % size, late // size % down
    if spare:
        early = tile.at_most(spare * down - 1)
        is_late = (tile - spare * down + 1).at_least(0).at_most(1)
        head += early % spare + is_late
        rank += early // spare - is_late * (down - 1)
    return thread.narrowed(head, heads), down - 1 - thread.narrowed(rank, down)
