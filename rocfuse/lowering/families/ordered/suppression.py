"""Non-maximum suppression. A workgroup takes its row in chunks, with a box for each thread.

A thread first tests its box against those that earlier chunks kept, which are in the workspace.
Then the chunk's first box that is left is kept and tested against the rest, until none is left.
"""

from collections.abc import Sequence

from rocfuse.dialects.perf_config import OrderedConfig
from rocfuse.elements.convert import convert
from rocfuse.elements.index import Index
from rocfuse.elements.value import Value, select
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.kernel import Kernel, Workspace
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.ordered.results import Results
from rocfuse.lowering.families.ordered.team import Butterfly, Teams
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType, TensorType

_EDGES = 4


def _overlaps(a: Sequence[Value], b: Sequence[Value], threshold: Value) -> Value:
    """Whether the intersection of two boxes, over their union, is above the threshold."""
    height, width = (a[n + 2].minimum(b[n + 2]) - a[n].maximum(b[n]) for n in range(2))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (first + second - shared) > threshold)


class Suppression(Schedule):
    def __init__(self, results: Results, config: OrderedConfig, target: Architecture) -> None:
        self.results, self.formulas, self.space = results, results.formulas, results.space
        self.teams = Teams.of(config, target)
        self.threads, rows = self.teams.threads, self.space.rows
        if (self.teams.count, config.vector, config.parts) != (1, 1, 1):
            raise Error(f"suppression needs lanes={self.threads}, vector=1 and parts=1")
        kept_boxes = TensorType((rows.count, rows.length, _EDGES), DType.F32)
        self.workspace = Workspace(kept_boxes)
        self.traffic = results.bytes_read, results.bytes_written

    def emit(self, kernel: Kernel) -> None:
        thread, rows = kernel.thread, self.space.rows
        butterfly = Butterfly(kernel, self.teams, DType.I32)
        with thread.tiles(rows.count) as row:
            thread.loop(
                ceil_div(rows.length, self.threads),
                [Value.constant(0, thread.scalars.counter_type(0, rows.length))],
                lambda chunk, total: [self._chunk(kernel, butterfly, row, chunk, *total)],
            )

    def _chunk(
        self, kernel: Kernel, butterfly: Butterfly, row: Index, chunk: Index, total: Value
    ) -> Value:
        """`total` counts the boxes that the row has kept."""
        thread, space, kept_boxes = kernel.thread, self.space, kernel.partials
        assert kept_boxes is not None
        length, own = space.rows.length, thread.number(thread.id)

        def point(member: Index) -> Point:
            return Point({space.row: row, space.column: chunk * self.threads + member})

        def cell(number: Index) -> Index:
            return (row * length + number) * _EDGES

        def against_earlier(number: Index, is_left: list[Value]) -> list[Value]:
            other = kept_boxes.load_vector(cell(number), _EDGES).elements()
            return [is_left[0] & ~_overlaps(box, other, threshold)]

        def has_room(total: Value) -> Value:
            return convert(total, DType.I64) < most

        def keep_first(state: list[Value]) -> tuple[Value, list[Value]]:
            is_left, is_kept, total = state
            candidate = select(is_left & has_room(total), own, self.threads)
            [first] = butterfly.run([candidate], lambda _, a, b: [a[0].minimum(b[0])])
            first = thread.backend.uniform(first)
            is_found, is_own = first < self.threads, own.equals(first)
            with thread.when(thread.as_mask(is_own)):
                kept_boxes.store_vector(Value.join(box), cell(thread.bind("kept", length, total)))
            chosen = thread.bind("first", self.threads, select(is_found, first, 0), is_uniform=True)
            other = self.results.inputs(kernel.evaluator, point(chosen))[-_EDGES:]
            is_left &= ~is_own & ~_overlaps(box, other, threshold)
            return is_found, [is_left, is_kept | is_own, total + convert(is_found, total.dtype)]

        here = point(thread.id)
        is_eligible, most, threshold, *box = self.results.inputs(kernel.evaluator, here)
        is_left = is_eligible & thread.holds(here.guard([space.column])) & has_room(total)
        earlier = thread.bind("total", length + 1, total, is_uniform=True)
        [is_left] = thread.branch(
            thread.as_mask(is_left),
            [is_left],
            lambda: thread.loop(earlier, [is_left], against_earlier),
            lambda: [is_left],
        )
        _, is_kept, total = thread.repeat_while(keep_first, [is_left, is_left.like(0), total])
        self.results.store(kernel.evaluator, is_kept, here)
        thread.barrier(orders_global_memory=True)
        return total
