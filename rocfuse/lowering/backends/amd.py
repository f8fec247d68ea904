"""The back end for gfx targets, through the `amdgpu` and ROCDL dialects."""

import sys
from collections.abc import Sequence
from pathlib import Path

from rocfuse import mlir
from rocfuse.elements.convert import convert
from rocfuse.elements.value import Value, intrinsic, intrinsic_attributes, register_type, select
from rocfuse.lowering.analysis.index_width import NARROW_BYTES
from rocfuse.lowering.backends import amd_shuffles
from rocfuse.lowering.backends.backend import (
    Backend,
    Binary,
    BufferAddress,
    Pointer,
    element_pointer,
    i32_attribute,
)
from rocfuse.lowering.codegen import binaries, to_llvm, toolchain
from rocfuse.mlir import ir
from rocfuse.targets.architectures import REGISTER_BYTES, SIMDS, VECTOR_BYTES
from rocfuse.targets.matrix_units import MatrixUnit
from rocfuse.types.datatypes import DType

_BUFFER_BYTES = NARROW_BYTES
"""Every descriptor claims this size, and an unwanted lane adds it to its offset. The generations
differ in whether the scalar offset counts in the bounds check, and with these it cannot matter."""
_FORMAT_32_BITS = 7 << 12 | 4 << 15
_RDNA_RAW_BOUNDS = 1 << 24 | 3 << 28
"""RDNA's descriptors choose the bounds check. This one compares the offset in bytes."""
_NONTEMPORAL = {"gfx9": 2, "gfx10": 2, "gfx11": 2, "gfx12": 1}
"""The cache policy bits of a buffer load: `slc` or `nt`, and on gfx12 `TH_LOAD_NT`."""
_WAIT_FOR_LDS = {"gfx9": 0xC07F, "gfx10": 0xC07F, "gfx11": 0xFC07}
"""The operand of `s_waitcnt` that has `lgkmcnt` at zero, and the other counters at their most."""
_LOW_HALVES, _HIGH_HALVES = 0x05040100, 0x07060302
_ZIPPED = 0x05010400, 0x07030602
"""These take turns between the bytes of two words, in their low halves or their high ones."""


class Amd(Backend):
    kernel_names = r"[A-Za-z_][\w.$]*"
    most_static_lds = sys.maxsize
    gpu_scope = "agent"
    # Each wave has its own stores in flight, and on RDNA its own cache.
    barriers_extend_fences = False
    # LLVM would put off an unrolled loop's multiplies, and spill their operands.
    may_unroll_main_loops = False
    has_scalar_base = True
    copies_take_masks = False
    can_save_registers = True
    can_keep_order = True
    has_scalar_branches = True

    def target_attribute(self) -> ir.Attribute:
        flags = ", flags = {no_wave64}" if self.target.wave_size == 32 else ""
        return ir.Attribute.parse(f'#rocdl.target<O = 3, chip = "{self.target.name}"{flags}>')

    def occupancy_hints(
        self, threads: int, waves_per_eu: int, dynamic_lds: int, holds_loads: bool
    ) -> dict[str, int]:
        return {"rocdl.waves_per_eu": waves_per_eu} if waves_per_eu else {}

    def multiply(self, unit: MatrixUnit, a: Value, b: Value, d: Value) -> Value:
        if not unit.has_matrix_instruction:
            # Left free, LLVM would read all of a slice's fragments first, and spill them.
            return self.opaque(_dot_products(a, b, d), pinned=True)
        shape = {name: i32_attribute(getattr(unit, name)) for name in "mnk"}
        a, b = (x.bitcast(unit.reads_as(x.dtype)) if x.dtype.bits == 8 else x for x in (a, b))
        unsigned = [f"unsigned{name}" for name, x in zip("AB", (a, b)) if x.dtype.is_unsigned]
        signs = dict.fromkeys(unsigned, ir.UnitAttr.get())
        operands = [_typed(a), _typed(b), d.ssa]
        return _like(d, f"amdgpu.{unit.instruction}", operands, **shape, **signs)

    def opaque(self, x: Value, *, pinned: bool = False) -> Value:
        # It is empty assembly, since LLVM cannot select its arithmetic fence on uniform values.
        if x.dtype.bits < 32 and not x.dtype.is_float:  # the constraint takes whole registers
            return convert(self.opaque(convert(x, DType.I32), pinned=pinned), x.dtype)
        assembly = {"asm_string": ir.StringAttr.get(""), "constraints": ir.StringAttr.get("=v,0")}
        assembly |= {"has_side_effects": ir.UnitAttr.get()} if pinned else {}
        return Value.join([part.apply("llvm.inline_asm", **assembly) for part in x.elements()])

    def and_or(self, word: Value, kept: int, added: int) -> Value:
        return word & kept | self.opaque(word.like(added))

    def dot2(self, a: Value, b: Value, total: Value) -> Value:
        return _like(total, "rocdl.fdot2", [a.ssa, b.ssa, total.ssa])

    def shuffle(self, x: Value, distance: int) -> Value:
        exchanged = amd_shuffles.exchange(x, distance, self.target)
        return super().shuffle(x, distance) if exchanged is None else exchanged

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        first = rows[0]
        in_a_word = REGISTER_BYTES // first.dtype.bytes
        if first.dtype.bits not in (8, 16) or first.lanes % in_a_word or len(rows) % in_a_word:
            return super().transposed(rows)
        columns = list(zip(*(row.regrouped(DType.I32).elements() for row in rows)))
        if first.dtype.bits == 8:
            # With the bytes of two rows side by side, what remains is a transpose of halves.
            columns = [tuple(_paired(x, half).elements()) for x in columns for half in _ZIPPED]
        return [
            _paired(words, halves).regrouped(first.dtype)
            for words in columns
            for halves in (_LOW_HALVES, _HIGH_HALVES)
        ]

    def high_halves(self, words: Value) -> Value:
        return _paired(words.elements(), _HIGH_HALVES)

    def uniform(self, x: Value) -> Value:
        return x.apply("rocdl.readfirstlane")

    def in_any_lane(self, condition: Value) -> Value:
        lanes = DType.I64 if self.target.wave_size == 64 else DType.I32
        return condition.apply("rocdl.ballot", to=lanes).differs(0)

    def load_from_buffer(self, address: BufferAddress, dtype: DType, count: int) -> Value:
        descriptor, *offsets = self._buffer_operands(address)
        # LLVM cannot select a buffer load of a vector of bytes, so those go as wider integers.
        size, result = count * dtype.bytes, register_type(dtype, count)
        as_words = register_type(DType.I32, size // 4) if size > 2 else register_type(DType.I16)
        loaded = mlir.create(
            "rocdl.raw.ptr.buffer.load",
            [descriptor, *offsets],
            as_words if dtype.bytes == 1 and count > 1 else result,
            aux=self._cache_policy(address),
        )
        if loaded.type != result:
            loaded = mlir.create("llvm.bitcast", [loaded], result)
        return Value(loaded, dtype, count)

    def copy_from_buffer(self, address: BufferAddress, lds: Pointer) -> None:
        descriptor, *offsets = self._buffer_operands(address)
        size, immediate = (Value.constant(n, DType.I32).ssa for n in (self.target.copy_bytes, 0))
        operands = [descriptor, _llvm_pointer(lds), size, *offsets, immediate]
        mlir.create(
            "rocdl.raw.ptr.buffer.load.async.lds", operands, aux=self._cache_policy(address)
        )

    def copy(self, source: Pointer, lds: Pointer, wanted: Value | None) -> None:
        assert wanted is None
        mlir.create(
            "rocdl.global.load.async.lds",
            [_llvm_pointer(source), _llvm_pointer(lds)],
            size=i32_attribute(self.target.copy_bytes),
            offset=i32_attribute(0),
            aux=i32_attribute(0),
        )

    def commit_copies(self) -> None:
        mlir.create("rocdl.asyncmark")

    def wait_for_copies(self, token: ir.Value | None, pending: int) -> None:
        mlir.create("rocdl.wait.asyncmark", count=_i16_attribute(pending))

    def read_matrices(self, lds: Pointer, *, transposed: bool) -> Value:
        """In 16 lanes, lane `l` addresses piece `l % 4` of row `l // 4` and gets column `l`."""
        assert transposed
        return _loaded("amdgpu.transpose_load", lds, 4)

    def load_transposed(self, source: Pointer) -> Value:
        return _loaded("amdgpu.global_transpose_load", source, VECTOR_BYTES // source.dtype.bytes)

    def barrier(self, *, lds_only: bool) -> None:
        # LLVM drops its own wait for LDS from a barrier at the top of a loop, if nothing is pending
        # on the way into the loop. A wait that is asked for by name stays.
        if self._generation == "gfx12":
            mlir.create("rocdl.s.wait.dscnt", count=_i16_attribute(0))
        else:
            mlir.create("rocdl.s.waitcnt", bitfield=i32_attribute(_WAIT_FOR_LDS[self._generation]))
        super().barrier(lds_only=lds_only)

    def keep_order(self, *, strictly: bool = False) -> None:
        # Vector instructions stay too, or a prologue would be hoisted, and with it its wait.
        may_cross = ir.Attribute.parse(f"#rocdl<sched_group_mask {'none' if strictly else 'salu'}>")
        mlir.create("rocdl.sched.barrier", mask=may_cross)

    def set_priority(self, level: int) -> None:
        mlir.create("rocdl.s.setprio", priority=_i16_attribute(level))

    def pause(self) -> None:
        mlir.create("rocdl.s.sleep", count=i32_attribute(1))

    def pin(self, words: Value) -> Value:
        return self.opaque(words, pinned=True)

    def end_wave(self) -> None:
        mlir.create("llvm.call_intrinsic", **intrinsic_attributes("llvm.amdgcn.endpgm", 0))

    def to_llvm(self, module: ir.Operation) -> None:
        chip = f"chipset={self.target.name}"
        kernel = f"convert-gpu-to-rocdl{{{chip} use-bare-ptr-memref-call-conv=1}}"
        to_llvm.convert(module, f"convert-math-to-rocdl{{{chip}}}", kernel)
        for function in _kernels(module):
            attributes, hint = function.attributes, "rocdl.waves_per_eu"
            waves = attributes["rocdl.reqd_work_group_size"][0] // self.target.wave_size
            shares_a_simd = waves > SIMDS or (hint in attributes and attributes[hint].value > 1)
            if self.target.wave_size == 64 and shares_a_simd:
                # Two waves on a SIMD have no more registers than VGPRs can name. Yet on meeting
                # inline assembly, LLVM would set half of them aside as AGPRs, and copy to and fro.
                _pass_to_llvm(function, "amdgpu-agpr-alloc", "0")

    def assemble(
        self, module: ir.Operation, scratch: Path, *, as_text: bool, saves_registers: bool
    ) -> Binary:
        for function in _kernels(module) if saves_registers else ():
            _pass_to_llvm(function, "amdgpu-sched-strategy", "iterative-minreg")
        toolkit = toolchain.rocm_tools().lay_out(scratch)
        image = to_llvm.serialise(module, "isa" if as_text else "bin", toolkit)
        if as_text:
            return Binary(image, None, binaries.scratch_bytes_in(image))
        resources = binaries.inspect_code_object(image)
        return Binary(image, resources, resources.scratch_bytes)

    @property
    def _generation(self) -> str:
        return self.target.name[:-2]

    def _buffer_operands(self, address: BufferAddress) -> list[ir.Value]:
        """Return the buffer descriptor, the lane's offset and the wave's offset."""
        # No bit changes. But LLVM could split a sum into a negative register and a constant that
        # makes up for it, and the hardware would take the register for out of bounds.
        lane, wave = address.lane_bytes & _BUFFER_BYTES - 1, address.wave_bytes
        if address.lane_sign is not None:
            lane |= address.lane_sign & _BUFFER_BYTES
        size, base = Value.constant(_BUFFER_BYTES, DType.I64), _base_pointer(address.memref)
        if address.wave_wants is not None:
            size, wave = (select(address.wave_wants, x, 0) for x in (size, wave))
        if address.start is not None:
            base = element_pointer(base, address.start.ssa, DType.I8)
        flags = _FORMAT_32_BITS | (_RDNA_RAW_BOUNDS if self.target.wave_size == 32 else 0)
        stride, word = Value.constant(0, DType.I16), Value.constant(flags, DType.I32)
        fields = [base, stride.ssa, size.ssa, word.ssa]
        descriptor = mlir.create("rocdl.make.buffer.rsrc", fields, ir.Type.parse("!llvm.ptr<8>"))
        return [descriptor, lane.ssa, wave.ssa]

    def _cache_policy(self, address: BufferAddress) -> ir.Attribute:
        return i32_attribute(_NONTEMPORAL[self._generation] if address.is_nontemporal else 0)


def _kernels(module: ir.Operation) -> list[ir.Operation]:
    return [op for op in to_llvm.declarations(module) if "rocdl.kernel" in op.attributes]


def _pass_to_llvm(function: ir.Operation, key: str, value: str) -> None:
    """Give the function an attribute that MLIR has no name for."""
    attributes, context = function.attributes, function.context
    others = list(attributes["passthrough"]) if "passthrough" in attributes else []
    pair = ir.Attribute.parse(f'["{key}", "{value}"]', context)
    attributes["passthrough"] = ir.ArrayAttr.get([*others, pair], context)


def _i16_attribute(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(register_type(DType.I16), number)


def _like(x: Value, name: str, operands: list[ir.Value], **attributes: ir.Attribute) -> Value:
    return Value(mlir.create(name, operands, x.ssa.type, **attributes), x.dtype, x.lanes)


def _typed(x: Value) -> ir.Value:
    """Registers hold 8-bit floats as bytes, but a matrix op picks its instruction by their type."""
    if not x.dtype.is_fp8:
        return x.ssa
    return mlir.create("arith.bitcast", [x.ssa], ir.Type.parse(f"vector<{x.lanes}x{x.dtype}>"))


def _paired(words: Sequence[Value], halves: int) -> Value:
    """Pair halves with one `v_perm_b32`, since LLVM would move them singly on gfx11."""
    picks, pairs = Value.constant(halves, DType.I32), zip(words[::2], words[1::2])
    return Value.join([intrinsic("llvm.amdgcn.perm", b, a, picks) for a, b in pairs])


def _dot_products(row: Value, columns: Value, sums: Value) -> Value:
    """Add to each of `sums` the dot product of `row` and its own run of `columns`."""
    name, count = ("rocdl.fdot2", 2) if row.dtype.is_float else ("rocdl.sdot4", 1)
    if not row.dtype.is_float:
        row, columns = row.regrouped(DType.I32), columns.regrouped(DType.I32)
    totals = sums.elements()
    for k in range(0, row.lanes, count):
        word = row.slice(k, count).ssa
        totals = [
            _like(total, name, [word, columns.slice(n * row.lanes + k, count).ssa, total.ssa])
            for n, total in enumerate(totals)
        ]
    return Value.join(totals)


def _loaded(name: str, source: Pointer, count: int) -> Value:
    result = register_type(source.dtype, count)
    return Value(mlir.create(name, [source.memref, source.index], result), source.dtype, count)


def _base_pointer(memref: ir.Value) -> ir.Value:
    start = mlir.create("memref.extract_aligned_pointer_as_index", [memref], ir.IndexType.get())
    pointer = ir.Type.parse(f"!llvm.ptr<{memref.type.memory_space.value}>")
    return mlir.create("llvm.inttoptr", [_as_i64(start)], pointer)


def _llvm_pointer(pointer: Pointer) -> ir.Value:
    return element_pointer(_base_pointer(pointer.memref), _as_i64(pointer.index), pointer.dtype)


def _as_i64(index: ir.Value) -> ir.Value:
    return mlir.create("arith.index_cast", [index], register_type(DType.I64))
