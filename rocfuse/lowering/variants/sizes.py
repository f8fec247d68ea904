"""A few sizes of a kernel's core, each with the config that suits it.

They depend on the core alone, never on what is fused with it, since configs fix the bits.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rocfuse.dialects.perf_config import Config, TiledConfig
from rocfuse.elements.recurrence import Recurrence
from rocfuse.elements.spaces import MatmulShape, Rows
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.families import defaults
from rocfuse.lowering.families.attention.defaults import lengths_that_matter
from rocfuse.lowering.families.recurrence.defaults import recurrence_config
from rocfuse.lowering.variants.tiles import by_tile, results_to_fill
from rocfuse.lowering.variants.variant import MOST_SIZES, KernelVariant, typical_near
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import bounds, of, symbols_in, typical
from rocfuse.types.extents.values import substitute

Core = MatmulShape | Rows | Recurrence

_FACTORS = (1, 48, 6, 1 / 8, 1 / 64)
"""Multiples of the typical work, in the order in which they are worth a variant."""
_FULL_GPU = 384
"""The factor at which attention with few heads has a tile for every compute unit."""
_SPARE_BYTES, _PARTIALS_FOR_OPERANDS = 256 * 2**20, 4
"""The partial sums of a split may take this much, and this many times the operands' bytes."""
_HALVINGS = 8


@dataclass(frozen=True)
class _Size:
    work: int
    config: Config
    values: Mapping[str, int]


def by_size(core: Core, target: Architecture) -> list[KernelVariant]:
    """List one variant for each size, smallest first."""
    if not isinstance(core, MatmulShape):
        return _ladder(core, _FACTORS, target)
    if core.scores:
        return _by_length(core, target)
    return _with_room_to_split(core, _by_work(core, target), target)


def at_large(work: int) -> KernelVariant:
    """Size a kernel with no core for large inputs, which costs small ones little."""
    return KernelVariant((), _scaled(work, symbols_in(work), max(_FACTORS)))


def _by_work(product: MatmulShape, target: Architecture) -> list[KernelVariant]:
    if not defaults.is_matrix_vector(product.typical):
        return by_tile(product, target)
    thin = product.m if product.typical.m == 1 else product.n
    if symbols_in(thin) and (tiled := by_tile(product, target)):
        return [KernelVariant((1 - thin,)), *tiled]
    return _ladder(product, _FACTORS, target)


def _with_room_to_split(
    product: MatmulShape, variants: list[KernelVariant], target: Architecture
) -> list[KernelVariant]:
    """If K is open, little work can be many results, whose partial sums would fill the GPU."""
    results = product.batch * product.m * product.n
    if not symbols_in(product.k) or not symbols_in(results):
        return variants
    operands = product.batch * (product.m + product.n) * product.k * product.dtype.bytes
    room = _SPARE_BYTES + _PARTIALS_FOR_OPERANDS * operands

    def guarded(variant: KernelVariant) -> KernelVariant:
        config = defaults.product_config(product.at(variant.values), target)
        return variant.then(KernelVariant((room - _partial_bytes(product, config),)))

    variants = list(map(guarded, variants))
    if variants[-1].guard:
        growth = max(results_to_fill(target) / max(typical(results), 1), 1)
        variants.append(KernelVariant((), _scaled(results, symbols_in(results), growth)))
    return variants


def _partial_bytes(product: MatmulShape, config: Config) -> int:
    """Estimate the partial sums. They are whole tiles, but attention's `config.n` counts keys."""
    if not isinstance(config, TiledConfig) or config.split_k == 1:
        return 0
    rows = ceil_div(product.m, config.m) * config.m
    columns = product.n if product.scores else ceil_div(product.n, config.n) * config.n
    sums = config.split_k * product.batch * rows * columns
    return sums * max(product.dtype.bytes, DType.F32.bytes)


def _work(core: Core) -> int:
    if isinstance(core, Rows):
        return core.count * core.length
    if isinstance(core, Recurrence):
        return core.row.extent
    return core.work


def _ladder(core: Core, factors: Sequence[float], target: Architecture) -> list[KernelVariant]:
    work, tried = _work(core), list[_Size]()
    for factor in factors:
        values = _scaled(work, symbols_in(work), factor)
        there = core.at(values)
        if isinstance(there, Rows):
            config: Config = defaults.reduction_config(there, target)
        elif isinstance(there, Recurrence):
            config = recurrence_config(there, target)
        else:
            config = defaults.product_config(there, target)
        configs = {size.config for size in tried}
        if config in configs or len(configs) < MOST_SIZES:
            tried.append(_Size(typical(_work(there)), config, values))
    firsts = {size.config: size.values for size in reversed(tried)}
    tried.sort(key=lambda size: size.work)
    steps = ((a, math.isqrt(a.work * b.work)) for a, b in pairwise(tried) if a.config != b.config)
    smaller = [KernelVariant((limit - work,), firsts[size.config]) for size, limit in steps]
    return [*smaller, KernelVariant((), firsts[tried[-1].config])]


def _by_length(core: MatmulShape, target: Architecture) -> list[KernelVariant]:
    """The rules for attention change at certain lengths, so variants do too."""
    assert core.scores is not None
    length = core.scores.queries if symbols_in(core.scores.queries) else core.k
    symbols = symbols_in(length)
    if len(symbols) != 1 or symbols_in(length - of(symbols[0])):
        return _with_room_to_split(core, _ladder(core, _FACTORS, target), target)
    least, most = bounds(length)
    ends = [n for n in lengths_that_matter(core.typical, target) if least <= n < most]
    variants: list[KernelVariant] = []
    for first, last in zip([least, *(n + 1 for n in ends)], [*ends, most]):
        values = _confined(length, first, last)
        is_typical = first <= typical(length) <= last
        is_long_cache = not symbols_in(core.scores.queries) and last == most
        usual = _FACTORS[:2] if is_typical else (6,)
        # A long cache always needs its split. Long queries need a tile that suits a full GPU.
        factors = _FACTORS[:3] if is_long_cache else (*usual, _FULL_GPU)
        stretch = KernelVariant().then(KernelVariant((length - first, last - length), values))
        there = core.at(values)
        sized = _with_room_to_split(there, _ladder(there, factors, target), target)
        variants += map(stretch.then, sized)
    return variants


def _confined(length: int, first: int, last: int) -> dict[str, int]:
    """The range of its symbol, cut to where `first <= length <= last`."""
    [symbol] = symbols_in(length)
    shift = length - of(symbol)
    low, high = first - shift, last - shift
    return {symbol.name: of(Symbol(symbol.name, low, min(max(symbol.typical, low), high), high))}


def _scaled(work: int, symbols: Sequence[Symbol], factor: float) -> dict[str, int]:
    """Typical values that make `work` about `factor` times as much, all growing alike."""

    def grown(growth: float) -> dict[str, int]:
        return {s.name: of(typical_near(s, s.typical * growth)) for s in symbols}

    low, high, wanted = *sorted((1.0, factor)), max(typical(work), 1) * factor
    for _ in range(_HALVINGS if factor != 1 else 0):
        middle = math.sqrt(low * high)
        values = {s.name: typical_near(s, s.typical * middle).typical for s in symbols}
        there = substitute(work, values)
        low, high = (middle, high) if there < wanted else (low, middle)
    return grown(high)
