"""The main loop: one slice of K is multiplied while later ones are on their way to LDS."""

from collections.abc import Callable, Mapping, Sequence

from rocfuse.elements.index import ZERO, Index, Var, constant, lesser, mask_of, never_holds
from rocfuse.elements.terms import Dot
from rocfuse.elements.value import Value
from rocfuse.lowering.access import ceil_div
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.memory import Lds
from rocfuse.lowering.schedules.contraction import instructions
from rocfuse.lowering.schedules.contraction.distribution import Segment
from rocfuse.lowering.schedules.contraction.operands import Operand, Piece
from rocfuse.lowering.schedules.contraction.tiling import Tiling


def stage_bytes(operands: Sequence[Operand]) -> int:
    return sum(operand.stage_size * operand.term.dtype.bytes for operand in operands)


class MainLoop:
    def __init__(
        self,
        kernel: Kernel,
        lds: Lds,
        dot: Dot,
        operands: Sequence[Operand],
        tiling: Tiling,
        stages: int,
    ) -> None:
        self.thread, self.evaluator = kernel.thread, kernel.evaluator
        self.dot, self.operands, self.tiling, self.stages = dot, operands, tiling, stages
        self.slices = ceil_div(dot.var.extent, tiling.config.k)
        self.lds = {
            x: lds.view(stage_bytes(operands[:n]) * stages, x.term.dtype, x.stage_size * stages)
            for n, x in enumerate(operands)
        }
        self.copied = [x for x in operands if x.is_async]
        self.loaded = [x for x in operands if not x.is_async]

    def sum(self, corner: Mapping[Var, Index], segment: Segment) -> list[Value]:
        """This wave's accumulators for one segment of the tile at `corner`."""
        thread, evaluator, ahead = self.thread, self.evaluator, self.stages - 1

        def at(step: Index) -> dict[Var, Index]:
            number = thread.narrowed(segment.first + step, self.slices)
            return {**corner, self.dot.var: number * self.tiling.config.k}

        def copy(step: Index) -> None:
            # Masked rather than skipped: with no branch, copies can issue between multiplies.
            here, exists = at(step), mask_of(segment.count - 1 - step)
            for x in self.copied if not never_holds(exists) else ():
                x.copy(evaluator, x.pieces(thread, here), self.lds[x], step % self.stages, exists)
            if self.copied:
                instructions.commit_copies()

        def request(step: Index) -> list[list[Piece]]:
            # Past the end the last slice is fetched again, which costs less than a branch.
            here = at(lesser(step, segment.count - 1))
            requested = [x.pieces(thread, here) for x in self.loaded]
            for x, pieces in zip(self.loaded, requested):
                x.request(evaluator, pieces)
            return requested

        def stash(step: Index, requested: list[list[Piece]]) -> None:
            for x, pieces in zip(self.loaded, requested):
                x.stash(evaluator, pieces, self.lds[x], step % self.stages)

        def synchronise(pending: int) -> None:
            if self.copied:
                instructions.wait_for_copies(token, pending)
            thread.barrier()

        def unpipelined(step: Index, sums: list[Value]) -> list[Value]:
            requested = request(step)
            if segment.count.high > 1:
                thread.barrier()
            copy(step)
            stash(step, requested)
            synchronise(0)
            return self._multiply(ZERO, sums, lambda: None)

        def pipelined(step: Index, sums: list[Value]) -> list[Value]:
            synchronise(ahead - 1)
            requested = request(step + ahead)
            sums = self._multiply(step % self.stages, sums, lambda: copy(step + ahead))
            stash(step + ahead, requested)
            return sums

        token = instructions.commit_copies() if self.copied else None
        for first in map(constant, range(ahead)):
            copy(first)
            stash(first, request(first))
        zero = Value.constant(0, self.dot.dtype, self.tiling.unit.d_slots)
        sums = [zero] * (self.tiling.tiles_m * self.tiling.tiles_n)
        sums = thread.loop(segment.count, sums, pipelined if ahead else unpipelined)
        if self.copied and ahead:
            instructions.wait_for_copies(token, 0)  # before LDS is used for anything else
        return sums

    def _multiply(
        self, stage: Index, sums: list[Value], meanwhile: Callable[[], None]
    ) -> list[Value]:
        """Add the product of one slice in LDS to the sums, reading a step ahead of multiplying."""
        tiling, unit, (a, b) = self.tiling, self.tiling.unit, self.operands
        # Waves beyond those that the tile has work for repeat one, and hand nothing over.
        wave = self.thread.wave % (tiling.waves_m * tiling.waves_n)
        rows = [tiling.corner(wave, i, 0)[0] for i in range(tiling.tiles_m)]
        columns = [tiling.corner(wave, 0, j)[1] for j in range(tiling.tiles_n)]

        def read(k: int) -> list[tuple[Value, Value]]:
            left = [a.fragment(self.lds[a], stage, i, k, unit.a, unit.a_slots) for i in rows]
            right = [b.fragment(self.lds[b], stage, j, k, unit.b, unit.b_slots) for j in columns]
            return [(x, y) for x in left for y in right]

        pairs = read(0)
        meanwhile()
        for k in range(unit.k, tiling.config.k + 1, unit.k):
            now, pairs = pairs, read(k) if k < tiling.config.k else []
            sums = [
                instructions.multiply(tiling.instruction, x, y, d) for (x, y), d in zip(now, sums)
            ]
        return sums
