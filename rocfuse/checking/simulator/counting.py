"""Models of coalescing and of LDS banks, which fill in the Counters."""

import math

import numpy as np

from rocfuse.checking.simulator.addressing import Access
from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.chips import Chip, Family
from rocfuse.checking.simulator.counters import Counters, Traffic
from rocfuse.types.datatypes import Array

_WIDEST_INSTRUCTION = 16
_BANK_BYTES = 4
_INACTIVE = -1
_LENGTHS = 32
"""A global access is packed as `address * _LENGTHS + length`, so that one sort orders both."""

# The lanes of a half-wave that a 128-bit LDS read serves together, in sets of four.
_QUADS_OF_32_BANKS = ((0, 20), (4, 16), (8, 28), (12, 24))
_QUADS_OF_64_BANKS = ((0, 12, 20, 24), (4, 8, 16, 28))


def count_global(
    traffic: Traffic,
    batch: Batch,
    access: Access,
    index: Array,
    mask: Array | None,
    is_write: bool,
    items: Array | None = None,
) -> None:
    """Count an access. For a short copy, `items` is how many elements each thread reads."""
    # AMD's global instructions work at any alignment; NVIDIA's are split until they are aligned.
    width = math.gcd(access.bytes, _WIDEST_INSTRUCTION)
    if batch.chip.is_nvidia:
        width = math.gcd(width, access.alignment)
    size = access.dtype.itemsize
    lengths = width if items is None else items * size
    waves, copies = _active_waves(batch, index * size * _LENGTHS + lengths, mask)
    waves = np.sort(waves, axis=1)
    for offset in range(0, access.bytes, width):
        moved, uncoalesced = _coalesce(waves, offset, batch.chip.segment_bytes)
        traffic.accesses += len(waves) * copies
        traffic.uncoalesced_accesses += uncoalesced * copies
        if is_write:
            traffic.bytes_written += moved * copies
        else:
            traffic.bytes_read += moved * copies


def _active_waves(batch: Batch, address: Array, mask: Array | None) -> tuple[Array, int]:
    """A row of addresses for each wave with an active lane, and how many waves a row stands for."""
    if mask is not None:
        address = np.where(mask, address, _INACTIVE)
    waves = batch.by_wave(address, _INACTIVE).reshape(-1, batch.chip.wave_size)
    return waves[waves.max(axis=1) != _INACTIVE], len(batch.workgroups) // address.shape[1]


def _coalesce(waves: Array, offset: int, segment: int) -> tuple[int, int]:
    """Count the distinct bytes in rows of sorted, packed accesses, and the uncoalesced rows.

    A contiguous run needs every segment that it lies in if it is a segment long or more, or if it
    is the wave's first or last, which the wave's edge may have cut short. The other runs need only
    the segments that their bytes would fill.
    """
    if not len(waves):
        return 0, 0
    wave, lane = np.nonzero(waves != _INACTIVE)
    packed = waves[wave, lane]
    address = packed // _LENGTHS + offset
    end = address + (packed & _LENGTHS - 1)
    opens_wave = np.append(True, wave[1:] != wave[:-1])
    opens_run = opens_wave | np.append(True, address[1:] > end[:-1])
    start, stop = address[opens_run], end[np.roll(opens_run, -1)]
    wave, is_first = wave[opens_run], opens_wave[opens_run]
    first_segment, last_segment = start // segment, (stop - 1) // segment
    spanned = last_segment - first_segment + 1
    shared = ~is_first & (first_segment == np.roll(last_segment, 1))
    excused = (stop - start >= segment) | is_first | np.roll(is_first, -1)
    touched = np.bincount(wave, spanned - shared)
    scattered_bytes = np.bincount(wave, (stop - start) * ~excused)
    needed = np.bincount(wave, spanned * excused) + np.ceil(scattered_bytes / segment)
    return int((stop - start).sum()), int((touched > needed).sum())


def count_lds(
    counters: Counters,
    batch: Batch,
    access: Access,
    address: Array,
    mask: Array | None,
    is_write: bool,
) -> None:
    width = math.gcd(access.bytes, access.alignment, _WIDEST_INSTRUCTION)
    banks, phases = _phases(batch.chip, width, is_write)
    waves, copies = _active_waves(batch, address, mask)
    served = waves[:, phases].reshape(-1, phases.shape[1])
    # An aligned access covers a whole slot of adjacent banks, so it is enough to count slots.
    slot_bytes = max(width, _BANK_BYTES)
    slots = banks * _BANK_BYTES // slot_bytes
    for offset in range(0, access.bytes, width):
        words = np.sort(np.where(served == _INACTIVE, _INACTIVE, served + offset) // slot_bytes)
        distinct = np.diff(words, prepend=_INACTIVE) != 0
        queues = np.nonzero(distinct)[0] * slots + words[distinct] % slots
        depth = np.bincount(queues, minlength=len(words) * slots).reshape(-1, slots).max(axis=1)
        counters.lds_accesses += len(waves) * copies
        counters.bank_conflict_cycles += int(np.maximum(depth - 1, 0).sum()) * copies


def _phases(chip: Chip, width: int, is_write: bool) -> tuple[int, Array]:
    """The number of banks, and a row of lanes for each cycle of a conflict-free access."""
    has_wide_reads = chip.family is Family.CDNA4 and width >= 8 and not is_write
    banks = 64 if has_wide_reads else 32
    if width == 16 and not is_write and not chip.is_nvidia:
        quads = np.array(_QUADS_OF_64_BANKS if has_wide_reads else _QUADS_OF_32_BANKS)
        half = np.add.outer(quads, np.arange(4)).reshape(len(quads), -1)
        return banks, np.concatenate([half + start for start in range(0, chip.wave_size, 32)])
    lanes = banks * _BANK_BYTES // max(width, _BANK_BYTES)
    return banks, np.arange(chip.wave_size).reshape(-1, lanes)
