"""The tiles and workgroup sizes that the tuner tries for a map."""

import itertools
from collections.abc import Iterator

from rocfuse.dialects.perf_config import (
    ElementwiseConfig,
    TransposeConfig,
)
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.families import streaming
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.values import Values


def elementwise_space(
    graph: KernelGraph, card: Gpu, values: Values
) -> Iterator[tuple[ElementwiseConfig, float]]:
    size, roofline = _largest_result(graph, values), streaming.roofline_seconds(graph, card, values)
    for threads, each in itertools.product(streaming.THREADS, (1, 2, 4, 8, 16, 32)):
        if threads * each < 2 * size:
            config = ElementwiseConfig(threads * each, waves=streaming.waves(threads, card))
            workgroups = ceil_div(size, config.tile)
            yield config, streaming.seconds(roofline, card, workgroups, threads, ceil_div(each, 8))


def transpose_space(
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
