"""One form of a kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import possibly
from rocfuse.types.extents.values import substitute

MOST_SIZES = 3
"""The most sizes that one kernel has, each with a config of its own."""
ALIGNMENT = 8
"""Large typical values are rounded to this, so that aligning them changes no config."""


@dataclass(frozen=True)
class KernelVariant:
    guard: tuple[int, ...] = ()
    """The variant applies where each of these is >= 0, and no earlier variant applies."""
    values: Mapping[str, int] = field(default_factory=dict)
    """Replacements for the symbols. They are equal where the variant applies, but prove more."""
    is_aligned: bool = False
    """An aligned variant only saves time: the next variant covers the same sizes."""

    def then(self, inner: "KernelVariant") -> "KernelVariant":
        """Narrow this variant by `inner`, which is in terms of its values."""
        values = {name: substitute(x, inner.values) for name, x in self.values.items()}
        guard = (*self.guard, *(slack for slack in inner.guard if possibly(slack < 0)))
        return KernelVariant(guard, {**inner.values, **values}, inner.is_aligned)


def typical_near(symbol: Symbol, wanted: float) -> Symbol:
    """Move the typical value of a symbol to about `wanted`, within its range."""
    step = ALIGNMENT if wanted >= 2 * ALIGNMENT else 1
    rounded = round(wanted / step) * step
    return replace(symbol, typical=min(max(rounded, symbol.least, 1), symbol.most))
