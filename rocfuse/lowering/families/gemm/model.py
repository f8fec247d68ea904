"""How long a tiled product takes with one config. `benchmarks/fit_model.py` fits the constants."""

from dataclasses import dataclass, replace
from functools import lru_cache

from rocfuse.dialects.perf_config import GemmConfig, TiledConfig
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.families.gemm.resources import Resources, usual_resources
from rocfuse.lowering.tile.distribution import StreamK, distribution_of
from rocfuse.lowering.tile.partials import FAN_IN, tree_levels
from rocfuse.lowering.tile.patch import Patch
from rocfuse.targets import cost, products
from rocfuse.targets.architectures import (
    CACHE_LINE,
    SIMDS,
    VECTOR_BYTES,
    Architecture,
    architecture,
)
from rocfuse.types.datatypes import DType

_STEP_BYTES = 32
_USUAL_BANKS = 32
_REQUANTIZING = 1.75
"""How much longer a lone wave takes over an 8-bit product's epilogue than over a bias."""


@dataclass(frozen=True)
class Constants:
    """A `slowdown` multiplies a nominal time. It is under 1 where other work hides some of it."""

    wave_us: float
    """The time to start one wave."""
    fetch_us: float
    """What a load's latency costs a pipeline of two stages. It is assumed, since times with warm
    caches hardly show it, and a model's weights come from memory."""
    latency_us: float
    """No slice takes less than this, divided by the number of slices in flight."""
    slice_us: float
    """The time of one barrier and one turn of the loop."""
    step_us: float
    """The time of one matrix instruction in a chain along K."""
    gather_ns: float
    """The time to load one element of a left operand whose unaligned rows give no vectors."""
    matrix_slowdown: float
    cache_slowdown: float
    short_row_slowdown: float
    """The slowdown when the rows of a slice use only part of a cache line."""
    lds_slowdown: float
    held_slowdown: float
    """The extra LDS time of a slice that is written there from registers."""
    uneven_slowdown: float
    """The slowdown of a tile whose width is not a power of two."""
    prefetched_slowdown: float
    """The slowdown of a sum whose slices are all requested before the first is used."""
    result_us: float
    """The epilogue's time for one element of one thread."""
    store_slowdown: float
    layers_us: float
    """The time to add the layers' sums, on top of their LDS time."""
    handover_us: float
    """The time for one level of adding partial sums."""
    partial_slowdown: float
    gathering_slowdown: float
    second_launch_us: float
    """The cost of a second launch, on top of `handover_us`."""
    patch_us: float
    """The wait for each patch after the first, which only other workgroups can hide."""
    patch_fetch_us: float
    """Takes the place of `fetch_us` where a slice loads only filters."""
    patch_slowdown: float
    """The slowdown of a slice whose left operand is a patch."""
    patch_cache_slowdown: float
    """Takes the place of `cache_slowdown` for a patch, which is read for the first time."""
    patch_gather_us: float
    """A thread's wait for one element of a patch or its filters, if channels give no vectors."""


NVIDIA = Constants(
    wave_us=0.0743,
    fetch_us=0.12,
    latency_us=0.2,
    slice_us=0.0233,
    step_us=0.00753,
    gather_ns=0.203,
    matrix_slowdown=0.464,
    cache_slowdown=0.224,
    short_row_slowdown=0.604,
    lds_slowdown=0.517,
    held_slowdown=1.0,
    uneven_slowdown=1.12,
    prefetched_slowdown=0.775,
    result_us=0.0149,
    store_slowdown=0.355,
    layers_us=0.0919,
    handover_us=0.919,
    partial_slowdown=2.32,
    gathering_slowdown=0.39,
    second_launch_us=0.000335,
    patch_us=0.186,
    patch_fetch_us=0.0321,
    patch_slowdown=1.06,
    patch_cache_slowdown=1.07,
    patch_gather_us=0.01,
)
"""These were fitted on an H200."""
AMD = replace(
    NVIDIA,
    # AMD's Gluon tutorial gains from 774 to 1,113 TFLOP/s on gfx950 by prefetching a 256x256x64
    # slice. That takes 0.85 µs off each slice.
    latency_us=0.85,
    # With this, large products come out near the 60% of the data sheet that the best kernels reach.
    matrix_slowdown=0.6,
    # These count in the time of a vector lane, and a CU has half an SM's lanes for the same LDS.
    lds_slowdown=NVIDIA.lds_slowdown / 2,
    held_slowdown=NVIDIA.held_slowdown / 2,
    # ETX measured 0.87 µs for an atomic ticket on an MI300X, and 0.8 from producer to consumer.
    handover_us=1.67,
    # ETX measured 1.6 µs for a launch there.
    second_launch_us=1.6,
    # A patch is one more load to wait for.
    patch_us=0.85,
)
"""No AMD GPU has been timed: these come from published measurements, and the rest from the H200."""


def constants_for(target: Architecture) -> Constants:
    return AMD if target.is_amd else NVIDIA


def patch_of(product: MatmulShape, config: GemmConfig) -> Patch | None:
    shape = config.m, config.patch_width, config.patch_channels
    return _patch(product.window, *shape) if config.patch_width else None


_patch = lru_cache(maxsize=256)(Patch.of)  # a patch remembers its sizes


def tile_count(product: MatmulShape, config: GemmConfig) -> int:
    down = ceil_div(product.m, config.m)
    if patch := patch_of(product, config):
        # Sizes between those of two dynamic shapes keep the window of one.
        down = ceil_div(patch.tiles * product.m, patch.window.pixels)
    return product.batch * down * ceil_div(product.n, config.n)


def part_count(product: MatmulShape, config: GemmConfig) -> int:
    """The slices or patches of one sum, which workgroups can share out."""
    patch = patch_of(product, config)
    return patch.count if patch else ceil_div(product.k, config.k)


def loop_length(product: MatmulShape, config: GemmConfig) -> int:
    """The slices in the longest run of the pipeline."""
    if patch := patch_of(product, config):
        return ceil_div(patch.depth, config.k)
    return ceil_div(part_count(product, config), config.split_k)


def is_aligned(product: MatmulShape) -> bool:
    """Whether rows along K can be loaded as vectors."""
    return product.k * product.dtype.bytes % VECTOR_BYTES == 0


def resources_for(
    product: MatmulShape, config: GemmConfig, slices: int, target: Architecture
) -> Resources:
    # Beyond its stages the length of a loop makes no difference, so many products share an answer.
    slices = min(slices, config.stages + 1)
    if patch := patch_of(product, config):
        has_vectors = _has_vectors(patch, product.dtype)
        return usual_resources(config, product.dtype, slices, has_vectors, target, patch)
    return usual_resources(config, product.dtype, slices, is_aligned(product), target)


def modelled_seconds(
    product: MatmulShape, config: GemmConfig, card: products.Gpu, fit: Constants | None = None
) -> float:
    """The time of the busiest compute unit."""
    target = architecture(card.arch)
    fit = fit or constants_for(target)
    work = distribution_of(config, tile_count(product, config), part_count(product, config))
    if isinstance(work, StreamK):
        workgroups, slices = work.workgroups, work.stretch
        segments = ceil_div(work.stretch, work.slices) + (work.most_parts > 1)
    else:
        workgroups = min(config.workgroups or work.slots, work.slots)
        segments = ceil_div(work.slots, workgroups)
        slices = segments * work.longest
    patch = patch_of(product, config)
    longest = loop_length(product, config) if patch else work.longest
    slices *= longest if patch else 1
    needs = resources_for(product, config, longest, target)
    stages, queued = needs.staging.stages, ceil_div(workgroups, card.processors)
    together = min(queued, _resident(needs, target))
    alone, shared = _slice_times(product, config, needs, card, fit)
    if patch:
        waiting, loading = _patch_times(patch, work.longest, product.dtype, needs, card, fit)
        alone, shared = alone + waiting / longest, shared + loading / longest
    latency = fit.latency_us * 1e-6 / max(1, needs.staging.slices_in_flight)
    slowdown = fit.uneven_slowdown if config.n.bit_count() > 1 else 1
    is_prefetched = stages > longest and not needs.staging.holds
    # A gather that is fetched whole is spared the index arithmetic of a loop.
    is_prefetched |= needs.staging.is_whole and not is_aligned(product)
    slowdown *= fit.patch_slowdown if patch else fit.prefetched_slowdown if is_prefetched else 1
    tile, peak = cost.cache_seconds(config.m * config.n, card), _peak_seconds(product, config, card)
    exchanging = cost.instruction_seconds(2 * needs.layers.lds_bytes * card.processors, card)

    waits = _REQUANTIZING if product.dtype.bytes == 1 else 1

    def one_round(count: int) -> float:
        """The time of `count` workgroups that run side by side."""
        one_slice = max((alone + count * shared) * slowdown, count * peak, latency)
        waves = count * config.waves
        results = config.m * config.n / needs.layers.one.threads * max(waits, waves / (4 * SIMDS))
        ends = (waves * fit.wave_us + results * fit.result_us) * 1e-6
        storing = count * tile * product.dtype.bytes * fit.store_slowdown
        adding = fit.layers_us * 1e-6 + count * exchanging if config.layers > 1 else 0
        return slices * one_slice + segments * (ends + storing + adding)

    rounds, rest = divmod(queued, together)
    seconds = rounds * one_round(together) + (one_round(rest) if rest else 0)
    if work.most_parts > 1:
        part, level = tile * needs.layers.dtype.bytes, fit.handover_us * 1e-6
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
    product: MatmulShape, config: GemmConfig, needs: Resources, card: products.Gpu, fit: Constants
) -> tuple[float, float]:
    """Return a slice's time as the workgroup's own wait, and its use of shared units."""
    size, layer, staging = product.dtype.bytes, needs.layers.one, needs.staging
    loaded = (config.n if config.patch_width else config.m + config.n) * config.k * size
    multiplying = _peak_seconds(product, config, card) * fit.matrix_slowdown
    slots = layer.tiles_m * layer.unit.a_slots + layer.tiles_n * layer.unit.b_slots
    read = slots * size * layer.threads * (needs.layers.depth // layer.unit.k)
    if config.patch_width:  # lines of whole vectors make narrower reads conflict
        read *= ceil_div(VECTOR_BYTES, layer.unit.a_slots * size)
    through_lds = (read + loaded) * fit.lds_slowdown + staging.holds * loaded * fit.held_slowdown
    through_lds *= _USUAL_BANKS / architecture(card.arch).lds_banks
    # In ping-pong, one wave's time in LDS is its partner's time at the matrix unit.
    reading = (
        0
        if needs.plays_ping_pong
        else cost.instruction_seconds(through_lds * card.processors, card)
    )
    waste = max(0, CACHE_LINE / (config.k * size) - 1) * fit.short_row_slowdown
    feeding = cost.cache_seconds(loaded, card) * fit.cache_slowdown * (1 + waste)

    if not is_aligned(product) and not config.patch_width:
        feeding += config.m * config.k * fit.gather_ns * 1e-9
    steps = config.k // config.layers * size / _STEP_BYTES
    issuing = fit.slice_us * (2 if staging.buffers == 1 else 1) + steps * fit.step_us
    fetching = fit.patch_fetch_us if config.patch_width else fit.fetch_us
    waiting = fetching / max(0.5, staging.slices_in_flight)
    alone = (issuing + waiting) * 1e-6 + multiplying * max(1, SIMDS / config.waves)
    return alone, multiplying + reading + feeding


def _patch_times(
    patch: Patch, count: int, dtype: DType, needs: Resources, card: products.Gpu, fit: Constants
) -> tuple[float, float]:
    """Return the time of each of `count` patches, as a wait and as a use of shared units."""
    tiling, size = needs.layers.one, patch.cells * patch.channels * dtype.bytes
    waiting = fit.patch_us * 1e-6 * (1 - 1 / count)
    if not _has_vectors(patch, dtype):
        gathered = (patch.cells + patch.taps * tiling.config.n) * patch.loads_in_a_cell
        waiting += gathered / tiling.threads * fit.patch_gather_us * 1e-6
    return waiting, cost.cache_seconds(size, card) * fit.patch_cache_slowdown


def _has_vectors(patch: Patch, dtype: DType) -> bool:
    return patch.window.channels * dtype.bytes % VECTOR_BYTES == 0


def _peak_seconds(product: MatmulShape, config: TiledConfig, card: products.Gpu) -> float:
    """The time that one compute unit's matrix units need for one slice."""
    flops = 2 * config.m * config.n * config.k * card.processors
    return flops / cost.matrix_flops_per_second(product.dtype, card)


def _resident(needs: Resources, target: Architecture) -> int:
    """How many workgroups a compute unit holds at once."""
    tiling = needs.layers.one
    waves = target.occupancy(needs.registers, 0, tiling.threads) * SIMDS
    lds_bytes = needs.lds_bytes + target.reserved_lds_bytes
    return max(1, min(waves // tiling.config.waves, target.lds_pool_bytes // lds_bytes))
