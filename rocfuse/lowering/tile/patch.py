"""The input pixels that a convolution's tile reads, kept in LDS once for all of its taps.

A tile's rows are then a block of pixels over the last two axes. Its *patch* is that block with a
halo, and some of the channels. Each tap reads its fragments from there, a few cells further on.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby

from rocfuse.elements.index import ZERO, Index, Mask, mask_of, total
from rocfuse.elements.position import flatten, unflatten
from rocfuse.elements.spaces import Window, WindowAxis
from rocfuse.elements.value import Value, select
from rocfuse.lowering.analysis.access import ceil_div, power_of_two_above
from rocfuse.lowering.emit.memory import Memory
from rocfuse.lowering.tile.lds_tile import Fragment, LdsTile, Writes
from rocfuse.lowering.tile.subnormals import needs_guard
from rocfuse.lowering.tile.tiling import units_for
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture, round_up
from rocfuse.targets.banks import BANK_BYTES, service_of
from rocfuse.targets.matrix_units import MatrixUnit
from rocfuse.types.datatypes import DType

CHANNEL_RUN = 8
"""A patch's channels are a multiple of this, so that no read of a fragment straddles two taps."""
SPANNED_AXES = 2
_MOST_PADDING = 3
"""The most vectors that are left empty after each cell."""


def takes_patches(dtype: DType, target: Architecture) -> bool:
    """Guards and vector units read an operand by its rows alone."""
    is_guarded = dtype.bytes == 1 or needs_guard(dtype, target, fast=False)
    return units_for(dtype, target)[0].has_matrix_instruction and not is_guarded


@dataclass(frozen=True)
class Patch:
    window: Window
    block: tuple[int, ...]
    """The tile's outputs along each axis."""
    channels: int

    @staticmethod
    def of(window: Window | None, pixels: int, width: int, channels: int) -> "Patch":
        if window is None:
            raise Error("patchWidth needs a convolution that has the same taps for every pixel")
        height, rest = divmod(pixels, width)
        if rest or (height > 1 and len(window.axes) == 1):
            raise Error("patchWidth must divide mPerBlock, and equal it for a 1-D convolution")
        if channels % CHANNEL_RUN:
            raise Error(f"patchChannels must be a multiple of {CHANNEL_RUN}")
        block = (*[1] * len(window.axes), height, width)[-len(window.axes) :]
        return Patch(window, block, channels or round_up(window.channels, CHANNEL_RUN))

    @cached_property
    def _fold(self) -> int:
        """How many taps of a line share a cell. A few channels would leave most of it empty."""
        if self.channels > CHANNEL_RUN:
            return 1
        return max(1, CHANNEL_RUN // power_of_two_above(self.window.channels))

    @cached_property
    def _spacing(self) -> int:
        """The columns from one cell to the next. No tap starts at those between."""
        last = self.window.axes[-1]
        return math.gcd(last.stride, last.dilation * self._fold)

    @cached_property
    def _spanned(self) -> tuple[WindowAxis, ...]:
        """The window over the cells."""
        *lines, x = self.window.axes[-SPANNED_AXES:]
        stride, dilation = x.stride // self._spacing, x.dilation * self._fold // self._spacing
        return (*lines, WindowAxis(x.outputs, ceil_div(x.taps, self._fold), stride, dilation))

    @cached_property
    def _grid(self) -> tuple[int, ...]:
        counts = (ceil_div(x.outputs, n) for x, n in zip(self.window.axes, self.block))
        return (self.window.images, *counts)

    @cached_property
    def _sequence(self) -> tuple[int, ...]:
        outer = (x.taps for x in self.window.axes[:-SPANNED_AXES])
        return (*outer, ceil_div(self.window.channels, self.channels))

    @cached_property
    def _extents(self) -> tuple[int, ...]:
        """A line of cells is sorted by column modulo the stride, so that a tap reads neighbours."""
        outputs = self.block[-SPANNED_AXES:]
        *lines, columns = (x.inputs_of(n) for x, n in zip(self._spanned, outputs))
        stride = self._spanned[-1].stride
        return (*lines, stride, ceil_div(columns, stride))

    @cached_property
    def tiles(self) -> int:
        """How many blocks cover the pixels."""
        return math.prod(self._grid)

    @cached_property
    def count(self) -> int:
        """How many patches a tile sums: one for each tap of the outer axes and run of channels."""
        return math.prod(self._sequence)

    @cached_property
    def cells(self) -> int:
        return math.prod(self._extents)

    @cached_property
    def loads_in_a_cell(self) -> int:
        """The other elements of a cell are zeros."""
        return min(self.channels, self.window.channels * self._fold)

    @cached_property
    def taps(self) -> int:
        return math.prod(x.taps for x in self._spanned)

    @cached_property
    def depth(self) -> int:
        """How much of K one patch serves."""
        return self.taps * self.channels

    def pixel(self, row: Index) -> tuple[Index, Mask]:
        """The product's row for one that counts through the blocks, and whether there is one."""
        size, outputs = math.prod(self.block), [x.outputs for x in self.window.axes]
        image, *corner = self._corner(row // size)
        places = [a + b for a, b in zip(corner, unflatten(row % size, self.block))]
        exists = mask_of(*(n - 1 - place for n, place in zip(outputs, places)))
        return flatten([image, *places], [self.window.images, *outputs]), exists

    def sample(self, tile: Index, number: Index, cell: Index, slot: Index) -> list[Index]:
        """The image, channel and places of an element of patch `number`."""
        (image, *corner), (*taps, run) = self._corner(tile), unflatten(number, self._sequence)
        *lines, phase, column = unflatten(cell, self._extents)
        axes, (folded, channel) = self.window.axes, self._within_a_cell(slot)
        across = (column * self._spanned[-1].stride + phase) * self._spacing
        outer = (tap * x.dilation for tap, x in zip(taps, axes))
        offsets = (*outer, *lines, across + folded * axes[-1].dilation)
        places = (a * x.stride + b for x, a, b in zip(axes, corner, offsets))
        return [image, run * self.channels + channel, *places]

    def weight(self, number: Index, k: Index) -> list[Index]:
        """The channel and taps of term `k` of patch `number`."""
        *outer, run = unflatten(number, self._sequence)
        *lines, across = self._taps(k // self.channels)
        folded, channel = self._within_a_cell(k % self.channels)
        return [run * self.channels + channel, *outer, *lines, across * self._fold + folded]

    def has_tap(self, k: Index) -> Mask:
        """Whether term `k` is inside the window, and not past the end of it or of its line."""
        across = self.weight(ZERO, k)[-1] if self._fold > 1 else ZERO
        return mask_of(self.taps - 1 - k // self.channels, self.window.axes[-1].taps - 1 - across)

    def cell(self, row: Index, tap: Index) -> Index:
        """Where a row of the tile finds a tap. It is a sum, so that fragments share an address."""
        outputs, stride = unflatten(row, self.block[-SPANNED_AXES:]), self._spanned[-1].stride
        *moves, across = (n * x.dilation for n, x in zip(self._taps(tap), self._spanned))
        lines = (n * x.stride + move for n, x, move in zip(outputs, self._spanned, moves))
        return flatten(
            [*lines, across % stride, total([outputs[-1], across // stride])], self._extents
        )

    def _corner(self, tile: Index) -> list[Index]:
        return [n * size for n, size in zip(unflatten(tile, self._grid), (1, *self.block))]

    def _within_a_cell(self, slot: Index) -> tuple[Index, Index]:
        run = self.channels // self._fold
        return slot // run, slot % run

    def _taps(self, number: Index) -> tuple[Index, ...]:
        return unflatten(number, [x.taps for x in self._spanned])


@dataclass(frozen=True)
class PatchTile(LdsTile):
    """It is written by cell and channel, and read by the tile's row and the patch's term of K.

    Its lines are padded, since a swizzle would give each tap of each fragment its own address.
    """

    patch: Patch

    @property
    def pitch(self) -> int:
        return patch_pitch(self.depth, self.dtype, self.unit, self.target)

    def read(self, lds: Memory, stage: Index, row: Index, k: Index, fragment: Fragment) -> Value:
        """Give zeros where there is no tap, since the filters' zeros would not undo an infinity."""
        thread, loaded, parts = lds.thread, super().read(lds, stage, row, k, fragment), []
        terms = (k + fragment.layout(thread.lane, slot)[1] for slot in range(fragment.slots))
        masks = list(map(self.patch.has_tap, terms))
        if not any(masks):
            return loaded
        for mask, group in groupby(range(fragment.slots), masks.__getitem__):
            slots = list(group)
            parts.append(select(thread.holds(mask), loaded.slice(slots[0], len(slots)), 0))
        return Value.join(parts)

    def _cell_to_read(self, stage: Index, row: Index, k: Index) -> Index:
        tap = (k // self.depth).at_most(self.patch.taps - 1)
        return self.cell(stage, self.patch.cell(row, tap), k % self.depth)

    def _swizzled(self, cell: Index, line: Index) -> Index:
        return cell


@lru_cache(maxsize=1024)
def patch_pitch(channels: int, dtype: DType, unit: MatrixUnit, target: Architecture) -> int:
    """The elements from one cell to the next: the fewest with which reads conflict least."""
    fragment, full = Fragment(unit.a, unit.a_slots), VECTOR_BYTES // dtype.bytes
    plain = LdsTile(unit.m, unit.k, dtype, False, unit, target, fragment, Writes(None, full))
    reads = [plain.reads(fragment, lane)[0] for lane in range(target.wave_size)]
    width = max(reads[0][2] * dtype.bytes, BANK_BYTES)
    banks, groups = service_of(target, width, is_write=False)

    def conflicts(pitch: int) -> int:
        places = ((row + k // channels) * pitch + k % channels for row, k, _ in reads)
        words = [place * dtype.bytes // width for place in places]
        served = ({words[lane] for lane in lanes} for lanes in groups)
        queues = (Counter(word * width % (banks * BANK_BYTES) for word in x) for x in served)
        return sum(max(queue.values()) for queue in queues)

    return min((channels + n * full for n in range(_MOST_PADDING + 1)), key=conflicts)
