"""The 8-bit floats, which registers hold as bytes. Plain arithmetic gives one result everywhere."""

from rocfuse.elements.value import Value, select
from rocfuse.types.datatypes import DType
from rocfuse.types.fp8 import FORMATS, SIGN

_F32_MANTISSA, _F32_BIAS = 23, 127
_F16_MANTISSA, _F16_BIAS = 10, 15


def decoded(x: Value) -> Value:
    """The same number as an f16, or as an f32 where f16 has no exponent left for the largest.

    The fields move to their places in the wider float. One product then corrects the bias, and
    makes subnormals normal.
    """
    format = FORMATS[x.dtype]
    if format.has_negative_zero and x.lanes % 4 == 0:
        return _decoded_in_pairs(x)
    if format.bias > _F16_BIAS:
        real, whole, mantissa, bias = DType.F32, DType.I32, _F32_MANTISSA, _F32_BIAS
    else:
        real, whole, mantissa, bias = DType.F16, DType.I16, _F16_MANTISSA, _F16_BIAS
    shift, sign = mantissa - format.mantissa, 1 << whole.bits - 1
    moved = x.bitcast(DType.I8).apply("arith.extsi", to=whole) << shift
    if format.has_infinity:  # it is the high half of an f16
        return moved.bitcast(real)
    bits = moved & (sign | (SIGN - 1) << shift)
    number = bits.bitcast(real) * 2.0 ** (bias - format.bias)
    is_nan = (bits | sign).equals(sign | format.nan << shift)
    is_nan = is_nan if format.has_negative_zero else bits.equals(sign)
    quiet = sign - (1 << mantissa - 1)
    return select(is_nan, (bits | quiet).bitcast(real), number)


def _decoded_in_pairs(x: Value) -> Value:
    """OCP's types, two to an instruction. LLVM would give each byte a register of its own."""
    format, words = FORMATS[x.dtype], x.regrouped(DType.UI32).elements()
    halves = [pair for w in words for pair in ((w << 8, w << 16), (w >> 8, w))]
    tops = Value.join([low & 0xFF00 | high & 0xFF000000 for low, high in halves])
    if format.has_infinity:
        return tops.regrouped(DType.F16)
    bits = (tops.regrouped(DType.I16) >> 1).regrouped(DType.UI32) & 0xBF80BF80
    # Only a NaN, which is all ones, carries into the one bit that its exponent still lacks.
    bits |= bits + 0x00800080 & 0x40004000
    return bits.regrouped(DType.F16) * 2.0 ** (_F16_BIAS - format.bias)


def encoded(x: Value, to: DType) -> Value:
    """Round an f32 to nearest even. What is too large becomes infinity, or NaN if there is none."""
    format, bits = FORMATS[to], x.bitcast(DType.UI32)
    size, dropped = bits & 2**31 - 1, _F32_MANTISSA - format.mantissa
    rebias = (_F32_BIAS - format.bias) << _F32_MANTISSA
    below_half, is_odd = (1 << dropped - 1) - 1, size >> dropped & 1
    normal = (size + is_odd + (below_half - rebias)) >> dropped
    # The last bit of this sum is worth the least subnormal, so the addition does the rounding.
    total = size.bitcast(DType.F32) + 2.0 ** (1 - format.bias + dropped)
    is_subnormal = size < rebias + (1 << _F32_MANTISSA)
    code = select(is_subnormal, total.bitcast(DType.UI32) & 0xFF, normal.minimum(format.overflow))
    if format.has_infinity:
        code = select(x.differs(x), format.nan, code)
    signed = code | bits >> 24 & SIGN
    signed = signed if format.has_negative_zero else select(code.equals(0), code, signed)
    return signed.apply("arith.trunci", to=to)
