"""The samples and weights that a thread needs for some taps, each loaded and computed once."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache

from rocfuse.elements.index import Index, Mask, mask_of, never_holds
from rocfuse.elements.terms import Apply, Choose, Count, Literal, Load, Term, terms_under
from rocfuse.elements.value import Value
from rocfuse.lowering.emit import lanes
from rocfuse.lowering.emit.evaluator import Evaluator, Point, plain_loads
from rocfuse.lowering.emit.memory import Memory
from rocfuse.targets.architectures import VECTOR_BYTES
from rocfuse.types.extents.symbolic import content, symbols_in, terms_of

Use = tuple[Term, Point]
_Element = tuple[int, Index, Mask]
"""A kernel's argument, an offset in it, and a mask."""


def first_uses(uses: Sequence[Use]) -> list[Use]:
    """For each use, the first that has the same value, as the taps of neighbouring results do."""
    indices_of = cache(_indices_under)
    firsts: dict[Hashable, Use] = {}

    @cache
    def key(term: Term, *values: Index) -> Hashable:
        at = dict(zip(term.variables, values))
        return (term, *(index.substitute(at) for index in indices_of(term)))

    keys = (key(term, *(point.values[x] for x in term.variables)) for term, point in uses)
    return [firsts.setdefault(same, use) for same, use in zip(keys, uses)]


def _indices_under(root: Term) -> list[Index]:
    """Indices whose values decide that of the term."""
    indices: list[Index] = []
    for term in terms_under([root]):
        if type(term) is Load:
            indices += (term.offset, *term.mask)
        elif isinstance(term, Choose):
            indices += term.mask
        elif isinstance(term, Count):
            indices.append(term.index)
        elif not isinstance(term, Apply | Literal):
            return [var.index for var in root.variables]
    return list(dict.fromkeys(indices))


def start_loads(evaluator: Evaluator, uses: Iterable[Use]) -> None:
    """Start all the plain loads. Elements that make no vector in one use are gathered from many."""
    loads_of = cache(lambda term: plain_loads([term]))
    scattered: list[tuple[Load, Point, list[_Element]]] = []
    for term, point in uses:
        for load in loads_of(term):
            offset, mask = load.offset.substitute(point.values), point.mask(load.mask)
            if type(load) is not Load or offset.stride(point.lane) == 1:
                evaluator.value(load, point)
                continue
            count = point.lane.extent if lanes.varies(point.lane, offset, *mask) else 1
            elements = [
                (load.argument, lanes.at_lane(offset, point.lane, n), _at_lane(mask, point, n))
                for n in range(count)
            ]
            scattered.append((load, point, elements))
    loaded = _gather(evaluator.arguments, (x for *_, elements in scattered for x in elements))
    for load, point, elements in scattered:
        parts = (vector.slice(lane, 1) for vector, lane in map(loaded.__getitem__, elements))
        evaluator.provide(load, point, Value.join(list(parts)))


def _at_lane(mask: Mask, point: Point, number: int) -> Mask:
    """Conditions are put in lowest terms, so that those of one aligned vector are all the same."""

    def lowest(condition: Index) -> Index:
        step = content(*condition.factors.values())
        return condition // step if step and not symbols_in(condition.constant) else condition

    return mask_of(*map(lowest, lanes.mask_at_lane(mask, point.lane, number)))


def _gather(
    arguments: Sequence[Memory], elements: Iterable[_Element]
) -> dict[_Element, tuple[Value, int]]:
    """Load aligned vectors, and give each element's vector and lane.

    A vector may hold elements that nobody wants. It still lies in the buffer, whose size is a
    multiple of its own.
    """
    vectors: dict[tuple[int, Index, Mask], dict[_Element, int]] = defaultdict(dict)
    for element in dict.fromkeys(elements):
        argument, offset, mask = element
        memory, shift = arguments[argument], terms_of(offset.constant).get((), 0)
        widest = VECTOR_BYTES // memory.dtype.bytes
        lane = shift % math.gcd((offset - shift).alignment, content(memory.size), widest)
        vectors[argument, offset - lane, mask][element] = lane
    loaded = {}
    for (argument, start, mask), wanted in vectors.items():
        width = 1 << (min(wanted.values()) ^ max(wanted.values())).bit_length()
        first, var = min(wanted.values()) // width * width, lanes.lane_variable(width)
        memory = arguments[argument]
        if never_holds(mask):
            vector = Value.constant(0, memory.dtype, width)
        else:
            vector = memory.load(start + first + var.index, var, mask)
        loaded.update({element: (vector, lane - first) for element, lane in wanted.items()})
    return loaded
