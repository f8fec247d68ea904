"""The gate between a recurrence's two paths, and the config of each."""

from dataclasses import replace

from rocfuse.dialects.perf_config import RecurrenceConfig
from rocfuse.elements.recurrence import Recurrence
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above
from rocfuse.lowering.families.recurrence.division import (
    WORDS_AT_ONCE,
    Partition,
    processors,
    unsupported,
)
from rocfuse.targets.architectures import MOST_THREADS, Architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.extents.symbolic import symbols_in, typical

_SOURCES_PER_LANE = 16
_MOST_LANES = 32
_WAVES = (4, 8, 16, 32)
"""One wave per SIMD is fastest. More waves must take turns, but need fewer workgroups."""
_MOST_ROWS = 16
_MOST_ROWS_PER_STEP = 8
_GATE_INSTRUCTIONS = 200
_POLL_CYCLES = 1200
_WORD_CYCLES = 100


def recurrence_config(space: Recurrence, target: Architecture) -> RecurrenceConfig:
    if why_per_step(space, target):
        return per_step_config(space, target)
    return min(_fitting(space, target), key=_step_cycles).config


def per_step_config(space: Recurrence, target: Architecture) -> RecurrenceConfig:
    lanes = _lanes(space)
    rows = min(power_of_two_above(typical(space.row.extent)), lanes, _MOST_ROWS_PER_STEP)
    return RecurrenceConfig(lanes, _wave_counts(space, target)[0], rows, per_step=1)


def why_per_step(space: Recurrence, target: Architecture) -> str | None:
    """Why each step needs its own launch, or None if one launch can run the sequence."""
    if reason := unsupported(space):
        return reason
    if _fitting(space, target):
        return None
    # The largest workgroups that have the registers come closest.
    partitions = [d for d in _partitions(space, target) if d.config.rows == 1]
    return next((d for d in reversed(partitions) if d.has_registers), partitions[0]).misfit()


def _lanes(space: Recurrence) -> int:
    """Choose from the hidden size alone, as this fixes the bits that both paths must share."""
    hidden = space.unit.extent
    return min(max(power_of_two_above(ceil_div(hidden, _SOURCES_PER_LANE)), 4), _MOST_LANES)


def _wave_counts(space: Recurrence, target: Architecture) -> list[int]:
    threads = min(power_of_two_above(space.unit.extent * _lanes(space)), MOST_THREADS)
    return sorted({min(waves, ceil_div(threads, target.wave_size)) for waves in _WAVES})


def _partitions(space: Recurrence, target: Architecture) -> list[Partition]:
    lanes = _lanes(space)
    most_rows = min(power_of_two_above(typical(space.row.extent)), lanes, _MOST_ROWS)
    configs = (
        RecurrenceConfig(lanes, waves, 1 << bit)
        for waves in _wave_counts(space, target)
        for bit in range(most_rows.bit_length())
    )
    return [_with_teams(Partition(space, config, target)) for config in configs]


def _fitting(space: Recurrence, target: Architecture) -> list[Partition]:
    return [partition for partition in _partitions(space, target) if partition.misfit() is None]


def _with_teams(partition: Partition) -> Partition:
    """Add teams, but only on as many processors as a smaller card would also have."""
    if partition.members == 1:
        return partition
    target = partition.target
    room = int(processors(target) * typical_gpu(target.name).dependable_share)
    most = max(1, room // (partition.members * partition.space.direction.extent))
    tiles = partition.tiles
    teams = most if symbols_in(tiles) else ceil_div(tiles, ceil_div(tiles, most))
    return replace(partition, config=replace(partition.config, teams=teams))


def _step_cycles(partition: Partition) -> float:
    """Estimate one step of the whole batch. The constants are fitted to timings on an H200."""
    space, target = partition.space, partition.target
    products = partition.config.rows * partition.padded_units // partition.config.lanes
    instructions = products * space.gate.extent * 1.25 + _GATE_INSTRUCTIONS
    polls = ceil_div(partition.awaited, WORDS_AT_ONCE)
    wait = space.products * (polls * _POLL_CYCLES + partition.awaited * _WORD_CYCLES)
    sharing = ceil_div(typical(partition.workgroups), processors(target))
    turns = typical(partition.turns)
    return turns * (wait + sharing * instructions * max(1, partition.config.waves / 4))
