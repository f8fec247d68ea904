"""Each thread computes a block of results: a vector of channels, by a few rows and columns.

It starts the loads for many taps at once, and a sample serves every result whose window covers it.
Each result still takes its taps in order, so every config gives the bits of an elementwise kernel.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from rocfuse.dialects.perf_config import WindowConfig
from rocfuse.elements.index import Index, constant
from rocfuse.elements.position import unflatten
from rocfuse.elements.value import Value
from rocfuse.lowering.analysis import access
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.analysis.formulas import Store
from rocfuse.lowering.emit.evaluator import Evaluator, Point, accumulated, empty_sum, factors
from rocfuse.lowering.emit.kernel import Kernel
from rocfuse.lowering.emit.lanes import lane_variable
from rocfuse.lowering.emit.memory import LoadPolicy
from rocfuse.lowering.emit.schedule import Schedule, thread_count
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.families.window import taps
from rocfuse.lowering.families.window.stencil import CHANNEL, Stencil, block_sides
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.types.extents.symbolic import Symbolic, content

MOST_PRODUCTS = 4096
"""The most that a thread's code may spell out, which bounds the time to compile it."""
_MOST_PREFETCHED = 32
"""In a block of up to this many results, the epilogue's loads are started along with the taps'."""

_Shift = tuple[int, ...]
"""Where a result lies in its thread's block, along each axis."""


class Window(Schedule):
    loads = LoadPolicy(skips_lanes=True)

    def __init__(self, stencil: Stencil, config: WindowConfig, target: Architecture) -> None:
        self.stencil, self.formulas = stencil, stencil.formulas
        self.threads = thread_count(config.waves, target)
        images, channels, *pixels = (var.extent for var in self.formulas.space)
        self.lane = lane_variable(math.gcd(config.vector, content(channels), 16))
        self.block = (1, self.lane.extent, *block_sides(config, pixels))
        self.counts = list(map(ceil_div, (images, channels, *pixels), self.block))
        self.abreast = _abreast(config.lanes, self.counts[CHANNEL])
        self.unroll = min(config.unroll, stencil.core.var.extent)
        if (products := math.prod(self.block) * self.unroll) > MOST_PRODUCTS:
            raise Error(f"a thread would unroll {products} taps; the most is {MOST_PRODUCTS}")
        self.shifts = list(itertools.product([0], [0], *map(range, self.block[2:])))

    def emit(self, kernel: Kernel) -> None:
        thread, evaluator, blocks = kernel.thread, kernel.evaluator, math.prod(self.counts)
        kernel.holds_loads = True
        with (
            thread.tiles(ceil_div(blocks, self.threads)) as tile,
            thread.below(tile * self.threads + thread.id, blocks) as number,
        ):
            corner = self._corner(thread, self._block_numbered(number))
            if math.prod(self.block) <= _MOST_PREFETCHED:
                self._prefetch(evaluator, corner)
            sums = self._sums(evaluator, corner)
            self._prefetch(evaluator, corner)
            self._store(evaluator, corner, dict(zip(self.shifts, sums)))

    def _block_numbered(self, number: Index) -> tuple[Index, ...]:
        """A workgroup has few channels and many pixels, which share weights and samples."""
        images, vectors, *pixels = self.counts
        tiles = 1 if self.abreast is vectors else vectors // self.abreast
        image, tile, *pixel, vector = unflatten(number, (images, tiles, *pixels, self.abreast))
        return image, tile * self.abreast + vector, *pixel

    def _corner(self, thread: Thread, block: Sequence[Index]) -> list[Index]:
        """The block's first result. Short names for its place keep the taps' offsets simple."""
        return [x * side for x, side in zip(map(thread.renamed, block, self.counts), self.block)]

    def _sums(self, evaluator: Evaluator, corner: Sequence[Index]) -> list[Value]:
        space, core = self.stencil.extended([n * x for n, x in zip(self.counts, self.block)])
        points = [
            Point(dict(zip(space, self._along_channels(corner, shift))), self.lane)
            for shift in self.shifts
        ]

        def add(first: Index, count: int, sums: list[Value]) -> list[Value]:
            each = [point.moved({core.var: first + n}) for n in range(count) for point in points]
            uses = taps.first_uses([(term, point) for point in each for term in factors(core)])
            taps.start_loads(evaluator, {id(use): use for use in uses}.values())
            evaluator.thread.backend.keep_order()
            values, sums = itertools.starmap(evaluator.value, uses), list(sums)
            for n in list(range(len(points))) * count:
                sums[n] = accumulated(core, sums[n], [next(values) for _ in factors(core)])
            return sums

        def turn(number: Index, sums: list[Value]) -> list[Value]:
            return add(number * self.unroll, self.unroll, sums)

        turns, rest = divmod(core.var.extent, self.unroll)
        sums = [empty_sum(core, self.lane.extent)] * len(points)
        sums = evaluator.thread.loop(turns, sums, turn, may_unroll=False)
        return add(constant(turns * self.unroll), rest, sums) if rest else sums

    def _along_channels(self, corner: Sequence[Index], shift: _Shift) -> list[Index]:
        places = [first + n for first, n in zip(corner, shift)]
        places[CHANNEL] += self.lane.index
        return places

    def _vectors(self, corner: Sequence[Index]) -> Iterator[tuple[Point, list[_Shift], int | None]]:
        """The vectors to store. Each has the sums that it takes, and the channel if only one."""
        space, axis = self.formulas.space, self.stencil.column_axis
        if self.stencil.writes_along_channels:
            for shift in self.shifts:
                places = self._along_channels(corner, shift)
                yield Point(dict(zip(space, places)), self.lane), [shift], None
            return
        stored = (store.term for store in self.formulas.stores)
        widest = access.widest_vector(self.formulas.loads, space[axis], *stored)
        lane = lane_variable(math.gcd(widest, self.block[axis], content(space[axis].extent)))
        starts = range(0, len(self.shifts), lane.extent)
        for channel, start in itertools.product(range(self.lane.extent), starts):
            places = [first + n for first, n in zip(corner, self.shifts[start])]
            places[CHANNEL] += channel
            places[axis] += lane.index
            run = self.shifts[start : start + lane.extent]
            yield Point(dict(zip(space, places)), lane), run, channel

    def _prefetch(self, evaluator: Evaluator, corner: Sequence[Index]) -> None:
        for point, *_ in self._vectors(corner):
            for store, copy in self._stores_at(point):
                evaluator.prefetch([store.term], copy)

    def _store(
        self, evaluator: Evaluator, corner: Sequence[Index], sums: dict[_Shift, Value]
    ) -> None:
        for point, shifts, channel in self._vectors(corner):
            parts = [sums[x] if channel is None else sums[x].slice(channel, 1) for x in shifts]
            evaluator.provide(self.stencil.core, point, Value.join(parts))
            for store, copy in self._stores_at(point):
                evaluator.store(store, copy)

    def _stores_at(self, point: Point) -> Iterator[tuple[Store, Point]]:
        """A result that is larger than the window's, such as a concat, has several for a sum."""
        for store in self.formulas.stores:
            copies = store.domain[len(self.formulas.space) :]
            for numbers in itertools.product(*(range(var.extent) for var in copies)):
                yield store, point.moved(dict(zip(copies, map(constant, numbers))))


def _abreast(wanted: int, vectors: int) -> int:
    """The threads side by side along the channels: the least divisor from `wanted` on."""
    if isinstance(vectors, Symbolic):
        return 1 if wanted == 1 else vectors
    return next(n for n in range(min(wanted, vectors), vectors + 1) if vectors % n == 0)
