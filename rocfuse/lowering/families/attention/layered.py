"""Attention in which layers of waves divide the keys, for problems with too few rows to go round.

The layers join their sums through LDS, and from there each thread has a few columns of one row.
In decoding, a part for other workgroups is then so small that the last of them reads all at once.
"""

import math
from collections import defaultdict
from functools import reduce

from rocfuse.dialects.perf_config import AttentionConfig
from rocfuse.elements.index import ZERO, Index, constant, mask_of
from rocfuse.elements.position import unflatten
from rocfuse.elements.terms import Dot
from rocfuse.elements.value import Value
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_below
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.lanes import contiguous_runs, lane_variable
from rocfuse.lowering.emit.memory import Memory
from rocfuse.lowering.emit.schedule import shares
from rocfuse.lowering.families.attention.schedule import Attention
from rocfuse.lowering.families.attention.softmax import Band
from rocfuse.lowering.tile.distribution import LateSplitK, SplitK
from rocfuse.lowering.tile.epilogue import store_sum
from rocfuse.lowering.tile.partials import Partials
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import bounds, least

MOST_JOINED_PARTS = 32
"""One workgroup joins this many parts."""
_PAIR, _WIDEST = 2, 4
"""The columns in a run. A pair and its two statistics make one vector of a stored part."""
_STATISTICS, _MOST_STATISTICS = 4, 8
"""The cells after a row's sums in LDS. Two are used, and the rest move rows to other banks.
A unit that gives each lane two rows writes twice as much of a row at once, and so needs more."""


def joining_cells(config: AttentionConfig, rows: int, columns: int) -> int:
    """The most f32 numbers in LDS through which the layers join."""
    return config.layers * rows * (columns + _MOST_STATISTICS)


class Layered(Attention):
    def _distribution(self, tiles: int, slices: int) -> SplitK:
        return LateSplitK(tiles, slices, self.config.split_k, self.config.unsplit)

    def _plan_ending(self, dot: Dot, staged: int) -> tuple[int, int]:
        config, self.dot = self.config, dot
        self.rows = min(config.m, bounds(self.formulas.space[1].extent)[1])
        if self.weight.last_key is not None and self.weight.fill > -math.inf:
            raise Error("wavesAlongK takes no causal mask with a finite fill")
        if config.ping_pong == 1 or config.workgroups:
            raise Error("wavesAlongK takes neither useBlockPingpong=1 nor workgroups")
        self.columns = self.values.rows
        self.pitch = self.columns + (
            _MOST_STATISTICS if self.tilings.rows.count > 1 else _STATISTICS
        )
        self.cells = config.layers * self.rows * self.pitch
        each = power_of_two_below(max(self.rows * self.columns // self.threads, _PAIR))
        widest = _PAIR if self.distribution.most_parts > 1 else _WIDEST
        self.lane = lane_variable(math.gcd(each, widest, self.columns))
        self.runs = self.rows * self.columns // self.lane.extent
        used = self.distribution.parts(ZERO).constant
        parts = self.distribution.tiles * least(used, 2 * (used - 1))  # one alone is not stored
        self.used_partial_bytes = parts * self.runs * 2 * _PAIR * DType.F32.bytes
        return self.cells * DType.F32.bytes, 2 * _PAIR * ceil_div(self.runs, self.threads)

    def emit(self, kernel: Kernel) -> None:
        thread, lds = kernel.thread, kernel.allocate_lds(self.lds_bytes)
        softmax, cells = self._softmax(thread), lds.view(0, DType.F32, self.cells)
        own, (_, m, n) = shares(thread, self.runs), self.formulas.space
        places = [unflatten(x.number * self.lane.extent, (self.rows, self.columns)) for x in own]

        def join(a: list[Value], b: list[Value]) -> list[Value]:
            return [_packed(softmax.join(_band(x), _band(y))) for x, y in zip(a, b)]

        chiplets = 1 if self.down == 1 else self._chiplets
        with self.distribution.segments(thread, chiplets) as segment:
            corner = self._corner(thread, segment.tile)
            visible = self._visible(thread, corner, segment)
            bands = self._walk_visible_keys(kernel, lds, corner, softmax, visible)
            thread.barrier()
            for number, band in enumerate(bands):
                self._write(cells, number, softmax.finish(band))
            thread.barrier()
            layers = range(self.config.layers)
            read = ([self._read(cells, constant(x), *place) for x in layers] for place in places)
            is_last, state = constant(1), [_packed(reduce(softmax.join, x)) for x in read]
            if kernel.partials is not None and kernel.flags is not None:
                form = len(state), state[0].lanes, join, MOST_JOINED_PARTS, self.runs
                partials = Partials(kernel.partials, self.distribution, *form)
                is_last, state = partials.fix_up(segment, state, kernel.flags, lds)
            with thread.when(mask_of(is_last - 1)):
                for share, (row, column), packed in zip(own, places, state):
                    moved = {m: corner[m] + row, n: corner[n] + column + self.lane.index}
                    point = Point({**corner, **moved}, self.lane)
                    [sums] = softmax.normalised(_band(packed), self.weight)
                    kernel.evaluator.provide(self.dot, point, sums)
                    store_sum(kernel, self.formulas, point, share.mine)

    def _cell(self, layer: Index, row: Index, column: Index | int) -> Index:
        return (layer * self.rows + row) * self.pitch + column

    def _write(self, cells: Memory, number: int, band: Band) -> None:
        """Write the rows that exist of this wave's finished band."""
        thread, unit = cells.thread, self.sums.unit
        top, _ = self.sums.corner(self.sums.own_wave(thread), number, 0)
        by_row = defaultdict(list)
        for slot in range(unit.d_slots):
            by_row[unit.d(thread.lane, slot)[0] + top].append(slot)
        for row, slots in by_row.items():
            columns = [unit.d(thread.lane, slot)[1] for slot in slots]
            with thread.when(mask_of(self.rows - 1 - row)):
                start = self._cell(thread.wave // self.sums.waves_m, row, 0)
                for j, sums in enumerate(band.sums):
                    for first, count in contiguous_runs(columns):
                        run = sums.pick(slots[first : first + count])
                        cells.store_vector(run, start + j * unit.n + columns[first])
                with thread.when(mask_of(ZERO - columns[0])):
                    statistics = [x.slice(slots[0], 1) for x in (band.largest, band.total)]
                    cells.store_vector(Value.join(statistics), start + self.columns)

    def _read(self, cells: Memory, layer: Index, row: Index, column: Index) -> Band:
        largest, total = cells.load_vector(self._cell(layer, row, self.columns), 2).elements()
        sums = cells.load_vector(self._cell(layer, row, column), self.lane.extent)
        return Band(largest, total, [sums])


def _packed(band: Band) -> Value:
    return Value.join([band.largest, band.total, *band.sums[0].elements()])


def _band(packed: Value) -> Band:
    return Band(packed.slice(0, 1), packed.slice(1, 1), [packed.slice(2, packed.lanes - 2)])
