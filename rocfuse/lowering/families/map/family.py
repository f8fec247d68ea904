"""The record of the map family, with the configs that the tuner tries."""

import itertools
from collections.abc import Iterable, Iterator

from rocfuse.dialects.perf_config import Config, ElementwiseConfig, TransposeConfig
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.analysis.formulas import map_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families import streaming
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.map.defaults import elementwise_config, transpose_config
from rocfuse.lowering.families.map.elementwise import Elementwise
from rocfuse.lowering.families.map.transpose import Transpose, TransposePlan, plan_transpose
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.values import Values

MapConfig = ElementwiseConfig | TransposeConfig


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
