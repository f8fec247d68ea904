"""Moving the slices of one segment to LDS, whole or a piece at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from rocfuse.elements.index import Index, Mask, Var, lesser, mask_of, never_holds
from rocfuse.elements.value import Value
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.memory import Memory
from rocfuse.lowering.emit.schedule import Share, shares, shares_in_turns
from rocfuse.lowering.tile.distribution import Segment
from rocfuse.lowering.tile.operands import Operand, Route
from rocfuse.lowering.tile.pieces import Piece
from rocfuse.lowering.tile.staging import Buffers
from rocfuse.lowering.tile.tasks import Task

_STREAMED_LOADS = 16
Registers = dict[tuple[Operand, Share], list[Value]]
"""The loads of one slice that have been started."""


@dataclass(frozen=True)
class Slice:
    """A K slice that has arrived in LDS. Its user runs each move once, where it is best hidden."""

    corner: Mapping[Var, Index]
    step: Index
    moves: dict[Operand, list[Task]] = field(default_factory=dict)
    """Each task moves one piece of a later slice a step nearer to LDS."""
    overwriting: list[Task] = field(default_factory=list)
    """Moves into this slice's own buffer. They follow a barrier that follows its last read."""


class Slices:
    """Loads past the end of the segment are masked rather than skipped.

    With no branch round them, they can issue between multiplies, and the waits can count them.
    """

    def __init__(
        self,
        kernel: Kernel,
        buffers: Buffers,
        corner: Mapping[Var, Index],
        var: Var,
        depth: int,
        segment: Segment,
    ) -> None:
        self.buffers, self.thread, self.evaluator = buffers, kernel.thread, kernel.evaluator
        self.corner, self.var, self.depth, self.segment = corner, var, depth, segment
        self.held = [
            (x, share)
            for x in buffers.operands
            if x.route is Route.VIA_REGISTERS
            for share in shares(self.thread, x.walk.count)
        ]
        self.arriving: list[Task] = []
        """Writes of a fixed operand. They wait for the first slice, so that the loads overlap."""

    def corner_of(self, step: Index) -> Mapping[Var, Index]:
        def narrowed() -> Index:
            return self.thread.narrowed(self.segment.first + step, self.segment.bound)

        return {**self.corner, self.var: self.thread.once((self, step), narrowed) * self.depth}

    def request(self, step: Index) -> Registers:
        """Keep the order of the loop's own requests, or its waits would have to allow for both."""
        registers = {}
        for x, share in self.held:
            registers[x, share] = self._piece(x, share, step).request()
            self.thread.backend.keep_order()
        return registers

    def stash(self, step: Index, registers: Registers) -> None:
        while self.arriving:
            self.arriving.pop(0)()
        for (x, share), loaded in registers.items():
            self._stash(x, share, step, loaded)

    def fetch(self, x: Operand, step: Index) -> None:
        """Move all of one operand's slice to LDS, with nothing in between."""
        if x.route is Route.VIA_REGISTERS:
            own = shares(self.thread, x.walk.count)
            for share, loaded in [(share, self._piece(x, share, step).request()) for share in own]:
                self._stash(x, share, step, loaded)
        for move in self._moves_past_registers(x, step):
            move()

    def slice_at(self, step: Index, registers: Registers, *, refills: bool) -> Slice:
        """`registers` hold the next slice. Its moves write that to LDS, and refill them."""
        part, staging = Slice(self.corner_of(step), step), self.buffers.staging

        def refill(x: Operand, share: Share) -> None:
            self._stash(x, share, step + 1, registers[x, share])
            if refills:
                later = step + 1 + staging.register_sets
                registers[x, share] = self._piece(x, share, later).request()

        for x in self.buffers.operands:
            ahead = staging.stages - 1 if x.route is Route.COPIED else 1
            moves = self._moves_past_registers(x, step + ahead)
            if not never_holds(self._exists(step + 1)):
                moves += [partial(refill, *key) for key in self.held if key[0] is x]
            if self.buffers.counts[x] > 1:
                part.moves[x] = moves
            else:
                part.overwriting.extend(moves)
        return part

    def _exists(self, step: Index) -> Mask:
        return mask_of(self.segment.count - 1 - step)

    def _place(self, x: Operand, step: Index) -> tuple[Mapping[Var, Index], Mask]:
        """Give the corner of an operand's slice, and the condition that the slice exists."""
        if x in self.buffers.fixed:
            return self.corner, ()
        if not x.heeds_masks:
            return self.corner_of(lesser(step, self.segment.count - 1)), ()
        return self.corner_of(step), self._exists(step)

    def _piece(self, x: Operand, share: Share, step: Index) -> Piece:
        return Piece(self.evaluator, x, share, *self._place(x, step))

    def _buffer(self, x: Operand, step: Index) -> tuple[Memory, Index]:
        return self.buffers.memory[x], self.buffers.stage(x, step)

    def _stash(self, x: Operand, share: Share, step: Index, loaded: list[Value]) -> None:
        self._piece(x, share, step).stash(loaded, *self._buffer(x, step))

    def _moves_past_registers(self, x: Operand, step: Index) -> list[Task]:
        """List the moves of the routes that hold nothing from one iteration to the next."""

        def copy(share: Share) -> None:
            self._piece(x, share, step).copy(*self._buffer(x, step))

        def stream() -> None:
            with self.thread.when(self._exists(step)):
                corner, _ = self._place(x, step)
                together = max(1, _STREAMED_LOADS // x.loads_in_a_piece)
                with shares_in_turns(self.thread, x.walk.count, together) as own:
                    pieces = [Piece(self.evaluator, x, share, corner) for share in own]
                    for piece, loaded in [(piece, piece.request()) for piece in pieces]:
                        piece.stash(loaded, *self._buffer(x, step))

        if x.route is Route.VIA_REGISTERS or never_holds(self._exists(step)):
            return []
        if x.route is Route.STREAMED:
            return [stream]
        return [partial(copy, share) for share in shares(self.thread, x.walk.count)]
