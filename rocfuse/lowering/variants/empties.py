"""Schedules take every symbolic extent that they sum over to be at least 1.

A launch whose results are all empty is skipped. Any other way to have an extent of 0, such as an
empty cache that is appended to, gets a variant in which that extent is a plain 0. Where there are
too many ways, as for `max(0, n - m)`, the masks of views still keep it from being read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.support.errors import Error
from rocfuse.types.extents.assumptions import so_that
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import Condition, bounds, of, possibly, symbols_in
from rocfuse.types.extents.values import substitute

_MOST_PINNED_VALUES = 8


def by_emptiness(
    extents: Sequence[int], result_sizes: Sequence[int], of_cores: Sequence[int] = ()
) -> list[KernelVariant]:
    """List variants, the last with no extent of 0. Raise if one `of_cores` may still be 0."""
    open_ones = {n for n in extents if symbols_in(n) and possibly(n < 1)}
    for extent in sorted(open_ones, key=lambda n: (len(repr(n)), repr(n))):
        if steps := _steps(extent, result_sizes):
            groups = (extents, result_sizes, of_cores)
            return [
                step.then(rest)
                for step in steps
                for rest in by_emptiness(*([substitute(n, step.values) for n in x] for x in groups))
            ]
    for extent in of_cores:
        if extent in open_ones and not all(size % extent == 0 for size in result_sizes):
            names = " or ".join(f"'{symbol.name}'" for symbol in symbols_in(extent))
            raise Error(
                f"the extent {extent} can be 0 in too many ways: narrow the range of {names}"
            )
    return [KernelVariant()]


def _steps(extent: int, sizes: Sequence[int]) -> list[KernelVariant]:
    """Make a variant for each value of a symbol that may make `extent` 0, and one for the rest."""
    values = so_that(Condition(extent - 1)) or {}
    narrowed = [symbol for symbol in symbols_in(extent) if symbol.name in values]
    left_out = [_values_left_out(symbol, values[symbol.name], sizes) for symbol in narrowed]
    if not narrowed or None in left_out:
        return []
    name, whole = narrowed[0].name, of(narrowed[0])
    pinned = (KernelVariant((whole - n, n - whole), {name: n}) for n in left_out[0] or ())
    return [*map(KernelVariant().then, pinned), KernelVariant((), {name: values[name]})]


def _values_left_out(whole: Symbol, kept: int, sizes: Sequence[int]) -> list[int] | None:
    """The left-out values that still leave something to compute, or None if they are too many."""
    first, last = bounds(kept)
    left_out: list[int] = []
    for low, high in ((whole.least, first - 1), (last + 1, whole.most)):
        if low > high:
            continue
        there = {whole.name: of(replace(whole, least=low, typical=low, most=high))}
        if _has_work(sizes, there):
            if high - low >= _MOST_PINNED_VALUES:
                return None
            left_out += range(low, high + 1)
    return [n for n in left_out if _has_work(sizes, {whole.name: n})]


def _has_work(sizes: Sequence[int], values: Mapping[str, int]) -> bool:
    return any(possibly(substitute(size, values) != 0) for size in sizes)
