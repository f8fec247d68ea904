"""Finding an order for the chunks of a tile in LDS in which its accesses have no bank conflicts.

Padding the lines would do that too, but it halves the rate of `cp.async`, and AMD's loads straight
to LDS cannot skip it.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from rocfuse.elements.index import Index, total
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.banks import BANK_BYTES, service_of

_LINE_BITS = 6
"""One instruction never reaches over more lines than these bits count."""
_BEAM = 6
_READS_OF_A_WRITE = 4
"""Roughly how often written data is read. It favours reads if no swizzle suits both."""


@dataclass(frozen=True)
class Access:
    """One LDS instruction of one wave."""

    places: tuple[tuple[int, int], ...]
    """The line of each lane, and its first byte in that line."""
    bytes: int
    is_write: bool


@dataclass(frozen=True)
class Swizzle:
    """Each bit that is set in a line's number flips some bits of the numbers of its chunks."""

    chunk_bytes: int
    flips: tuple[int, ...]
    """The bits to flip for each bit of the line. Applying them twice restores the order."""

    def moved(self, chunk: Index, line: Index) -> Index:
        """`chunk` counts from the start of the tile."""
        span = 1 << max(self.flips).bit_length()
        # Most accesses differ only in bits that the swizzle leaves alone.
        lines = 1 << max((bit + 1 for bit, x in enumerate(self.flips) if x), default=0)
        return chunk // span * span + _flipped(self.flips, chunk % span, line % lines)


@lru_cache(maxsize=4096)
def _flipped(flips: tuple[int, ...], chunk: Index, line: Index) -> Index:
    def digit(weight: int) -> Index:
        sources = (line // (1 << bit) % 2 for bit, x in enumerate(flips) if x & weight)
        return total([chunk // weight % 2, *sources]) % 2 * weight

    return total(digit(1 << bit) for bit in range(max(flips).bit_length()))


@lru_cache(maxsize=1024)
def find_swizzle(
    pitch: int, lines: int, chunk: int, accesses: tuple[Access, ...], target: Architecture
) -> Swizzle:
    """Beam-search for the swizzle with the fewest conflicts. `pitch` and `chunk` are bytes."""
    row = target.lds_banks * BANK_BYTES
    # Short lines that share a row of the banks can trade chunks among themselves.
    together = math.gcd(row // pitch, lines) if row % pitch == 0 else 1
    choices = math.gcd(together * pitch, row) // chunk
    phases = [
        (access, banks * BANK_BYTES, {access.places[lane] for lane in lanes})
        for access in accesses
        for banks, groups in [service_of(target, access.bytes, access.is_write)]
        for lanes in groups
    ]

    def conflicts(flips: tuple[int, ...]) -> int:
        """Count conflicts among lines that differ only in the bits that `flips` covers."""
        keys = [0]
        for flip in flips:
            keys += [key ^ flip for key in keys]
        found = 0
        for access, span, places in phases:
            width = max(access.bytes, BANK_BYTES)
            words = {
                (
                    line // len(keys),
                    ((line * pitch + byte) ^ keys[line % len(keys)] * chunk) // width,
                )
                for line, byte in places
            }
            queues = Counter((group, word % (span // width)) for group, word in words)
            found += (len(words) - len(queues)) * (1 if access.is_write else _READS_OF_A_WRITE)
        return found

    own = math.gcd(pitch, row) // chunk
    first = (row // chunk // own).bit_length() - 1
    usual = tuple((1 << bit >> first) % own for bit in range(_LINE_BITS))
    if not conflicts(usual):
        return Swizzle(chunk, usual)
    beam: list[tuple[int, ...]] = [(0,) * (together.bit_length() - 1)]
    while len(beam[0]) < _LINE_BITS:
        # Among equals the least flips win, since each bit that flips costs address registers.
        longer = ((*flips, flip) for flip in range(choices) for flips in beam)
        beam = sorted(longer, key=conflicts)[:_BEAM]
    return Swizzle(chunk, min(usual, beam[0], key=conflicts))
