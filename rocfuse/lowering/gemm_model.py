"""How long a tiled product takes with one config. `benchmarks/fit_model.py` fits the constants."""

from dataclasses import dataclass

from rocfuse.dialects.perf_config import GemmConfig, TiledConfig
from rocfuse.elements.spaces import Product
from rocfuse.lowering.access import ceil_div
from rocfuse.lowering.schedules.contraction.distribution import StreamK, distribution_of
from rocfuse.lowering.schedules.contraction.partials import FAN_IN, tree_levels
from rocfuse.lowering.schedules.contraction.staging import useful_stages
from rocfuse.lowering.schedules.contraction.tiling import Tiling, layer_of
from rocfuse.targets import cost, products
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture, architecture

_SIMDS = 4
_CACHE_LINE = 128
_STEP_BYTES = 32
_SUM_BYTES = 4
_RESERVED_LDS = 1024
_SPARE_REGISTERS = 48
"""For addresses, beside the sums and the fragments."""


@dataclass(frozen=True)
class Constants:
    """A `slowdown` multiplies a nominal time. It is under 1 where other work hides some of it."""

    wave_us: float
    """To start one wave."""
    fetch_us: float
    """What a load's latency costs a pipeline of two stages. It is assumed, since times with warm
    caches hardly show it, and a model's weights come from memory."""
    slice_us: float
    """A barrier, and a turn of the loop."""
    step_us: float
    """One of the matrix instructions that follow each other along K."""
    gather_ns: float
    """One element of a left operand whose rows are not aligned, and so give no vectors."""
    matrix_slowdown: float
    cache_slowdown: float
    short_row_slowdown: float
    """For rows of a slice that use only part of a cache line."""
    lds_slowdown: float
    uneven_slowdown: float
    """Of a tile whose width is no power of two."""
    prefetched_slowdown: float
    """Of a sum whose slices are all requested before the first is used."""
    result_us: float
    """The epilogue, for one element of one thread."""
    store_slowdown: float
    layers_us: float
    """To add the layers' sums, beside their time in LDS."""
    handover_us: float
    """One level of adding partial sums."""
    partial_slowdown: float
    gathering_slowdown: float
    second_launch_us: float
    """Beside `handover_us`, which it pays too."""


NVIDIA = Constants(
    wave_us=0.0743,
    fetch_us=0.12,
    slice_us=0.0233,
    step_us=0.00753,
    gather_ns=0.203,
    matrix_slowdown=0.464,
    cache_slowdown=0.224,
    short_row_slowdown=0.604,
    lds_slowdown=0.517,
    uneven_slowdown=1.12,
    prefetched_slowdown=0.775,
    result_us=0.0149,
    store_slowdown=0.355,
    layers_us=0.0919,
    handover_us=0.919,
    partial_slowdown=2.32,
    gathering_slowdown=0.39,
    second_launch_us=0.000335,
)
"""Fitted on an H200."""
AMD = Constants(
    wave_us=0.0405,
    fetch_us=0.24,
    slice_us=0.038,
    step_us=0.0103,
    gather_ns=0.2,
    matrix_slowdown=0.544,
    cache_slowdown=0.507,
    short_row_slowdown=0.0,
    lds_slowdown=0.535,
    uneven_slowdown=1.18,
    prefetched_slowdown=0.82,
    result_us=0.011,
    store_slowdown=1.46,
    layers_us=0.18,
    handover_us=1.986,
    partial_slowdown=5.4,
    gathering_slowdown=1.659,
    second_launch_us=0.528,
)
"""Assumed, since no AMD GPU has been measured. With no asynchronous copies, less is hidden."""


def constants_for(target: Architecture) -> Constants:
    return AMD if target.is_amd else NVIDIA


def tile_count(product: Product, config: GemmConfig) -> int:
    return product.batch * ceil_div(product.m, config.m) * ceil_div(product.n, config.n)


def layer_bytes(config: GemmConfig) -> int:
    return config.layers * config.m * config.n * _SUM_BYTES if config.layers > 1 else 0


def registers(tiling: Tiling, product: Product) -> int:
    """An estimate: the sums, and two steps' fragments."""
    unit, size = tiling.unit, product.dtype.bytes
    fragments = (tiling.tiles_m * unit.a_slots + tiling.tiles_n * unit.b_slots) * size // 2
    return tiling.accumulators * unit.d_slots * max(1, size // 4) + fragments + _SPARE_REGISTERS


def modelled_seconds(
    product: Product, config: GemmConfig, card: products.Product, fit: Constants | None = None
) -> float:
    """The time of the busiest compute unit."""
    target = architecture(card.arch)
    fit, tiling = fit or constants_for(target), layer_of(config, product.dtype, target)
    work = distribution_of(config, tile_count(product, config), ceil_div(product.k, config.k))
    if isinstance(work, StreamK):
        workgroups, slices = work.workgroups, work.stretch
        segments = ceil_div(work.stretch, work.slices) + (work.most_parts > 1)
    else:
        workgroups = min(config.workgroups or work.slots, work.slots)
        segments = ceil_div(work.slots, workgroups)
        slices = segments * work.longest
    stages, queued = (
        useful_stages(config.stages, work.longest),
        ceil_div(workgroups, card.compute_units),
    )
    together = min(queued, _resident(tiling, product, stages, target))
    alone, shared = _slice_times(product, config, tiling, stages, card, fit)
    slowdown = fit.uneven_slowdown if config.n.bit_count() > 1 else 1
    slowdown *= fit.prefetched_slowdown if stages > work.longest else 1
    tile, peak = _cache_seconds(config.m * config.n, card), _peak_seconds(product, config, card)
    exchanging = cost.instruction_seconds(2 * layer_bytes(config) * card.compute_units, card)

    def one_round(count: int) -> float:
        """Of `count` workgroups side by side."""
        one_slice = max((alone + count * shared) * slowdown, count * peak)
        waves = count * config.waves
        results = config.m * config.n / tiling.threads * max(1, waves / (4 * _SIMDS))
        ends = (waves * fit.wave_us + results * fit.result_us) * 1e-6
        storing = count * tile * product.dtype.bytes * fit.store_slowdown
        adding = fit.layers_us * 1e-6 + count * exchanging if config.layers > 1 else 0
        return slices * one_slice + segments * (ends + storing + adding)

    rounds, rest = divmod(queued, together)
    seconds = rounds * one_round(together) + (one_round(rest) if rest else 0)
    if work.most_parts > 1:
        part, level = tile * _SUM_BYTES, fit.handover_us * 1e-6
        seconds += queued * segments * part * fit.partial_slowdown * (1 + config.fixup_kernel)
        # Workgroups keep their place while they hand over, so each round waits for that.
        seconds += (ceil_div(queued, together) - 1) * level * (1 - config.fixup_kernel)
        if config.fixup_kernel:
            seconds += fit.second_launch_us * 1e-6
        else:
            level += min(work.most_parts, FAN_IN) * part * fit.gathering_slowdown
        seconds += tree_levels(work.most_parts) * level
    return cost.launch_seconds(card) + seconds


def _slice_times(
    product: Product,
    config: GemmConfig,
    tiling: Tiling,
    stages: int,
    card: products.Product,
    fit: Constants,
) -> tuple[float, float]:
    """What a workgroup waits for by itself, and its time on the units that it takes turns on."""
    size, units = product.dtype.bytes, card.compute_units
    loaded = _slice_bytes(product, tiling)
    multiplying = _peak_seconds(product, config, card) * fit.matrix_slowdown
    read = (config.m * tiling.waves_n + config.n * tiling.waves_m) * config.k * size
    reading = cost.instruction_seconds((read + loaded) * units, card) * fit.lds_slowdown
    waste = max(0, _CACHE_LINE / (config.k * size) - 1) * fit.short_row_slowdown
    feeding = _cache_seconds(loaded, card) * fit.cache_slowdown * (1 + waste)

    if product.k * size % VECTOR_BYTES:
        feeding += config.m * config.k * fit.gather_ns * 1e-9
    steps = config.k // config.layers * size / _STEP_BYTES
    issuing = fit.slice_us + steps * fit.step_us
    waiting = fit.fetch_us / max(0.5, stages - 1)
    alone = (issuing + waiting) * 1e-6 + multiplying * max(1, _SIMDS / config.waves)
    return alone, multiplying + reading + feeding


def _peak_seconds(product: Product, config: TiledConfig, card: products.Product) -> float:
    """Of one slice, on one compute unit's matrix units."""
    flops = 2 * config.m * config.n * config.k * card.compute_units
    return flops / cost.matrix_flops_per_second(product.dtype, card)


def _slice_bytes(product: Product, tiling: Tiling) -> int:
    return (tiling.config.m + tiling.config.n) * tiling.config.k * product.dtype.bytes


def _cache_seconds(count: float, card: products.Product) -> float:
    """For the bytes of one compute unit."""
    return cost.memory_seconds(count * card.compute_units, card, working_set=0)


def _resident(tiling: Tiling, product: Product, stages: int, target: Architecture) -> int:
    """How many workgroups a compute unit holds at once."""
    waves = target.occupancy(registers(tiling, product), 0, tiling.threads) * _SIMDS
    lds_bytes = _slice_bytes(product, tiling) * stages + (0 if target.is_amd else _RESERVED_LDS)
    return max(1, min(waves // tiling.config.waves, target.lds_pool_bytes // lds_bytes))
