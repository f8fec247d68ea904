"""Exchanges between the lanes of an AMD wave, in registers where the chip allows.

MLIR makes every `gpu.shuffle` a `ds_bpermute`, which waits for the LDS crossbar. A DPP move is an
ordinary vector instruction, and LLVM can fold it into the one that uses its result. A row is 16
lanes, and DPP cannot exchange between rows.
"""

from rocfuse import mlir
from rocfuse.elements.value import Value, register_type, select
from rocfuse.lowering.backends.backend import i32_attribute
from rocfuse.mlir import ir
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType

_ROW = 16
_ROW_ROR, _ROW_HALF_MIRROR, _ROW_XMASK = 0x120, 0x141, 0x160
_SAME_PLACES = (0x76543210, 0xFEDCBA98)
"""A nibble for each lane of a row, which names its source in the other row."""
_SWIZZLE_XOR_SHIFT, _SWIZZLE_KEEP_ALL = 10, 0x1F


def exchange(x: Value, distance: int, target: Architecture) -> Value | None:
    """`x` from lane `l ^ distance`, or None if the chip has nothing better than `gpu.shuffle`."""
    if distance < _ROW:
        for control in _dpp_controls(distance, target):
            x = _dpp(x, control)
        return x
    if target.permlane == "swap":
        return _swap(x, distance)
    if target.permlane == "x16":
        return _from_other_row(x)
    return _swizzle(x, distance) if distance == _ROW else None


def _dpp_controls(distance: int, target: Architecture) -> list[int]:
    if distance < 4:
        return [_quad_perm(distance)]
    if target.has_row_xmask:
        return [_ROW_XMASK + distance]
    if distance == 8:
        return [_ROW_ROR + 8]
    # A mirror of eight lanes is an xor with 7. Two banked shifts would do too, but neither folds.
    return [_ROW_HALF_MIRROR, _quad_perm(7 ^ distance)]


def _quad_perm(mask: int) -> int:
    return sum((lane ^ mask) << 2 * lane for lane in range(4))


def _dpp(x: Value, control: int) -> Value:
    """Emit a DPP move. Full masks and `boundCtrl` make the old value dead, so LLVM can fold it."""
    return x.apply(
        "rocdl.update.dpp",
        x,
        dppCtrl=i32_attribute(control),
        rowMask=i32_attribute(0xF),
        bankMask=i32_attribute(0xF),
        boundCtrl=ir.BoolAttr.get(True),
    )


def _from_other_row(x: Value) -> Value:
    operands = [x.ssa, x.ssa, *(Value.constant(word, DType.I32).ssa for word in _SAME_PLACES)]
    flags = _permlane_flags(old_is_dead=True)
    return Value(mlir.create("rocdl.permlanex16", operands, x.ssa.type, **flags), x.dtype)


def _swap(x: Value, distance: int) -> Value:
    """The swap leaves both partners the lower one's value first, and the upper one's second."""
    word, i32 = x.bitcast(DType.I32), register_type(DType.I32)
    pair, flags = ir.Type.parse("!llvm.struct<(i32, i32)>"), _permlane_flags(old_is_dead=False)
    both = mlir.create(f"rocdl.permlane{distance}.swap", [word.ssa, word.ssa], pair, **flags)
    places = (ir.DenseI64ArrayAttr.get([place]) for place in (0, 1))
    lower, upper = (
        Value(mlir.create("llvm.extractvalue", [both], i32, position=place), DType.I32)
        for place in places
    )
    return select((_lane() & distance).equals(0), upper, lower).bitcast(x.dtype)


def _swizzle(x: Value, distance: int) -> Value:
    """Exchange lanes through the LDS crossbar, without needing an address."""
    pattern = distance << _SWIZZLE_XOR_SHIFT | _SWIZZLE_KEEP_ALL
    return x.bitcast(DType.I32).apply("rocdl.ds_swizzle", pattern).bitcast(x.dtype)


def _permlane_flags(*, old_is_dead: bool) -> dict[str, ir.Attribute]:
    return {"fi": ir.BoolAttr.get(False), "boundControl": ir.BoolAttr.get(old_is_dead)}


def _lane() -> Value:
    index = mlir.create("gpu.lane_id", (), ir.IndexType.get())
    return Value(mlir.create("arith.index_castui", [index], register_type(DType.I32)), DType.I32)
