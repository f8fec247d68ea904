"""Emitting the code of terms, at the places that a schedule chooses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from rocfuse import mlir
from rocfuse.elements.convert import convert
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index, Mask, Var, constant, mask_of, never_holds
from rocfuse.elements.packed import Dequantized, PackedLoad
from rocfuse.elements.terms import (
    After,
    Apply,
    Bisection,
    Checked,
    Choose,
    Count,
    Dot,
    Fold,
    Literal,
    Load,
    Lookup,
    Moved,
    Term,
)
from rocfuse.elements.value import Value, fma, select
from rocfuse.lowering.analysis.formulas import Store
from rocfuse.lowering.emit import lanes, unpacking
from rocfuse.lowering.emit.bisection import bisect
from rocfuse.lowering.emit.faults import Faults
from rocfuse.lowering.emit.memory import SCALAR, Memory
from rocfuse.lowering.emit.thread import Thread
from rocfuse.mlir import ir
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import Symbolic
from rocfuse.types.extents.values import call

_LONGEST_UNROLLED_FOLD = 16


@dataclass(frozen=True)
class Point:
    """Values for the variables of formulas: one point, or a vector of them if they use `lane`.

    A value may overshoot its variable's extent, as at a tile's edge. Accesses are masked there.
    """

    values: Mapping[Var, Index]
    lane: Var = SCALAR
    wanted: Mask = ()
    """Nothing is loaded unless it holds, and the values are then of no use.

    Terms are remembered without it. So a term that does not move with a loop must first be asked
    for where this holds, as it does for a loop's first slice.
    """
    owned: Mask = ()
    """Where this fails, what the schedule has provided may be anything, and is not checked."""

    def moved(self, values: Mapping[Var, Index]) -> Point:
        return replace(self, values={**self.values, **values})

    def at_lane(self, number: int) -> Point:
        values = {v: lanes.at_lane(x, self.lane, number) for v, x in self.values.items()}
        return replace(self, values=values, lane=SCALAR)

    def guard(self, variables: Iterable[Var]) -> Mask:
        return mask_of(*(var.extent - 1 - self.values[var] for var in variables))

    def mask(self, mask: Mask, guarded: Iterable[Var] = ()) -> Mask:
        """`mask` at this point, and the `guarded` variables in range."""
        return mask_of(*(c.substitute(self.values) for c in mask), *self.guard(guarded))

    def load_mask(self, load: Load | Checked) -> Mask:
        return mask_of(*self.mask(load.mask, load.variables), *self.wanted)


def plain_loads(terms: Iterable[Term], skip: Iterable[Term] = ()) -> list[Load]:
    """The loads under `terms` that wait for nothing else."""
    stops = set(skip)

    def operands(term: Term) -> Sequence[Term]:
        return () if term in stops or isinstance(term, Fold | Dot) else term.operands

    found = (term for term in bottom_up(terms, operands) if term not in stops)
    return [term for term in found if isinstance(term, Load) and not term.operands]


def factors(term: Fold | Dot) -> tuple[Term, ...]:
    """What each step of a sum takes in."""
    return (term.a, term.b) if isinstance(term, Dot) else (term.body,)


def empty_sum(term: Fold | Dot, width: int) -> Value:
    start = term.monoid.identity(term.dtype) if isinstance(term, Fold) else 0
    return Value.constant(start, term.dtype, width)


def accumulated(term: Fold | Dot, total: Value, values: Iterable[Value]) -> Value:
    """`total` after one more step, given the values of its `factors`."""
    if isinstance(term, Fold):
        return term.monoid.combine(total, *values)
    a, b = (convert(x, term.dtype) for x in values)
    return fma(a, b, total)


@dataclass(frozen=True)
class Evaluator:
    """A term is emitted once in a scope for each value of its variables.

    That one rule keeps a broadcast operand from being loaded again, and a row in registers
    between the passes of a norm.
    """

    thread: Thread
    arguments: Sequence[Memory]
    results: Sequence[Memory]
    fast: bool
    faults: Faults | None = None

    def value(self, term: Term, point: Point) -> Value:
        self._emit_all([term], point, lambda _: True)
        return convert(self._known(term, point), term.dtype)

    def shuffled(self, term: Term, point: Point, bits: int) -> Value:
        """The value in the order in which fields of `bits` are unpacked, which is free for them."""

        def reordered() -> Value:
            return unpacking.shuffled(self.thread.backend, value.spread(point.lane.extent), bits)

        value = self.value(term, point)
        return convert(self.thread.once((self._key(term, point), bits), reordered), term.dtype)

    def provide(self, term: Term, point: Point, value: Value) -> None:
        """Give a term the value that the schedule has computed in its own way."""
        self.thread.remember(self._key(term, point), value)

    def prefetch(self, terms: Iterable[Term], point: Point, skip: Iterable[Term] = ()) -> None:
        """Start the plain loads under `terms`, so that their latency overlaps what comes next."""
        for load in plain_loads(terms, skip):
            self.value(load, point)

    def store(self, store: Store, point: Point, when: Mask = ()) -> None:
        mask = mask_of(*point.mask(store.mask, store.domain), *when)
        if never_holds(mask):
            return
        value = self.value(store.term, replace(point, owned=when))
        kept = store.term.mask if isinstance(store.term, Moved) else ()
        for number, at in self._looked_up(point, (store.offset, *kept)):
            part = value if number is None else value.spread(point.lane.extent).slice(number, 1)
            own = mask if number is None else lanes.mask_at_lane(mask, point.lane, number)
            offset, own = store.offset.substitute(at.values), mask_of(*own, *at.mask(kept))
            self.results[store.result].store(part, offset, at.lane, own)

    def where(self, mask: Mask, lane: Var) -> Value:
        """`mask` as a boolean, a vector only if the lanes can disagree."""
        shared, own = lanes.split_mask(mask, lane)
        if not own:
            return self.thread.holds(shared)
        each = (lanes.mask_at_lane(shared + own, lane, number) for number in range(lane.extent))
        return Value.join([self.thread.holds(mask) for mask in each])

    def width(self, term: Term, point: Point) -> int:
        varies = lanes.varies(point.lane, *(point.values[var] for var in term.variables))
        return point.lane.extent if varies else 1

    def _key(self, term: Term, point: Point) -> Hashable:
        return (term, *(point.values[var] for var in term.variables))

    def _known(self, term: Term, point: Point) -> Value:
        value: Value = self.thread.recall(self._key(term, point))
        return value

    def _emit_all(self, roots: list[Term], point: Point, wanted: Callable[[Term], bool]) -> None:
        def operands(term: Term) -> Sequence[Term]:
            if wanted(term) and (
                isinstance(term, Fold | Dot) or self._known(term, point) is not None
            ):
                return ()
            return term.operands

        for term in bottom_up(roots, operands):
            if wanted(term) and self._known(term, point) is None:
                self.provide(term, point, self._emit(term, point))

    def _emit(self, term: Term, point: Point) -> Value:
        match term:
            case Literal():
                return Value.constant(term.number, term.dtype)
            case Apply():
                return self._apply(term, point)
            case Bisection():
                return self._bisect(term, point)
            case Fold() | Dot():
                return self._fold(term, point)
            case Dequantized():
                return self._dequantize(term, point)
            case PackedLoad():
                return self._load_packed(term, point)
            case Load():
                indices = (term.offset, *term.mask)
                return self._with_lookups(point, indices, lambda at: self._load(term, at))
            case Choose():
                chosen = self._with_lookups(
                    point, term.mask, lambda at: self.where(at.mask(term.mask), at.lane)
                )
                return select(chosen, *(self.value(x, point) for x in (term.then, term.otherwise)))
            case Checked():
                return self._check(term, point)
            case After() | Moved():
                return self._known(term.value, point)
            case Count():
                return self._with_lookups(point, [term.index], lambda at: self._count(term, at))
        raise TypeError(f"no code for {type(term).__name__}")

    def _apply(self, term: Apply, point: Point) -> Value:
        operands = [convert(self._known(x, point), x.dtype.widened) for x in term.inputs]
        hardware = Hardware(self.thread.architecture, term.dtype, self.fast)
        result = term.function(hardware, *operands)
        if result.dtype is DType.F32 and term.dtype.is_narrow_float:
            if self.fast:
                return result
            if term.dtype is DType.F16 and not _is_one_half_op(result):
                # Merged with the cast, it could become `v_fma_mixlo_f16`, which is not documented
                # to round twice as `exact` must.
                result = self.thread.backend.opaque(result)
        return convert(result, term.dtype)

    def _load(self, term: Load, point: Point) -> Value:
        offset, mask = term.offset.substitute(point.values), point.load_mask(term)
        return self.arguments[term.argument].load(offset, point.lane, mask)

    def _is_in_words(self, term: PackedLoad, point: Point) -> bool:
        offset, mask = term.offset.substitute(point.values), point.load_mask(term)
        return unpacking.fills_words(term, offset, mask, point.lane)

    def _load_packed(self, term: PackedLoad, point: Point) -> Value:
        if not self._is_in_words(term, point):
            byte = convert(self._load(term, point).bitcast(DType.UI8), term.dtype)
            shift = self._count(Count(term.dtype, term.place * term.bits), point)
            return byte >> shift & (1 << term.bits) - 1
        start = lanes.at_lane(term.offset.substitute(point.values), point.lane, 0)
        mask = lanes.for_all_lanes(point.load_mask(term), point.lane)
        words = point.lane.extent * term.bits // unpacking.WORD_BITS
        return self.arguments[term.argument].load_words(start, words, mask)

    def _dequantize(self, term: Dequantized, point: Point) -> Value:
        backend, code = self.thread.backend, self._known(term.code, point)
        zero = self.value(term.zero, point)
        scale = None if term.scale is None else self.value(term.scale, point)
        if isinstance(term.code, PackedLoad) and self._is_in_words(term.code, point):
            bits = term.code.bits
            if zero.lanes == 1 and (scale is None or scale.lanes == 1):
                weights = unpacking.dequantized(backend, code, bits, zero, scale, term.dtype)
                self.thread.remember((self._key(term, point), bits), weights)
                return unpacking.unshuffled(backend, weights, bits)
            code = unpacking.centred(backend, code, bits, Value.constant(0, DType.UI32))
            code = unpacking.unshuffled(backend, code, bits)
        return unpacking.scaled(unpacking.less(code, zero), scale, term.dtype)

    def _check(self, term: Checked, point: Point) -> Value:
        """The value is a real element just where a load of it would not be masked."""

        def is_real(at: Point) -> Value:
            return self.where(mask_of(*at.load_mask(term), *at.owned), at.lane)

        assert self.faults is not None
        value, fails = self._known(term.value, point), self._known(term.fails, point)
        fails = select(self._with_lookups(point, term.mask, is_real), fails, 0)
        self.faults.record(term.number, fails, value)
        return value

    def _count(self, term: Count, point: Point) -> Value:
        index, lane = term.index.substitute(point.values), point.lane
        numbers = range(lane.extent if lanes.varies(lane, index) else 1)
        each = [self.thread.number(lanes.at_lane(index, lane, number)) for number in numbers]
        return Value.join([convert(number, term.dtype) for number in each])

    def _fold(self, term: Fold | Dot, point: Point) -> Value:
        """Reduce serially, in this thread alone."""
        self._hoist(term, point)

        def step(place: Index, carried: list[Value]) -> list[Value]:
            inner = point.moved({term.var: place})
            return [accumulated(term, carried[0], (self.value(x, inner) for x in factors(term)))]

        total = [empty_sum(term, self.width(term, point))]
        if isinstance(term, Fold) and term.steps is not None:
            steps = reduce(Value.maximum, self.value(term.steps, point).elements())
            count = self.thread.bind("steps", term.var.extent + 1, steps)
            return self.thread.loop(count, total, step, may_unroll=False)[0]
        if isinstance(term.var.extent, Symbolic) or term.var.extent > _LONGEST_UNROLLED_FOLD:
            return self.thread.loop(term.var.extent, total, step)[0]
        for number in range(term.var.extent):
            total = step(constant(number), total)
        return total[0]

    def _bisect(self, term: Bisection, point: Point) -> Value:
        thread, extent = self.thread, term.var.extent
        points = [point.at_lane(number) for number in range(self.width(term, point))]
        for each in points:
            self._hoist(term, each)

        def holds(number: int, place: Value, is_inside: Value) -> Value:
            probe = thread.bind("probe", extent, select(is_inside, place, 0))
            return self.value(term.body, points[number].moved({term.var: probe})).differs(0)

        lengths = [thread.number(constant(extent))] * len(points)
        counts = bisect(thread, lengths, call("log2", extent + 1), holds)
        return convert(Value.join(counts), term.dtype)

    def _hoist(self, term: Fold | Dot, point: Point) -> None:
        """Emit what stays the same throughout the loop over the term's variable."""
        outside = set(point.values) - {term.var}
        self._emit_all(list(term.operands), point, lambda t: outside.issuperset(t.variables))

    def _with_lookups(
        self, point: Point, indices: Sequence[Index], emit: Callable[[Point], Value]
    ) -> Value:
        parts = [emit(at) for _, at in self._looked_up(point, indices)]
        return parts[0] if len(parts) == 1 else Value.join(parts)

    def _looked_up(
        self, point: Point, indices: Sequence[Index]
    ) -> Iterator[tuple[int | None, Point]]:
        """The point with gathered indices filled in. If they differ, each lane and its number."""
        used = {v for index in indices for v in index.variables if isinstance(v, Lookup)}
        found = {v: self._known(v.term, point) for v in sorted(used, key=lambda v: v.digest)}

        def bound(number: int) -> dict[Var, Index]:
            return {var: self._bind(var, value, number) for var, value in found.items()}

        if all(value.lanes == 1 for value in found.values()):
            yield None, point.moved(bound(0))
        else:
            yield from ((n, point.at_lane(n).moved(bound(n))) for n in range(point.lane.extent))

    def _bind(self, lookup: Lookup, value: Value, number: int) -> Index:
        number %= value.lanes
        index: Index = self.thread.once(
            (value, number),
            lambda: self.thread.bind("lookup", lookup.extent, value.slice(number, 1)),
        )
        return index


def _is_one_half_op(x: Value) -> bool:
    """One op on f16 operands, or none, gives the same bits in f16, where it can be packed."""

    def is_widened(value: ir.Value) -> bool:
        op = mlir.defining_op(value)
        if op is not None and op.name == "vector.broadcast":
            return is_widened(op.operands[0])
        return op is not None and op.name == "arith.extf"

    if is_widened(x.ssa):
        return True
    op = mlir.defining_op(x.ssa)
    return op is not None and op.name != "math.fma" and all(map(is_widened, op.operands))
