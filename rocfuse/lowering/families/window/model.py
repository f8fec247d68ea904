"""A model of a window kernel's time, which chooses the default and prunes the tuner's space.

A small kernel waits for one thread's instructions and round trips to memory, so it wants small
blocks with all their loads in flight. A large one is bound by the instructions or the loads of all
its threads, so it wants large blocks that share their samples.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from rocfuse.dialects.perf_config import WindowConfig
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.families.window.shape import WindowShape
from rocfuse.lowering.families.window.stencil import block_sides, sliding_axes
from rocfuse.targets import cost
from rocfuse.targets.architectures import (
    CACHE_LINE,
    REGISTER_BYTES,
    SIMDS,
    VECTOR_BYTES,
    Architecture,
    architecture,
)
from rocfuse.targets.products import Gpu

_MOST_PRODUCTS, _MOST_REGISTERS = 1024, 224
_MOST_UNLOOPED = 12
"""A loop over this few taps would only add trips to memory."""
_THREADS = 128
_LARGE_BYTES = 2**23

# These are fitted to timings on an H200. A beat is the time of one FMA in every lane.
_ROUND_SECONDS, _TURN_SECONDS = 0.22e-6, 0.045e-6
_MISS_SECONDS = 0.25e-6
"""What each turn of the first workgroups waits for weights that no cache holds yet."""
_FETCH_SECONDS = 0.2e-9
_BEATS_TO_ISSUE, _BEATS_FOR_A_LINE, _BEATS_FOR_AN_ACCESS = 1.2, 1.1, 0.6
_LONE_WAVE = 0.3
"""A wave that is alone on its SIMD cannot issue on every beat, and takes this much longer."""
_WRITE_COST = 3
"""A store goes through to the next cache, so it costs as much as this many loads."""
_FROM_MEMORY = 0.6
"""The share of the traffic that the last cache does not serve."""
_OVERLAP = 2.4
"""Times that overlap combine by this norm, which is between their sum and the longest."""
_NORM_OPS, _NORM_REGISTERS, _NORM_SECONDS = 4, 16, 0.3e-6
_WAVES_TO_HIDE_A_NORM = 3 * SIMDS
"""A workgroup loads nothing while it reduces its rows, so others must."""
_FILL_BYTES_IN_A_BEAT = 192
_MOST_STAGED_BYTES = 32 * 1024


@dataclass(frozen=True)
class _Runs:
    """A thread's accesses to one tensor: `count` runs of `length` elements, `width` at a time."""

    count: int
    length: int
    width: int
    spacing: int = 0
    """How far apart neighbouring threads' runs start, if that is further than their width."""

    @property
    def accesses(self) -> int:
        return self.count * ceil_div(self.length, self.width)

    @property
    def elements(self) -> int:
        return self.count * self.length

    @property
    def footprint(self) -> int:
        """The thread's share of the cache lines that its accesses touch, in elements."""
        return max(self.elements, self.accesses * self.spacing)


def _loads(shape: WindowShape, config: WindowConfig) -> list[_Runs]:
    """The samples and the weights for `unroll` taps."""
    sides, (sources, taps) = block_sides(config, shape.pixels), shape.covered(config.unroll)
    rows = [axis.places(*each) for axis, *each in zip(shape.axes, sides, taps)]
    columns = rows.pop(last := sliding_axes(shape.pixels)[-1])
    channels = sources * ceil_div(config.vector, shape.filters)
    widest = VECTOR_BYTES // shape.element_bytes
    if shape.reads_along_channels:
        samples = _Runs(math.prod(rows) * columns, channels, widest)
    else:
        spacing = config.columns * shape.axes[last].stride
        width = math.gcd(shape.column_vector, spacing)
        length = columns + min(width, taps[last]) - 1
        samples = _Runs(math.prod(rows) * channels, length, width, spacing)
    if not shape.has_weights:
        return [samples]
    phases = math.prod(min(axis.phases, side) for axis, side in zip(shape.axes, sides))
    if shape.has_weight_vectors:
        return [samples, _Runs(phases * config.unroll, config.vector, widest)]
    spacing = min(config.vector * math.prod(shape.digits), 2 * widest) * shape.reads_along_channels
    width = math.gcd(config.unroll, math.prod(shape.digits), widest)
    return [samples, _Runs(phases * config.vector, config.unroll, width, spacing)]


def _stores(shape: WindowShape, config: WindowConfig) -> _Runs:
    pixels, line = math.prod(block_sides(config, shape.pixels)), CACHE_LINE // shape.element_bytes
    spacing = 0 if shape.reads_along_channels == shape.writes_along_channels else line
    if shape.writes_along_channels:
        return _Runs(pixels, config.vector, config.vector, spacing)
    columns = shape.pixels[sliding_axes(shape.pixels)[-1]]
    width = math.gcd(columns, config.columns, VECTOR_BYTES // shape.element_bytes)
    count = pixels // config.columns * config.vector
    return _Runs(count, config.columns, width, spacing or config.columns)


def _results(shape: WindowShape, config: WindowConfig) -> int:
    return config.vector * math.prod(block_sides(config, shape.pixels))


def _threads(shape: WindowShape, config: WindowConfig) -> int:
    blocks = map(ceil_div, shape.pixels, block_sides(config, shape.pixels))
    return shape.images * ceil_div(shape.channels, config.vector) * math.prod(blocks)


def _registers(shape: WindowShape, config: WindowConfig, loads: list[_Runs]) -> int:
    words = (max(x.accesses, x.elements * shape.element_bytes // REGISTER_BYTES) for x in loads)
    return 24 + sum(words) * 5 // 4 + _results(shape, config) * 3 // 2


def _instructions(
    shape: WindowShape, config: WindowConfig, loads: list[_Runs], target: Architecture
) -> tuple[float, float]:
    """Those of one turn of a thread's loop, and those outside it."""
    results, samples = _results(shape, config), loads[0]
    widening = sum(x.elements for x in loads) * (shape.element_bytes < REGISTER_BYTES)
    masking = samples.elements * shape.element_bytes / (2 * REGISTER_BYTES)
    if min(samples.length, samples.width) == 1 and not target.has_buffer_loads:
        masking += 7 * samples.accesses  # a masked element needs an address of its own
    turn = results * config.unroll + widening + masking + 1.5 * sum(x.accesses for x in loads)
    return turn, 20 + 3 * results * (1 + shape.epilogue)


def seconds(shape: WindowShape, config: WindowConfig, card: Gpu) -> float:
    target, loads = architecture(card.arch), _loads(shape, config)
    workgroups = ceil_div(_threads(shape, config), config.waves * target.wave_size)
    waves = ceil_div(workgroups, card.processors) * config.waves
    turns = math.prod(shape.digits) / config.unroll
    turn, rest = _instructions(shape, config, loads, target)

    def cache_beats(runs: _Runs) -> float:
        lines = runs.footprint * shape.element_bytes * target.wave_size / CACHE_LINE
        return lines * _BEATS_FOR_A_LINE + runs.accesses * _BEATS_FOR_AN_ACCESS

    beat = _beat(card)
    issue = (ceil_div(waves, SIMDS) + _LONE_WAVE) * (turns * turn + rest) * _BEATS_TO_ISSUE
    cache = turns * sum(map(cache_beats, loads)) + _WRITE_COST * cache_beats(_stores(shape, config))
    memory = _bytes(shape) * _FROM_MEMORY / (card.memory_gb_per_s * 1e9)
    busy = math.pow(
        sum(x**_OVERLAP for x in (issue * beat, waves * cache * beat, memory)), 1 / _OVERLAP
    )
    resident = target.occupancy(_registers(shape, config, loads), 0, _THREADS) * SIMDS
    waiting = max(waves / resident, 1) * (_ROUND_SECONDS + math.ceil(turns) * _TURN_SECONDS)
    starting = (turn + rest) * _FETCH_SECONDS + math.ceil(turns) * _MISS_SECONDS
    return cost.launch_seconds(card) + starting + waiting + busy


def normed_seconds(shape: WindowShape, config: WindowConfig, card: Gpu) -> float | None:
    """The time if each workgroup has all the channels, and norms them. None if it does not fit."""
    target, sides = architecture(card.arch), block_sides(config, shape.pixels)
    threads, vectors = config.waves * target.wave_size, shape.channels // config.vector
    together, results = threads // vectors, _results(shape, config)
    registers = _registers(shape, config, _loads(shape, config)) + _NORM_REGISTERS
    staged = threads * results * max(shape.element_bytes, REGISTER_BYTES)
    resident = target.occupancy(registers, 0, threads) * SIMDS // config.waves
    if not resident or staged > _MOST_STAGED_BYTES:
        return None
    blocks = shape.images * math.prod(map(ceil_div, shape.pixels, sides))
    workgroups = ceil_div(ceil_div(blocks, together), card.processors)
    # No other workgroup shares its weights, so they come from the next cache with its samples.
    window = math.prod(axis.places(side, axis.taps) for axis, side in zip(shape.axes, sides))
    pixels = math.prod(shape.digits) + min(window * together, window + together * results)
    filling = workgroups * pixels * shape.channels * shape.element_bytes / _FILL_BYTES_IN_A_BEAT
    busy = seconds(replace(shape, epilogue=shape.epilogue + _NORM_OPS), config, card)
    busy *= math.sqrt(threads / (together * vectors))  # some threads have no block
    if workgroups > resident and resident * config.waves < _WAVES_TO_HIDE_A_NORM:
        busy *= 1.4
    return busy + filling * _beat(card) + ceil_div(workgroups, resident) * _NORM_SECONDS


def separate_seconds(shape: WindowShape, card: Gpu) -> float:
    """The time of a window and a norm behind it, as two kernels."""
    traffic = 2 * shape.images * shape.channels * math.prod(shape.pixels) * shape.element_bytes
    norm = cost.launch_seconds(card) + _ROUND_SECONDS + _NORM_SECONDS
    return (
        seconds(shape, default_config(shape, card), card)
        + norm
        + cost.memory_seconds(traffic, card)
    )


def _beat(card: Gpu) -> float:
    lanes = SIMDS * architecture(card.arch).wave_size * card.processors
    return 2 * lanes / (card.vector_tflops * 1e12)


def _bytes(shape: WindowShape) -> float:
    results = shape.images * shape.channels * math.prod(shape.pixels)
    samples = math.prod(axis.stride / axis.phases for axis in shape.axes) * shape.sources
    return results * (1 + samples / shape.filters) * shape.element_bytes


def candidates(shape: WindowShape, wave_size: int) -> Iterator[WindowConfig]:
    """The configs whose code is short enough and whose loads fit in registers."""
    has_lanes = shape.reads_along_channels or shape.writes_along_channels or shape.filters > 1
    vectors = [n for n in (1, 2, 4, 8) if shape.channel_vector % n == 0 and (has_lanes or n == 1)]
    *others, last = (shape.axes[n] for n in sliding_axes(shape.pixels))
    rows = _block_sides(others[-1].results, others[-1].phases, (1, 2, 4)) if others else [1]
    columns = _block_sides(last.results, last.phases, (1, 2, 4, 7, 8, 14))
    # A small kernel gains most from shared weights, and a large one from whole cache lines.
    abreast = 2 * CACHE_LINE if _bytes(shape) > _LARGE_BYTES else CACHE_LINE // 2
    for vector, height, width, unroll in itertools.product(vectors, rows, columns, _unrolls(shape)):
        lanes = abreast // (vector * shape.element_bytes) if shape.reads_along_channels else 1
        config = WindowConfig(vector, height, width, lanes, unroll, _THREADS // wave_size)
        is_short = _results(shape, config) * unroll <= _MOST_PRODUCTS
        if is_short and _registers(shape, config, _loads(shape, config)) <= _MOST_REGISTERS:
            yield config


def _block_sides(results: int, phases: int, counts: tuple[int, ...]) -> list[int]:
    """Whole runs of phases let each result's taps be known when compiling."""
    phases = phases if phases <= 4 else 1
    return sorted(
        {min(n * phases, results) for n in counts if n == 1 or n * phases <= max(counts[-1], 4)}
    )


def _unrolls(shape: WindowShape) -> list[int]:
    """Whole inner digits, times any share of the next. Only the outermost may leave a remainder."""
    found, inner = set(), 1
    for digit in reversed(shape.digits):
        is_last = inner * digit == math.prod(shape.digits)
        shares = (n for n in (2, 4, 8, 16, 32) if digit % n == 0 or (is_last and 4 * n < digit))
        found |= {inner * n for n in (1, *shares, digit)}
        inner *= digit
    return sorted(n for n in found if n <= 128)


def loops_briefly(shape: WindowShape, unroll: int) -> bool:
    """Such a config is a default only where no other fits in registers."""
    return unroll < math.prod(shape.digits) <= _MOST_UNLOOPED


@lru_cache(maxsize=256)
def default_config(shape: WindowShape, card: Gpu) -> WindowConfig:
    wave_size = architecture(card.arch).wave_size

    def spread(config: WindowConfig) -> WindowConfig:
        """Halve the workgroups if they would leave half of the GPU idle."""
        is_few = 2 * _threads(shape, config) <= _THREADS * card.processors
        return replace(config, waves=config.waves // 2) if is_few else config

    configs = map(spread, candidates(shape, wave_size))
    return min(configs, key=lambda x: (loops_briefly(shape, x.unroll), seconds(shape, x, card)))
