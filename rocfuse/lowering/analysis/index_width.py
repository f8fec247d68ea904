"""Whether a kernel's byte offsets fit in 32 bits, judged by the ones that it really forms."""

from collections.abc import Callable, Iterable

from rocfuse.elements.index import Index, Mask, Var, mask_of, never_holds
from rocfuse.elements.terms import Load
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import symbols_in

NARROW_BYTES = 2**31
"""The bytes that a signed 32-bit offset reaches."""
_MOST_BOXES = 4096


def index_bits(
    loads: Iterable[Load],
    arguments: list[TensorType],
    touched_in_full: Iterable[TensorType],
    is_small: Callable[[bool], bool],
) -> int:
    """64 if some byte that the kernel can touch lies 2 GiB or more into its buffer.

    `is_small` settles the comparisons that symbols leave open.
    """

    def can_go_far(load: Load) -> bool:
        if is_small(arguments[load.argument].bytes <= NARROW_BYTES):
            return False
        far = mask_of(load.offset - NARROW_BYTES // load.dtype.bytes, *load.mask)
        is_symbolic = symbols_in(*(var.extent for c in far for var in c.variables))
        is_symbolic += symbols_in(*(end for c in far for end in (c.low, c.high)))
        return not never_holds(far) if is_symbolic else can_hold(far)

    all_small = all(is_small(tensor.bytes <= NARROW_BYTES) for tensor in touched_in_full)
    return 32 if all_small and not any(map(can_go_far, loads)) else 64


def can_hold(mask: Mask) -> bool:
    """Whether some values of the variables satisfy `mask`; also True if that is too hard to tell.

    Bounds alone overshoot: they know nothing of the other conditions, and take the digits of one
    number as independent. So the variables' ranges are halved until the bounds decide.
    """
    boxes = [mask]
    for _ in range(_MOST_BOXES):
        if not boxes:
            return False
        box = boxes.pop()
        if not box:
            return True
        if not never_holds(box):
            variables = (var for condition in box for var in condition.variables)
            widest = max(variables, key=lambda var: (var.extent, var.digest))
            boxes += (_within(box, widest, half) for half in _halves(widest))
    return bool(boxes)


def _halves(var: Var) -> tuple[Index, Index]:
    lower = var.extent // 2
    return Var(var.name, lower).index, Var(var.name, var.extent - lower).index + lower


def _within(mask: Mask, var: Var, part: Index) -> Mask:
    return mask_of(*(condition.substitute({var: part}) for condition in mask))
