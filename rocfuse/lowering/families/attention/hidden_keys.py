"""Whether the keys past the diagonal, which the main loop leaves out, can have any weight.

Under a fill of -inf they cannot. A finite fill hides a key only from a row that has a far larger
score, so each workgroup finds out for itself, once it has seen its rows' visible keys.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from rocfuse.elements.convert import convert
from rocfuse.elements.index import ZERO, Index, Mask, Var, constant, mask_of
from rocfuse.elements.terms import Load
from rocfuse.elements.value import Value, select
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.memory import Lds
from rocfuse.lowering.emit.schedule import shares
from rocfuse.lowering.families.attention.masks import MasksPastDiagonal
from rocfuse.lowering.tile.distribution import Segment
from rocfuse.lowering.tile.operands import Operand
from rocfuse.lowering.tile.pieces import Piece
from rocfuse.types.datatypes import DType

_VANISHING = -104
"""The exponential of this score is zero in f32."""
_ROUNDING_OF_A_SUM = 1 + 2.0**-10
_REGISTERS_IN_FLIGHT = 32


@dataclass(frozen=True)
class HiddenKeys:
    """The keys that are hidden from the tile of queries at `corner`."""

    kernel: Kernel
    lds: Lds
    masks: MasksPastDiagonal
    queries: Operand
    keys: Operand
    corner: Mapping[Var, Index]

    @property
    def _first(self) -> Index:
        """The first key that is hidden from any row."""
        assert self.masks.weight.last_key is not None
        return (self.masks.weight.last_key.substitute(self.corner) + 1).at_least(0)

    @property
    def exist(self) -> Mask:
        """Whether any key is hidden. Call the other methods only where this holds."""
        return mask_of(self.keys.row.extent - 1 - self._first)

    def segment(self) -> Segment:
        thread, slices = self.kernel.thread, ceil_div(self.keys.row.extent, self.keys.rows)
        first = thread.in_scalar_register(self._first // self.keys.rows, slices)
        return Segment(ZERO, first, slices - first, ZERO, slices)

    def may_weigh(self, largest: Sequence[Value]) -> Mask:
        """All threads get one answer. `largest` has each band's scores of weight 1, by slot."""
        thread, evaluator = self.kernel.thread, self.kernel.evaluator
        highest, doubts = self.masks.filled(self._worst_product()), []
        for band, own in enumerate(largest):
            # A NaN fails the comparison, and so raises a doubt.
            vanishes = highest - own < _VANISHING
            has_row = self.masks.slots_with_rows(evaluator, self.corner, band)
            doubts += (~vanishes & has_row).elements()
        found = self._most_of_all(convert(reduce(Value.__or__, doubts), DType.I32))
        return mask_of(thread.bind("weigh", 2, thread.backend.uniform(found), is_uniform=True) - 1)

    def _worst_product(self) -> Value:
        """An upper bound on the scaled q·k. It is not finite if an element of either is not."""
        weight = self.masks.weight
        if not weight.adds_fill:
            return Value.constant(0, DType.F32)
        own = self._magnitudes(self.queries, [self.corner]), self._magnitudes_of_keys()
        both = Value.join([_as_f32(reduce(Value.maximum, x.elements()), weight.dtype) for x in own])
        q, k = self._most_of_all(both).bitcast(DType.F32).elements()
        return q * k * math.copysign(self.keys.k.extent * _ROUNDING_OF_A_SUM, weight.scale)

    def _magnitudes_of_keys(self) -> Value:
        """This reads the keys, but multiplies nothing and leaves the values alone."""
        x, segment = self.keys, self.segment()
        together = max(1, _REGISTERS_IN_FLIGHT // max(x.registers, 1))

        def step(turn: Index, most: list[Value]) -> list[Value]:
            tiles = (segment.first + turn * together + n for n in range(together))
            corners = [{**self.corner, x.row: tile * x.rows} for tile in tiles]
            return [most[0].maximum(self._magnitudes(x, corners))]

        zeros = [Value.constant(0, _bits_of(x.term.dtype), x.lane.extent)]
        turns = (segment.count + together - 1) // together
        return self.kernel.thread.loop(turns, zeros, step, may_unroll=False)[0]

    def _magnitudes(self, x: Operand, corners: Sequence[Mapping[Var, Index]]) -> Value:
        """Find the largest magnitude in this thread's share, as bits, so that a NaN wins."""
        evaluator, bits = self.kernel.evaluator, _bits_of(x.term.dtype)
        own = shares(self.kernel.thread, x.walk.count)
        pieces = (Piece(evaluator, x, share, corner) for corner in corners for share in own)
        points = [at for piece in pieces for at in piece.points]
        for at in points:
            evaluator.prefetch([x.term], at)
        found: list[Value] = []
        for at in points:
            value, inside = evaluator.value(x.term, at), at.guard([x.row, x.k])
            if inside and not isinstance(x.term, Load):
                value = select(evaluator.where(inside, at.lane), value, 0)
            found.append(value.spread(x.lane.extent).bitcast(bits) & 2 ** (bits.bits - 1) - 1)
        return reduce(Value.maximum, found)

    def _most_of_all(self, own: Value) -> Value:
        """The maximum over the threads of the workgroup."""
        thread, width = self.kernel.thread, own.lanes
        for bit in range(thread.architecture.wave_size.bit_length() - 1):
            own = own.maximum(thread.exchange(own, 1 << bit))
        waves = thread.threads // thread.architecture.wave_size
        if waves == 1:
            return own
        cells = self.lds.view(0, own.dtype, waves * width)
        thread.barrier()
        with thread.when(mask_of(thread.lane * -1)):
            cells.store_vector(own, thread.wave * width)
        thread.barrier()
        each = (cells.load_vector(constant(wave * width), width) for wave in range(waves))
        return reduce(Value.maximum, each)


def _bits_of(dtype: DType) -> DType:
    return DType.UI16 if dtype.is_narrow_float else DType.UI32


def _as_f32(bits: Value, dtype: DType) -> Value:
    """Convert a number's bits in `dtype` to its bits in f32."""
    return convert(bits.bitcast(dtype), DType.F32).bitcast(DType.UI32)
