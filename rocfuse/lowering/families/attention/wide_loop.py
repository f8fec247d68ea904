"""Attention's keys by f32 instructions, where 16-bit ones could flush. See `subnormals`.

A wave is on its own here, so it reads global memory and meets no barrier. This seldom runs, and is
written to be short.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rocfuse.elements.index import ZERO, Index, Var
from rocfuse.elements.value import Value
from rocfuse.lowering.emit.evaluator import Evaluator
from rocfuse.lowering.families.attention.masks import Masks
from rocfuse.lowering.families.attention.softmax import Band, Softmax, SoftmaxStep
from rocfuse.lowering.tile.distribution import Segment
from rocfuse.lowering.tile.operands import Operand
from rocfuse.lowering.tile.slices import Slice
from rocfuse.lowering.tile.subnormals import multiply_in_f32, read_past_lds
from rocfuse.types.datatypes import DType

_Corner = Mapping[Var, Index]
_STEPS_IN_FLIGHT = 4


@dataclass(frozen=True)
class WideLoop:
    evaluator: Evaluator
    masks: Masks
    """Their tilings take the keys of one instruction at a time."""
    softmax: Softmax
    queries: Operand
    keys: Operand
    values: Operand

    def run(self, corner: _Corner, segment: Segment, bands: list[Band]) -> list[Band]:
        """Update `bands` with the keys of `segment`."""
        thread, width = self.evaluator.thread, self.masks.tilings.scores.config.n
        parts = self.masks.tilings.own_keys // width

        def trip(turn: Index, state: list[Value]) -> list[Value]:
            tile = thread.narrowed(segment.first + turn // parts, segment.bound)
            here = {**corner, self.keys.row: tile * self.keys.rows + turn % parts * width}
            scores = self.masks.apply(self.evaluator, Slice(here, turn), self._scores(here))
            pairs = zip(Band.split(state, len(bands)), scores)
            steps = [SoftmaxStep(self.softmax, band, [x]) for band, x in pairs]
            self._multiply_values(here, steps)
            return Band.flattened([step.band() for step in steps])

        state = thread.loop(segment.count * parts, Band.flattened(bands), trip, may_unroll=False)
        return Band.split(state, len(bands))

    def _scores(self, corner: _Corner) -> list[Value]:
        """Compute one accumulator of scores for each band."""
        thread, tiling = self.evaluator.thread, self.masks.tilings.scores
        unit, wave = tiling.unit, tiling.own_wave(thread)
        count, first = tiling.config.k // unit.k, self.masks.tilings.first_key(thread)
        together = math.gcd(count, _STEPS_IN_FLIGHT)

        def add(turn: Index, scores: list[Value]) -> list[Value]:
            for k in ((turn * together + n) * unit.k for n in range(together)):
                right = read_past_lds(self.evaluator, self.keys, corner, first, k, unit)
                for i, total in enumerate(scores):
                    row, _ = tiling.corner(wave, i, 0)
                    left = read_past_lds(self.evaluator, self.queries, corner, row, k, unit)
                    scores[i] = multiply_in_f32(thread.backend, unit, left, right, total)
            return scores

        return thread.loop(count // together, tiling.zeros(DType.F32), add, may_unroll=False)

    def _multiply_values(self, corner: _Corner, steps: list[SoftmaxStep]) -> None:
        tiling, backend = self.masks.tilings.sums, self.evaluator.thread.backend
        unit, first = tiling.unit, self.masks.tilings.first_key(self.evaluator.thread)
        for batch in range(steps[0].count):
            for number, key in enumerate(self.masks.tilings.rows.operand_keys(batch)):
                for j in range(tiling.tiles_n):
                    place = ZERO + j * unit.n, first + key
                    right = read_past_lds(self.evaluator, self.values, corner, *place, unit)
                    for step in steps:
                        left, sums = step.weights(batch)[number], step.sums
                        sums[j] = multiply_in_f32(backend, unit, left, right, sums[j])
                # LLVM would load all the values at once, and spill them.
                backend.keep_order()
