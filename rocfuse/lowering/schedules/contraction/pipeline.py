"""Walking along a sum: one slice is used while later ones are on their way to LDS."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

from rocfuse.elements.index import ZERO, Index, Var, constant, lesser, mask_of, never_holds
from rocfuse.elements.value import Value
from rocfuse.extents.symbolic import bounds, possibly
from rocfuse.lowering.access import ceil_div
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.memory import Lds, Memory
from rocfuse.lowering.schedules.contraction.distribution import Segment
from rocfuse.lowering.schedules.contraction.operands import Operand, Piece, Route


def stage_bytes(operands: Sequence[Operand]) -> int:
    return sum(operand.stage_size * operand.term.dtype.bytes for operand in operands)


def useful_stages(wanted: int, slices: int) -> int:
    most = bounds(slices)[1]
    return min(wanted, most + 1) if most > 1 else 1


@dataclass(frozen=True)
class Slice:
    """One that has arrived in LDS."""

    corner: Mapping[Var, Index]
    stage: Index
    copy_ahead: Callable[[int, int], None]
    """Starts share n of m of a later slice's copies. Call it for each, where it is best hidden."""


class Pipeline:
    def __init__(
        self,
        kernel: Kernel,
        lds: Lds,
        operands: Sequence[Operand],
        var: Var,
        depth: int,
        stages: int,
        fixed: Sequence[Operand] = (),
    ) -> None:
        """A slice is `depth` values of `var`. `fixed` operands are loaded once, for all slices."""
        self.thread, self.evaluator = kernel.thread, kernel.evaluator
        self.var, self.depth, self.stages, self.fixed = var, depth, stages, fixed
        self.lds: dict[Operand, Memory] = {}
        start = 0
        for x in (*operands, *fixed):
            copies = 1 if x in fixed else stages
            self.lds[x] = lds.view(start, x.term.dtype, x.stage_size * copies)
            start += stage_bytes([x]) * copies
        self.has_copies = any(x.route is Route.COPIED for x in self.lds)
        self.copied = [x for x in operands if x.route is Route.COPIED]
        self.streamed = [x for x in operands if x.route is Route.STREAMED]
        self.held = [x for x in operands if x.route is Route.HELD]

    def run(
        self,
        corner: Mapping[Var, Index],
        segment: Segment,
        carried: list[Value],
        use: Callable[[Slice, list[Value]], list[Value]],
    ) -> list[Value]:
        """`carried = use(slice, carried)` for each slice of one segment of the tile at `corner`."""
        thread, evaluator, ahead = self.thread, self.evaluator, self.stages - 1

        def at(step: Index) -> dict[Var, Index]:
            number = thread.narrowed(segment.first + step, segment.bound)
            return {**corner, self.var: number * self.depth}

        @cache  # each share asks for the same ones
        def pieces_to_copy(step: Index) -> list[tuple[Operand, Piece]]:
            here = at(step)
            return [(x, piece) for x in self.copied for piece in x.pieces(thread, here)]

        def copy(step: Index, share: int = 0, shares: int = 1) -> None:
            # Masked rather than skipped: with no branch, copies can issue between multiplies.
            pieces, exists = pieces_to_copy(step), mask_of(segment.count - 1 - step)
            first, end = (ceil_div(n * len(pieces), shares) for n in (share, share + 1))
            for x, piece in pieces[first:end] if not never_holds(exists) else ():
                x.copy(evaluator, [piece], self.lds[x], step % self.stages, exists)
            if self.has_copies and share == shares - 1:
                thread.backend.commit_copies()

        def request(step: Index) -> list[list[Piece]]:
            # Past the end the last slice is fetched again, which costs less than a branch.
            here = at(lesser(step, segment.count - 1))
            requested = [x.pieces(thread, here) for x in self.held]
            for x, pieces in zip(self.held, requested):
                x.request(evaluator, pieces)
            return requested

        def stash(step: Index, requested: list[list[Piece]]) -> None:
            for x, pieces in zip(self.held, requested):
                x.stash(evaluator, pieces, self.lds[x], step % self.stages)
            for x in self.streamed:
                with thread.when(mask_of(segment.count - 1 - step)):
                    x.stream(evaluator, at(step), self.lds[x], step % self.stages)

        def synchronise(pending: int) -> None:
            if self.has_copies:
                thread.backend.wait_for_copies(token, pending)
            thread.barrier()

        def unpipelined(step: Index, carried: list[Value]) -> list[Value]:
            requested = request(step)
            if possibly(segment.count.high > 1):
                thread.barrier()
            copy(step)
            stash(step, requested)
            synchronise(0)
            return use(Slice(at(step), ZERO, lambda *_: None), carried)

        def pipelined(step: Index, carried: list[Value]) -> list[Value]:
            synchronise(ahead - 1)
            requested = request(step + ahead)
            carried = use(Slice(at(step), step % self.stages, partial(copy, step + ahead)), carried)
            stash(step + ahead, requested)
            return carried

        for x in self.fixed:
            if x.route is Route.COPIED:
                x.copy(evaluator, x.pieces(thread, corner), self.lds[x], ZERO, ())
            elif x.route is Route.STREAMED:
                x.stream(evaluator, corner, self.lds[x], ZERO)
            else:
                x.stash(evaluator, x.pieces(thread, corner), self.lds[x], ZERO)
        token = thread.backend.commit_copies() if self.has_copies else None
        for first in map(constant, range(ahead)):
            copy(first)
            stash(first, request(first))
        body, may_unroll = pipelined if ahead else unpipelined, thread.backend.may_unroll_main_loops
        carried = thread.loop(segment.count, carried, body, may_unroll=may_unroll)
        if self.has_copies and ahead:
            thread.backend.wait_for_copies(token, 0)  # before LDS is used for anything else
        return carried
