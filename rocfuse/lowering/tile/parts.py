"""An operand that is a concat: each of its elements is loaded from one of several buffers."""

from dataclasses import replace

from rocfuse.elements.index import Mask, Var, mask_of, never_holds
from rocfuse.elements.terms import Choose, Load, Term, alternatives, terms_under
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.emit import lanes
from rocfuse.lowering.emit.evaluator import Point


def parts_of(term: Term) -> list[Load]:
    """The bare loads that make up the term, of which the masks leave one at most. Or else none."""
    loads = [x for x in alternatives(term) if isinstance(x, Load) and not x.operands]
    if len(loads) < len(alternatives(term)) or any(x.dtype is not term.dtype for x in loads):
        return []
    for choice in _choices(term):
        chosen = set(alternatives(choice.then))
        for load in (x for x in loads if x in alternatives(choice)):
            is_left_out = never_holds(tuple(c + d for c in choice.mask for d in load.mask))
            if not (set(choice.mask) <= set(load.mask) if load in chosen else is_left_out):
                return []
    return loads


def as_branches(term: Term, known: Mask = ()) -> Term:
    """Drop the conditions that the choices above a part settle. Only branches can evaluate this."""
    assert isinstance(term, Choose | Load)
    mask = tuple(c for c in term.mask if all(mask_of(c - fact) for fact in known))
    if isinstance(term, Load):
        return replace(term, mask=mask)
    failed = (-1 - mask[0],) if len(mask) == 1 else ()
    then = as_branches(term.then, (*known, *mask))
    return Choose(term.dtype, mask, then, as_branches(term.otherwise, (*known, *failed)))


def has_one_part_for_a_slice(term: Term, row: Var, k: Var, depth: int) -> bool:
    """Whether the threads of a workgroup all turn to the same buffer."""
    conditions: Mask = tuple(c for choice in _choices(term) for c in choice.mask)
    inner, number = lanes.lane_variable(depth), Var("slice", ceil_div(k.extent, depth))
    shared, own = lanes.split_mask(
        Point({k: number.index * depth + inner.index}).mask(conditions), inner
    )
    return not own and not any(row in condition.variables for condition in shared)


def _choices(term: Term) -> list[Choose]:
    return [x for x in terms_under([term]) if isinstance(x, Choose)]
