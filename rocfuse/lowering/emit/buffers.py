"""Addresses for buffer loads, in which the hardware's bounds check takes the place of a mask."""

from rocfuse.elements.index import Index, Mask
from rocfuse.lowering.analysis.index_width import NARROW_BYTES
from rocfuse.lowering.backends.backend import BufferAddress
from rocfuse.lowering.emit import stepping
from rocfuse.lowering.emit.thread import Thread
from rocfuse.mlir import ir
from rocfuse.targets.architectures import VECTOR_BYTES
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import possibly

_WORD_BYTES = 4


def can_reach(thread: Thread, offset: Index, dtype: DType, count: int) -> bool:
    """Whether a buffer load can fetch `count` elements at every value that `offset` takes."""
    # The ISA guides promise the result only for addresses that are aligned this far.
    if offset.alignment * dtype.bytes % min(count * dtype.bytes, _WORD_BYTES):
        return False
    start = sum(_start_of(part) for part in stepping.split(offset, thread.steps))
    return thread.scalars.is_small(
        (offset.high - start) * dtype.bytes < NARROW_BYTES - VECTOR_BYTES
    )


def address_of(
    thread: Thread, memref: ir.Value, offset: Index, dtype: DType, mask: Mask, is_nontemporal: bool
) -> BufferAddress:
    """The parts of an offset are unsigned, so the buffer starts as early as they can reach."""
    parts = stepping.split(offset * dtype.bytes, thread.steps)
    lane, wave = (thread.number(part - _start_of(part), DType.I32) for part in parts)
    start = sum(map(_start_of, parts))
    shared = tuple(condition for condition in mask if thread.is_uniform(condition))
    own = tuple(condition for condition in mask if condition not in shared)
    return BufferAddress(
        memref,
        None if start == 0 else thread.scalars.value(start, DType.I64),
        lane,
        wave,
        thread.sign_of(own) if own else None,
        thread.holds(shared) if shared else None,
        is_nontemporal,
    )


def _start_of(part: Index) -> int:
    return part.low if possibly(part.low < 0) else 0
