"""The record of the family that has a norm over channels behind a depthwise convolution."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from rocfuse.dialects.perf_config import Config, NormedWindowConfig
from rocfuse.elements.spaces import Rows
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.analysis.channel_rows import ChannelRows, channel_rows_of, feeds_rows
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.reduction.defaults import reduction_config
from rocfuse.lowering.families.reduction.family import ReductionFamily
from rocfuse.lowering.families.window import model
from rocfuse.lowering.families.window.family import halved
from rocfuse.lowering.families.window.normed import NormedWindow
from rocfuse.lowering.families.window.shape import WindowShape
from rocfuse.lowering.families.window.stencil import Stencil
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture, architecture
from rocfuse.targets.products import Gpu, typical_gpu
from rocfuse.types.extents.values import Values


class NormedWindowFamily(Family[NormedWindowConfig]):
    configs = (NormedWindowConfig,)
    refusal = f"a convolution with a norm behind it needs '{NormedWindowConfig.prefix}'"

    def accepts(self, graph: KernelGraph) -> bool:
        return bool(graph.reductions and graph.contraction and feeds_rows(graph.contraction.op))

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        fused = _fused(graph)
        best = _best(_shape(fused).typical, fused.rows.typical, typical_gpu(target.name))
        if best is None:
            raise Error("no workgroup can hold all the channels of a pixel")
        return best[0]

    def schedule(
        self, graph: KernelGraph, config: NormedWindowConfig, target: Architecture, fast: bool
    ) -> Schedule:
        fused = _fused(graph)
        norm = reduction_config(fused.rows, target)
        return NormedWindow(graph, _stencil(fused), config, norm, target)

    def variants(
        self, graph: KernelGraph, values: Values, target: Architecture
    ) -> list[KernelVariant]:
        """The norm's own sizes decide its config, and so its bits."""
        return ReductionFamily().variants(graph, values, target)

    def leaner(
        self, graph: KernelGraph, config: NormedWindowConfig, target: Architecture
    ) -> Config:
        return halved(config, ("rows", "columns"))

    def space(
        self, graph: KernelGraph, default: NormedWindowConfig, card: Gpu, values: Values
    ) -> Iterator[tuple[NormedWindowConfig, float]]:
        fused = _fused(graph)
        return _timed(_shape(fused).at(values).typical, fused.rows.typical, card)


def saves_time(fused: ChannelRows, card: Gpu, *, image_keeps_layout: bool) -> bool:
    """Whether one kernel beats two, once the image and the weights are channels-last."""
    shape = _shape(fused).typical
    if image_keeps_layout and not shape.reads_along_channels:
        return False
    shape = replace(shape, reads_along_channels=True, has_weight_vectors=True)
    best = _best(shape, fused.rows.typical, card)
    return best is not None and best[1] < model.separate_seconds(shape, card)


def _fused(graph: KernelGraph) -> ChannelRows:
    if (fused := channel_rows_of(graph)) is None:
        raise Error("its rows are not the channels of a depthwise convolution's pixels")
    return fused


def _stencil(fused: ChannelRows) -> Stencil:
    assert fused.front.contraction is not None
    return Stencil.of(fused.front, fused.front.contraction)


def _shape(fused: ChannelRows) -> WindowShape:
    return replace(WindowShape.of(_stencil(fused)), writes_along_channels=True)


def _timed(shape: WindowShape, rows: Rows, card: Gpu) -> Iterator[tuple[NormedWindowConfig, float]]:
    target = architecture(card.arch)
    team = reduction_config(rows, target).lanes
    for block in model.candidates(shape, target.wave_size):
        vectors = shape.channels // block.vector
        counts = {ceil_div(n * vectors, target.wave_size) for n in (1, 2, 4, 8, 16)}
        step = ceil_div(team, target.wave_size)
        for waves in sorted({ceil_div(n, step) * step for n in counts if n <= 16}):
            if time := model.normed_seconds(shape, replace(block, waves=waves), card):
                sides = block.vector, block.rows, block.columns
                yield NormedWindowConfig(*sides, block.unroll, waves), time


@lru_cache(maxsize=256)
def _best(shape: WindowShape, rows: Rows, card: Gpu) -> tuple[NormedWindowConfig, float] | None:
    timed = _timed(shape, rows, card)
    return min(timed, key=lambda x: (model.loops_briefly(shape, x[0].unroll), x[1]), default=None)
