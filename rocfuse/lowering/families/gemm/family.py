"""The record of the GEMM family."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from rocfuse.dialects.perf_config import Config, GemmConfig
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.gemm.convolution import PatchConvolution
from rocfuse.lowering.families.gemm.model import modelled_seconds
from rocfuse.lowering.families.gemm.routing import is_worth_tiling, product_config
from rocfuse.lowering.families.gemm.schedule import Contraction
from rocfuse.lowering.families.gemm.space import space
from rocfuse.lowering.families.gemm.variants import by_work
from rocfuse.lowering.families.map.elementwise import without_core
from rocfuse.lowering.tile.subnormals import needs_guard
from rocfuse.lowering.tile.tiling import tiling_of
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture, architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.values import Values


class GemmFamily(Family[GemmConfig]):
    configs = (GemmConfig,)
    model_error = 0.1

    def accepts(self, graph: KernelGraph) -> bool:
        return graph.product is not None and is_worth_tiling(graph.product)

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        return product_config(_multiplied(graph, target), target, plain_abi)

    def schedule(
        self, graph: KernelGraph, config: GemmConfig, target: Architecture, fast: bool
    ) -> Schedule:
        if has_empty_product(graph):
            return without_core(graph, config.waves, target)
        if len(graph.contractions) > 1:
            raise Error(f"{config.prefix} takes no product ahead of its own")
        return _tiled(graph, config, target, fast)

    def variants(
        self, graph: KernelGraph, values: Values, target: Architecture
    ) -> list[KernelVariant]:
        return by_work(_multiplied(graph, target).at(values), target)

    def leaner(self, graph: KernelGraph, config: GemmConfig, target: Architecture) -> Config | None:
        """Halve the tile. Its slices and their split stay, and with them the order of each sum."""
        dtype = product_of(graph).dtype
        # A guard makes a whole wave sum again in f32, so there the tile does reach the bits.
        if has_empty_product(graph) or needs_guard(dtype, target, fast=False):
            return None
        unit = tiling_of(config, target.multiplies_as(dtype), target).unit
        for side in ("m", "n") if config.m >= config.n else ("n", "m"):
            with suppress(Error):
                smaller = replace(config, **{side: getattr(config, side) // 2})
                if _tiled(graph, smaller, target, fast=False).tiling.unit == unit:
                    return smaller
        return None

    def with_waves(
        self, graph: KernelGraph, config: GemmConfig, waves: int, target: Architecture
    ) -> Config | None:
        if needs_guard(product_of(graph).dtype, target, fast=False):
            return None
        return replace(config, waves=min(config.waves, waves))

    def space(
        self, graph: KernelGraph, default: GemmConfig, card: Gpu, values: Values
    ) -> Iterable[tuple[GemmConfig, float]]:
        whole = _multiplied(graph, architecture(card.arch))
        found, is_dynamic = space(whole.at(values), default, card), symbols_in(whole.work)
        return ((x, time) for x, time in found if not (is_dynamic and x.stream_k))

    def seconds(self, graph: KernelGraph, config: GemmConfig, card: Gpu, values: Values) -> float:
        product = _multiplied(graph, architecture(card.arch))
        return modelled_seconds(product.at(values), config, card)


def _tiled(graph: KernelGraph, config: GemmConfig, target: Architecture, fast: bool) -> Contraction:
    return (PatchConvolution if config.patch_width else Contraction)(graph, config, target, fast)


def product_of(graph: KernelGraph) -> MatmulShape:
    assert graph.product is not None
    return graph.product


def _multiplied(graph: KernelGraph, target: Architecture) -> MatmulShape:
    """The product, in the type that its operands have in LDS."""
    product = product_of(graph)
    return replace(product, dtype=target.multiplies_as(product.dtype))


def has_empty_product(graph: KernelGraph) -> bool:
    sizes = (tensor.size for tensor in graph.result_types)
    return graph.product is not None and 0 in (graph.product.k, *sizes)
