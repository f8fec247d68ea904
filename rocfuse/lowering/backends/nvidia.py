"""The back end for NVIDIA, which exists so that the schedules can be timed on a real GPU."""

import math
from pathlib import Path

from rocfuse import mlir
from rocfuse.elements.value import Value, intrinsic_attributes, register_type, select
from rocfuse.lowering.backends.backend import Backend, Binary, Pointer, i32_attribute
from rocfuse.lowering.codegen import binaries, to_llvm, toolchain
from rocfuse.mlir import ir
from rocfuse.targets.architectures import KIB, REGISTER_BYTES, VECTOR_BYTES
from rocfuse.targets.matrix_units import MatrixUnit
from rocfuse.types.datatypes import DType

_TOKEN = "!nvgpu.device.async.token"
_PTX_TYPES = {DType.UI8: "u8", DType.F8E4M3FN: "e4m3", DType.F8E5M2: "e5m2"}
_AND_OR = "lop3.b32 $0, $1, $2, $3, 0xEA;"
_REDUCTION = "red.relaxed.gpu.global.add.u32 [$0], $1;"
_STREAMING_LOAD = "ld.global.cs.b128 $0, [$1];"


class Nvidia(Backend):
    """ptxas orders and allocates by itself, so hints for a scheduler emit nothing."""

    kernel_names = r"[A-Za-z_]\w*"
    most_static_lds = 48 * KIB
    gpu_scope = "device"
    barriers_extend_fences = True
    may_unroll_main_loops = True
    has_scalar_base = False
    copies_take_masks = True
    can_save_registers = False
    harmless_scratch_bytes = 64  # libdevice's sine alone keeps 32 on the stack
    can_keep_order = False
    has_scalar_branches = False

    def target_attribute(self) -> ir.Attribute:
        # From this version on, an acquire fence does not also wait for the thread's stores.
        chip = self.target.name
        return ir.Attribute.parse(f'#nvvm.target<O = 3, chip = "{chip}", features = "+ptx86">')

    def occupancy_hints(
        self, threads: int, waves_per_eu: int, dynamic_lds: int, holds_loads: bool
    ) -> dict[str, int]:
        target = self.target
        if waves_per_eu:
            return {"nvvm.minctasm": max(1, waves_per_eu * 4 * target.wave_size // threads)}
        if dynamic_lds or holds_loads:
            # ptxas cannot see dynamic LDS, and would save registers for workgroups that never fit.
            # It would also save them by moving each load down to its use, which undoes a prefetch.
            fitting = target.lds_pool_bytes // (dynamic_lds + target.reserved_lds_bytes)
            return {"nvvm.minctasm": max(1, min(fitting, 256 // threads))}
        return {}

    def multiply(self, unit: MatrixUnit, a: Value, b: Value, d: Value) -> Value:
        instruction, count = _mma_of_bytes if a.dtype.bits == 8 else _mma_of_halves, b.lanes // 2
        halves = (instruction(a, b.slice(n * count, count), d.slice(n * 4, 4)) for n in range(2))
        return Value.join(list(halves))

    def opaque(self, x: Value, *, pinned: bool = False) -> Value:
        return x

    def and_or(self, word: Value, kept: int, added: int) -> Value:
        assembly = {"asm_string": _AND_OR, "constraints": "=r,r,r,r"}
        attributes = {name: ir.StringAttr.get(text) for name, text in assembly.items()}
        return word.apply("llvm.inline_asm", kept, added, **attributes)

    def uniform(self, x: Value) -> Value:
        return x

    def copy(self, source: Pointer, lds: Pointer, wanted: Value | None) -> None:
        count = self.target.copy_bytes // source.dtype.bytes
        operands = [lds.memref, lds.index, source.memref, source.index]
        if wanted is not None:
            copied = select(wanted, Value.constant(count, DType.I32), 0)
            operands.append(mlir.create("arith.index_castui", [copied.ssa], ir.IndexType.get()))
        mlir.create(
            "nvgpu.device_async_copy",
            operands,
            ir.Type.parse(_TOKEN),
            dstElements=ir.IntegerAttr.get(ir.IndexType.get(), count),
            bypassL1=ir.UnitAttr.get(),
            operandSegmentSizes=ir.DenseI32ArrayAttr.get([1, 1, 1, 1, int(wanted is not None)]),
        )

    def commit_copies(self) -> ir.Value:
        return mlir.create("nvgpu.device_async_create_group", (), ir.Type.parse(_TOKEN))

    def wait_for_copies(self, token: ir.Value | None, pending: int) -> None:
        mlir.create("nvgpu.device_async_wait", [token], numGroups=i32_attribute(pending))

    def read_matrices(self, lds: Pointer, *, transposed: bool) -> Value:
        """`ldmatrix` of four 8-row matrices. Lane `l` names row `l % 8` of matrix `l // 8`."""
        words = ir.VectorType.get([4, REGISTER_BYTES // lds.dtype.bytes], register_type(lds.dtype))
        flags = {"numTiles": i32_attribute(4), "transpose": ir.BoolAttr.get(transposed)}
        loaded = mlir.create("nvgpu.ldmatrix", [lds.memref, lds.index], words, **flags)
        return _flat(loaded, lds.dtype)

    def keep_order(self, *, strictly: bool = False) -> None:
        pass

    def set_priority(self, level: int) -> None:
        pass

    def pause(self) -> None:
        pass

    def pin(self, words: Value) -> Value:
        empty = {"asm_string": ir.StringAttr.get(""), "constraints": ir.StringAttr.get("=r,0")}
        empty["has_side_effects"] = ir.UnitAttr.get()
        return Value.join([word.apply("llvm.inline_asm", **empty) for word in words.elements()])

    def end_wave(self) -> None:
        mlir.create("llvm.call_intrinsic", **intrinsic_attributes("llvm.nvvm.exit", 0))

    def to_llvm(self, module: ir.Operation) -> None:
        kernel = "convert-gpu-to-nvvm{use-bare-ptr-memref-call-conv=1}"
        rest = "convert-vector-to-llvm,convert-ub-to-llvm,convert-arith-to-llvm"
        to_llvm.convert(module, "convert-nvgpu-to-nvvm", f"{kernel},{rest}")
        for load in [op for op in mlir.ops_within(module) if _is_streamed_vector(op)]:
            _mark_as_streamed(load)
        for add in [op for op in mlir.ops_within(module) if _is_unanswered_add(op)]:
            _ask_for_no_answer(add)
        for op in to_llvm.declarations(module):
            if op.name == "llvm.mlir.global" and "dynamic_shmem" in op.attributes["sym_name"].value:
                # MLIR declares dynamic LDS as one static byte, which nothing aligns.
                op.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<external>", op.context)
                op.attributes["alignment"] = ir.Attribute.parse("128 : i64", op.context)

    def assemble(
        self, module: ir.Operation, scratch: Path, *, as_text: bool, saves_registers: bool
    ) -> Binary:
        ptx = to_llvm.serialise(module, "isa", toolchain.cuda_toolkit())
        cubin, resources = binaries.assemble_ptx(ptx, self.target, scratch)
        return Binary(ptx, resources, resources.scratch_bytes, cubin)


def _is_streamed_vector(op: ir.Operation) -> bool:
    is_marked = op.name == "llvm.load" and "nontemporal" in op.attributes
    return is_marked and op.attributes["alignment"].value == VECTOR_BYTES


def _mark_as_streamed(load: ir.Operation) -> None:
    """LLVM drops the mark of a nontemporal load on this target, so spell the instruction out."""
    with load.context, load.location, ir.InsertionPoint(load):
        assembly = {"asm_string": _STREAMING_LOAD, "constraints": "=q,l"}
        attributes = {name: ir.StringAttr.get(text) for name, text in assembly.items()}
        whole = ir.IntegerType.get_signless(8 * VECTOR_BYTES)
        bits = mlir.create("llvm.inline_asm", list(load.operands), whole, **attributes)
        load.result.replace_all_uses_with(mlir.create("llvm.bitcast", [bits], load.result.type))
    load.erase()


def _is_unanswered_add(op: ir.Operation) -> bool:
    """The only atomic update is a relaxed one that adds to a counter."""
    return op.name == "llvm.atomicrmw" and next(op.result.uses, None) is None


def _ask_for_no_answer(add: ir.Operation) -> None:
    """LLVM does this by itself for AMD. A workgroup can then end without waiting for the reply."""
    with add.context, add.location, ir.InsertionPoint(add):
        assembly = {"asm_string": _REDUCTION, "constraints": "l,r,~{memory}"}
        attributes = {name: ir.StringAttr.get(text) for name, text in assembly.items()}
        attributes["has_side_effects"] = ir.UnitAttr.get()
        mlir.create("llvm.inline_asm", list(add.operands), **attributes)
    add.erase()


def _mma_of_halves(a: Value, b: Value, d: Value) -> Value:
    shape = ir.ArrayAttr.get([mlir.i64(extent) for extent in (16, 8, 16)])
    operands = [_in_pairs(x) for x in (a, b, d)]
    return _flat(mlir.create("nvgpu.mma.sync", operands, operands[2].type, mmaShape=shape), d.dtype)


def _mma_of_bytes(a: Value, b: Value, d: Value) -> Value:
    """This calls the intrinsic, since `nvgpu.mma.sync` takes only signed bytes, and saturates."""
    names = [_PTX_TYPES.get(x.dtype, "s8") for x in (a, b)]
    types = ["f32", *names, "f32"] if d.dtype.is_float else dict.fromkeys(names)
    words = a.regrouped(DType.I32), b.regrouped(DType.I32)
    registers = [x.ssa for vector in (*words, d) for x in vector.elements()]
    element = register_type(d.dtype)
    sums = mlir.create(
        "llvm.call_intrinsic",
        registers,
        ir.Type.parse(f"!llvm.struct<({', '.join([str(element)] * d.lanes)})>"),
        **intrinsic_attributes(f"llvm.nvvm.mma.m16n8k32.row.col.{'.'.join(types)}", len(registers)),
    )
    places = (ir.DenseI64ArrayAttr.get([n]) for n in range(d.lanes))
    each = (mlir.create("llvm.extractvalue", [sums], element, position=x) for x in places)
    return Value.join([Value(x, d.dtype) for x in each])


def _in_pairs(x: Value) -> ir.Value:
    pairs = ir.VectorType.get([x.lanes // 2, 2], register_type(x.dtype))
    return mlir.create("vector.shape_cast", [x.ssa], pairs)


def _flat(rows: ir.Value, dtype: DType) -> Value:
    lanes = math.prod(rows.type.shape)
    flat = mlir.create("vector.shape_cast", [rows], register_type(dtype, lanes))
    return Value(flat, dtype, lanes)
