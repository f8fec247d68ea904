"""A stable merge sort, in which every element finds its own place.

An element's place in a merged run is its place in its own run, plus the number of elements that
go before it in the others, which binary searches count. One whose place is past those that the op
keeps drops out, so the top k of n take n log^2 k steps.

A team sorts a tile of its row in LDS, two runs at a time. The tiles of a longer row go to the
workspace, and each further launch merges up to `_FAN_IN` runs. The last of those is a kernel of
its own, which writes the results.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from rocfuse.dialects.perf_config import OrderedConfig
from rocfuse.elements.convert import convert
from rocfuse.elements.index import ZERO, Index, constant, mask_of
from rocfuse.elements.ordered import OrderedRows, Source, key_type, sort_key
from rocfuse.elements.value import Value, select
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.emit.bisection import bisect
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.kernel import Kernel, Workspace, require_lds
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.emit.thread import Thread
from rocfuse.lowering.families.ordered.results import Results
from rocfuse.lowering.families.ordered.team import Teams
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import bounds, greatest, least, possibly
from rocfuse.types.extents.values import call

_FAN_IN_BITS = 5
_FAN_IN = 2**_FAN_IN_BITS
_SEARCHES_IN_FLIGHT = 8
_MERGING_THREADS = 256


class _Entry(NamedTuple):
    key: Value
    position: Value
    """Where it is now in its tile or row. A run starts where its first element once was."""


class _Runs:
    """`size` elements in sorted runs of `2**shift`, each of which has only its first `kept`."""

    def __init__(
        self, thread: Thread, size: Value, shift: Index, kept: int, key_at: Callable[[Value], Value]
    ) -> None:
        self.thread, self.size, self.key_at = thread, size, key_at
        self.shift = thread.number(shift, size.dtype)
        self.kept = thread.number(constant(kept), size.dtype)
        self.steps = shift.at_most(call("log2", kept)) + 1
        self.last = (size - 1) >> self.shift

    def number_of(self, entry: _Entry) -> Value:
        return entry.position >> self.shift

    def start(self, run: Value) -> Value:
        return run << self.shift

    def place_of(self, position: Value) -> Value:
        return position - self.start(position >> self.shift)

    def ahead_of(self, searches: Sequence[tuple[_Entry, Value]]) -> list[Value]:
        """For each entry and run, how many of that run's elements go first. None of its own do."""
        longest = self.start(self.size.like(1)).minimum(self.kept)
        lengths = [
            select(
                (run <= self.last) & run.differs(self.number_of(entry)),
                (self.size - self.start(run)).minimum(longest),
                0,
            )
            for entry, run in searches
        ]

        def goes_first(number: int, place: Value, is_inside: Value) -> Value:
            entry, run = searches[number]
            key = self.key_at(select(is_inside, self.start(run) + place, 0))
            return select(run < self.number_of(entry), key <= entry.key, key < entry.key)

        return bisect(self.thread, lengths, self.steps, goes_first)


@dataclass(frozen=True)
class _Tiles:
    """The sorted tiles of each row in the workspace. Launches write to two planes in turn."""

    space: OrderedRows
    size: int

    @property
    def count(self) -> int:
        return ceil_div(self.space.rows.length, self.size)

    @property
    def kept(self) -> int:
        """The positions of a tile at which an entry can be."""
        return least(self.space.kept, self.size)

    @property
    def launches(self) -> int:
        """How many come before the last merge."""
        return greatest(ceil_div(call("log2", self.count), _FAN_IN_BITS), 1)

    @property
    def type(self) -> TensorType:
        """A plane has the keys of a row, and then the columns that they came from."""
        rows = self.space.rows
        word = DType.UI64 if possibly(rows.length > 2**32) else key_type(rows.dtype)
        return TensorType((least(self.launches, 2), rows.count, 2, self.count * self.kept), word)

    def cells(self, launch: Index, row: Index, position: Index) -> tuple[Index, Index]:
        """Where a launch puts an entry's key, and its column."""
        _, rows, _, length = self.type.shape
        start = (launch % 2 * rows + row) * 2 * length
        key = start + position // self.size * self.kept + position % self.size
        return key, key + length

    def write(self, kernel: Kernel, row: Index, entry: _Entry, column: Value) -> None:
        assert kernel.partials is not None
        position = kernel.thread.bind("position", self.space.rows.length, entry.position)
        for value, cell in zip((entry.key, column), self.cells(kernel.launch, row, position)):
            kernel.partials.store(value, cell)

    @contextmanager
    def merged(
        self, kernel: Kernel, launch: Index, row: Index, position: Index
    ) -> Iterator[tuple[_Entry, Value]]:
        """Runs the block if `launch` left an entry at `position` that outlasts the next merge.

        The block gets the entry at its new position, and the column that it came from.
        """
        thread, memory, length = kernel.thread, kernel.partials, self.space.rows.length
        assert memory is not None
        counter = thread.scalars.counter_type(0, length)

        def key_at(place: Value) -> Value:
            return memory.load(self.cells(launch, row, thread.bind("probe", length, place))[0])

        shift = launch * _FAN_IN_BITS + call("log2", self.size)
        size = thread.number(constant(length), counter)
        runs = _Runs(thread, size, shift, self.space.kept, key_at)
        with thread.below(position, length) as inside:
            here = thread.number(inside, counter)
            with thread.when(thread.as_mask(runs.place_of(here) < runs.kept)):
                key, column = map(memory.load, self.cells(launch, row, inside))
                entry = _Entry(key, here)
                first = runs.number_of(entry) & -_FAN_IN
                place = self._place_among(runs, entry, first)
                with thread.when(thread.as_mask(place < runs.kept)):
                    yield _Entry(key, runs.start(first) + place), column

    def _place_among(self, runs: _Runs, entry: _Entry, first: Value) -> Value:
        """The entry's place when the runs from `first` on are merged."""
        thread, together = runs.thread, min(_SEARCHES_IN_FLIGHT, bounds(self.count)[1])
        others = thread.bind("others", _FAN_IN, (runs.last - first).minimum(_FAN_IN - 1))

        def add_some(turn: Index, place: list[Value]) -> list[Value]:
            numbers = [thread.number(turn * together + n, first.dtype) for n in range(together)]
            counts = runs.ahead_of([(entry, first + number) for number in numbers])
            return [sum(counts, place[0])]

        return thread.loop(others // together + 1, [runs.place_of(entry.position)], add_some)[0]


def _store(kernel: Kernel, results: Results, row: Index, place: Value, column: Value) -> None:
    space = results.space
    point = Point({space.row: row, space.place: kernel.thread.bind("place", space.kept, place)})
    results.store(kernel.evaluator, convert(column, DType.I64), point)


class Sort(Schedule):
    def __init__(
        self, results: Results, source: Source, config: OrderedConfig, target: Architecture
    ) -> None:
        if config.parts > 1:
            raise Error("parts is only for a scan")
        self.results, self.formulas, self.space = results, results.formulas, results.space
        self.is_descending, self.vector = source.is_descending, config.vector
        self.teams = Teams.of(config, target)
        self.threads = self.teams.threads
        self.tiles = _Tiles(self.space, config.lanes * config.vector)
        self.key_type = key_type(self.space.rows.dtype)
        self.lds_cells = 2 * self.teams.count * self.tiles.size
        require_lds(self.lds_cells * self.key_type.bytes, target)
        if possibly(self.tiles.count > 1):
            self.workspace = Workspace(self.tiles.type, launches=self.tiles.launches)
            plane = 2 * self.space.rows.count * self.tiles.type.shape[-1] * self.key_type.bytes
            self.traffic = results.bytes_read, plane
            self.follow_up = _LastMerge(results, self.tiles, replace(self.workspace, launches=1))
            self.follow_up.traffic = plane, results.bytes_written

    def emit(self, kernel: Kernel) -> None:
        thread, tiles = kernel.thread, self.tiles
        lds = kernel.allocate_lds(self.lds_cells * self.key_type.bytes)
        self.keys = lds.view(0, self.key_type, self.lds_cells)
        with thread.tiles(ceil_div(self.space.rows.count, self.teams.count) * tiles.count) as task:
            row = task // tiles.count * self.teams.count + self.teams.team(thread)
            start = task % tiles.count * tiles.size
            thread.either(
                mask_of(kernel.launch * -1),
                lambda: self._sort_tile(kernel, row, start),
                lambda: self._merge_tiles(kernel, row, start),
            )

    def _sort_tile(self, kernel: Kernel, row: Index, start: Index) -> None:
        """A key stays in its thread's registers. Only its position changes."""
        thread, space, tile = kernel.thread, self.space, self.tiles.size
        offsets = [self.teams.member(thread) + n * self.teams.lanes for n in range(self.vector)]
        points = [Point({space.row: row, space.column: start + n}) for n in offsets]
        keys = [sort_key(*self.results.inputs(kernel.evaluator, point)) for point in points]
        keys = [~key for key in keys] if self.is_descending else keys
        size = thread.number((space.rows.length - start).at_most(tile), DType.I32)
        positions = thread.loop(
            call("log2", least(space.rows.length, tile)),
            [thread.number(offset, DType.I32) for offset in offsets],
            lambda level, at: self._merge_pairs(thread, level, size, list(map(_Entry, keys, at))),
        )
        counter = thread.scalars.counter_type(0, space.rows.length)
        with thread.below(row, space.rows.count) as row:
            for key, position, offset in zip(keys, positions, offsets):
                with thread.when(thread.as_mask(position < size)):
                    column = thread.number(start + offset, counter)
                    if self.follow_up is None:
                        _store(kernel, self.results, row, position, column)
                    else:
                        in_row = thread.number(start, counter) + convert(position, counter)
                        self.tiles.write(kernel, row, _Entry(key, in_row), column)

    def _merge_pairs(
        self, thread: Thread, level: Index, size: Value, entries: list[_Entry]
    ) -> list[Value]:
        """The new positions. One of `size` or more means that the entry has dropped out.

        Levels use the two halves of LDS in turn, so that one barrier each is enough.
        """
        tile = self.tiles.size
        base = (level % 2 * self.teams.count + self.teams.team(thread)) * tile

        def cell(position: Value) -> Index:
            return base + thread.bind("position", tile, position)

        for key, position in entries:
            self.keys.store(key, cell(position), mask=thread.as_mask(position < size))
        thread.barrier()
        runs = _Runs(thread, size, level, self.tiles.kept, lambda at: self.keys.load(cell(at)))
        counts = runs.ahead_of([(entry, runs.number_of(entry) ^ 1) for entry in entries])
        positions = []
        for entry, count in zip(entries, counts):
            place = runs.place_of(entry.position) + count
            stays = (entry.position < size) & (place < runs.kept)
            positions.append(select(stays, runs.start(runs.number_of(entry) & -2) + place, size))
        return positions

    def _merge_tiles(self, kernel: Kernel, row: Index, start: Index) -> None:
        thread, tiles, lanes = kernel.thread, self.tiles, self.teams.lanes
        previous = thread.narrowed(kernel.launch - 1, tiles.launches - 1)
        with thread.below(row, self.space.rows.count) as row, thread.repeat(self.vector) as turn:
            position = start + turn * lanes + self.teams.member(thread)
            with tiles.merged(kernel, previous, row, position) as (entry, column):
                tiles.write(kernel, row, entry, column)


class _LastMerge(Schedule):
    """A thread for each position at which there can be an entry."""

    threads = _MERGING_THREADS

    def __init__(self, results: Results, tiles: _Tiles, workspace: Workspace) -> None:
        self.results, self.formulas = results, results.formulas
        self.tiles, self.workspace = tiles, workspace

    def emit(self, kernel: Kernel) -> None:
        thread, tiles = kernel.thread, self.tiles
        in_a_row = tiles.count * tiles.kept
        size = self.results.space.rows.count * in_a_row
        with (
            thread.tiles(ceil_div(size, self.threads)) as task,
            thread.below(task * self.threads + thread.id, size) as number,
        ):
            row, cell = number // in_a_row, number % in_a_row
            position = cell // tiles.kept * tiles.size + cell % tiles.kept
            with tiles.merged(kernel, ZERO + tiles.launches - 1, row, position) as (entry, column):
                _store(kernel, self.results, row, entry.position, column)
