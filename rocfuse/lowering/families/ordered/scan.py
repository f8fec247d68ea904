"""Running totals. A team walks its row a chunk at a time, and carries the total along.

Within a chunk the elements are combined as a tree, whose shape depends on the config alone. A row
that is cut into `parts` takes two kernels: the first stores each part's total, and the second
starts each part from the totals before it.
"""

from itertools import accumulate

from rocfuse.dialects.perf_config import OrderedConfig
from rocfuse.elements.index import Index, mask_of
from rocfuse.elements.ordered import Prefix
from rocfuse.elements.value import Value, select
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.kernel import Kernel, Workspace
from rocfuse.lowering.emit.lanes import lane_variable
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.ordered.results import Results
from rocfuse.lowering.families.ordered.team import Butterfly, Teams
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import TensorType

Total = list[Value]
"""The total of a run of elements. A segmented scan adds whether a segment starts in that run."""


def scan_schedule(
    results: Results, prefix: Prefix, config: OrderedConfig, target: Architecture
) -> Schedule:
    if config.parts > config.lanes:
        raise Error("parts must be at most lanes")
    last = _Scan(results, prefix, config, target, is_last=True)
    if config.parts == 1:
        return last
    first = _Scan(results, prefix, config, target, is_last=False)
    totals = TensorType((results.space.rows.count, config.parts, len(prefix.inputs)), prefix.dtype)
    first.follow_up, first.workspace, last.workspace = last, Workspace(totals), Workspace(totals)
    first.traffic = results.bytes_read, totals.bytes
    last.traffic = results.bytes_read + totals.bytes, results.bytes_written
    return first


class _Scan(Schedule):
    def __init__(
        self,
        results: Results,
        prefix: Prefix,
        config: OrderedConfig,
        target: Architecture,
        is_last: bool,
    ) -> None:
        self.results, self.prefix, self.config, self.is_last = results, prefix, config, is_last
        self.space, self.formulas, self.width = results.space, results.formulas, len(prefix.inputs)
        self.teams = Teams.of(config, target, not self.space.rows.run_along_memory)
        self.threads = self.teams.threads

    def emit(self, kernel: Kernel) -> None:
        thread, config, rows = kernel.thread, self.config, self.space.rows
        butterfly = Butterfly(kernel, self.teams, self.prefix.dtype, self.width)
        member, lane = self.teams.member(thread), lane_variable(config.vector)
        chunks = ceil_div(rows.length, config.parts * config.lanes * config.vector)
        with thread.tiles(ceil_div(rows.count, self.teams.count) * config.parts) as tile:
            row = tile // config.parts * self.teams.count + self.teams.team(thread)
            part, is_real = tile % config.parts, mask_of(rows.count - 1 - row)

            def cells(number: Index) -> list[Index]:
                return [(row * config.parts + number) * self.width + n for n in range(self.width)]

            def step(chunk: Index, carry: Total) -> Total:
                first = ((part * chunks + chunk) * config.lanes + member) * config.vector
                point = Point({self.space.row: row, self.space.column: first + lane.index}, lane)
                return self._chunk(kernel, butterfly, point, carry)

            carry, totals = self._nothing(), kernel.partials
            if totals and self.is_last:
                is_earlier = mask_of(part - 1 - member, *is_real)
                loaded = (totals.load(cell, mask=is_earlier) for cell in cells(member))
                own = [select(thread.holds(is_earlier), x, y) for x, y in zip(loaded, carry)]
                _, carry = self._across_team(butterfly, own)
            carry = thread.loop(chunks, carry, step)
            if totals and not self.is_last:
                for value, cell in zip(carry, cells(part)):
                    totals.store(value, cell, mask=mask_of(member * -1, *is_real))

    def _chunk(self, kernel: Kernel, butterfly: Butterfly, point: Point, carry: Total) -> Total:
        """What is read past the end of a row reaches only places that are not stored."""
        inputs = self.results.inputs(kernel.evaluator, point)
        elements = map(list, zip(*(vector.elements() for vector in inputs)))
        own: list[Total] = list(accumulate(elements, self._join))
        before, whole = self._across_team(butterfly, own[-1])
        if self.is_last:
            totals = [self._join(carry, self._join(before, total))[0] for total in own]
            self.results.store(kernel.evaluator, Value.join(totals), point)
        return self._join(carry, whole)

    def _across_team(self, butterfly: Butterfly, own: Total) -> tuple[Total, Total]:
        """The total of the members before this one, and that of them all."""
        thread, before = butterfly.thread, self._nothing()
        member = self.teams.member(thread)

        def merge(bit: int, ours: Total, theirs: Total) -> Total:
            is_second = thread.holds(mask_of(member // (1 << bit) % 2 - 1))

            def either(second: Total, first: Total) -> Total:
                return [select(is_second, a, b) for a, b in zip(second, first)]

            before[:] = either(self._join(theirs, before), before)
            return self._join(either(theirs, ours), either(ours, theirs))

        return before, butterfly.run(own, merge)

    def _nothing(self) -> Total:
        dtype = self.prefix.dtype
        numbers = self.prefix.monoid.identity(dtype), 0
        return [Value.constant(number, dtype) for number in numbers[: self.width]]

    def _join(self, left: Total, right: Total) -> Total:
        total = self.prefix.monoid.combine(left[0], right[0])
        if self.width == 1:
            return [total]
        starts_anew = right[1].differs(0)
        return [select(starts_anew, right[0], total), select(starts_anew, right[1], left[1])]
