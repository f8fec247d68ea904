"""The record of the reduction family, with the configs that the tuner tries."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from rocfuse.dialects.perf_config import Config, ReductionConfig
from rocfuse.elements.monoids import MAXIMUM, MINIMUM
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above
from rocfuse.lowering.analysis.formulas import row_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families import streaming
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.reduction.defaults import reduction_config
from rocfuse.lowering.families.reduction.matrix_vector import MatrixVector
from rocfuse.lowering.families.reduction.schedule import Reduction
from rocfuse.lowering.variants.sizes import ladder
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.targets.architectures import SIMDS, VECTOR_BYTES, Architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.values import Values, substitute

_EXCHANGE_SECONDS = 0.03e-6


class ReductionFamily(Family[ReductionConfig]):
    configs = (ReductionConfig,)

    def accepts(self, graph: KernelGraph) -> bool:
        return bool(graph.reductions)

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        return reduction_config(next(iter(graph.reductions.values())), target)

    def schedule(
        self, graph: KernelGraph, config: ReductionConfig, target: Architecture, fast: bool
    ) -> Schedule:
        return (MatrixVector if graph.contraction else Reduction)(graph, config, target)

    def variants(
        self, graph: KernelGraph, values: Values, target: Architecture
    ) -> list[KernelVariant]:
        rows = next(iter(graph.reductions.values())).at(values)
        return ladder(rows.count * rows.length, lambda at: reduction_config(rows.at(at), target))

    def with_waves(
        self, graph: KernelGraph, config: ReductionConfig, waves: int, target: Architecture
    ) -> Config | None:
        """The order of a sum depends only on how many elements make a chunk."""
        waves = waves if graph.contraction else min(max(config.waves, SIMDS), waves)
        lanes = min(config.lanes, waves * target.wave_size)
        chunked = config.lanes * config.vector // lanes
        if lanes < config.lanes and not graph.contraction:
            _, folds = row_formulas(graph)
            if all(fold.monoid in (MAXIMUM, MINIMUM) for fold in folds):
                return replace(config, lanes=lanes, waves=waves)
        return replace(config, lanes=lanes, vector=chunked, waves=waves)

    def space(
        self, graph: KernelGraph, default: ReductionConfig, card: Gpu, values: Values
    ) -> Iterable[tuple[ReductionConfig, float]]:
        return reduction_space(graph, card, values)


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
