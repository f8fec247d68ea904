"""The record of the family. Products of more rows go to the GEMM family, which unpacks to LDS."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace

from rocfuse.dialects.perf_config import Config, DirectConfig, PackedVectorConfig
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above, power_of_two_below
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families import streaming
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.few_rows.direct import Direct, has_direct_path
from rocfuse.lowering.families.few_rows.vector import PackedVector
from rocfuse.lowering.families.gemm.family import has_empty_product, product_of
from rocfuse.lowering.families.gemm.routing import is_worth_tiling, product_config
from rocfuse.lowering.families.gemm.variants import by_work
from rocfuse.lowering.families.map.elementwise import without_core
from rocfuse.lowering.variants.sizes import scaled
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture, architecture
from rocfuse.targets.products import Gpu, typical_gpu
from rocfuse.types.extents.symbolic import possibly, surely, symbols_in
from rocfuse.types.extents.values import Values

FewRowsConfig = PackedVectorConfig | DirectConfig
_TILE = 16
_MOST_DIRECT_ROWS = 16
_MANY_ROWS = 512
"""The tiles of a dynamic product are chosen around at least this size."""
_THREADS = 256
_RUNS_IN_FLIGHT = 8


class FewRowsFamily(Family[FewRowsConfig]):
    configs = (PackedVectorConfig, DirectConfig)

    def accepts(self, graph: KernelGraph) -> bool:
        product = graph.product
        return product is not None and product.packing is not None and is_worth_tiling(product)

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        return _config(product_of(graph).typical, target, plain_abi)

    def schedule(
        self, graph: KernelGraph, config: FewRowsConfig, target: Architecture, fast: bool
    ) -> Schedule:
        if graph.product is None or (packing := graph.product.packing) is None:
            raise Error(f"{config.prefix} needs a product by packed weights, without g_idx")
        if has_empty_product(graph):
            return without_core(graph, config.waves, target)
        if isinstance(config, DirectConfig):
            return Direct(graph, config, packing, target)
        return PackedVector(graph, config, packing, target)

    def variants(
        self, graph: KernelGraph, values: Values, target: Architecture
    ) -> list[KernelVariant]:
        product, variants = product_of(graph).at(values), []
        rows, symbols = product.m, symbols_in(product.m)
        for most in (1, _MOST_DIRECT_ROWS)[: 1 + has_direct_path(product.dtype, target)]:
            if possibly(rows <= most):
                sized = scaled(rows, symbols, ceil_div(most, 2) / product.typical.m)
                variants.append(KernelVariant((most - rows,), sized))
            if surely(rows <= most):
                return [*variants[:-1], replace(variants[-1], guard=())]
        many = KernelVariant((), scaled(rows, symbols, max(1, _MANY_ROWS / product.typical.m)))
        return [*variants, *map(many.then, by_work(product.at(many.values), target))]

    def space(
        self, graph: KernelGraph, default: FewRowsConfig, card: Gpu, values: Values
    ) -> Iterable[tuple[FewRowsConfig, float]]:
        product, target = product_of(graph).at(values), architecture(card.arch)
        roofline = streaming.roofline_seconds(graph, card, values)
        for waves, stages in itertools.product((2, 4, 8, 16), (1, 2, 4)):
            threads = waves * target.wave_size
            for lanes, rows in itertools.product((16, 32, 64, 128), (1, 2, 4, 8)):
                workgroups = ceil_div(product.m * product.n * lanes, rows * threads)
                loads = ceil_div(_runs(product), lanes * stages)
                seconds = streaming.seconds(roofline * product.m, card, workgroups, threads, loads)
                yield PackedVectorConfig(lanes, rows, waves, stages), seconds
            for n in (_TILE, 2 * _TILE, 4 * _TILE):
                workgroups = ceil_div(product.m, _TILE) * ceil_div(product.n, n)
                loads = ceil_div(_runs(product) * _TILE, threads * stages)
                seconds = streaming.seconds(roofline, card, workgroups, threads, loads)
                yield DirectConfig(_TILE, n, waves, stages), seconds


def _config(product: MatmulShape, target: Architecture, plain_abi: bool = False) -> Config:
    if product.m == 1:
        return _vector_config(product, target)
    if product.m <= _MOST_DIRECT_ROWS and has_direct_path(product.dtype, target):
        return DirectConfig(_TILE, 32, 8, 2)
    return product_config(product, target, plain_abi)


def _runs(product: MatmulShape) -> int:
    assert product.packing is not None
    return product.k // product.packing.run


def _vector_config(product: MatmulShape, target: Architecture) -> PackedVectorConfig:
    lanes = min(32, power_of_two_above(_runs(product)))
    filling = product.n * lanes // (_THREADS * typical_gpu(target.name).processors)
    rows = math.gcd(product.n, 4, power_of_two_below(filling))
    return PackedVectorConfig(
        lanes, rows, _THREADS // target.wave_size, min(4, _RUNS_IN_FLIGHT // rows)
    )
