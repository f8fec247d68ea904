"""The record of the family of scans, sorts and non-maximum suppression."""

from rocfuse.dialects.definition import Kind
from rocfuse.dialects.ops.ordered import SCAN, SORT, ordered_rows
from rocfuse.dialects.perf_config import Config, OrderedConfig
from rocfuse.elements.ordered import Prefix, Source
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.map.elementwise import without_core
from rocfuse.lowering.families.ordered.defaults import ordered_config
from rocfuse.lowering.families.ordered.results import Results
from rocfuse.lowering.families.ordered.scan import scan_schedule
from rocfuse.lowering.families.ordered.sort import Sort
from rocfuse.lowering.families.ordered.suppression import Suppression
from rocfuse.lowering.variants.sizes import confined, ladder
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.targets.architectures import Architecture
from rocfuse.types.extents.symbolic import bounds, of, symbols_in
from rocfuse.types.extents.values import Values

_LENGTHS = (1, 1024)
"""The multiples of a scan's typical length that get a config of their own."""


class OrderedFamily(Family[OrderedConfig]):
    configs = (OrderedConfig,)
    refusal = f"a scan, a sort or a suppression needs {OrderedConfig.prefix}"
    has_aligned_variants = False

    def accepts(self, graph: KernelGraph) -> bool:
        return graph.ordered is not None

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        assert graph.ordered is not None
        return ordered_config(graph.ordered.op.name, ordered_rows(graph.ordered.op).rows, target)

    def schedule(
        self, graph: KernelGraph, config: OrderedConfig, target: Architecture, fast: bool
    ) -> Schedule:
        if not graph.ordered and any(x.op.kind is Kind.ORDERED for x in graph.members):
            return without_core(graph, config.waves, target)
        results = Results.of(graph)
        match term := results.terms[0]:
            case Prefix():
                return scan_schedule(results, term, config, target)
            case Source():
                return Sort(results, term, config, target)
            case _:
                return Suppression(results, config, target)

    def variants(
        self, graph: KernelGraph, values: Values, target: Architecture
    ) -> list[KernelVariant]:
        assert graph.ordered is not None
        name, rows = graph.ordered.op.name, ordered_rows(graph.ordered.op).rows.at(values)
        if name == SCAN:
            return ladder(
                rows.length, lambda at: ordered_config(name, rows.at(at), target), _LENGTHS
            )
        short = (
            _in_one_tile(rows.length, ordered_config(name, rows, target)) if name == SORT else []
        )
        return [*short, KernelVariant()]


def _in_one_tile(length: int, config: OrderedConfig) -> list[KernelVariant]:
    """A sort that knows that its row fits in a tile needs no second launch."""
    tile, (least, most) = config.lanes * config.vector, bounds(length)
    match symbols_in(length):
        case [symbol] if least <= tile < most and not symbols_in(length - of(symbol)):
            return [KernelVariant((tile - length,), confined(length, least, tile))]
    return []
