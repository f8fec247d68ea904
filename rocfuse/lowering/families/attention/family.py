"""The record of the attention family."""

from collections.abc import Iterable

from rocfuse.dialects.perf_config import AttentionConfig, Config
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.attention.defaults import attention_config, with_exp2
from rocfuse.lowering.families.attention.schedule import Attention
from rocfuse.lowering.families.attention.space import modelled_seconds, space
from rocfuse.lowering.families.attention.variants import by_length
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.gemm.family import has_empty_product, product_of
from rocfuse.lowering.families.map.elementwise import without_core
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.values import Values


class AttentionFamily(Family[AttentionConfig]):
    configs = (AttentionConfig,)
    refusal = f"attention needs {AttentionConfig.prefix} or {AttentionConfig.own_prefix}"

    def accepts(self, graph: KernelGraph) -> bool:
        return graph.product is not None and graph.product.scores is not None

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        return attention_config(product_of(graph).typical, target, may_split=not plain_abi)

    def schedule(
        self, graph: KernelGraph, config: AttentionConfig, target: Architecture, fast: bool
    ) -> Schedule:
        if self.accepts(graph):
            config = with_exp2(config, product_of(graph).typical, target)
            return Attention(graph, config, target, fast)
        if has_empty_product(graph):
            return without_core(graph, config.waves, target)
        raise Error("it has no attention")

    def variants(
        self, graph: KernelGraph, values: Values, target: Architecture
    ) -> list[KernelVariant]:
        return by_length(product_of(graph).at(values), target)

    def space(
        self, graph: KernelGraph, default: AttentionConfig, card: Gpu, values: Values
    ) -> Iterable[tuple[AttentionConfig, float]]:
        return space(product_of(graph).at(values), default, card)

    def seconds(
        self, graph: KernelGraph, config: AttentionConfig, card: Gpu, values: Values
    ) -> float:
        return modelled_seconds(product_of(graph).at(values), config, card)
