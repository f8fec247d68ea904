"""The lanes, vectors and workgroup sizes that the tuner tries for a reduction."""

import itertools
from collections.abc import Iterator

from rocfuse.dialects.perf_config import ReductionConfig
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.families import streaming
from rocfuse.targets.architectures import VECTOR_BYTES
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.values import Values, substitute

_EXCHANGE_SECONDS = 0.03e-6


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
    roofline = streaming.roofline_seconds(graph, card, values)
    for vector, threads, doublings in itertools.product(vectors, streaming.THREADS, range(11)):
        if (lanes := 2**doublings) <= min(threads, power_of_two_above(ceil_div(length, vector))):
            config = ReductionConfig(lanes, vector, streaming.waves(threads, card))
            workgroups, loads = ceil_div(count * lanes, threads), ceil_div(length, lanes * vector)
            seconds = streaming.seconds(roofline, card, workgroups, threads, loads)
            yield config, seconds + doublings * _EXCHANGE_SECONDS
