"""How the threads of a workgroup cover a tile, so that their global loads coalesce."""

import enum
import math
from dataclasses import dataclass, replace
from typing import Any

from rocfuse.elements.index import Index, Var
from rocfuse.elements.packed import Dequantized, PackedLoad
from rocfuse.elements.terms import Term
from rocfuse.lowering.analysis import access
from rocfuse.lowering.emit import lanes
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.unpacking import WORD_BITS
from rocfuse.lowering.tile.parts import parts_of
from rocfuse.lowering.tile.tiling import Tiling
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.types.extents.symbolic import symbols_in

_BANKS_OF_A_WRITE = 32
_SEGMENT_BYTES = 64
"""Neighbouring lanes should read at least this much in a row."""


class WalkKind(enum.Enum):
    ALONG_K = enum.auto()
    PACKED = enum.auto()
    """A thread loads a run of packed weights and their scale, and writes a few vectors."""
    GATHER = enum.auto()
    """Neither axis gives vectors. Threads sit along the rows and each collects a run of K."""
    ALONG_ROWS = enum.auto()
    """Memory runs along the rows, and so does LDS. Reading a fragment transposes it."""
    TRANSPOSED_BY_LOAD = enum.auto()
    """Memory runs along the rows, and the load gives each lane a run of K."""
    TRANSPOSED_IN_REGISTERS = enum.auto()
    """Memory runs along the rows. A thread loads a few vectors, and writes runs of K."""


@dataclass(frozen=True)
class Walk:
    """A tile cut into pieces, which are dealt out to the threads in turn."""

    kind: WalkKind
    rows: int
    depth: int
    piece: tuple[int, int]
    """The size of one piece: its rows, and its values of k."""
    beside: int
    """How many pieces follow each other along the rows, before one steps along K."""
    is_plain: bool = False
    """Whether the pieces are aligned vectors that go to LDS as they are."""
    padding: int = 0
    """How many of a piece's values of k are known to be zero."""

    @property
    def loads_along_k(self) -> int:
        return self.piece[1] - self.padding

    @property
    def count(self) -> int:
        return self.rows * self.depth // math.prod(self.piece)

    @property
    def loads_along_rows(self) -> bool:
        return self.kind in (WalkKind.ALONG_ROWS, WalkKind.TRANSPOSED_IN_REGISTERS)

    @property
    def width(self) -> int:
        """The width of the vectors that are loaded."""
        return self.piece[0 if self.loads_along_rows else 1]

    def corner(self, number: Any) -> tuple[Any, Any]:
        across = self.depth // self.piece[1]
        row = number // (self.beside * across) * self.beside + number % self.beside
        return row * self.piece[0], number // self.beside % across * self.piece[1]

    def narrowed(self, width: int) -> "Walk":
        """A plain walk with shorter vectors."""
        if self.loads_along_rows:
            return replace(self, piece=(width, 1), beside=self.rows // width)
        return replace(self, piece=(1, width))


def walk_for(term: Term, row: Var, k: Var, rows: int, tiling: Tiling, target: Architecture) -> Walk:
    """Choose the walk that follows the term's largest load through memory."""
    depth, full = tiling.config.k, VECTOR_BYTES // term.dtype.bytes
    along_k = math.gcd(full, depth)
    load = max(access.loads_under([term]), key=access.footprint, default=None)
    if rows == 1:  # attention's mask of keys: vectors would leave most threads idle
        return Walk(WalkKind.ALONG_K, rows, depth, (1, 1), 1)
    if load is None:
        return Walk(WalkKind.ALONG_K, rows, depth, (1, along_k), 1)
    if isinstance(term, Dequantized) and isinstance(term.code, PackedLoad):
        share = access.power_of_two_below(rows * depth // tiling.threads)
        if target.lds_banks > _BANKS_OF_A_WRITE:
            share = full  # no swizzle suits both its reads and writes that skip chunks
        run = math.gcd(term.run, depth, max(share, WORD_BITS // term.code.bits))
        return Walk(WalkKind.PACKED, rows, depth, (1, run), 1)
    aligned = target.needs_alignment
    k_width = access.vector_width(load.offset, k, along_k, aligned=aligned)
    width = access.vector_width(load.offset, row, math.gcd(full, rows), aligned=aligned)
    if width <= k_width:
        runs_along_k = access.runs_along(load.offset, k) and not access.runs_along(load.offset, row)
        if k_width == 1 and _is_interleaved(load.offset, k, along_k):
            return Walk(WalkKind.ALONG_K, rows, depth, (1, along_k), 1)
        if k_width == 1 and not runs_along_k:
            return Walk(WalkKind.GATHER, rows, depth, (1, along_k), rows)
        is_plain = k_width == full and _is_plain(term, k, k)
        return Walk(WalkKind.ALONG_K, rows, depth, (1, k_width), 1, is_plain)

    is_plain = width == full and _is_plain(term, row, k)
    can_transpose = term.dtype.bytes == 2 and tiling.unit.has_matrix_instruction
    if can_transpose and target.transposes == "lds":
        return Walk(WalkKind.ALONG_ROWS, rows, depth, (width, 1), rows // width, is_plain)
    # This load cannot give zeros, so it has to be one that never needs any.
    needs_zeros = load is not term or load.mask or symbols_in(k.extent) or k.extent % depth
    if can_transpose and target.transposes == "global" and is_plain and not needs_zeros:
        beside = math.gcd(rows, _SEGMENT_BYTES // term.dtype.bytes)
        return Walk(WalkKind.TRANSPOSED_BY_LOAD, rows, depth, (1, full), beside)
    return _through_registers(rows, depth, width, term.dtype.bytes, tiling.threads)


def _is_interleaved(offset: Index, k: Var, width: int) -> bool:
    lane, chunk = lanes.lane_variable(width), Var("chunk", access.ceil_div(k.extent, width))
    return bool(lanes.strands_of(offset.substitute({k: chunk.index * width + lane.index}), lane))


def _through_registers(rows: int, depth: int, width: int, size: int, threads: int) -> Walk:
    """Loads are narrowed until writes are half a vector wide, since narrow writes cost more."""
    elements, half = access.power_of_two_below(rows * depth // threads), VECTOR_BYTES // size // 2
    while width > half and elements // width < half:
        width //= 2
    run = math.gcd(max(1, elements // width), 2 * half, depth)
    beside = math.gcd(rows // width, _SEGMENT_BYTES // (width * size))
    return Walk(WalkKind.TRANSPOSED_IN_REGISTERS, rows, depth, (width, run), beside)


def _is_plain(term: Term, along: Var, k: Var) -> bool:
    """Whether each aligned vector of the term is one bare load, masked as a whole."""
    loads = parts_of(term)
    if not loads or any(k not in load.variables for load in loads):
        return False
    lane = lanes.lane_variable(full := VECTOR_BYTES // term.dtype.bytes)
    chunk = Var("chunk", access.ceil_div(along.extent, full))
    probe = Point({along: chunk.index * full + lane.index}, lane)
    conditions = tuple(condition for load in loads for condition in load.mask)
    lanes_agree = not lanes.split_mask(probe.mask(conditions, [along]), lane)[1]
    widths = {access.vector_width(x.offset, along, full, aligned=True) for x in loads}
    return lanes_agree and widths == {full}
