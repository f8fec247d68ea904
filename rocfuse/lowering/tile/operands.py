"""One operand's way from global memory, through its prologue, into LDS."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rocfuse.elements.index import Index, Mask, Var
from rocfuse.elements.terms import Load, Term
from rocfuse.elements.value import Value, select
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.emit import lanes
from rocfuse.lowering.emit.evaluator import Evaluator, Point, plain_loads
from rocfuse.lowering.emit.memory import Memory
from rocfuse.lowering.emit.schedule import Share, shares_in_turns
from rocfuse.lowering.tile.lds_tile import Fragment, LdsTile, Writes
from rocfuse.lowering.tile.subnormals import Guard
from rocfuse.lowering.tile.tiling import Tiling, wants_copies
from rocfuse.lowering.tile.walks import WalkKind, walk_for
from rocfuse.targets.architectures import REGISTER_BYTES, Architecture
from rocfuse.targets.matrix_units import MatrixUnit
from rocfuse.types.extents.symbolic import symbols_in

_MOST_HELD_LOADS = 48
"""The most loads that a thread holds for a slice. Halved with symbols, whose offsets need room."""
_STREAMED_LOADS = 16
_OVERDRAFT = 16
"""Estimates of registers err on the safe side by about this many, and streaming is slow."""


class Route(enum.Enum):
    """How a slice gets from global memory to LDS."""

    COPIED = enum.auto()
    """An asynchronous copy bypasses the registers."""
    VIA_REGISTERS = enum.auto()
    """The slice waits in registers while earlier slices are used."""
    STREAMED = enum.auto()
    """A loop moves the slice, which is too large to hold in registers."""


@dataclass(frozen=True)
class Piece:
    """Vectors that one thread moves together, and the corner of the tile where they start."""

    points: list[Point]
    row: Index
    k: Index
    share: Share


class Operand:
    """A tile of `rows` x `depth`: rows are M for the left operand, and N for the right."""

    def __init__(
        self,
        term: Term,
        row: Var,
        k: Var,
        rows: int,
        tiling: Tiling,
        target: Architecture,
        fragment: Fragment,
        guard: Guard | None = None,
    ) -> None:
        """`fragment` is how the tile will mostly be read. For guards, see `subnormals`."""
        self.term, self.row, self.k, self.guard = term, row, k, guard
        self.rows, self.depth = rows, tiling.config.k
        self._loads = [load for load in plain_loads([term]) if k in load.variables]
        walk = walk_for(term, row, k, rows, tiling, target)
        self._loads_in_a_piece = (
            walk.piece[1] if walk.kind in (WalkKind.GATHER, WalkKind.TRANSPOSED_IN_REGISTERS) else 1
        )
        most = _MOST_HELD_LOADS // (2 if symbols_in(row.extent, k.extent) else 1)
        if walk.is_plain and wants_copies(tiling.config, target):
            self.route, walk = Route.COPIED, walk.narrowed(target.copy_bytes // term.dtype.bytes)
        elif walk.count * self._loads_in_a_piece // tiling.threads <= most:
            self.route = Route.VIA_REGISTERS
        else:
            self.route = Route.STREAMED
        self.walk, self.lane = walk, lanes.lane_variable(walk.width)
        self.registers = ceil_div(walk.count, tiling.threads) * self._registers_of_a_piece()
        """The registers that a thread needs to hold one slice."""
        self._is_in_lane_order = self.route is Route.COPIED and target.copies_in_lane_order

        k_major = walk.kind is WalkKind.ALONG_ROWS
        place = None if self._is_in_lane_order else lambda n: walk.corner(n % walk.count)
        writes = Writes(place, walk.piece[0 if k_major else 1])
        unit = tiling.unit
        self.tile = LdsTile(rows, self.depth, term.dtype, k_major, unit, target, fragment, writes)

    def _registers_of_a_piece(self) -> int:
        elements = math.prod(self.walk.piece)
        if self.walk.kind is WalkKind.GATHER:
            return elements * sum(ceil_div(x.dtype.bytes, REGISTER_BYTES) for x in self._loads)
        return sum(ceil_div(elements * x.dtype.bytes, REGISTER_BYTES) for x in self._loads)

    @property
    def heeds_masks(self) -> bool:
        """If not, it may only be asked for slices that exist."""
        return self.walk.kind is not WalkKind.TRANSPOSED_BY_LOAD

    def piece(self, share: Share, corner: Mapping[Var, Index], when: Mask = ()) -> Piece:
        """A thread's share of the slice at `corner`, which is loaded only `when` that holds."""
        if self._is_in_lane_order:
            # The place in LDS is given, so the swizzle falls on the global address.
            row, k = self.tile.place_of(share.number * self.walk.width)
        else:
            row, k = self.walk.corner(share.number)
        top, left, lane = corner[self.row], corner[self.k], self.lane.index
        if self.walk.kind is WalkKind.TRANSPOSED_BY_LOAD:
            # Rows past the end are never stored, so they may repeat the last ones.
            side = self.walk.width
            last = (self.row.extent - 1) // side
            places = [(((top + row) // side).at_most(last) * side + lane, left + k + row % side)]
        elif self.walk.loads_along_rows:
            places = [(top + row + lane, left + k + j) for j in range(self.walk.piece[1])]
        else:
            places = [(top + row, left + k + lane)]
        points = [Point({**corner, self.row: i, self.k: j}, self.lane, when) for i, j in places]
        return Piece(points, row, k, share)

    def request(self, evaluator: Evaluator, piece: Piece) -> list[Value]:
        """Start the piece's global loads. Nothing waits for them until `stash` is given these."""
        if self.walk.kind is WalkKind.TRANSPOSED_BY_LOAD:
            source, start, _ = self._source(evaluator, piece)
            return [source.load_transposed(start)]
        loaded = [
            evaluator.value(load, point).spread(evaluator.width(load, point))
            for point in piece.points
            for load in self._loads
        ]
        # Packing gathered elements into a vector would be a wait for them.
        is_gather = self.walk.kind is WalkKind.GATHER
        return [x for vector in loaded for x in vector.elements()] if is_gather else loaded

    def stash(
        self, evaluator: Evaluator, piece: Piece, loaded: list[Value], lds: Memory, stage: Index
    ) -> None:
        """Run the prologue on what `request` gave, perhaps trips ago, and write it to LDS."""
        vectors = loaded
        if self.walk.kind is not WalkKind.TRANSPOSED_BY_LOAD:
            self._provide(evaluator, piece, loaded)
            vectors = [self._value(evaluator, point) for point in piece.points]
        if self.walk.kind is WalkKind.TRANSPOSED_IN_REGISTERS:
            vectors = evaluator.thread.backend.transposed(vectors)
        if self.guard:
            vectors = [self.guard(evaluator.thread.backend, vector) for vector in vectors]
        with evaluator.thread.when(piece.share.mine):
            for n, vector in enumerate(vectors):
                lds.store_vector(vector, self.tile.cell(stage, piece.row + n, piece.k))

    def stream(
        self, evaluator: Evaluator, corner: Mapping[Var, Index], lds: Memory, stage: Index
    ) -> None:
        """`request` and `stash` a whole slice, a few pieces at a time."""
        together = max(1, _STREAMED_LOADS // self._loads_in_a_piece)
        with shares_in_turns(evaluator.thread, self.walk.count, together) as own:
            pieces = [self.piece(share, corner) for share in own]
            for piece, loaded in [(piece, self.request(evaluator, piece)) for piece in pieces]:
                self.stash(evaluator, piece, loaded, lds, stage)

    def copy(self, evaluator: Evaluator, piece: Piece, lds: Memory, stage: Index) -> None:
        """`request` and `stash` in one, past the registers."""
        source, start, mask = self._source(evaluator, piece)
        if self._is_in_lane_order:
            cell = stage * self.tile.size + piece.share.number * self.walk.width
        else:
            cell = self.tile.cell(stage, piece.row, piece.k)
        with evaluator.thread.when(piece.share.mine):
            source.copy(start, mask, lds, cell)

    def read_past_lds(
        self,
        evaluator: Evaluator,
        corner: Mapping[Var, Index],
        row: Index,
        k: Index,
        unit: MatrixUnit,
    ) -> Value:
        """This lane's part of the matrix at (`row`, `k`) from `corner`, unguarded.

        `unit` is an MFMA, which gives a lane the same run of K of either operand.
        """
        (i, j), lane = unit.a(evaluator.thread.lane, 0), lanes.lane_variable(unit.a_slots)
        place = {self.row: corner[self.row] + row + i, self.k: corner[self.k] + k + j + lane.index}
        return self._value(evaluator, Point({**corner, **place}, lane))

    def _source(self, evaluator: Evaluator, piece: Piece) -> tuple[Memory, Index, Mask]:
        """Where the vector of a bare load starts, and when it is wanted."""
        assert isinstance(self.term, Load)
        [point] = piece.points
        start = lanes.at_lane(self.term.offset.substitute(point.values), self.lane, 0)
        mask = lanes.for_all_lanes(point.load_mask(self.term), self.lane)
        return evaluator.arguments[self.term.argument], start, mask

    def _provide(self, evaluator: Evaluator, piece: Piece, loaded: list[Value]) -> None:
        rest = iter(loaded)
        for point in piece.points:
            for load in self._loads:
                count = evaluator.width(load, point) if self.walk.kind is WalkKind.GATHER else 1
                evaluator.provide(load, point, Value.join([next(rest) for _ in range(count)]))

    def _value(self, evaluator: Evaluator, point: Point) -> Value:
        """Past the end of K it must be zero, which only a masked load is by itself.

        So must a guarded one past the last row, lest sums that nobody wants be summed again.
        """
        edges = [self.k, self.row] if self.guard else [self.k]
        value, inside = evaluator.value(self.term, point), point.guard(edges)
        if inside and not (isinstance(self.term, Load) and self.k in self.term.variables):
            value = select(evaluator.where(inside, point.lane), value, 0)
        return value.spread(point.lane.extent)


def stream_what_would_spill(operands: Sequence[Operand], spare_registers: int) -> None:
    """Change routes, the heaviest operand's first, until what is held fits."""
    held = sorted(
        (x for x in operands if x.route is Route.VIA_REGISTERS), key=lambda x: x.registers
    )
    while sum(x.registers for x in held) > max(spare_registers, 0) + _OVERDRAFT:
        held.pop().route = Route.STREAMED
