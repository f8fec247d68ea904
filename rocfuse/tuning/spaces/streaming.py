"""Shapes of workgroups for maps, transposes and reductions.

Their model is coarse: memory, or else the latency of each thread's loads. It only serves to leave
out configs that idle most of the GPU.
"""

import itertools
from collections.abc import Iterator

from rocfuse.dialects.perf_config import ElementwiseConfig, ReductionConfig, TransposeConfig
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.targets import cost
from rocfuse.targets.architectures import MOST_THREADS, VECTOR_BYTES, architecture
from rocfuse.targets.products import Gpu
from rocfuse.tuning.shapes import Values
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.values import substitute

_THREADS = (64, 128, 256, 512, 1024)
_LOAD_SECONDS = 0.1e-6
_ROUND_SECONDS = 0.4e-6
_EXCHANGE_SECONDS = 0.03e-6


def elementwise_space(
    graph: KernelGraph, card: Gpu, values: Values
) -> Iterator[tuple[ElementwiseConfig, float]]:
    size, roofline = _largest_result(graph, values), roofline_seconds(graph, card, values)
    for threads, each in itertools.product(_THREADS, (1, 2, 4, 8, 16, 32)):
        if threads * each < 2 * size:
            config = ElementwiseConfig(threads * each, waves=_waves(threads, card))
            workgroups = ceil_div(size, config.tile)
            yield config, _seconds(roofline, card, workgroups, threads, ceil_div(each, 8))


def transpose_space(
    graph: KernelGraph, card: Gpu, values: Values
) -> Iterator[tuple[TransposeConfig, float]]:
    size, roofline = _largest_result(graph, values), roofline_seconds(graph, card, values)
    sides = (8, 16, 32, 64, 128, 256)
    for read, write, threads in itertools.product(sides, sides, _THREADS[:-1]):
        if threads <= read * write < 2 * size:
            config = TransposeConfig(read, write, _waves(threads, card))
            workgroups, loads = ceil_div(size, read * write), ceil_div(read * write, threads * 8)
            yield config, _seconds(roofline, card, workgroups, threads, loads)


def reduction_space(
    graph: KernelGraph, card: Gpu, values: Values
) -> Iterator[tuple[ReductionConfig, float]]:
    if (product := graph.product) is not None:
        count, length, dtype = product.batch * product.m * product.n, product.k, product.dtype
    else:
        rows = next(iter(graph.reductions.values()))
        count, length, dtype = rows.count, rows.length, rows.dtype
    vectors = [n for n in (1, 2, 4, 8) if n * dtype.bytes <= VECTOR_BYTES]
    if not symbols_in(length):  # or else the last chunk is masked anyway
        vectors = [n for n in vectors if length % n == 0]
    count, length = substitute(count, values), substitute(length, values)
    roofline = roofline_seconds(graph, card, values)
    for vector, threads, doublings in itertools.product(vectors, _THREADS, range(11)):
        if (lanes := 2**doublings) <= min(threads, power_of_two_above(ceil_div(length, vector))):
            config = ReductionConfig(lanes, vector, _waves(threads, card))
            workgroups, loads = ceil_div(count * lanes, threads), ceil_div(length, lanes * vector)
            seconds = _seconds(roofline, card, workgroups, threads, loads)
            yield config, seconds + doublings * _EXCHANGE_SECONDS


def roofline_seconds(graph: KernelGraph, card: Gpu, values: Values) -> float:
    traffic = sum(tensor.bytes for tensor in (*graph.argument_types, *graph.result_types))
    return cost.seconds(cost.Work(bytes=substitute(traffic, values)), card)


def _largest_result(graph: KernelGraph, values: Values) -> int:
    return max(tensor.at(values).size for tensor in graph.result_types)


def _waves(threads: int, card: Gpu) -> int:
    return threads // architecture(card.arch).wave_size


def _seconds(roofline: float, card: Gpu, workgroups: int, threads: int, loads: int) -> float:
    rounds = ceil_div(ceil_div(workgroups, card.compute_units) * threads, 2 * MOST_THREADS)
    latency = cost.launch_seconds(card) + rounds * (_ROUND_SECONDS + loads * _LOAD_SECONDS)
    return max(latency, roofline)
