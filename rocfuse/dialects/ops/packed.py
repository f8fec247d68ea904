"""Ops on integers of a few bits, such as weights that are packed several to a byte."""

import math

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Syntax, Trait
from rocfuse.dialects.demands import Demand
from rocfuse.dialects.ops.rules import require, require_equal, require_fixed, spell
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index, mask_of
from rocfuse.elements.packed import Dequantized, code_of, field_of
from rocfuse.elements.position import Position
from rocfuse.elements.site import Read, Site
from rocfuse.elements.spaces import MatmulShape, Packing
from rocfuse.elements.terms import Dot, Literal, Term, apply, choose, converted
from rocfuse.elements.value import Value
from rocfuse.types.datatypes import SUB_BYTES, DType, Shape, TensorType

UNPACK = "rocfuse.unpack"
AT_LOAD = "rocfuse.at_load"
"""Lets the host unpack weights that it is about to pack again. Others stay as they are."""
SUB_BYTE_CAST = "rocfuse.sub_byte_cast"
"""Converts between a sub-byte type and a byte of the same signedness. It wraps."""
MATMUL = "hip.matmul_nbits"
ZEROS, GROUPS, BIAS = 3, 4, 5
"""The numbers of its optional inputs."""
WEIGHT_TYPES = frozenset({DType.F16, DType.BF16, DType.F32})
_BYTES = frozenset({DType.UI8, DType.I8})
_LONGEST_RUN = 32


def _ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _read_flat(op: Op, site: Site, number: int, offset: Index) -> Read:
    return site.read(number, Position.flat(op.types[number].shape, offset))


def is_block_size(size: int) -> bool:
    return size >= 16 and size.bit_count() == 1


def require_block_size(size: int) -> None:
    complaint = f"has block_size {size}, which is not a power of two of at least 16"
    require(is_block_size(size), complaint)


def _require_bits(op: Op) -> None:
    require(op["bits"] in (2, 4, 8), f"has {op['bits']} bits, but only 2, 4 and 8 are supported")


def _require_rows(op: Op, number: int, what: str, shape: Shape) -> None:
    """Exporters flatten these tensors, so only the size and the number of rows must agree."""
    given = op.types[number]
    require_fixed(given.shape, f"a shape of {what}")
    fits = given.size == math.prod(shape) and (given.rank <= 1 or given.shape[0] == shape[0])
    require(fits, f"needs {what} of {spell(shape)}, but has {spell(given.shape)}")


def _blocks(op: Op) -> int:
    return _ceil_div(op["K"], op["block_size"])


def _zeros_in_a_row(op: Op) -> int:
    is_packed = not op.types[ZEROS].dtype.is_float
    return _ceil_div(_blocks(op) * op["bits"], 8) if is_packed else _blocks(op)


def _infer_matmul(op: Op) -> list[TensorType]:
    (a, b, scales), n, k = op.types[:3], op["N"], op["K"]
    _require_bits(op)
    require_block_size(op["block_size"])
    require(min(n, k) >= 1, f"needs a positive N and K, not {n} and {k}")
    require_equal(a.shape[-1:], [k], f"has K = {k}, but its input is {spell(a.shape)}")
    require(b.dtype in _BYTES, f"needs its weights packed in bytes, not {b.dtype}")
    require(scales.dtype is a.dtype, f"needs scales of {a.dtype}, not {scales.dtype}")
    _require_rows(op, 1, "packed weights", (n, _blocks(op), op["block_size"] * op["bits"] // 8))
    _require_rows(op, 2, "scales", (n, _blocks(op)))
    if op.has(ZEROS):
        dtype = op.types[ZEROS].dtype
        is_legal = dtype in _BYTES | WEIGHT_TYPES
        require(is_legal, f"needs zero points that are packed bytes or floats, not {dtype}")
        _require_rows(op, ZEROS, "zero points", (n, _zeros_in_a_row(op)))
    if op.has(GROUPS):
        groups, lengths = op.types[GROUPS], (k, _blocks(op) * op["block_size"])
        is_legal = groups.dtype is DType.I32 and groups.rank == 1 and groups.size in lengths
        require(is_legal, f"needs a g_idx of {k} i32, not {groups}")
    if op.has(BIAS):
        wanted = TensorType((n,), a.dtype)
        require(op.types[BIAS] == wanted, f"needs a bias of {wanted}, not {op.types[BIAS]}")
    return [TensorType((*a.shape[:-1], n), a.dtype)]


def _run(op: Op) -> int:
    """`g_idx` gives every weight a block of its own choosing."""
    return 1 if op.has(GROUPS) else min(int(op["block_size"]), _LONGEST_RUN)


def _depth(op: Op) -> int:
    """The sum runs on into a ragged block's padding, so that no run is ever cut short."""
    return _ceil_div(op["K"], _run(op)) * _run(op)


def _product(op: Op) -> MatmulShape:
    shape = op.result.shape
    m, n = math.prod(shape[:-1]), shape[-1]

    def position(*axes: Index) -> Position:
        return Position.at((1, m, n), axes).reshaped(shape)

    packing = None if op.has(GROUPS) else Packing(op["bits"], _run(op))
    return MatmulShape(1, m, n, _depth(op), op.result.dtype, position, packing=packing)


def _weight(op: Op, site: Site, n: Index, k: Index) -> Element:
    bits, size, blocks = op["bits"], op["block_size"], _blocks(op)
    in_a_byte, block = 8 // bits, k // size
    if op.has(GROUPS):
        named = yield _read_flat(op, site, GROUPS, k)
        block = site.lookup(site.within(named, 0, blocks - 1), blocks)
    byte = yield _read_flat(op, site, 1, n * (blocks * size // in_a_byte) + k // in_a_byte)
    scale = yield _read_flat(op, site, 2, n * blocks + block)
    zero: Term = Literal(DType.UI32, 1 << bits - 1)
    if op.has(ZEROS) and op.types[ZEROS].dtype.is_float:
        zero = yield _read_flat(op, site, ZEROS, n * blocks + block)
    elif op.has(ZEROS):
        zeros = yield _read_flat(op, site, ZEROS, n * _zeros_in_a_row(op) + block // in_a_byte)
        zero = field_of(zeros, block % in_a_byte, bits)
    code = (field_of if op.has(GROUPS) else code_of)(byte, k % in_a_byte, bits)
    return Dequantized(op.result.dtype, code, zero, scale, _run(op))


def _matmul(op: Op, site: Site) -> Element:
    *row, n = site.at.axes
    dtype, k = op.result.dtype, site.fold_variable(_depth(op), *site.at.axes)
    inside = mask_of(op["K"] - 1 - k.index)
    a = yield site.read(0, Position.at(op.types[0].shape, (*row, k.index)), inside)
    weight = yield from _weight(op, site, n, k.index)
    dot = Dot(dtype.widened, k, choose(inside, a, Literal(dtype, 0)), weight)
    if not op.has(BIAS):
        return converted(dot, dtype)
    bias = yield _read_flat(op, site, BIAS, n)
    return apply(dtype, lambda _, total, b: total + b, dot, bias)


def _demand_of_groups(op: Op) -> Demand | None:
    if not op.has(GROUPS):
        return None
    blocks = _blocks(op)
    return Demand(GROUPS, f"g_idx {{}} is out of range for {blocks} blocks", ((0, blocks - 1),))


def _infer_unpack(op: Op) -> list[TensorType]:
    """The result's type gives its shape, since the last byte may be partly empty."""
    [packed], bits = op.types, op["bits"]
    require(bits in (2, 4), f"has {bits} bits, but only 2 and 4 are packed")
    require(op.result_types, "needs the type of its result")
    complaint = f"cannot unpack {packed} to {spell(op.result.shape)} integers of {bits} bits"
    require_equal([packed.size], [_ceil_div(op.result.size, 8 // bits)], complaint)
    return [TensorType(op.result.shape, packed.dtype)]


def _low_bits(x: Value, bits: int, dtype: DType) -> Value:
    """The integer in the low bits of a byte, as a byte of `dtype` whose sign it has."""
    low, sign = x.bitcast(dtype) & (1 << bits) - 1, 1 << bits - 1
    return (low ^ sign) - sign if dtype.is_signed else low


def _unpack(op: Op, site: Site) -> Element:
    bits, dtype, offset = op["bits"], op.result.dtype, site.at.offset
    byte = yield _read_flat(op, site, 0, offset // (8 // bits))
    field = converted(field_of(byte, offset % (8 // bits), bits), dtype)
    return apply(dtype, lambda _, x: _low_bits(x, bits, dtype), field) if dtype.is_signed else field


def _infer_resize(op: Op) -> list[TensorType]:
    source = op.types[0].dtype
    usual = source.byte if source.is_sub_byte else DType.I4 if source.is_signed else DType.UI4
    dtype = op.result.dtype if op.result_types else usual
    narrow, wide = sorted((source, dtype), key=lambda x: x.bits)
    require(narrow.is_sub_byte and wide is narrow.byte, f"cannot convert {source} to {dtype}")
    return [TensorType(op.types[0].shape, dtype)]


def _resize(op: Op, site: Site) -> Element:
    source, dtype = op.types[0].dtype, op.result.dtype

    def resize(_: Hardware, x: Value) -> Value:
        if dtype.is_sub_byte:
            return _low_bits(x, dtype.bits, DType.UI8).bitcast(dtype)
        return _low_bits(x, source.bits, dtype)

    return apply(dtype, resize, (yield site.read(0, site.at)))


ROWS = (
    Definition(
        UNPACK,
        Kind.WINDOW,
        ("packed",),
        _infer_unpack,
        _unpack,
        {"bits": Attribute("i64"), AT_LOAD: Attribute("bool", False)},
        _BYTES,
    ),
    Definition(
        SUB_BYTE_CAST, Kind.POINTWISE, ("x",), _infer_resize, _resize, {}, _BYTES | SUB_BYTES
    ),
    Definition(
        MATMUL,
        Kind.CONTRACTION,
        ("a", "b", "scales", "zero_points?", "g_idx?", "bias?"),
        _infer_matmul,
        _matmul,
        {
            **dict.fromkeys(("K", "N", "bits", "block_size"), Attribute("i64")),
            # The first only permits less accuracy, and the type of the zero points says the second.
            "accuracy_level": Attribute("i64", 0, is_essential=False),
            "zp_elem_size": Attribute("i64", 0, is_essential=False),
        },
        WEIGHT_TYPES,
        Syntax(clauses=("zero_points", "g_idx", "bias"), segments=True),
        product=_product,
        demand=_demand_of_groups,
        verified=False,
        traits=Trait.QUANTIZED,
    ),
)
