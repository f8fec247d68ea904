"""Tracing a kernel's ops into one formula for each result, over its core's iteration space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.definition import Element
from rocfuse.elements.index import Index, Mask, Var, never_holds
from rocfuse.elements.position import Position, flatten
from rocfuse.elements.site import Site
from rocfuse.elements.terms import Dot, Fold, Literal, Load, Moved, SoftmaxWeight, Term, terms_under
from rocfuse.lowering.analysis.kernel_graph import LONGEST_SERIAL_ROW, KernelGraph, Member
from rocfuse.lowering.analysis.pairs import Pairing, distance_between, is_projection
from rocfuse.lowering.analysis.placement import (
    Placed,
    Placement,
    along_rows,
    place_other_results,
    place_product,
    place_reduction,
    spread_backward,
    spread_forward,
)
from rocfuse.mlir import ir
from rocfuse.support.errors import Error

_RUN_IN_A_TILE = 8
"""A vector of results stays whole, and the narrowest tile has both halves of its pairs."""


@dataclass(frozen=True)
class Store:
    """For every point of `domain` where `mask` holds, write `term` to `offset` of a result."""

    result: int
    offset: Index
    term: Term
    domain: tuple[Var, ...]
    mask: Mask


@dataclass(frozen=True)
class Partner:
    """The second sum that an epilogue of paired columns needs."""

    dot: Dot
    pairing: Pairing


@dataclass(frozen=True)
class Formulas:
    space: tuple[Var, ...]
    stores: list[Store]
    terms: list[Term]
    """Every term that the stores use, each after its operands."""
    partner: Partner | None = None

    @property
    def loads(self) -> list[Load]:
        return [term for term in self.terms if isinstance(term, Load)]


def map_formulas(graph: KernelGraph, extents: Sequence[int] = ()) -> Formulas:
    """Trace over the elements of the largest result, in order. `extents` factors their number."""
    largest = max(graph.results, key=lambda value: mlir.type_of(value).typical.size, default=None)
    if largest is None:
        raise Error("a kernel must give a result")
    tensor = mlir.type_of(largest)
    extents = extents or [tensor.size]
    space = tuple(Var(f"i{n}", extent) for n, extent in enumerate(extents))
    offset = flatten([var.index for var in space], extents)
    placement = {largest: Placed(Position.flat(tensor.shape, offset), space)}
    for number, (value, result) in enumerate(zip(graph.results, graph.result_types)):
        if len(graph.results) > 1 and value not in placement:
            spread_backward(graph, placement)
            if graph.contraction and (anchor := graph.contraction.results[0]) in placement:
                # Results follow the sums, and not some other operand that they have in common.
                placement = {x: placement[x] for x in (anchor, largest, *graph.results[:number])}
            spread_forward(graph, placement, resizing=False)
        if result.size == tensor.size:
            placement.setdefault(value, Placed(Position.flat(result.shape, offset), space))
        else:
            own = Var("i0", result.size)
            placement[value] = Placed(Position.flat(result.shape, own.index), (own,))
    return trace(graph, space, placement)


def product_formulas(graph: KernelGraph, longest_run: int = _RUN_IN_A_TILE) -> tuple[Formulas, Dot]:
    """Trace over the (batch, m, n) space of the kernel's contraction.

    If the epilogue pairs columns, n takes them in turns of at most `longest_run`.
    """
    anchor = graph.contraction
    if anchor is None:
        raise Error("the kernel has no matrix product or convolution")
    formulas, distances = _trace_product(graph, anchor, None)
    if len(distances) == 1 and (distance := distances.pop()):
        pairing = Pairing(distance, math.gcd(distance, longest_run))
        formulas, _ = _trace_product(graph, anchor, pairing)
    others = {term.score for term in formulas.terms if isinstance(term, SoftmaxWeight)}
    others |= {formulas.partner.dot} if formulas.partner else set()
    dots = [term for term in formulas.terms if isinstance(term, Dot) and term not in others]
    if len(graph.contractions) > 1:  # the sums of the first are under those of the second
        dots = [dot for dot in dots if not any(dot in terms_under([x.a]) for x in dots)]
    space = _, m, n = formulas.space
    is_crossed = any(n in dot.a.variables or m in dot.b.variables for dot in dots)
    if len(dots) != 1 or is_crossed or not set(dots[0].variables) <= set(space):
        raise Error("the epilogue needs elements of the product from other places than its own")
    return formulas, dots[0]


def _trace_product(
    graph: KernelGraph, anchor: Member, pairing: Pairing | None
) -> tuple[Formulas, set[int | None]]:
    home = place_product(anchor.op, pairing.column) if pairing else place_product(anchor.op)
    placement = {anchor.results[0]: home}
    spread_forward(graph, placement, resizing=True, joining=is_projection(anchor.op))
    place_other_results(graph, placement)
    tracer = _PairTracer(graph, placement, pairing)
    formulas = tracer.formulas(graph, home.domain)
    if pairing is not None:
        sums = terms_under([tracer.term(anchor.results[0], tracer.partner(pairing), ())])
        [dot] = (term for term in sums if isinstance(term, Dot))
        formulas = replace(formulas, partner=Partner(dot, pairing))
    return formulas, tracer.distances


def paired_distance(graph: KernelGraph, placement: Placement) -> int | None:
    """If the placed results need one more column of the product than their own: how far away."""
    tracer = _PairTracer(graph, placement, None)
    tracer.formulas(graph, ())
    return tracer.distances.pop() if len(tracer.distances) == 1 else None


def row_formulas(graph: KernelGraph) -> tuple[Formulas, list[Fold]]:
    """Trace over the rows of the reductions. Also return the folds that a row's threads share."""
    shapes = {(rows.count, rows.length) for rows in graph.reductions.values()}
    if len(shapes) != 1:
        raise Error("the kernel's reductions have different rows" if shapes else _NO_ROWS)
    [(row_count, length)] = shapes
    row = Var("row", row_count)
    placement: Placement = {}
    for member, rows in graph.reductions.items():
        place_reduction(member, rows, row, placement)
    spread_forward(graph, placement, resizing=True)
    for member, rows in graph.reductions.items():
        placement.setdefault(member.op.inputs[0], along_rows(member.op, rows, row))
    place_other_results(graph, placement)
    formulas = trace(graph, (row,), placement)
    folds = [t for t in formulas.terms if isinstance(t, Fold) and t.var.extent == length]
    return formulas, [fold for fold in folds if set(fold.variables) <= {row}]


_NO_ROWS = f"the kernel has no reduction over more than {LONGEST_SERIAL_ROW} elements"


def trace(graph: KernelGraph, space: tuple[Var, ...], placement: Placement) -> Formulas:
    return _Tracer(graph, placement).formulas(graph, space)


def trace_through(
    graph: KernelGraph, space: tuple[Var, ...], placement: Placement, value: ir.Value
) -> tuple[Formulas, Term]:
    """Also give the term of `value` at its place, which the formulas share if they use it."""
    tracer, placed = _Tracer(graph, placement), placement[value]
    return tracer.formulas(graph, space), tracer.term(value, placed.position, placed.mask)


def term_of(graph: KernelGraph, value: ir.Value, position: Position, mask: Mask) -> Term:
    """Trace one value of the kernel, at a place of the schedule's own choosing."""
    return _Tracer(graph, {}).term(value, position, mask)


_Key = tuple[ir.Value, Index, Mask]


class _Tracer:
    """Runs the ops' element rules on a stack of its own. Two reads at one place are one term."""

    def __init__(self, graph: KernelGraph, placement: Placement) -> None:
        self.arguments = {value: number for number, value in enumerate(graph.arguments)}
        self.producers = {v: (m, n) for m in graph.members for n, v in enumerate(m.results)}
        self.placement = placement
        self.known: dict[_Key, Term] = {}
        self.serials = count()
        self.running: list[tuple[_Key, Member, Element, int | None]] = []

    def formulas(self, graph: KernelGraph, space: tuple[Var, ...]) -> Formulas:
        stores = []
        for number, (value, tensor) in enumerate(zip(graph.results, graph.result_types)):
            if tensor.size == 0:
                continue
            if value not in self.placement:
                raise Error(f"result {number} of the kernel is not computed where its core is")
            placed = self.placement[value]
            term = self.term(value, placed.position, placed.mask)
            offset = term.offset if isinstance(term, Moved) else placed.position.offset
            stores.append(Store(number, offset, term, placed.domain, placed.mask))
        return Formulas(space, stores, terms_under(store.term for store in stores))

    def term(self, value: ir.Value, position: Position, mask: Mask) -> Term:
        answer = self._ask(value, position, mask)
        while self.running:
            key, member, rule, origin = self.running[-1]
            try:
                read = next(rule) if answer is None else rule.send(answer)
            except StopIteration as finished:
                answer = self.known[key] = finished.value
                self.running.pop()
            else:
                source = member.op.inputs[read.input]
                # Going back through a view need not simplify to the form that came forward.
                where = self.placement[source] if read.input == origin else read
                answer = self._ask(source, where.position, where.mask)
        assert answer is not None
        return answer

    def _ask(self, value: ir.Value, position: Position, mask: Mask) -> Term | None:
        """The term, or None after starting the rule that will give it."""
        placed, origin = self.placement.get(value), None
        if placed and placed.coincides(position, mask):
            position, mask, origin = placed.position, placed.mask, placed.origin
        key = (value, position.offset, mask)
        if key in self.known:
            return self.known[key]
        if 0 in position.shape or never_holds(mask):
            return Literal(mlir.type_of(value).dtype, 0)
        if value not in self.producers:
            self.known[key] = self._leaf(value, position, mask)
            return self.known[key]
        member, result = self.producers[value]
        site = Site(position, result, mask, self.serials, member.check)
        self.running.append((key, member, member.op.definition.element(member.op, site), origin))
        return None

    def _leaf(self, value: ir.Value, position: Position, mask: Mask) -> Term:
        dtype = mlir.type_of(value).dtype
        if value in self.arguments:
            return Load(dtype, self.arguments[value], position.offset, mask)
        if constants.constant_op(value) is None:
            return Literal(dtype, 0)  # tensor.empty, whose contents mean nothing
        array = constants.inline_value(value)
        if array is None or (array.size > 1 and constants.literal(value) is None):
            message = "a constant inside a kernel must be one number; pass this one as an argument"
            raise mlir.error_at(value.location, message)
        return Literal(dtype, constants.first_element(array))


class _PairTracer(_Tracer):
    """Sees through the ways in which an epilogue can ask for its own column or for the partner."""

    def __init__(self, graph: KernelGraph, placement: Placement, pairing: Pairing | None) -> None:
        super().__init__(graph, placement)
        assert graph.contraction is not None
        self.pairing, self.may_pair = pairing, is_projection(graph.contraction.op)
        self.product = graph.contraction.results[0]
        self.distances: set[int | None] = set()
        """How far from its own place the product was asked for. None is no partner's place."""

    def partner(self, pairing: Pairing) -> Position:
        home = self.placement[self.product]
        column = pairing.column(home.domain[-1].index, of_partner=True)
        return Position.at(home.position.shape, (*home.position.axes[:-1], column))

    def _ask(self, value: ir.Value, position: Position, mask: Mask) -> Term | None:
        home = self.placement[self.product]
        is_wanted = self.may_pair and value == self.product and not never_holds(mask)
        if is_wanted and not home.coincides(position, mask):
            distance = distance_between(home.position, position, mask)
            if distance == 0:
                position, mask = home.position, home.mask
            elif self.pairing and distance == self.pairing.distance:
                position, mask = self.partner(self.pairing), ()
            self.distances |= {distance} - {0}
        return super()._ask(value, position, mask)
