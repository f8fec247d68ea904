"""The plan for one operand of a product: its walk, its route to LDS, and its tile there."""

import enum
import math
from collections.abc import Callable, Sequence

from rocfuse.elements.index import Var
from rocfuse.elements.packed import Dequantized, PackedLoad
from rocfuse.elements.terms import Choose, Load, Term, alternatives
from rocfuse.elements.value import Value, select
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.backends.backend import Backend
from rocfuse.lowering.emit import lanes
from rocfuse.lowering.emit.evaluator import Evaluator, Point, plain_loads
from rocfuse.lowering.emit.unpacking import WORD_BITS
from rocfuse.lowering.tile.lds_tile import Fragment, LdsTile, Writes
from rocfuse.lowering.tile.parts import has_one_part_for_a_slice
from rocfuse.lowering.tile.tiling import Tiling, wants_copies
from rocfuse.lowering.tile.walks import Walk, WalkKind, walk_for
from rocfuse.targets.architectures import REGISTER_BYTES, VECTOR_BYTES, Architecture
from rocfuse.types.extents.symbolic import symbols_in

_MOST_HELD_LOADS = 48
"""The most loads that a thread holds for a slice. Symbols halve it, as offsets need registers."""
_OVERDRAFT = 16
"""Allow this many extra registers, since estimates run high and streaming is slow."""
Guard = Callable[[Backend, Value], Value]
"""Changes elements on their way to a unit that cannot take them as they are."""


class Route(enum.Enum):
    """How a slice gets from global memory to LDS."""

    COPIED = enum.auto()
    """An asynchronous copy bypasses the registers."""
    VIA_REGISTERS = enum.auto()
    """The slice waits in registers while earlier slices are used."""
    STREAMED = enum.auto()
    """A loop moves the slice, which is too large to hold in registers."""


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
        self.loads = [load for load in plain_loads([term]) if k in load.variables]
        walk = self._walk(tiling, target)
        loads_each_k = walk.kind in (WalkKind.GATHER, WalkKind.TRANSPOSED_IN_REGISTERS)
        self.loads_in_a_piece = walk.loads_along_k if loads_each_k else 1
        most = _MOST_HELD_LOADS // (2 if symbols_in(row.extent, k.extent) else 1)
        self.has_parts = walk.is_plain and len(self.loads) > 1
        # The lanes of a buffer load share their buffer.
        self.picks_a_part = self.has_parts and (
            not target.has_buffer_loads or has_one_part_for_a_slice(term, row, k, self.depth)
        )
        """A piece of a concat accesses only its own part. Otherwise it merges a load of each."""
        is_one_load = walk.is_plain and (self.picks_a_part or not self.has_parts)
        if is_one_load and wants_copies(tiling.config, target):
            self.route, walk = Route.COPIED, walk.narrowed(target.copy_bytes // term.dtype.bytes)
        elif walk.count * self.loads_in_a_piece // tiling.threads <= most:
            self.route = Route.VIA_REGISTERS
        else:
            self.route = Route.STREAMED
        self.walk, self.lane = walk, lanes.lane_variable(walk.width)
        self.padded = _padded(term, k) if walk.kind is WalkKind.ALONG_K else None
        """Its load's mask waits with the load, which spares working that out again."""
        self.registers = ceil_div(walk.count, tiling.threads) * self._registers_of_a_piece()
        """The registers that a thread needs to hold one slice."""
        self.is_in_lane_order = self.route is Route.COPIED and target.copies_in_lane_order

        k_major = walk.kind is WalkKind.ALONG_ROWS
        place = None if self.is_in_lane_order else lambda n: walk.corner(n % walk.count)
        writes = Writes(
            place, min(walk.piece[0 if k_major else 1], VECTOR_BYTES // term.dtype.bytes)
        )
        unit = tiling.unit
        self.tile = LdsTile(rows, self.depth, term.dtype, k_major, unit, target, fragment, writes)

    def _walk(self, tiling: Tiling, target: Architecture) -> Walk:
        return walk_for(self.term, self.row, self.k, self.rows, tiling, target)

    def _registers_of_a_piece(self) -> int:
        elements = math.prod(self.walk.piece)
        if self.walk.kind is WalkKind.PACKED:
            packed = (x for x in self.loads if isinstance(x, PackedLoad))
            return len(self.loads) + sum(elements * x.bits // WORD_BITS - 1 for x in packed)
        if self.walk.kind is WalkKind.GATHER:
            sizes = (ceil_div(x.dtype.bytes, REGISTER_BYTES) for x in self.loads)
            return self.loads_in_a_piece * sum(sizes)
        loads = self.loads[:1] if self.picks_a_part else self.loads
        return sum(ceil_div(elements * x.dtype.bytes, REGISTER_BYTES) for x in loads)

    @property
    def heeds_masks(self) -> bool:
        """Whether its loads can be masked. If not, ask only for slices that exist."""
        return self.walk.kind is not WalkKind.TRANSPOSED_BY_LOAD

    def value(self, evaluator: Evaluator, point: Point) -> Value:
        """Evaluate the operand, giving zero past the end of K as a masked load does by itself.

        Guarded floats are zero past the last row too, so that unwanted sums are never summed again.
        """
        edges = [self.k, self.row] if self.guard and self.term.dtype.is_float else [self.k]
        value, inside = evaluator.value(self.term, point), point.guard(edges)
        if inside and not is_zero_where_masked(self.term, self.k):
            value = select(evaluator.where(inside, point.lane), value, 0)
        return value.spread(point.lane.extent)


def _padded(term: Term, k: Var) -> Choose | None:
    """The term, if it is a bare load that has one number in place of what is masked."""
    if not isinstance(term, Choose) or not isinstance(load := term.then, Load) or load.operands:
        return None
    is_masked_alike = k in load.variables and set(load.mask) == set(term.mask)
    return term if is_masked_alike and not term.otherwise.variables else None


def is_zero_where_masked(term: Term, k: Var) -> bool:
    """Whether its loads make it zero past the end of K, with no select."""
    if isinstance(term, Dequantized) and term.scale and not term.zero.dtype.is_float:
        term = term.scale
    return all(isinstance(x, Load) and k in x.variables for x in alternatives(term))


def stream_what_would_spill(operands: Sequence[Operand], spare_registers: int) -> None:
    """Change routes, the heaviest operand's first, until what is held fits."""
    held = sorted(
        (x for x in operands if x.route is Route.VIA_REGISTERS), key=lambda x: x.registers
    )
    while sum(x.registers for x in held) > max(spare_registers, 0) + _OVERDRAFT:
        held.pop().route = Route.STREAMED
