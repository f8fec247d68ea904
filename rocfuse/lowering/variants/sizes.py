"""A few sizes of a kernel's core, each with the config that suits it.

They depend on the core alone, never on what is fused with it, since configs fix the bits.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rocfuse.dialects.perf_config import Config
from rocfuse.lowering.variants.variant import MOST_SIZES, KernelVariant, typical_near
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import of, symbols_in, typical
from rocfuse.types.extents.values import Values, substitute

ConfigAt = Callable[[Values], Config]
"""Gives the default config of a kernel whose symbols are replaced by these values."""

FACTORS = (1, 48, 6, 1 / 8, 1 / 64)
"""Multiples of the typical work, in the order in which they are worth a variant."""
_HALVINGS = 8


@dataclass(frozen=True)
class _Size:
    work: int
    config: Config
    values: Values


def ladder(
    work: int, config_at: ConfigAt, factors: Iterable[float] = FACTORS
) -> list[KernelVariant]:
    """Try multiples of the typical `work`, and list a variant for each config, smallest first."""
    tried = list[_Size]()
    for factor in factors:
        values = scaled(work, symbols_in(work), factor)
        config, configs = config_at(values), {size.config for size in tried}
        if config in configs or len(configs) < MOST_SIZES:
            tried.append(_Size(typical(substitute(work, values)), config, values))
    firsts = {size.config: size.values for size in reversed(tried)}
    tried.sort(key=lambda size: size.work)
    steps = ((a, math.isqrt(a.work * b.work)) for a, b in pairwise(tried) if a.config != b.config)
    smaller = [KernelVariant((limit - work,), firsts[size.config]) for size, limit in steps]
    return [*smaller, KernelVariant((), firsts[tried[-1].config])]


def at_large(work: int) -> KernelVariant:
    """Size a kernel with no core for large inputs, which costs small ones little."""
    return KernelVariant((), scaled(work, symbols_in(work), max(FACTORS)))


def scaled(work: int, symbols: Sequence[Symbol], factor: float) -> dict[str, int]:
    """Find typical values that make `work` about `factor` times as much, all growing alike."""

    def grown(growth: float) -> dict[str, int]:
        return {s.name: of(typical_near(s, s.typical * growth)) for s in symbols}

    low, high, wanted = *sorted((1.0, factor)), max(typical(work), 1) * factor
    for _ in range(_HALVINGS if factor != 1 else 0):
        middle = math.sqrt(low * high)
        values = {s.name: typical_near(s, s.typical * middle).typical for s in symbols}
        there = substitute(work, values)
        low, high = (middle, high) if there < wanted else (low, middle)
    return grown(high)


def confined(length: int, first: int, last: int) -> dict[str, int]:
    """The range of its symbol, cut to where `first <= length <= last`."""
    [symbol] = symbols_in(length)
    shift = length - of(symbol)
    low, high = first - shift, last - shift
    return {symbol.name: of(Symbol(symbol.name, low, min(max(symbol.typical, low), high), high))}
