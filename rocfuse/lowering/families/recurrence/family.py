"""The record of the recurrence family."""

from dataclasses import replace

from rocfuse.dialects.definition import Kind
from rocfuse.dialects.ops.recurrences import recurrence_of
from rocfuse.dialects.perf_config import Config, RecurrenceConfig
from rocfuse.elements.recurrence import Recurrence
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.map.elementwise import without_core
from rocfuse.lowering.families.recurrence.defaults import recurrence_config, why_per_step
from rocfuse.lowering.families.recurrence.division import Partition
from rocfuse.lowering.families.recurrence.per_step import PerStep
from rocfuse.lowering.families.recurrence.results import Results
from rocfuse.lowering.families.recurrence.single_launch import SingleLaunch
from rocfuse.lowering.variants.sizes import ladder
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.targets.architectures import Architecture
from rocfuse.types.extents.symbolic import of, symbols_in
from rocfuse.types.extents.values import Values


class RecurrenceFamily(Family[RecurrenceConfig]):
    configs = (RecurrenceConfig,)
    refusal = f"a recurrent op needs {RecurrenceConfig.prefix}"
    has_aligned_variants = False

    def accepts(self, graph: KernelGraph) -> bool:
        return graph.recurrence is not None

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        return recurrence_config(_space_of(graph), target)

    def schedule(
        self, graph: KernelGraph, config: RecurrenceConfig, target: Architecture, fast: bool
    ) -> Schedule:
        if not graph.recurrence and any(x.op.kind is Kind.RECURRENCE for x in graph.members):
            return without_core(graph, config.waves, target)
        results, path = Results.of(graph), PerStep if config.per_step else SingleLaunch
        return path(results, Partition(results.space, config, target))

    def variants(
        self, graph: KernelGraph, values: Values, target: Architecture
    ) -> list[KernelVariant]:
        """The variants give the same bits, and depend on the batch but not on the length."""
        space = _space_of(graph).at(values)
        batch = space.row.extent
        # Lengths keep a batch of several from being one launch, so a batch of 1 is set apart.
        match symbols_in(batch):
            case [symbol] if batch == of(symbol) and symbol.least == 1:
                one = KernelVariant((1 - batch,), {symbol.name: 1})
                if why_per_step(space, target) and not why_per_step(space.at(one.values), target):
                    larger = replace(symbol, least=2, typical=max(symbol.typical, 2))
                    several = KernelVariant((batch - 2,), {symbol.name: of(larger)})
                    return [one, *map(several.then, _by_batch(space.at(several.values), target))]
        return _by_batch(space, target)


def _space_of(graph: KernelGraph) -> Recurrence:
    assert graph.recurrence is not None
    return recurrence_of(graph.recurrence.op)


def _by_batch(space: Recurrence, target: Architecture) -> list[KernelVariant]:
    return ladder(space.row.extent, lambda values: recurrence_config(space.at(values), target))
