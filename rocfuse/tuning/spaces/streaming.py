"""Shapes of workgroups for maps, transposes and reductions.

Their model is coarse: memory, or else the latency of each thread's loads. It only serves to leave
out configs that idle most of the GPU.
"""

import itertools
from collections.abc import Iterator

from rocfuse.dialects.perf_config import ElementwiseConfig, ReductionConfig, TransposeConfig
from rocfuse.lowering.access import ceil_div, power_of_two_above
from rocfuse.lowering.kernel_graph import KernelGraph
from rocfuse.targets import cost
from rocfuse.targets.architectures import MOST_THREADS, VECTOR_BYTES, architecture
from rocfuse.targets.products import Product

_THREADS = (64, 128, 256, 512, 1024)
_LOAD_SECONDS = 0.1e-6
_ROUND_SECONDS = 0.4e-6
_EXCHANGE_SECONDS = 0.03e-6


def elementwise_space(
    graph: KernelGraph, card: Product
) -> Iterator[tuple[ElementwiseConfig, float]]:
    size = max(tensor.size for tensor in graph.result_types)
    for threads, each in itertools.product(_THREADS, (1, 2, 4, 8, 16, 32)):
        if threads * each < 2 * size:
            config = ElementwiseConfig(threads * each, waves=_waves(threads, card))
            workgroups = ceil_div(size, config.tile)
            yield config, _seconds(graph, card, workgroups, threads, ceil_div(each, 8))


def transpose_space(graph: KernelGraph, card: Product) -> Iterator[tuple[TransposeConfig, float]]:
    size, sides = max(tensor.size for tensor in graph.result_types), (8, 16, 32, 64, 128, 256)
    for read, write, threads in itertools.product(sides, sides, _THREADS[:-1]):
        if threads <= read * write < 2 * size:
            config = TransposeConfig(read, write, _waves(threads, card))
            workgroups, loads = ceil_div(size, read * write), ceil_div(read * write, threads * 8)
            yield config, _seconds(graph, card, workgroups, threads, loads)


def reduction_space(graph: KernelGraph, card: Product) -> Iterator[tuple[ReductionConfig, float]]:
    if (product := graph.product) is not None:
        count, length, dtype = product.batch * product.m * product.n, product.k, product.dtype
    else:
        rows = next(iter(graph.reductions.values()))
        count, length, dtype = rows.count, rows.length, rows.dtype
    vectors = [n for n in (1, 2, 4, 8) if length % n == 0 and n * dtype.bytes <= VECTOR_BYTES]
    for vector, threads, doublings in itertools.product(vectors, _THREADS, range(11)):
        if (lanes := 2**doublings) <= min(threads, power_of_two_above(length // vector)):
            config = ReductionConfig(lanes, vector, _waves(threads, card))
            workgroups, loads = ceil_div(count * lanes, threads), ceil_div(length, lanes * vector)
            seconds = _seconds(graph, card, workgroups, threads, loads)
            yield config, seconds + doublings * _EXCHANGE_SECONDS


def roofline_seconds(graph: KernelGraph, card: Product) -> float:
    traffic = sum(tensor.bytes for tensor in (*graph.argument_types, *graph.result_types))
    return cost.seconds(cost.Work(bytes=traffic), card)


def _waves(threads: int, card: Product) -> int:
    return threads // architecture(card.arch).wave_size


def _seconds(graph: KernelGraph, card: Product, workgroups: int, threads: int, loads: int) -> float:
    rounds = ceil_div(ceil_div(workgroups, card.compute_units) * threads, 2 * MOST_THREADS)
    latency = cost.launch_seconds(card) + rounds * (_ROUND_SECONDS + loads * _LOAD_SECONDS)
    return max(latency, roofline_seconds(graph, card))
