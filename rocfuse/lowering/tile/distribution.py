"""Which workgroup sums which slices of K for which tile."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rocfuse.dialects.perf_config import GemmConfig
from rocfuse.elements.index import Index, constant, mask_of
from rocfuse.lowering.analysis.access import ceil_div
from rocfuse.lowering.emit.thread import Thread
from rocfuse.support.errors import Error
from rocfuse.types.extents.symbolic import Symbolic, greatest, least, surely, symbols_in


@dataclass(frozen=True)
class Segment:
    """Slices `first` to `first + count` of one tile: part number `part` of that tile's sum."""

    tile: Index
    first: Index
    count: Index
    part: Index
    bound: int
    """An upper bound on the slice numbers of every segment."""


def _gathered(thread: Thread, dealt: Index, count: int, chiplets: int) -> Index:
    """A renumbering of `range(count)` that gives each chiplet neighbouring numbers.

    The GPU deals workgroups to its chiplets in turn, and each has an L2 cache of its own.
    """
    if chiplets == 1 or surely(count <= chiplets):
        return dealt
    own = dealt % chiplets
    number = own * (count // chiplets) + own.at_most(count % chiplets) + dealt // chiplets
    return thread.renamed(number, count)


class SplitK:
    """Every tile is cut into the same parts; with one, this is plain data-parallel work.

    Given fewer workgroups than parts, each stays on and takes one part after another.
    """

    def __init__(self, tiles: int, slices: int, factor: int, workgroups: int) -> None:
        self.tiles, self.slices, self.workgroups = tiles, slices, workgroups
        self.longest = ceil_div(slices, factor)
        is_open = isinstance(slices, Symbolic)
        self.most_parts = factor if is_open else ceil_div(slices, self.longest)
        """With a symbolic number of slices, the last parts may have none."""
        self.slots = tiles * self.most_parts

    def parts(self, tile: Index) -> Index:
        return constant(self.most_parts)

    def slot(self, tile: Index, part: Index) -> Index:
        return tile * self.most_parts + part

    @contextmanager
    def segments(self, thread: Thread, chiplets: int = 1) -> Iterator[Segment]:
        bound = self.most_parts * self.longest if isinstance(self.slices, Symbolic) else self.slices
        with thread.tiles(self.slots, self.workgroups or None) as dealt:
            item = _gathered(thread, dealt, self.slots, chiplets)
            first = item % self.most_parts * self.longest
            count = (self.slices - first).at_most(self.longest)
            if self.most_parts > 1 and isinstance(self.slices, Symbolic):
                # Such a part takes one slice past the end, which is all masked.
                count = count.at_least(1)
            yield Segment(item // self.most_parts, first, count, item % self.most_parts, bound)


class LateSplitK(SplitK):
    """Leaves a sum of up to `unsplit` slices whole, since joining parts takes longer than those.

    If the length is open, so is how many workgroups take part. The others end at once.
    """

    def __init__(self, tiles: int, slices: int, factor: int, unsplit: int) -> None:
        super().__init__(tiles, slices, 1 if surely(slices <= unsplit) else factor, 0)
        self.used = self.most_parts
        if self.most_parts > 1 and isinstance(slices, Symbolic):
            self.used = least(least(slices, factor), greatest((slices - unsplit) * factor, 1))
            if_short = least(slices, greatest((unsplit + 1 - slices) * unsplit, 0))
            self.longest = greatest(self.longest, if_short)

    def parts(self, tile: Index) -> Index:
        return constant(self.used)

    @contextmanager
    def segments(self, thread: Thread, chiplets: int = 1) -> Iterator[Segment]:
        with super().segments(thread, chiplets) as x, thread.when(mask_of(self.used - 1 - x.part)):
            yield x


class StreamK:
    """The slices of all tiles stand in one line, and each workgroup takes an equal stretch."""

    def __init__(self, tiles: int, slices: int, workgroups: int, keeps_whole_tiles: bool) -> None:
        self.tiles, self.slices, self.keeps_whole_tiles = tiles, slices, keeps_whole_tiles
        self.stretch = ceil_div(tiles * slices, workgroups)
        self.workgroups = ceil_div(tiles * slices, self.stretch)
        self.longest = min(self.stretch, slices)
        is_aligned = self.stretch % slices == 0
        self.most_parts = 1 if is_aligned else ceil_div(slices - 1, self.stretch) + 1
        self.slots = self.workgroups + (tiles if keeps_whole_tiles else self.workgroups)

    def _first_workgroup(self, tile: Index) -> Index:
        return tile * self.slices // self.stretch

    def parts(self, tile: Index) -> Index:
        return ((tile + 1) * self.slices - 1) // self.stretch - self._first_workgroup(tile) + 1

    def slot(self, tile: Index, part: Index) -> Index:
        workgroup = self._first_workgroup(tile) + part
        if self.keeps_whole_tiles:
            return workgroup + tile
        # A workgroup shares at most two tiles: one that it starts, and one that it continues.
        return workgroup * 2 + part.at_most(1)

    @contextmanager
    def segments(self, thread: Thread, chiplets: int = 1) -> Iterator[Segment]:
        turns = ceil_div(self.stretch - 1, self.slices) + 1
        with thread.tiles(self.workgroups) as dealt, thread.repeat(turns) as turn:
            workgroup = _gathered(thread, dealt, self.workgroups, chiplets)
            start = workgroup * self.stretch
            tile = start // self.slices + turn
            first = (start - tile * self.slices).at_least(0)
            count = (start + self.stretch - tile * self.slices).at_most(self.slices) - first
            with thread.when(mask_of(count - 1, self.tiles - 1 - tile)):
                tile = thread.narrowed(tile, self.tiles)
                yield Segment(
                    tile,
                    thread.narrowed(first, self.slices),
                    thread.narrowed(count - 1, self.longest) + 1,
                    thread.narrowed(workgroup - self._first_workgroup(tile), self.most_parts),
                    self.slices,
                )
                thread.barrier()


Distribution = SplitK | StreamK


def distribution_of(config: GemmConfig, tiles: int, slices: int) -> Distribution:
    if config.stream_k:
        if symbols_in(tiles, slices):
            raise Error("streamK=1 needs fixed extents")
        return StreamK(tiles, slices, config.workgroups, bool(config.fixup_kernel))
    return SplitK(tiles, slices, config.split_k, config.workgroups)
