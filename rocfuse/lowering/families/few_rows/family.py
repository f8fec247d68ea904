"""The record of the family. Products of more rows go to the GEMM family, which unpacks to LDS."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from rocfuse.dialects.perf_config import Config, DirectConfig, PackedVectorConfig
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.analysis.prologue import prologue_of
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families import streaming
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.few_rows.defaults import TILE, packed_config, runs_in_a_row
from rocfuse.lowering.families.few_rows.direct import Direct, has_direct_path
from rocfuse.lowering.families.few_rows.vector import PackedVector
from rocfuse.lowering.families.gemm.family import has_empty_product, product_of
from rocfuse.lowering.families.gemm.routing import is_worth_tiling
from rocfuse.lowering.families.gemm.space import covering
from rocfuse.lowering.families.gemm.variants import by_work
from rocfuse.lowering.families.map.elementwise import without_core
from rocfuse.lowering.variants.sizes import scaled
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture, architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.symbolic import possibly, surely, symbols_in
from rocfuse.types.extents.values import Values

FewRowsConfig = PackedVectorConfig | DirectConfig
_WIDTHS = (TILE, 2 * TILE, 4 * TILE)
_MANY_ROWS = 512
"""The tiles of a dynamic product are chosen around at least this size."""


class FewRowsFamily(Family[FewRowsConfig]):
    configs = (PackedVectorConfig, DirectConfig)

    def accepts(self, graph: KernelGraph) -> bool:
        product = graph.product
        return product is not None and product.packing is not None and is_worth_tiling(product)

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        return packed_config(product_of(graph).typical, target, plain_abi)

    def schedule(
        self, graph: KernelGraph, config: FewRowsConfig, target: Architecture, fast: bool
    ) -> Schedule:
        if graph.product is None or (packing := graph.product.packing) is None:
            raise Error(f"{config.prefix} needs a product by packed weights, without g_idx")
        if has_empty_product(graph):
            return without_core(graph, config.waves, target)
        if isinstance(config, DirectConfig):
            if prologue_of(graph):
                raise Error(f"{config.prefix} takes no reduction ahead of the product")
            return Direct(graph, config, packing, target)
        return PackedVector(graph, config, packing, target)

    def variants(
        self, graph: KernelGraph, values: Values, target: Architecture
    ) -> list[KernelVariant]:
        product, variants = product_of(graph).at(values), []
        rows, symbols = product.m, symbols_in(product.m)
        for most in (1, TILE)[: 1 + has_direct_path(product.dtype, target)]:
            if possibly(rows <= most):
                sized = scaled(rows, symbols, ceil_div(most, 2) / product.typical.m)
                variants.append(KernelVariant((most - rows,), sized))
            if surely(rows <= most):
                return [*variants[:-1], replace(variants[-1], guard=())]
        many = KernelVariant((), scaled(rows, symbols, max(1, _MANY_ROWS / product.typical.m)))
        return [*variants, *map(many.then, by_work(product.at(many.values), target))]

    def with_waves(
        self, graph: KernelGraph, config: FewRowsConfig, waves: int, target: Architecture
    ) -> Config | None:
        return replace(config, waves=waves) if isinstance(config, PackedVectorConfig) else None

    def space(
        self, graph: KernelGraph, default: FewRowsConfig, card: Gpu, values: Values
    ) -> Iterable[tuple[FewRowsConfig, float]]:
        product, target = product_of(graph).at(values), architecture(card.arch)
        roofline = streaming.roofline_seconds(graph, card, values)
        for waves, stages in itertools.product((2, 4, 8, 16), (1, 2, 4)):
            threads = waves * target.wave_size
            for lanes, rows in itertools.product((16, 32, 64, 128), (1, 2, 4, 8)):
                workgroups = ceil_div(product.m * product.n * lanes, rows * threads)
                loads = ceil_div(runs_in_a_row(product), lanes * stages)
                seconds = streaming.seconds(roofline * product.m, card, workgroups, threads, loads)
                yield PackedVectorConfig(lanes, rows, waves, stages), seconds
            for m, n in itertools.product(covering((TILE, 2 * TILE), product.m), _WIDTHS):
                workgroups = ceil_div(product.m, m) * ceil_div(product.n, n)
                loads = ceil_div(runs_in_a_row(product) * TILE, threads * stages)
                seconds = streaming.seconds(roofline, card, workgroups, threads, loads)
                yield DirectConfig(m, n, waves, stages), seconds
