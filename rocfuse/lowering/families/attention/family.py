"""The record of the attention family, with its variants for dynamic dimensions."""

from collections.abc import Iterable

from rocfuse.dialects.perf_config import AttentionConfig, Config
from rocfuse.elements.spaces import MatmulShape
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.attention.defaults import attention_config, decode_config
from rocfuse.lowering.families.attention.layered import Layered
from rocfuse.lowering.families.attention.model import modelled_seconds
from rocfuse.lowering.families.attention.rules import lengths_that_matter, with_exp2
from rocfuse.lowering.families.attention.schedule import Attention
from rocfuse.lowering.families.attention.space import space
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.gemm.family import has_empty_product, product_of
from rocfuse.lowering.families.gemm.variants import with_room_to_split
from rocfuse.lowering.families.map.elementwise import without_core
from rocfuse.lowering.variants.sizes import FACTORS, confined, ladder
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.symbolic import bounds, of, symbols_in, typical
from rocfuse.types.extents.values import Values

_FULL_GPU = 2048
"""The factor at which attention with few heads has several tiles for every compute unit."""


class AttentionFamily(Family[AttentionConfig]):
    configs = (AttentionConfig,)
    refusal = f"attention needs {AttentionConfig.prefix} or {AttentionConfig.own_prefix}"

    def accepts(self, graph: KernelGraph) -> bool:
        return graph.product is not None and graph.product.scores is not None

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        product = product_of(graph)
        decoding = None if plain_abi else decode_config(product, target)
        return decoding or attention_config(product, target, may_split=not plain_abi)

    def schedule(
        self, graph: KernelGraph, config: AttentionConfig, target: Architecture, fast: bool
    ) -> Schedule:
        if self.accepts(graph):
            config = with_exp2(config, product_of(graph).typical, target)
            return (Layered if config.layers > 1 else Attention)(graph, config, target, fast)
        if has_empty_product(graph):
            return without_core(graph, config.waves, target)
        raise Error("it has no attention")

    def variants(
        self, graph: KernelGraph, values: Values, target: Architecture
    ) -> list[KernelVariant]:
        product = product_of(graph).at(values)
        return [KernelVariant()] if decode_config(product, target) else by_length(product, target)

    def space(
        self, graph: KernelGraph, default: AttentionConfig, card: Gpu, values: Values
    ) -> Iterable[tuple[AttentionConfig, float]]:
        return space(product_of(graph).at(values), default, card)

    def seconds(
        self, graph: KernelGraph, config: AttentionConfig, card: Gpu, values: Values
    ) -> float:
        return modelled_seconds(product_of(graph).at(values), config, card)


def by_length(core: MatmulShape, target: Architecture) -> list[KernelVariant]:
    """The rules for attention change at certain lengths, so variants do too."""
    assert core.scores is not None
    length = core.scores.queries if symbols_in(core.scores.queries) else core.k
    symbols = symbols_in(length)
    if len(symbols) != 1 or symbols_in(length - of(symbols[0])):
        return _ladder(core, FACTORS, target)
    least, most = bounds(length)
    ends = [n for n in lengths_that_matter(core.typical, target) if least <= n < most]
    variants: list[KernelVariant] = []
    for first, last in zip([least, *(n + 1 for n in ends)], [*ends, most]):
        values = confined(length, first, last)
        is_typical = first <= typical(length) <= last
        is_long_cache = not symbols_in(core.scores.queries) and last == most
        usual = FACTORS[:2] if is_typical else (6,)
        # A long cache always needs its split. Long queries need a tile that suits a full GPU.
        factors = FACTORS[:3] if is_long_cache else (*usual, _FULL_GPU)
        stretch = KernelVariant().then(KernelVariant((length - first, last - length), values))
        variants += map(stretch.then, _ladder(core.at(values), factors, target))
    return variants


def _ladder(
    core: MatmulShape, factors: Iterable[float], target: Architecture
) -> list[KernelVariant]:
    def config_at(values: Values) -> Config:
        return attention_config(core.at(values), target, may_split=True)

    return with_room_to_split(core, ladder(core.work, config_at, factors), config_at, target)
