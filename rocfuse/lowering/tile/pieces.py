"""Moving one thread's share of a slice from global memory, through its prologue, into LDS."""

from collections.abc import Callable, Mapping
from functools import partial, reduce

from rocfuse.elements.index import Index, Mask, Var
from rocfuse.elements.terms import Choose, Load, Term
from rocfuse.elements.value import Value, select
from rocfuse.lowering.emit import lanes
from rocfuse.lowering.emit.evaluator import Evaluator, Point
from rocfuse.lowering.emit.memory import Memory
from rocfuse.lowering.emit.schedule import Share
from rocfuse.lowering.tile.operands import Operand, Route
from rocfuse.lowering.tile.parts import as_branches
from rocfuse.lowering.tile.walks import WalkKind
from rocfuse.types.datatypes import DType

_Access = Callable[[Memory, Index, Mask], list[Value]]


class Piece:
    """Vectors of the slice at `corner` that one thread moves together, only `when` that holds."""

    def __init__(
        self,
        evaluator: Evaluator,
        x: Operand,
        share: Share,
        corner: Mapping[Var, Index],
        when: Mask = (),
    ) -> None:
        self.evaluator, self.x, self.share, self.kind = evaluator, x, share, x.walk.kind
        if x.is_in_lane_order:
            # The place in LDS is given, so the swizzle falls on the global address.
            self.row, self.k = x.tile.place_of(share.number * x.walk.width)
        else:
            self.row, self.k = x.walk.corner(share.number)
        row, k, lane = corner[x.row] + self.row, corner[x.k] + self.k, x.lane.index
        if self.kind is WalkKind.TRANSPOSED_BY_LOAD:
            # Rows past the end are never stored, so they may repeat the last ones.
            side = x.walk.width
            last = (x.row.extent - 1) // side
            places = [((row // side).at_most(last) * side + lane, k + self.row % side)]
        elif x.walk.loads_along_rows:
            places = [(row + lane, k + j) for j in range(x.walk.piece[1])]
        else:
            places = [(row, k + lane)]
        self.points = [Point({**corner, x.row: i, x.k: j}, x.lane, when) for i, j in places]

    def request(self) -> list[Value]:
        """Start the global loads. Nothing waits for them until `stash` is given these values."""
        if self.kind is WalkKind.TRANSPOSED_BY_LOAD:
            source, start, _ = self._source(self.x.term)
            return [source.load_transposed(start)]
        if self.kind is WalkKind.PACKED:
            return [self.evaluator.value(load, *self.points) for load in self.x.loads]
        if self.x.picks_a_part:
            return self._from_own_part(as_branches(self.x.term), self._load)
        loaded = [
            self.evaluator.value(load, point).spread(self.evaluator.width(load, point))
            for point in self.points
            for load in self.x.loads
        ]
        if self.x.padded:
            [point], [load] = self.points, self.x.loads
            return [*loaded, self.evaluator.where(point.load_mask(load), point.lane)]
        # Packing gathered elements into a vector would be a wait for them.
        is_gather = self.kind is WalkKind.GATHER
        return [x for vector in loaded for x in vector.elements()] if is_gather else loaded

    def stash(self, loaded: list[Value], lds: Memory, stage: Index) -> None:
        """Run the prologue on what `request` gave, perhaps iterations ago, and write it to LDS."""
        x, thread, vectors = self.x, self.evaluator.thread, loaded
        if x.has_parts:
            vectors = [_merged(loaded)]
        elif self.kind is not WalkKind.TRANSPOSED_BY_LOAD:
            self._provide(loaded)
            vectors = [x.value(self.evaluator, point) for point in self.points]
        if self.kind is WalkKind.TRANSPOSED_IN_REGISTERS:
            vectors = thread.backend.transposed(vectors)
        if x.guard:
            vectors = [x.guard(thread.backend, vector) for vector in vectors]
        with thread.when(self.share.mine):
            for n, vector in enumerate(vectors):
                # The swizzle keeps no more than one write's elements together.
                width = x.tile.writes.count
                for k in range(0, vector.lanes, width):
                    cell = x.tile.cell(stage, self.row + n, self.k + k)
                    lds.store_vector(vector.slice(k, width), cell)

    def copy(self, lds: Memory, stage: Index) -> None:
        """Start an asynchronous copy straight to LDS, in place of `request` and `stash`."""
        x, thread = self.x, self.evaluator.thread
        if x.is_in_lane_order:
            cell = stage * x.tile.size + self.share.number * x.walk.width
        else:
            cell = x.tile.cell(stage, self.row, self.k)

        def copy(source: Memory, start: Index, mask: Mask) -> list[Value]:
            source.copy(start, mask, lds, cell)
            return []

        with thread.when(self.share.mine):
            self._from_own_part(as_branches(x.term), copy)

    def _load(self, source: Memory, start: Index, mask: Mask) -> list[Value]:
        lane = self.x.lane
        return [source.load(start + lane.index, lane, mask)]

    def _from_own_part(self, term: Term, access: _Access) -> list[Value]:
        """Access only the part of a concat that has the vector."""
        if not isinstance(term, Choose):
            return access(*self._source(term))
        [point], x = self.points, self.x
        mask = lanes.for_all_lanes(point.mask(term.mask), point.lane)
        like = [] if x.route is Route.COPIED else [Value.constant(0, term.dtype, x.lane.extent)]
        then = partial(self._from_own_part, term.then, access)
        otherwise = partial(self._from_own_part, term.otherwise, access)
        return self.evaluator.thread.branch(mask, like, then, otherwise)

    def _source(self, load: Term) -> tuple[Memory, Index, Mask]:
        """Find where the vector of a bare load starts, and when it is wanted."""
        [point] = self.points
        assert isinstance(load, Load)
        start = lanes.at_lane(load.offset.substitute(point.values), point.lane, 0)
        # A part that is one element deep has no k in its offset, but must still end with K.
        wanted = (*point.mask(load.mask, self.x.term.variables), *point.wanted)
        mask = lanes.for_all_lanes(wanted, point.lane)
        return self.evaluator.arguments[load.argument], start, mask

    def _provide(self, loaded: list[Value]) -> None:
        if padded := self.x.padded:
            [point], (vector, was_loaded) = self.points, loaded
            padding = self.evaluator.value(padded.otherwise, point)
            self.evaluator.provide(padded, point, select(was_loaded, vector, padding))
            return
        rest = iter(loaded)
        for point in self.points:
            for load in self.x.loads:
                count = self.evaluator.width(load, point) if self.kind is WalkKind.GATHER else 1
                self.evaluator.provide(load, point, Value.join([next(rest) for _ in range(count)]))


def _merged(vectors: list[Value]) -> Value:
    """All but one at most were masked, and so have no bit set."""
    if len(vectors) == 1:
        return vectors[0]
    words = (vector.regrouped(DType.UI32) for vector in vectors)
    return reduce(Value.__or__, words).regrouped(vectors[0].dtype)
