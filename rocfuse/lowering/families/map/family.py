"""The record of the map family, with its default and the configs that the tuner tries."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from rocfuse.dialects.perf_config import Config, ElementwiseConfig, TransposeConfig
from rocfuse.elements.terms import Dot, Fold
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above, power_of_two_below
from rocfuse.lowering.analysis.formulas import Formulas, map_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families import streaming
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.map.elementwise import Elementwise, is_cached, natural_vector
from rocfuse.lowering.families.map.transpose import Transpose, TransposePlan, plan_transpose
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import CACHE_LINE, VECTOR_BYTES, Architecture
from rocfuse.targets.products import Gpu, typical_gpu
from rocfuse.types.extents.symbolic import Symbolic, symbols_in, typical
from rocfuse.types.extents.values import Values

MapConfig = ElementwiseConfig | TransposeConfig
_THREADS = 256
_ROUNDS = 32
"""With this many workgroups for each compute unit, half as many still fill the GPU."""


class MapFamily(Family[MapConfig]):
    configs = (ElementwiseConfig, TransposeConfig)

    def accepts(self, graph: KernelGraph) -> bool:
        return True

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        if plain_abi and graph.kind == "elementwise":
            return ElementwiseConfig()  # hip-ep's fixed config
        formulas = map_formulas(graph)
        if (plan := plan_transpose(graph, formulas)) is not None:
            return transpose_config(plan, target)
        return elementwise_config(formulas, target)

    def schedule(
        self, graph: KernelGraph, config: MapConfig, target: Architecture, fast: bool
    ) -> Schedule:
        formulas = map_formulas(graph)
        plan = plan_transpose(graph, formulas)
        if isinstance(config, ElementwiseConfig):
            if plan is not None and (turned := _as_transpose(config, plan, target)):
                return Transpose(plan, turned, target)
            return Elementwise(formulas, config, target)
        if plan is None:
            raise Error("it reads no input across its results")
        return Transpose(plan, config, target)

    def with_waves(
        self, graph: KernelGraph, config: MapConfig, waves: int, target: Architecture
    ) -> Config | None:
        return replace(config, waves=min(config.waves, waves))

    def space(
        self, graph: KernelGraph, default: MapConfig, card: Gpu, values: Values
    ) -> Iterable[tuple[MapConfig, float]]:
        space = _transpose_space if isinstance(default, TransposeConfig) else _elementwise_space
        return space(graph, card, values)


def _as_transpose(
    config: ElementwiseConfig, plan: TransposePlan, target: Architecture
) -> TransposeConfig | None:
    """`elem:` fixes the grid, so a transpose goes through LDS only if such tiles cover it."""
    if symbols_in(plan.along.extent, plan.across.extent):
        return None
    shapes = [
        (config.tile // write, write)
        for write in range(2, min(config.tile // 2, plan.along.extent, 256) + 1)
        if config.tile % write == 0
        and plan.along.extent % write == 0
        and plan.across.extent % (config.tile // write) == 0
    ]
    staged_bytes = config.tile * sum(term.dtype.bytes for term in plan.staged)
    fits = staged_bytes <= target.lds_bytes // 2 and config.tile <= 1024 * config.waves
    return TransposeConfig(*max(shapes, key=min), config.waves) if shapes and fits else None


def _elementwise_space(
    graph: KernelGraph, card: Gpu, values: Values
) -> Iterator[tuple[ElementwiseConfig, float]]:
    size, roofline = _largest_result(graph, values), streaming.roofline_seconds(graph, card, values)
    for threads, each in itertools.product(streaming.THREADS, (1, 2, 4, 8, 16, 32)):
        if threads * each < 2 * size:
            config = ElementwiseConfig(threads * each, waves=streaming.waves(threads, card))
            workgroups = ceil_div(size, config.tile)
            yield config, streaming.seconds(roofline, card, workgroups, threads, ceil_div(each, 8))


def _transpose_space(
    graph: KernelGraph, card: Gpu, values: Values
) -> Iterator[tuple[TransposeConfig, float]]:
    size, roofline = _largest_result(graph, values), streaming.roofline_seconds(graph, card, values)
    sides = (8, 16, 32, 64, 128, 256)
    for read, write, threads in itertools.product(sides, sides, streaming.THREADS[:-1]):
        if threads <= read * write < 2 * size:
            config = TransposeConfig(read, write, streaming.waves(threads, card))
            workgroups, loads = ceil_div(size, read * write), ceil_div(read * write, threads * 8)
            yield config, streaming.seconds(roofline, card, workgroups, threads, loads)


def _largest_result(graph: KernelGraph, values: Values) -> int:
    return max(tensor.at(values).size for tensor in graph.result_types)


def elementwise_config(formulas: Formulas, architecture: Architecture) -> ElementwiseConfig:
    [element] = formulas.space
    vector = natural_vector(formulas)
    heaviest = max(formulas.loads, key=access.footprint, default=None)
    if heaviest is not None and any(isinstance(t, Fold | Dot) for t in formulas.terms):
        # Where a window's taps are not vectors, threads side by side coalesce best.
        vector = access.vector_width(heaviest.offset, element, vector, aligned=False)
    threads, units = 4 * architecture.wave_size, typical_gpu(architecture.name).compute_units
    while threads > 64 and typical(element.extent) < threads * vector * units:
        threads //= 2
    # Two vectors of a thread share their loads of scales, which would otherwise outnumber theirs.
    is_large = typical(element.extent) >= _ROUNDS * threads * vector * units
    scales = [
        x for x in formulas.loads if is_cached(x, element) and access.runs_along(x.offset, element)
    ]
    turns = 2 if is_large and scales else 1
    return ElementwiseConfig(threads * vector * turns, waves=threads // architecture.wave_size)


def transpose_config(plan: TransposePlan, architecture: Architecture) -> TransposeConfig:
    """Give each thread two vectors, which leaves enough LDS for full occupancy."""
    staged_bytes = sum(term.dtype.bytes for term in plan.staged)
    size = power_of_two_below(_THREADS * 2 * VECTOR_BYTES // staged_bytes)
    size = min(size, _THREADS * 4 * min(plan.read_vector, plan.write_vector))
    # A tile is cut down to an extent only if that is fixed.
    across, along = (
        size if isinstance(v.extent, Symbolic) else v.extent for v in (plan.across, plan.along)
    )
    write = min(
        CACHE_LINE // VECTOR_BYTES * plan.write_vector, power_of_two_below(math.isqrt(size))
    )
    if along < write:
        write = along
    read = power_of_two_below(size // write)
    if across < read:
        read = across
        if write != along:
            write = min(power_of_two_below(size // read), power_of_two_above(along))
    return TransposeConfig(read, write, waves=_THREADS // architecture.wave_size)
