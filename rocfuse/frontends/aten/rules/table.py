"""Every rule, by operator."""

from types import MappingProxyType

from rocfuse.frontends.aten.rules import (
    arithmetic,
    contractions,
    indexing,
    layout,
    norms,
    reductions,
    values,
    windows,
)

_FAMILIES = (arithmetic, values, layout, indexing, reductions, norms, contractions, windows)

RULES = MappingProxyType(
    {
        operator: rule
        for family in _FAMILIES
        for operators, rule in family.RULES.items()
        for operator in operators.split()
    }
)
