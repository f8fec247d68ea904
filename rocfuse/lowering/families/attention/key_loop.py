"""One wave's work on a tile of keys: scores, a step of softmax, then weights times values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

from rocfuse.elements.index import Index, Var, constant
from rocfuse.elements.value import Value
from rocfuse.lowering.families.attention.masks import Masks
from rocfuse.lowering.families.attention.softmax import Band, Softmax, SoftmaxStep
from rocfuse.lowering.families.attention.tiling import Tilings
from rocfuse.lowering.tile.distribution import Segment
from rocfuse.lowering.tile.instructions import multiply, pin_accumulators
from rocfuse.lowering.tile.operands import Operand, Route
from rocfuse.lowering.tile.pipeline import Pipeline
from rocfuse.lowering.tile.slices import Slice
from rocfuse.lowering.tile.tasks import Task, dealt, run_all
from rocfuse.types.datatypes import DType

_BYTES_READ_AHEAD = 64
"""The bytes that a lane reads ahead. Multiplying them takes about as long as a read from LDS."""
Queries = Callable[[Index], list[Value]]
"""Maps a place in the head to this wave's fragments of the queries there."""
_Read = Callable[[], Callable[[], None]]
"""Reads one fragment from LDS, and gives the task that multiplies by it."""


@dataclass(frozen=True)
class KeyLoop:
    """The loop over tiles of keys. In ping-pong mode, barriers surround the softmax.

    One wave of a SIMD then runs it while the other multiplies: values, and then the next keys.
    """

    pipeline: Pipeline
    tilings: Tilings
    masks: Masks
    softmax: Softmax
    queries: Queries
    keys: Operand
    values: Operand

    def run(self, corner: Mapping[Var, Index], segment: Segment, bands: list[Band]) -> list[Band]:
        """Update `bands` with the keys of `segment`."""
        key, state = self.masks.weight.key, Band.flattened(bands)
        state = self.pipeline.run(corner, key, self.keys.rows, segment, state, self._trip)
        return Band.split(state, len(bands))

    def _trip(self, part: Slice, state: list[Value]) -> list[Value]:
        pipeline, tiling = self.pipeline, self.tilings.scores
        self.masks.request(pipeline.kernel.evaluator, part.corner)
        with_keys, with_values = self._moves(part)
        scores = self._multiply_keys(part, with_keys)
        scores = self.masks.apply(pipeline.kernel.evaluator, part, scores, pipeline.buffers)
        if pipeline.ping_pong:
            pipeline.land()
            self._change_turns(priority=0)
        steps = [
            SoftmaxStep(self.softmax, band, scores[n * tiling.tiles_n : (n + 1) * tiling.tiles_n])
            for n, band in enumerate(Band.split(state, tiling.tiles_m))
        ]
        if pipeline.ping_pong or not self._interleaves:
            for step in steps:
                step.weights(step.count - 1)
        if pipeline.ping_pong:
            self._change_turns(priority=1)
        self._multiply_values(part, steps, with_values)
        return Band.flattened([step.band() for step in steps])

    @property
    def _interleaves(self) -> bool:
        """Whether the order is ours to choose, and other work can hide behind the multiplies."""
        is_ours = self.pipeline.thread.backend.can_keep_order
        return is_ours and self.tilings.sums.unit.has_matrix_instruction

    @property
    def _read_together(self) -> int:
        """How many fragments to read at once. It is fewer for WMMA, or a mask in registers."""
        is_frugal = self.tilings.sums.unit.instruction == "wmma" or self.masks.in_registers
        tile, size = self.keys.tile, _BYTES_READ_AHEAD // (2 if is_frugal else 1)
        return size // (tile.fragment.slots * tile.dtype.bytes)

    def _moves(self, part: Slice) -> tuple[list[Task], list[Task]]:
        """Split the data moves between the first matmul and the second."""
        # A copy may be waited for on this very trip, so it starts as soon as its buffer is free.
        can_wait = self._interleaves and self.values.route is Route.VIA_REGISTERS
        late = [self.values] if can_wait or self.pipeline.ping_pong else []
        with_keys = [move for x, own in part.moves.items() if x not in late for move in own]
        return with_keys, [move for x in late for move in part.moves.get(x, ())]

    def _change_turns(self, priority: int) -> None:
        thread = self.pipeline.thread
        thread.backend.keep_order(strictly=True)
        thread.backend.set_priority(priority)
        thread.barrier()
        thread.backend.keep_order(strictly=True)

    def _multiply_keys(self, part: Slice, moves: list[Task]) -> list[Value]:
        tiling, thread, x = self.tilings.scores, self.pipeline.thread, self.keys
        queries = cache(self.queries)

        def read(scores: list[Value], k: Index, j: int) -> Callable[[], None]:
            left, key = queries(k), self.tilings.first_key(thread) + self.tilings.rows.first_key(j)
            right = self.pipeline.buffers.read(x, part.step, key, k, x.tile.fragment)

            def add() -> None:
                for n, own in zip(range(j, len(scores), tiling.tiles_n), left):
                    scores[n] = multiply(thread.backend, tiling.instruction, own, right, scores[n])

            return add

        def add_steps(steps: Sequence[Index], scores: list[Value], own: list[Task]) -> list[Value]:
            places = ((step * tiling.unit.k, j) for step in steps for j in range(tiling.tiles_n))
            self._run([partial(read, scores, *place) for place in places], tiling.tiles_n, own)
            return scores

        if not self._interleaves:
            run_all([*moves, thread.backend.keep_order])
            moves = []
        zeros, count = tiling.zeros(DType.F32), tiling.config.k // tiling.unit.k
        if tiling.unit.instruction == "fma" and self.pipeline.buffers.fixed:
            # Unrolled, LLVM would load all the operands at once, and spill.
            return thread.loop(count, zeros, lambda step, scores: add_steps([step], scores, []))
        return add_steps([*map(constant, range(count))], zeros, moves)

    def _multiply_values(self, part: Slice, steps: list[SoftmaxStep], moves: list[Task]) -> None:
        tiling, thread, x = self.tilings.sums, self.pipeline.thread, self.values

        def read(batch: int, number: int, key: int, j: int) -> Callable[[], None]:
            place = constant(j * tiling.unit.n), self.tilings.first_key(thread) + key
            right = self.pipeline.buffers.read(x, part.step, *place, x.tile.fragment)

            def add() -> None:
                for step in steps:
                    # The next weights are computed while the matrix unit works on these.
                    step.weights(min(batch + 1, step.count - 1))
                    left, sums = step.weights(batch)[number], step.sums
                    sums[j] = multiply(thread.backend, tiling.instruction, left, right, sums[j])

            return add

        reads = [
            partial(read, batch, number, key, j)
            for batch in range(steps[0].count)
            for number, key in enumerate(self.tilings.rows.operand_keys(batch))
            for j in range(tiling.tiles_n)
        ]
        self._run(reads, 1, moves, self._overwriting(part))
        for step in steps:
            step.sums = pin_accumulators(thread.backend, tiling.unit, step.sums)

    def _overwriting(self, part: Slice) -> list[Task]:
        """The moves into this slice's own buffers, with their barriers."""
        if not part.overwriting:
            return []
        barrier = self.pipeline.thread.barrier
        if self.pipeline.ping_pong:
            return [barrier, barrier, *part.overwriting, barrier, barrier]
        return [barrier, *part.overwriting]

    def _run(
        self, reads: Sequence[_Read], size: int, moves: list[Task], after_reads: Sequence[Task] = ()
    ) -> None:
        """Read and multiply in groups of `size`, or if interleaving, read one group ahead."""
        keep_order = partial(self.pipeline.thread.backend.keep_order, strictly=True)
        ahead = int(self._interleaves)
        if ahead:
            size = self._read_together
        groups = [reads[first : first + size] for first in range(0, len(reads), size)]
        has_copies = Route.COPIED in (self.keys.route, self.values.route)
        hands = dealt(moves, max(1, len(groups) // 2) if has_copies else len(groups))
        tasks: list[list[Callable[[], None]]] = []
        for number in range(len(groups)):
            tasks += [[read() for read in x] for x in groups[len(tasks) : number + ahead + 1]]
            own = [*tasks[number], *(hands[number] if number < len(hands) else ())]
            own = [*after_reads, *own] if number == len(groups) - 1 else own
            run_all([keep_order, *own, keep_order] if ahead else own)
