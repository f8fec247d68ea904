"""One operand's way from global memory, through its prologue and LDS, into fragments."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

from rocfuse.elements.index import ZERO, Index, Mask, Var, exclusive_or, mask_of
from rocfuse.elements.terms import Load, Term
from rocfuse.elements.value import Value, select
from rocfuse.extents.symbolic import symbols_in
from rocfuse.lowering import access
from rocfuse.lowering.emit import lanes
from rocfuse.lowering.emit.evaluator import Evaluator, Point
from rocfuse.lowering.emit.memory import Memory
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.schedules.common import Share, shares, shares_in_turns
from rocfuse.lowering.schedules.contraction.tiling import Tiling
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.targets.matrix_units import LaneMap

_MOST_HELD_LOADS = 48
"""Of one thread, for one slice. Half as many with symbols, whose offsets take registers too."""
_STREAMED_LOADS = 16


class Walk(enum.Enum):
    """How threads cover a tile, so that their global loads coalesce."""

    ALONG_K = enum.auto()
    ALONG_ROWS = enum.auto()
    GATHER = enum.auto()
    """Neither axis gives vectors. Threads sit along the rows and each collects a run of K."""


class Route(enum.Enum):
    """How a slice gets from global memory to LDS."""

    COPIED = enum.auto()
    """Asynchronously, past the registers."""
    HELD = enum.auto()
    """In registers, while an earlier slice is used."""
    STREAMED = enum.auto()
    """In a loop, being too much to hold."""


@dataclass(frozen=True)
class Piece:
    """Vectors that one thread moves together, and the corner of the tile where they start."""

    points: list[Point]
    row: Index
    k: Index
    mine: Mask


class Operand:
    """A tile of `rows` x `depth`: rows are M for the left operand, and N for the right."""

    def __init__(
        self, term: Term, row: Var, k: Var, rows: int, tiling: Tiling, architecture: Architecture
    ) -> None:
        self.term, self.row, self.k = term, row, k
        self.rows, self.depth = rows, tiling.config.k
        self.uses_ldmatrix = tiling.unit.instruction == "mma.sync"
        full = VECTOR_BYTES // term.dtype.bytes
        self.walk, width = self._choose_walk(full, architecture)
        self.k_major = self.walk is Walk.ALONG_ROWS and self.uses_ldmatrix
        """Whether LDS holds [k][row]. Only ldmatrix can transpose as it reads."""
        self.lane = lanes.lane_variable(width)
        per_thread = access.power_of_two_below(rows * self.depth // (tiling.threads * width))
        turns_in_registers = self.walk is Walk.ALONG_ROWS and not self.k_major
        self.run = math.gcd(per_thread, full, self.depth) if turns_in_registers else 1
        """How many neighbouring k a thread takes, to write them to LDS as one."""
        self.chunk = full
        self.pitch = access.ceil_div(rows if self.k_major else self.depth, full) * full
        self.chunks_in_banks = architecture.lds_banks * 4 // VECTOR_BYTES
        self.stage_size = self.pitch * (self.depth if self.k_major else rows)
        may_copy = not architecture.is_amd and tiling.config.async_copy != 0
        loads = rows * self.depth // (tiling.threads * (1 if self.walk is Walk.GATHER else width))
        if may_copy and not turns_in_registers and width == full and self._is_plain_copy():
            self.route = Route.COPIED
        elif loads <= _MOST_HELD_LOADS // (2 if symbols_in(row.extent, k.extent) else 1):
            self.route = Route.HELD
        else:
            self.route = Route.STREAMED

    def _choose_walk(self, full: int, architecture: Architecture) -> tuple[Walk, int]:
        along_k = math.gcd(full, self.depth)
        load = max(access.loads_under([self.term]), key=access.footprint, default=None)
        if self.rows == 1:  # attention's mask of keys: vectors would leave most threads idle
            return Walk.ALONG_K, 1
        if load is None:
            return Walk.ALONG_K, along_k
        aligned = architecture.needs_alignment
        k_width = access.vector_width(load.offset, self.k, along_k, aligned=aligned)
        row_width = access.vector_width(
            load.offset, self.row, math.gcd(full, self.rows), aligned=aligned
        )
        if row_width > k_width:
            return Walk.ALONG_ROWS, row_width
        if k_width > 1:
            return Walk.ALONG_K, k_width
        if access.runs_along(load.offset, self.k) and not access.runs_along(load.offset, self.row):
            return Walk.ALONG_K, 1
        return Walk.GATHER, along_k

    def _is_plain_copy(self) -> bool:
        term, var = self.term, self.row if self.k_major else self.k
        if not isinstance(term, Load) or term.operands or self.walk is Walk.GATHER:
            return False
        chunk = Var("chunk", access.ceil_div(var.extent, self.lane.extent))
        probe = Point({var: chunk.index * self.lane.extent + self.lane.index}, self.lane)
        lanes_agree = not lanes.split_mask(probe.mask(term.mask, [var]), self.lane)[1]
        return lanes_agree and self.k in term.variables

    def _cell(self, stage: Index, row: Index, k: Index) -> Index:
        """Swizzled, so that one chunk of neighbouring lines lies in different banks.

        Padding would do that too, but halves the rate of `cp.async`.
        """
        line, place = (k, row) if self.k_major else (row, k)
        choices = math.gcd(self.pitch // self.chunk, self.chunks_in_banks)
        chunk = exclusive_or(
            place // self.chunk, line // (self.chunks_in_banks // choices), choices
        )
        return stage * self.stage_size + line * self.pitch + chunk * self.chunk + place % self.chunk

    def pieces(self, thread: Thread, corner: Mapping[Var, Index]) -> list[Piece]:
        return [self._piece(share, corner) for share in shares(thread, self._piece_count)]

    @property
    def _piece_shape(self) -> tuple[int, int]:
        width = self.lane.extent
        return (width, self.run) if self.walk is Walk.ALONG_ROWS else (1, width)

    @property
    def _piece_count(self) -> int:
        return self.rows * self.depth // math.prod(self._piece_shape)

    def _piece(self, share: Share, corner: Mapping[Var, Index]) -> Piece:
        (row_step, k_step), n = self._piece_shape, share.number
        down, across = self.rows // row_step, self.depth // k_step
        rows_first = self.walk is Walk.GATHER or self.k_major
        row, k = (n % down, n // down) if rows_first else (n // across, n % across)
        row, k = row * row_step, k * k_step
        offsets = (
            [(row + self.lane.index, k + j) for j in range(self.run)]
            if self.walk is Walk.ALONG_ROWS
            else [(row, k + self.lane.index)]
        )
        places = ({self.row: corner[self.row] + i, self.k: corner[self.k] + j} for i, j in offsets)
        return Piece([Point({**corner, **x}, self.lane) for x in places], row, k, share.mine)

    def request(self, evaluator: Evaluator, pieces: list[Piece]) -> None:
        """Start the global loads. Nothing waits for them until `stash`."""
        for piece in pieces:
            for point in piece.points:
                evaluator.prefetch([self.term], point)

    def stash(self, evaluator: Evaluator, pieces: list[Piece], lds: Memory, stage: Index) -> None:
        for piece in pieces:
            vectors = [self._value(evaluator, point) for point in piece.points]
            with evaluator.thread.when(piece.mine):
                if self.walk is not Walk.ALONG_ROWS or self.k_major:
                    lds.store_vector(vectors[0], self._cell(stage, piece.row, piece.k))
                    continue
                for n, run in enumerate(zip(*(vector.elements() for vector in vectors))):
                    lds.store_vector(Value.join(run), self._cell(stage, piece.row + n, piece.k))

    def stream(
        self, evaluator: Evaluator, corner: Mapping[Var, Index], lds: Memory, stage: Index
    ) -> None:
        """`request` and `stash`, a few pieces at a time."""
        loads = self.lane.extent if self.walk is Walk.GATHER else self.run
        together = max(1, _STREAMED_LOADS // loads)
        with shares_in_turns(evaluator.thread, self._piece_count, together) as own:
            pieces = [self._piece(share, corner) for share in own]
            self.request(evaluator, pieces)
            self.stash(evaluator, pieces, lds, stage)

    def copy(
        self, evaluator: Evaluator, pieces: list[Piece], lds: Memory, stage: Index, when: Mask
    ) -> None:
        """`request` and `stash` in one, past the registers. Zeros, unless `when` holds."""
        assert isinstance(self.term, Load)
        source = evaluator.arguments[self.term.argument]
        for piece in pieces:
            [point] = piece.points
            start = lanes.at_lane(self.term.offset.substitute(point.values), self.lane, 0)
            mask = lanes.for_all_lanes(point.mask(self.term.mask, self.term.variables), self.lane)
            cell = self._cell(stage, piece.row, piece.k)
            with evaluator.thread.when(piece.mine):
                wanted = mask_of(*mask, *when)
                holds = lds.thread.holds(wanted) if wanted else None
                lds.thread.backend.copy(source.pointer(start), lds.pointer(cell), holds)

    def _value(self, evaluator: Evaluator, point: Point) -> Value:
        """Past the end of K it must be zero, which only a masked load is by itself."""
        value, inside = evaluator.value(self.term, point), point.guard([self.k])
        if inside and not (isinstance(self.term, Load) and self.k in self.term.variables):
            value = select(evaluator.where(inside, point.lane), value, 0)
        return value.spread(self.lane.extent)

    def run_along_k(self, lds: Memory, stage: Index, k: Index, count: int) -> Value:
        """Of the first row."""
        return lds.load_vector(self._cell(stage, ZERO, k), count)

    def fragment(
        self, lds: Memory, stage: Index, row: Index, k: Index | int, layout: LaneMap, slots: int
    ) -> Value:
        """This lane's part of the matrix at (`row`, `k`) of the tile."""
        lane = lds.thread.lane
        if self.uses_ldmatrix:
            # Slots 2 and 4 begin the second and third 8x8 matrices; the fourth is their sum.
            bits = (lane // 8 % 2, layout(0, 2)), (lane // 16, layout(0, 4))
            down = row + sum(bit * origin[0] for bit, origin in bits)
            along = ZERO + k + sum(bit * origin[1] for bit, origin in bits)
            down, along = (down, along + lane % 8) if self.k_major else (down + lane % 8, along)
            return lds.thread.backend.read_matrices(
                lds.pointer(self._cell(stage, down, along)), transposed=self.k_major
            )
        places = (layout(lane, slot) for slot in range(slots))
        cells = [self._cell(stage, row + i, ZERO + k + j) for i, j in places]
        runs = lanes.contiguous_runs(cells)
        return Value.join([lds.load_vector(cells[first], count) for first, count in runs])
