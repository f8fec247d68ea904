"""Turning words of packed integers into floats, two to an instruction.

An integer that is ORed into the f16 for 1024 gives 1024 more than itself, and one subtraction then
removes both that and the zero point, exactly. A field further up a byte uses a lesser power of
two, and so needs no shift.
"""

from rocfuse.elements.convert import convert
from rocfuse.elements.index import Index, Var
from rocfuse.elements.packed import PackedLoad
from rocfuse.elements.value import Value
from rocfuse.lowering.backends.backend import Backend
from rocfuse.lowering.emit import lanes
from rocfuse.types.datatypes import DType

WORD_BITS = 32
_MANTISSA_BITS, _EXPONENT_BIAS = 10, 15
_BOTH_HALVES = 0x10001


def fills_words(load: PackedLoad, offset: Index, mask: tuple[Index, ...], lane: Var) -> bool:
    """Whether the lanes' fields, at this offset, are whole words that are masked as one."""
    in_order = lanes.at_lane(offset, lane, 0) + lane.index // load.in_a_cell
    is_whole = lane.extent * load.bits % WORD_BITS == 0
    return is_whole and offset == in_order and not lanes.split_mask(mask, lane)[1]


def dequantized(
    backend: Backend, words: Value, bits: int, zero: Value, scale: Value | None, dtype: DType
) -> Value:
    """Fields that share their zero point and their scale. They come out `shuffled`."""
    if not zero.dtype.is_float:
        return scaled(centred(backend, words, bits, zero), scale, dtype)
    codes = centred(backend, words, bits, Value.constant(0, DType.UI32))
    return scaled(less(codes, zero), scale, dtype)


def centred(backend: Backend, words: Value, bits: int, zero: Value) -> Value:
    """Each field less the integer `zero`, as f16. They come out `shuffled`."""
    zero, pairs = convert(zero, DType.F16), []
    for source in (words, words >> 8):
        for shift in range(0, 8, bits):
            power = _MANTISSA_BITS - shift
            base = (_EXPONENT_BIAS + power << _MANTISSA_BITS) * _BOTH_HALVES
            kept = ((1 << bits) - 1 << shift) * _BOTH_HALVES
            raised = Value.join([backend.and_or(word, kept, base) for word in source.elements()])
            pairs.append(raised.regrouped(DType.F16) - (zero + 2.0**power))
    return Value.join(pairs)


def shuffled(backend: Backend, values: Value, bits: int) -> Value:
    """The order in which fields leave their words: the first of each half word, then the second.

    A sum can take them as they come, if it shuffles its other operand to match.
    """
    return _transposed(backend, values, WORD_BITS // bits // 2)


def shuffled_places(count: int, bits: int) -> list[int]:
    """Where each of `count` shuffled values came from."""
    return sorted(range(count), key=lambda place: place % (WORD_BITS // bits // 2))


def unshuffled(backend: Backend, values: Value, bits: int) -> Value:
    return _transposed(backend, values, values.lanes * bits * 2 // WORD_BITS)


def _transposed(backend: Backend, values: Value, width: int) -> Value:
    rows = [values.slice(start, width) for start in range(0, values.lanes, width)]
    return Value.join(backend.transposed(rows))


def less(values: Value, zero: Value) -> Value:
    return convert(values, DType.F32) - convert(zero, DType.F32)


def scaled(values: Value, scale: Value | None, dtype: DType) -> Value:
    """A product of two f16 rounds once either way, and in f16 it is a packed instruction."""
    if scale is None:
        return values
    if values.dtype is scale.dtype is dtype is DType.F16:
        return values * scale
    return convert(convert(values, DType.F32) * convert(scale, DType.F32), dtype)
