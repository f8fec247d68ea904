"""The rule for each row of the op table."""

from types import MappingProxyType

from rocfuse.checking.reference import (
    arithmetic,
    contractions,
    functions,
    norms,
    reductions,
    views,
    windows,
)

RULES = MappingProxyType(
    {
        name: rule
        for family in (arithmetic, functions, views, windows, reductions, norms, contractions)
        for name, rule in family.RULES.items()
    }
)
