"""The config of an ordered op. It is chosen from the op alone, since it fixes a scan's bits."""

from rocfuse.dialects.ops.ordered import SCAN, SORT
from rocfuse.dialects.perf_config import OrderedConfig
from rocfuse.elements.spaces import Rows
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above, power_of_two_below
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.types.extents.symbolic import bounds, symbols_in

_THREADS = 256
_VECTOR = 4
_SHORTEST_OPEN_ROW = 512
"""Rows of an open length are planned as at least this long, which costs shorter ones little."""
_LARGEST_TILE = 2048
_MOST_INTERLEAVED = 32
_MOST_SERIAL_CHUNKS = 8
"""Walking this many chunks takes about as long as a second launch."""
_WORKGROUPS_PER_UNIT = 4


def ordered_config(name: str, rows: Rows, target: Architecture) -> OrderedConfig:
    length = rows.typical.length
    if symbols_in(rows.length):
        length = min(max(length, _SHORTEST_OPEN_ROW), bounds(rows.length)[1])
    if name == SCAN:
        return _scan_config(rows, length, target)
    if name == SORT:
        return _sort_config(length, target)
    threads = min(max(power_of_two_above(length), target.wave_size), _THREADS)
    return OrderedConfig(threads, waves=threads // target.wave_size)


def _scan_config(rows: Rows, length: int, target: Architecture) -> OrderedConfig:
    count, units = rows.typical.count, typical_gpu(target.name).compute_units
    lanes = min(power_of_two_above(ceil_div(length, _VECTOR)), _THREADS)
    if not rows.run_along_memory:
        # Neighbouring rows share a workgroup, as far as that leaves one for every compute unit.
        lanes = min(lanes, _THREADS // min(power_of_two_below(count // units), _MOST_INTERLEAVED))
    chunks, workgroups = ceil_div(length, lanes * _VECTOR), ceil_div(count * lanes, _THREADS)
    is_idle = chunks > _MOST_SERIAL_CHUNKS and 2 * workgroups <= units
    most = ceil_div(bounds(rows.length)[1], lanes * _VECTOR)
    parts = min(most, lanes, _WORKGROUPS_PER_UNIT * units // workgroups) if is_idle else 1
    return OrderedConfig(lanes, _VECTOR, parts, _THREADS // target.wave_size)


def _sort_config(length: int, target: Architecture) -> OrderedConfig:
    tile = min(power_of_two_above(length), _LARGEST_TILE)
    lanes = max(min(tile, _THREADS), tile // _VECTOR)
    return OrderedConfig(lanes, tile // lanes, waves=max(lanes, _THREADS) // target.wave_size)
