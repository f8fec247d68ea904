"""The rule for each row of the op table."""

from types import MappingProxyType

from rocfuse.checking.reference import (
    arithmetic,
    attention,
    contractions,
    functions,
    norms,
    ordered,
    packed,
    random,
    recurrences,
    reductions,
    roi_align,
    views,
    windows,
)

_FAMILIES = (
    arithmetic,
    functions,
    views,
    windows,
    reductions,
    norms,
    contractions,
    packed,
    attention,
    recurrences,
    ordered,
    random,
    roi_align,
)
RULES = MappingProxyType(
    {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
)
