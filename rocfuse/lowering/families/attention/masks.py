"""Scaling and masking a tile of scores, in the lanes where the matrix unit left them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce

from rocfuse.elements.convert import convert
from rocfuse.elements.index import ZERO, Index, Mask, Var, lesser, mask_of
from rocfuse.elements.series import LOG2_E
from rocfuse.elements.terms import SoftmaxWeight, Term, apply, converted
from rocfuse.elements.value import Value, fma, select
from rocfuse.lowering.emit.evaluator import Evaluator, Point
from rocfuse.lowering.emit.lanes import at_lane, contiguous_runs, lane_variable
from rocfuse.lowering.families.attention.tiling import Tilings
from rocfuse.lowering.tile.operands import Operand
from rocfuse.lowering.tile.slices import Slice
from rocfuse.lowering.tile.staging import Buffers
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import possibly

_Corner = Mapping[Var, Index]
_LARGEST_LATE_SCALE = 2.0**127
"""The exponent's factor has to be a finite f32."""
_LARGEST_UNSCALED_FILL = 2.0**100
"""A fill up to this limit stays finite under any `gain`."""


@dataclass(frozen=True)
class Masks:
    weight: SoftmaxWeight
    row: Var
    tilings: Tilings
    staged: Mapping[Term, Operand]
    """The masks that all rows share, and that come through LDS with the keys."""
    gain: float = 1
    """The factor by which the subnormal guards on the operands enlarge the products."""

    @property
    def _scale(self) -> float:
        return self.weight.scale / self.gain

    @property
    def _scales_first(self) -> bool:
        """Whether to scale before masking. If not, the scale joins the exponent's factor."""
        weight, mask = self.weight, self.weight.mask
        meets_numbers = mask is not None and (mask.dtype.is_float or not self._can_unscale_fill)
        is_tame = 0 < weight.scale <= _LARGEST_LATE_SCALE
        return meets_numbers or weight.floor > -math.inf or not is_tame

    @property
    def _can_unscale_fill(self) -> bool:
        """A finite fill must stay finite, and tie with that of any keys past the diagonal."""
        fill, weight = self.weight.fill, self.weight
        fits = abs(fill) < weight.scale * _LARGEST_UNSCALED_FILL
        return fill == -math.inf or (fits and weight.last_key is None)

    @property
    def in_registers(self) -> list[Term]:
        terms = self.weight.mask, self.weight.keep
        return [term for term in terms if term is not None and term not in self.staged]

    @property
    def late_scale(self) -> float:
        """The factor that the scores from `apply` still need."""
        return 1 if self._scales_first else self._scale

    @property
    def factor(self) -> float:
        return LOG2_E * self.late_scale

    def last_key(self, corner: _Corner) -> Index | None:
        """The last key that the causal rule lets any row of the tile see."""
        if self.weight.last_key is None:
            return None
        last_row = corner[self.row] + self.tilings.scores.config.m - 1
        return self.weight.last_key.substitute({self.row: last_row.at_most(self.row.extent - 1)})

    def request(self, evaluator: Evaluator, corner: _Corner) -> None:
        """Start loading the mask, so that the first product hides its latency."""
        if self.in_registers:
            for number in range(self.tilings.scores.accumulators):
                for point in self._runs(evaluator, corner, number):
                    evaluator.prefetch(self.in_registers, point)

    def apply(
        self, evaluator: Evaluator, keys: Slice, scores: list[Value], buffers: Buffers | None = None
    ) -> list[Value]:
        """Scores past the diagonal become -inf. Only tiles at an edge pay for comparing places."""
        corner, read = keys.corner, partial(self._read, evaluator, buffers, keys)
        scores = [self._floored(self._masked(partial(read, n), x)) for n, x in enumerate(scores)]

        def at_an_edge() -> list[Value]:
            return [
                select(self._slots_up_to(self.weight.last_key, evaluator, corner, n), x, -math.inf)
                for n, x in enumerate(scores)
            ]

        key = self.weight.key
        first = corner[key] + self.tilings.first_key(evaluator.thread)
        last = Point({**corner, key: first + self.tilings.scores.config.n - 1})
        return evaluator.thread.branch(self._visible(last), scores, lambda: scores, at_an_edge)

    def slots_with_rows(self, evaluator: Evaluator, corner: _Corner, band: int) -> Value:
        """A mask that is false in the slots of a band that lie past the last row."""
        first = band * self.tilings.scores.tiles_n
        runs = self._runs(evaluator, {**corner, self.weight.key: ZERO}, first)
        exists = evaluator.thread.holds
        return Value.join([exists(at.guard([self.row])).spread(at.lane.extent) for at in runs])

    def _masked(self, read: Callable[[Term], Value], x: Value) -> Value:
        weight = self.weight
        if weight.keep is not None:
            x = _chosen(read(weight.keep), x, 0.0)
        if weight.mask is not None and weight.mask.dtype.is_float:
            return fma(x, self._scale, convert(read(weight.mask), DType.F32))
        x = x * self._scale if self._scales_first else x
        fill = weight.fill / self.late_scale
        return x if weight.mask is None else _chosen(read(weight.mask), x, fill)

    def _floored(self, x: Value) -> Value:
        floor = self.weight.floor
        return select(x < floor, floor, x) if floor > -math.inf else x

    def _read(
        self, evaluator: Evaluator, buffers: Buffers | None, keys: Slice, number: int, term: Term
    ) -> Value:
        """A mask's elements for the slots of accumulator `number`."""
        key = self.weight.key

        def run(at: Point) -> Value:
            if (x := self.staged.get(term)) is None:
                return evaluator.value(term, at).spread(at.lane.extent)
            assert buffers is not None
            first = at_lane(at.values[key], at.lane, 0) - keys.corner[key]
            cell = x.tile.cell(buffers.stage(x, keys.step), ZERO, first)
            return buffers.memory[x].load_vector(cell, at.lane.extent)

        return Value.join(list(map(run, self._runs(evaluator, keys.corner, number))))

    def _visible(self, point: Point) -> Mask:
        key, last_key = self.weight.key, self.weight.last_key
        inside = point.guard([key])
        if last_key is None:
            return inside
        return mask_of(last_key.substitute(point.values) - point.values[key], *inside)

    def _slots_up_to(
        self, last_key: Index | None, evaluator: Evaluator, corner: _Corner, number: int
    ) -> Value:
        """Each row's last visible key is found once, and its slots are compared with constants."""
        thread, slots = evaluator.thread, []

        def opaque(index: Index) -> Value:
            # LLVM would add each slot's constant ahead of the loop, in a register of its own.
            return thread.backend.opaque(thread.number(index))

        for at in self._runs(evaluator, corner, number):
            key = at_lane(at.values[self.weight.key], at.lane, 0)
            limits = [self.weight.key.extent - 1, last_key]
            rooms = [(ZERO + x).substitute(at.values) - key for x in limits if x is not None]
            offset = (key - corner[self.weight.key]).constant
            bounded = [room + offset for room in rooms if possibly(room.low < at.lane.high)]
            if not bounded:
                slots.append(Value.constant(True, DType.I1, at.lane.extent))
                continue
            least = reduce(lesser, bounded)
            room = thread.once((least, "room"), partial(opaque, least))
            slots += [room >= offset + n for n in range(at.lane.extent)]
        return Value.join(slots)

    def _runs(self, evaluator: Evaluator, corner: _Corner, number: int) -> list[Point]:
        """The slots of accumulator `number`, with neighbouring keys as one vector."""
        tiling, thread, key = self.tilings.scores, evaluator.thread, self.weight.key
        top, _ = tiling.corner(tiling.own_wave(thread), number // tiling.tiles_n, 0)
        left = self.tilings.first_key(thread) + self.tilings.rows.first_key(number % tiling.tiles_n)
        places = [tiling.unit.d(thread.lane, slot) for slot in range(tiling.unit.d_slots)]
        points = []
        for first, count in contiguous_runs([i * 2 * tiling.unit.n + j for i, j in places]):
            (i, j), lane = places[first], lane_variable(count)
            row, start = corner[self.row] + top + i, corner[key] + left + j
            points.append(Point({**corner, self.row: row, key: start + lane.index}, lane))
        return points


class MasksPastDiagonal(Masks):
    """Gives the keys that `Masks` leaves out their fill, and all other keys -inf."""

    @property
    def _scales_first(self) -> bool:
        return True

    @property
    def in_registers(self) -> list[Term]:
        return []

    def apply(
        self, evaluator: Evaluator, keys: Slice, scores: list[Value], buffers: Buffers | None = None
    ) -> list[Value]:
        def hidden(number: int, x: Value) -> Value:
            exists, is_visible = (
                self._slots_up_to(last_key, evaluator, keys.corner, number)
                for last_key in (None, self.weight.last_key)
            )
            return select(exists & ~is_visible, self.filled(x), -math.inf)

        return [hidden(*x) for x in enumerate(scores)]

    def filled(self, product: Value) -> Value:
        """The score that a hidden key gets."""
        if self.weight.adds_fill:
            return self._floored(fma(product, self.weight.scale, self.weight.fill))
        return product.like(self.weight.fill)


def staged_form(term: Term) -> Term:
    """A boolean becomes a word of all ones or zeros, by which one instruction can choose."""
    if term.dtype.is_float:
        return converted(term, DType.F32)
    return apply(DType.I32, lambda _, x: -convert(x, DType.I32), term)


def _chosen(mask: Value, x: Value, otherwise: float) -> Value:
    if mask.dtype.is_bool:
        return select(mask, x, otherwise)
    other = x.like(otherwise).bitcast(DType.I32)
    return (mask & x.bitcast(DType.I32) | ~mask & other).bitcast(DType.F32)
