"""How long attention takes with one config. `benchmarks/fit_attention.py` fits the constants."""

import math
from dataclasses import dataclass, replace

from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.families.attention.resources import Resources, resources_of
from rocfuse.lowering.families.gemm import model as gemm_model
from rocfuse.lowering.tile.partials import tree_levels
from rocfuse.targets import cost
from rocfuse.targets.architectures import SIMDS, Architecture, architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.datatypes import DType

_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Constants:
    """A `slowdown` multiplies a nominal time. Other waves hide a `wait`, but share the rest."""

    start_us: float
    """The wait for the first tile, and for the last store."""
    hold_us: float
    """The wait for queries that go to registers."""
    trip_us: float
    """The wait at the barrier and the row maxima of one trip."""
    latency_us: float
    """No trip takes less than this, divided by the tiles in flight. Warm caches hardly show it."""
    score_wait: float
    """The wait for each score, counted in instructions."""
    lds_wait: float
    matrix_slowdown: float
    score_instructions: float
    rescale_instructions: float
    """The instructions for each sum, on each trip."""
    lockstep_slowdown: float
    """The slowdown of waves that share a SIMD and a barrier, and so want the same unit at once."""
    lds_slowdown: float
    staging_slowdown: float
    """The slowdown of writing a tile to LDS."""
    cache_slowdown: float
    ragged_slowdown: float
    """The slowdown of loads whose rows end inside a sector of a cache line."""
    store_slowdown: float
    join_us: float
    """The time for one thread to take in one sum of one layer."""
    handover_us: float
    """The time for one level of joining the parts of several workgroups."""
    part_us: float
    """The time for one thread to take in one sum of one such part."""
    partial_slowdown: float


NVIDIA = Constants(
    start_us=0.616,
    hold_us=0.141,
    trip_us=0.11,
    latency_us=gemm_model.NVIDIA.latency_us,
    score_wait=6.2,
    lds_wait=1.18,
    matrix_slowdown=0.969,
    score_instructions=6.94,
    rescale_instructions=1.21,
    lockstep_slowdown=1.22,
    lds_slowdown=0.162,
    staging_slowdown=0.708,
    cache_slowdown=0.0685,
    ragged_slowdown=12.4,
    store_slowdown=1.63,
    join_us=0.00402,
    handover_us=1.55,
    part_us=0.00942,
    partial_slowdown=1.34,
)
"""These were fitted on an H200."""
AMD = replace(
    NVIDIA,
    # The GEMM model says where these come from.
    latency_us=gemm_model.AMD.latency_us,
    start_us=NVIDIA.start_us + gemm_model.AMD.latency_us - gemm_model.NVIDIA.latency_us,
    handover_us=NVIDIA.handover_us + gemm_model.AMD.handover_us - gemm_model.NVIDIA.handover_us,
    lds_wait=NVIDIA.lds_wait / 2,
    lds_slowdown=NVIDIA.lds_slowdown / 2,
    staging_slowdown=NVIDIA.staging_slowdown / 2,
    cache_slowdown=gemm_model.AMD.cache_slowdown,
    # Its loads pass through a cache that joins the pieces of a line.
    ragged_slowdown=1,
    # A wave rescales only when a row has a new maximum.
    rescale_instructions=0,
)
"""No AMD GPU has been timed: these come from published measurements, and the rest from the H200."""


def tile_count(product: MatmulShape, config: AttentionConfig) -> int:
    across = ceil_div(product.n, config.columns or product.n)
    return product.batch * ceil_div(product.m, config.m) * across


def modelled_seconds(
    product: MatmulShape, config: AttentionConfig, card: Gpu, fit: Constants | None = None
) -> float:
    """The time of the busiest compute unit. Masks are ignored, but for a causal one."""
    target = architecture(card.arch)
    fit = fit or (AMD if target.is_amd else NVIDIA)
    needs = resources_of(product, config, target)
    queued = ceil_div(tile_count(product, config) * needs.parts, card.processors)
    together = min(queued, needs.resident(config.waves, target))
    trips = _mean_trips(product, config, needs, queued, together)
    trip, ends = _trip(product, config, needs, card, fit), _ends(config, needs, target, card, fit)

    def one_round(count: int) -> float:
        """The time of `count` workgroups that run side by side."""
        return trips * trip.seconds(count) + ends.seconds(count) if count else 0

    rounds, rest = divmod(queued, together)
    return cost.launch_seconds(card) + rounds * one_round(together) + one_round(rest)


def _mean_trips(
    product: MatmulShape, config: AttentionConfig, needs: Resources, queued: int, together: int
) -> float:
    """Over the workgroups of the busiest compute unit. Causal queries are the last of the keys."""
    assert product.scores is not None
    if not product.scores.is_causal:
        return needs.trips
    skipped = max(0, product.scores.queries - max(config.m, config.n)) / (config.n * needs.parts)
    # Long tiles start first, and only those that have to queue can even out the compute units.
    share = 1 - 1 / queued if queued == together else 1
    return max(needs.trips / queued, needs.trips - share * skipped / 2)


@dataclass(frozen=True)
class _Stretch:
    """A part of a workgroup's time, by what it has to share with its neighbours."""

    wait: float
    shared: float
    """Its use of the compute unit's LDS and its path to memory."""
    on_a_simd: float
    """One wave's use of its SIMD."""
    waves: int
    least: float = 0

    def seconds(self, workgroups: int) -> float:
        waves = ceil_div(workgroups * self.waves, SIMDS)
        return max(self.least, self.wait + workgroups * self.shared + waves * self.on_a_simd)


def _trip(
    product: MatmulShape, config: AttentionConfig, needs: Resources, card: Gpu, fit: Constants
) -> _Stretch:
    assert product.scores is not None
    is_loop, scores = needs.trips > 1, needs.rows * needs.keys
    lane, rate = _lane_seconds(card), cost.matrix_flops_per_second(product.dtype, card)
    multiplying = 2 * scores * (needs.depth + needs.columns) * card.processors * SIMDS / rate
    instructions = scores * fit.score_instructions
    instructions += is_loop * needs.rows * needs.columns * fit.rescale_instructions
    computing = multiplying * fit.matrix_slowdown + instructions * SIMDS * lane
    is_ragged = math.gcd(product.scores.depth, product.n) * product.dtype.bytes % _SECTOR_BYTES
    loading = cost.cache_seconds(needs.tile_bytes, card) * fit.cache_slowdown
    through_lds = config.waves * needs.read_bytes * fit.lds_slowdown
    through_lds += needs.tile_bytes * fit.staging_slowdown
    waits = scores * SIMDS * fit.score_wait + needs.read_bytes * fit.lds_wait
    return _Stretch(
        is_loop * fit.trip_us * 1e-6 + waits * lane,
        through_lds * lane + loading * (fit.ragged_slowdown if is_ragged else 1),
        computing * (fit.lockstep_slowdown if config.waves > SIMDS else 1),
        config.waves,
        is_loop * fit.latency_us * 1e-6 / max(1, needs.stages - 1),
    )


def _ends(
    config: AttentionConfig, needs: Resources, target: Architecture, card: Gpu, fit: Constants
) -> _Stretch:
    """The time before the first trip and after the last."""
    sums = config.m * needs.columns
    own = sums / (config.waves * target.wave_size)
    joining_us = own * config.layers * fit.join_us if config.layers > 1 else 0
    wait_us = fit.start_us + config.hold_queries * fit.hold_us + joining_us
    storing = fit.store_slowdown
    if needs.parts > 1:
        wait_us += tree_levels(needs.parts) * fit.handover_us + own * needs.parts * fit.part_us
        storing += fit.partial_slowdown
    shared = cost.cache_seconds(sums * DType.F32.bytes, card) * storing
    return _Stretch(wait_us * 1e-6, shared, joining_us * 1e-6, config.waves)


def _lane_seconds(card: Gpu) -> float:
    """The time that one lane's instruction takes of a whole compute unit."""
    return cost.instruction_seconds(card.processors, card)
