"""A recurrence's variants. They give the same bits, and depend on the batch but not the length."""

from dataclasses import replace

from rocfuse.elements.recurrence import Recurrence
from rocfuse.lowering.families.recurrence.defaults import why_per_step
from rocfuse.lowering.variants.sizes import by_size
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.targets.architectures import Architecture
from rocfuse.types.extents.symbolic import of, symbols_in


def by_batch(space: Recurrence, target: Architecture) -> list[KernelVariant]:
    """Lengths keep a batch of several from being one launch, so a batch of 1 is set apart."""
    batch = space.row.extent
    match symbols_in(batch):
        case [symbol] if batch == of(symbol) and symbol.least == 1:
            one = KernelVariant((1 - batch,), {symbol.name: 1})
            if why_per_step(space, target) and not why_per_step(space.at(one.values), target):
                larger = replace(symbol, least=2, typical=max(symbol.typical, 2))
                several = KernelVariant((batch - 2,), {symbol.name: of(larger)})
                return [one, *map(several.then, by_size(space.at(several.values), target))]
    return by_size(space, target)
