"""One wave's multiplies, in an order that keeps the matrix unit busy while data moves."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial

from rocfuse.elements.index import ZERO, Index, Var
from rocfuse.elements.value import Value
from rocfuse.lowering.families.gemm.resources import Resources
from rocfuse.lowering.tile import fnuz, subnormals, unsigned
from rocfuse.lowering.tile.distribution import Segment
from rocfuse.lowering.tile.instructions import multiply, pin_accumulators
from rocfuse.lowering.tile.operands import Operand, Route
from rocfuse.lowering.tile.pipeline import Pipeline
from rocfuse.lowering.tile.slices import Slice
from rocfuse.lowering.tile.tasks import Task, dealt, run_all


def _places(x: Operand, rows: list[Index]) -> list[tuple[Operand, Index | None]]:
    """The first row of each fragment. None stands for the ones that a shifted operand needs."""
    return [(x, row) for row in (*rows, *[None] * (x.guard is unsigned.shifted))]


def _filled(x: Operand, number: int) -> Value:
    return Value.constant(number, x.term.dtype, x.tile.fragment.slots)


class MainLoop:
    """A slice is multiplied in steps, each as deep as one fragment."""

    def __init__(
        self, pipeline: Pipeline, operands: tuple[Operand, Operand], resources: Resources
    ) -> None:
        self.pipeline, self.reads_ahead = pipeline, resources.reads_ahead
        self.layers, self.tiling = resources.layers, resources.layers.one
        self.thread, self.backend = pipeline.thread, pipeline.thread.backend
        self.operands = a, b = operands
        tiling = self.tiling
        wave = tiling.own_wave(self.thread)
        lefts = _places(a, [tiling.corner(wave, i, 0)[0] for i in range(tiling.tiles_m)])
        rights = _places(b, [tiling.corner(wave, 0, j)[1] for j in range(tiling.tiles_n)])
        self.places, self.rows, self.columns = lefts + rights, len(lefts), len(rights)
        self.steps = self.layers.depth // tiling.unit.k
        self.sums: list[Value] = []
        """The accumulators as they stand at the insertion point."""

    def run(self, corner: Mapping[Var, Index], segment: Segment) -> list[Value]:
        """Emit the loop, and return the sums of this wave's layer."""
        sums, a = self._through_lds(corner, segment), self.operands[0]
        if not a.term.dtype.is_float:
            return unsigned.restored(sums, self.tiling.tiles_m, self.tiling.tiles_n, self.columns)
        if a.guard is None:
            return sums
        if a.guard is fnuz.halved:
            return [x * fnuz.GAIN**-2 for x in sums]
        sums = [x * subnormals.gain(a.term.dtype) ** -2 for x in sums]
        when = subnormals.any_spoiled(self.thread, sums)
        zeros = self.tiling.zeros(self.layers.dtype)
        again = partial(self._in_f32, corner, segment)
        return subnormals.redone(self.thread, when, sums, zeros, again)

    def _through_lds(self, corner: Mapping[Var, Index], segment: Segment) -> list[Value]:
        pipeline, b = self.pipeline, self.operands[1]
        run = partial(pipeline.run, corner, b.k, b.depth, segment)
        zero = Value.constant(0, self.layers.dtype, self.tiling.unit.d_slots)
        zeros = [zero] * (self.rows * self.columns)
        if pipeline.ping_pong:
            return run(zeros, self._in_turns)
        if not self.reads_ahead:
            return run(zeros, self._step_by_step)
        blanks = [_filled(x, 0) for x, _ in self.places]
        run_all(self._multiplies(self._resume(run(zeros + blanks, self._reading_ahead))))
        return self.sums

    def _in_f32(
        self, corner: Mapping[Var, Index], segment: Segment, zeros: list[Value]
    ) -> list[Value]:
        """The wave is on its own here, so it reads global memory and meets no barrier."""
        thread, evaluator = self.thread, self.pipeline.kernel.evaluator
        unit, rows = self.tiling.instruction, self.tiling.tiles_m
        steps = self.layers.depth // unit.k

        def add(turn: Index, sums: list[Value]) -> list[Value]:
            k = thread.narrowed(segment.first + turn // steps, segment.bound) * self.tiling.config.k
            k += self.layers.own(thread) * self.layers.depth + turn % steps * unit.k
            parts = [
                subnormals.read_past_lds(evaluator, x, {**corner, x.k: ZERO}, row, k, unit)
                for x, row in self.places
                if row is not None
            ]
            return [
                subnormals.multiply_in_f32(self.backend, unit, *pair, total)
                for pair, total in zip(itertools.product(parts[:rows], parts[rows:]), sums)
            ]

        return thread.loop(segment.count * steps, zeros, add, may_unroll=False)

    def _reading_ahead(self, part: Slice, carried: list[Value]) -> list[Value]:
        """Fragments are multiplied a step after they are read, even across the barrier."""
        fragments = self._resume(carried)
        for step, moves in enumerate(self._moves_by_step(part)):
            fresh: list[Value] = []
            self._interleave([*self._reads(part, step, fresh), *moves], self._multiplies(fragments))
            fragments = fresh
        return self.sums + fragments

    def _step_by_step(self, part: Slice, carried: list[Value]) -> list[Value]:
        """Use one set of fragments, and rely on other waves to hide the wait for reads."""
        self._resume(carried)
        for step, moves in enumerate(self._moves_by_step(part)):
            fragments: list[Value] = []
            run_all(self._reads(part, step, fragments))
            if step == self.steps - 1 and part.overwriting:
                moves = [*moves, self.thread.barrier, *part.overwriting]
            self._interleave(moves, self._multiplies(fragments))
        return pin_accumulators(self.backend, self.tiling.unit, self.sums)

    def _in_turns(self, part: Slice, carried: list[Value]) -> list[Value]:
        """Ping-pong: a wave either moves data or multiplies, while its partner does the other."""
        self._resume(carried)
        for step, moves in enumerate(self._moves_by_step(part)):
            fragments: list[Value] = []
            run_all([*self._reads(part, step, fragments), *moves])
            multiplies, is_last = self._multiplies(fragments), step == self.steps - 1
            if is_last and part.overwriting:
                first, multiplies = dealt(multiplies, 2)
                self._take_turn(first)
                run_all(part.overwriting)
            if is_last:
                self.pipeline.land()
            self._take_turn(multiplies)
        return pin_accumulators(self.backend, self.tiling.unit, self.sums)

    def _take_turn(self, multiplies: Sequence[Task]) -> None:
        raise_priority, lower_priority = (partial(self.backend.set_priority, n) for n in (1, 0))
        barrier: list[Task] = [self.thread.barrier]
        turn: list[Task] = [raise_priority, *multiplies, lower_priority]
        for tasks in (barrier, turn, barrier):
            self.backend.keep_order(strictly=True)
            run_all(tasks)
        self.backend.keep_order(strictly=True)

    def _moves_by_step(self, part: Slice) -> list[Sequence[Task]]:
        """Spread the moves over the steps, since reads of fragments would wait behind a burst."""
        moves = [move for own in part.moves.values() for move in own]
        # With two stages the copies are waited for on this very trip, so they start early.
        has_copies = any(x.route is Route.COPIED for x in part.moves)
        is_urgent = has_copies and self.pipeline.staging.stages == 2
        steps = max(1, self.steps // 2) if is_urgent else self.steps
        return dealt(moves, steps) + [()] * (self.steps - steps)

    def _interleave(self, others: Sequence[Task], multiplies: Sequence[Task]) -> None:
        """A wave issues in order, so it is between multiplies that other work costs nothing."""
        groups = max(1, min(len(others), len(multiplies)))
        for before, group in zip(dealt(others, groups), dealt(multiplies, groups)):
            for tasks in (before, group):
                run_all(tasks)
                if others:
                    self.backend.keep_order()

    def _resume(self, carried: list[Value]) -> list[Value]:
        """Take up the sums that a loop carries, and give the fragments that follow them."""
        self.sums = carried[: self.rows * self.columns]
        return carried[len(self.sums) :]

    def _reads(self, part: Slice, step: int, fragments: list[Value]) -> list[Task]:
        """Each task appends one fragment to `fragments`."""
        k = self.layers.own(self.thread) * self.layers.depth + step * self.tiling.unit.k
        buffers, earlier = self.pipeline.buffers, part.corner[self.operands[1].k]

        def read(number: int) -> None:
            x, row = self.places[number]
            if row is None:
                fragments.append(_filled(x, 1))
            else:
                own = k + earlier if x in buffers.fixed else k
                fragments.append(buffers.read(x, part.step, row, own, x.tile.fragment))

        return [partial(read, number) for number in range(len(self.places))]

    def _multiplies(self, fragments: list[Value]) -> Sequence[Task]:
        tiling = self.tiling

        def add(number: int, a: Value, b: Value) -> None:
            self.sums[number] = multiply(self.backend, tiling.instruction, a, b, self.sums[number])

        pairs = itertools.product(fragments[: self.rows], fragments[self.rows :])
        return [partial(add, number, *pair) for number, pair in enumerate(pairs)]
