"""Scaling and masking a tile of scores, in the lanes where the matrix unit left them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, reduce

from rocfuse.datatypes import DType
from rocfuse.elements.convert import convert
from rocfuse.elements.index import ZERO, Index, Mask, Var, lesser, mask_of
from rocfuse.elements.series import LOG2_E
from rocfuse.elements.terms import SoftmaxWeight
from rocfuse.elements.value import Value, fma, select
from rocfuse.extents.symbolic import possibly
from rocfuse.lowering.emit.evaluator import Evaluator, Point
from rocfuse.lowering.emit.lanes import at_lane, contiguous_runs, lane_variable
from rocfuse.lowering.schedules.attention.tiling import Tilings
from rocfuse.lowering.schedules.contraction.operands import Operand
from rocfuse.lowering.schedules.contraction.pipeline import Pipeline
from rocfuse.lowering.schedules.contraction.slices import Slice

_Corner = Mapping[Var, Index]
_LARGEST_LATE_SCALE = 2.0**127
"""The exponent's factor has to be a finite f32."""


@dataclass(frozen=True)
class Masks:
    weight: SoftmaxWeight
    row: Var
    tilings: Tilings
    staged: Operand | None = None
    """A mask that all rows share, and that comes through LDS with the keys."""

    @property
    def _scales_first(self) -> bool:
        """Otherwise the scale changes no comparison, and can wait for the exponent's factor."""
        mask = self.weight.mask
        is_added = mask is not None and mask.dtype.is_float
        return is_added or not 0 < self.weight.scale <= _LARGEST_LATE_SCALE

    @property
    def is_in_registers(self) -> bool:
        return self.weight.mask is not None and self.staged is None

    @property
    def factor(self) -> float:
        return LOG2_E * (1 if self._scales_first else self.weight.scale)

    def last_key(self, corner: _Corner) -> Index | None:
        """The last that the causal rule lets any row of the tile see."""
        if self.weight.last_key is None:
            return None
        last_row = corner[self.row] + self.tilings.scores.config.m - 1
        return self.weight.last_key.substitute({self.row: last_row.at_most(self.row.extent - 1)})

    def request(self, evaluator: Evaluator, corner: _Corner) -> None:
        """Start loading the mask, so that the first product hides its latency."""
        if self.weight.mask is not None and self.is_in_registers:
            for number in range(self.tilings.scores.accumulators):
                for point in self._runs(evaluator, corner, number):
                    evaluator.prefetch([self.weight.mask], point)

    def apply(self, pipeline: Pipeline, keys: Slice, scores: list[Value]) -> list[Value]:
        """Hidden scores become -inf. Only tiles at an edge pay for comparing places."""
        evaluator, corner = pipeline.kernel.evaluator, keys.corner
        scores = [self._with_mask(pipeline, keys, n, x) for n, x in enumerate(scores)]

        def at_an_edge() -> list[Value]:
            return [
                select(self._visible_slots(evaluator, corner, n), x, -math.inf)
                for n, x in enumerate(scores)
            ]

        key = self.weight.key
        last = Point({**corner, key: corner[key] + self.tilings.scores.config.n - 1})
        return evaluator.thread.branch(self._visible(last), scores, lambda: scores, at_an_edge)

    def _with_mask(self, pipeline: Pipeline, keys: Slice, number: int, x: Value) -> Value:
        term, scale, key = self.weight.mask, self.weight.scale, self.weight.key
        if term is None:
            return x * scale if self._scales_first else x

        def read(at: Point) -> Value:
            if self.staged is None:
                return pipeline.kernel.evaluator.value(term, at).spread(at.lane.extent)
            x, buffers = self.staged, pipeline.buffers
            first = at_lane(at.values[key], at.lane, 0) - keys.corner[key]
            cell = x.tile.cell(buffers.stage(x, keys.step), ZERO, first)
            return buffers.memory[x].load_vector(cell, at.lane.extent)

        mask = Value.join(
            list(map(read, self._runs(pipeline.kernel.evaluator, keys.corner, number)))
        )
        if term.dtype.is_float:
            return fma(x, scale, convert(mask, DType.F32))
        return select(mask, x * scale if self._scales_first else x, -math.inf)

    def _visible(self, point: Point) -> Mask:
        key, last_key = self.weight.key, self.weight.last_key
        inside = point.guard([key])
        if last_key is None:
            return inside
        return mask_of(last_key.substitute(point.values) - point.values[key], *inside)

    def _visible_slots(self, evaluator: Evaluator, corner: _Corner, number: int) -> Value:
        """Each row's last visible key is found once, and its slots are compared with constants."""
        thread, slots = evaluator.thread, []

        def opaque(index: Index) -> Value:
            # LLVM would add each slot's constant ahead of the loop, in a register of its own.
            return thread.backend.opaque(thread.number(index))

        for at in self._runs(evaluator, corner, number):
            key = at_lane(at.values[self.weight.key], at.lane, 0)
            limits = [self.weight.key.extent - 1, self.weight.last_key]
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
        left = self.tilings.rows.first_key(number % tiling.tiles_n)
        places = [tiling.unit.d(thread.lane, slot) for slot in range(tiling.unit.d_slots)]
        points = []
        for first, count in contiguous_runs([i * 2 * tiling.unit.n + j for i, j in places]):
            (i, j), lane = places[first], lane_variable(count)
            row, start = corner[self.row] + top + i, corner[key] + left + j
            points.append(Point({**corner, self.row: row, key: start + lane.index}, lane))
        return points
