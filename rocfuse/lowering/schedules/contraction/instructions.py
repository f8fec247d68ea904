"""The target's own instructions: matrix multiplies, and NVIDIA's copies to and from LDS."""

from rocfuse import mlir
from rocfuse.datatypes import DType
from rocfuse.elements.convert import convert
from rocfuse.elements.index import Index, Mask
from rocfuse.elements.value import Value, fma, register_type, select
from rocfuse.lowering.emit.memory import Memory
from rocfuse.lowering.emit.opaque import opaque
from rocfuse.mlir import ir
from rocfuse.targets.architectures import VECTOR_BYTES, Architecture
from rocfuse.targets.matrix_units import MatrixUnit

_TOKEN = "!nvgpu.device.async.token"


def multiply(unit: MatrixUnit, a: Value, b: Value, d: Value) -> Value:
    """`d + a * b` on fragments, which may hold the operands of several instructions."""
    for step in range(a.lanes // unit.a_slots):
        left = a.slice(step * unit.a_slots, unit.a_slots)
        right = b.slice(step * unit.b_slots, unit.b_slots)
        if unit.is_swapped:
            left, right = right, left
        d = _RULES[unit.instruction](unit, left, right, d)
    return d


def _i32(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(register_type(DType.I32), number)


def _amd(unit: MatrixUnit, a: Value, b: Value, d: Value) -> Value:
    shape = {"m": _i32(unit.m), "n": _i32(unit.n), "k": _i32(unit.k)}
    result = mlir.create(f"amdgpu.{unit.instruction}", [a.ssa, b.ssa, d.ssa], d.ssa.type, **shape)
    return Value(result, d.dtype, d.lanes)


def _in_pairs(x: Value) -> ir.Value:
    pairs = ir.VectorType.get([x.lanes // 2, 2], register_type(x.dtype))
    return mlir.create("vector.shape_cast", [x.ssa], pairs)


def _flat(pairs: ir.Value, dtype: DType) -> Value:
    lanes = pairs.type.shape[0] * 2
    return Value(
        mlir.create("vector.shape_cast", [pairs], register_type(dtype, lanes)), dtype, lanes
    )


def _mma_sync(_: MatrixUnit, a: Value, b: Value, d: Value) -> Value:
    shape = ir.ArrayAttr.get([mlir.i64(extent) for extent in (16, 8, 16)])
    halves = []
    for first in (0, 4):
        operands = [_in_pairs(x) for x in (a, b.slice(first, 4), d.slice(first, 4))]
        half = mlir.create("nvgpu.mma.sync", operands, operands[2].type, mmaShape=shape)
        halves.append(_flat(half, d.dtype))
    return Value.join(halves)


def _fma(unit: MatrixUnit, a: Value, b: Value, d: Value) -> Value:
    a, b = convert(a, d.dtype), convert(b, d.dtype)
    for k in range(unit.k):
        d = fma(a.slice(k, 1), b.pick(range(k, b.lanes, unit.k)), d)
    return d


_RULES = {"mfma": _amd, "wmma": _amd, "mma.sync": _mma_sync, "fma": _fma}


def load_matrices(lds: Memory, row: Index, *, transposed: bool) -> Value:
    """`ldmatrix` of four 8x8 matrices. Lane `l` names row `l % 8` of matrix `l // 8`."""
    pairs = ir.VectorType.get([4, 2], register_type(lds.dtype))
    operands, flag = [lds.memref, lds.address(row)], ir.BoolAttr.get(transposed)
    loaded = mlir.create("nvgpu.ldmatrix", operands, pairs, numTiles=_i32(4), transpose=flag)
    return _flat(loaded, lds.dtype)


def copy_async(source: Memory, offset: Index, mask: Mask, lds: Memory, cell: Index) -> None:
    """`cp.async` of one vector, which writes zeros where `mask` fails."""
    count = VECTOR_BYTES // source.dtype.bytes
    operands = [lds.memref, lds.address(cell), source.memref, source.address(offset)]
    if mask:
        copied = select(source.thread.holds(mask), Value.constant(count, DType.I32), 0)
        operands.append(mlir.create("arith.index_castui", [copied.ssa], ir.IndexType.get()))
    mlir.create(
        "nvgpu.device_async_copy",
        operands,
        ir.Type.parse(_TOKEN),
        dstElements=ir.IntegerAttr.get(ir.IndexType.get(), count),
        bypassL1=ir.UnitAttr.get(),
        operandSegmentSizes=ir.DenseI32ArrayAttr.get([1, 1, 1, 1, int(bool(mask))]),
    )


def settled(sums: list[Value], unit: MatrixUnit, target: Architecture) -> list[Value]:
    """AMD's back end would put FMAs off past later branches, and spill their operands."""
    if unit.instruction == "fma" and target.is_amd:
        return [opaque(x, pinned=True) for x in sums]
    return sums


def commit_copies() -> ir.Value:
    return mlir.create("nvgpu.device_async_create_group", (), ir.Type.parse(_TOKEN))


def wait_for_copies(token: ir.Value, pending: int) -> None:
    """Until at most the `pending` newest groups are unfinished."""
    mlir.create("nvgpu.device_async_wait", [token], numGroups=_i32(pending))
