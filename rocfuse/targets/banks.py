"""Which lanes LDS serves in the same cycle, and so which of them must use different banks."""

from rocfuse.targets.architectures import VECTOR_BYTES, Architecture

BANK_BYTES = 4
_NARROW_BANKS = 32
_QUADS_READ_TOGETHER = {32: ((0, 5), (1, 4), (2, 7), (3, 6)), 64: ((0, 3, 5, 6), (1, 2, 4, 7))}
"""How AMD's 128-bit reads group the eight quads of 32 lanes, by the number of banks."""


def service_of(target: Architecture, width: int, is_write: bool) -> tuple[int, list[list[int]]]:
    """The banks that an access of `width` bytes a lane can use, and the lanes of each cycle."""
    banks = target.lds_banks if width > BANK_BYTES and not is_write else _NARROW_BANKS
    if width == VECTOR_BYTES and not is_write and target.is_amd:
        return banks, [
            [first + 4 * quad + lane for quad in quads for lane in range(4)]
            for first in range(0, target.wave_size, 32)
            for quads in _QUADS_READ_TOGETHER[banks]
        ]
    count = banks * BANK_BYTES // max(width, BANK_BYTES)
    return banks, [[*range(first, first + count)] for first in range(0, target.wave_size, count)]
