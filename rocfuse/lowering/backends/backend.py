"""What the lowering needs from a vendor. It works on values, and knows nothing of schedules."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from rocfuse import mlir
from rocfuse.elements.value import Value, intrinsic_attributes, register_type
from rocfuse.mlir import ir
from rocfuse.runtime.format.manifest import Resources
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.matrix_units import MatrixUnit
from rocfuse.types.datatypes import DType

_DYNAMIC_INDEX = -(2**31)
"""The LLVM dialect's mark for an index that is an operand."""


@dataclass(frozen=True)
class Pointer:
    """An element of a memref."""

    memref: ir.Value
    index: ir.Value
    dtype: DType


@dataclass(frozen=True)
class BufferAddress:
    """A place in a memref, for a load that the hardware can turn into zeros."""

    memref: ir.Value
    start: Value | None
    """The byte that the offsets count from, if not the first. It may lie before the memref."""
    lane_bytes: Value
    wave_bytes: Value
    """All lanes share this offset. Neither offset is negative, and their sum is under 2 GiB."""
    lane_sign: Value | None
    """The lanes in which this is negative get zeros."""
    wave_wants: Value | None
    """All lanes get zeros unless this holds."""
    is_nontemporal: bool


@dataclass(frozen=True)
class Binary:
    image: bytes
    resources: Resources | None
    """This is None for AMD assembly text."""
    scratch_bytes: int
    cubin: bytes = b""


class Backend(ABC):
    """Methods that emit code do so at the current insertion point.

    Those that are not abstract may be called only where the `Architecture` has the feature.
    """

    kernel_names: ClassVar[str]
    """The pattern of legal kernel names. LLVM drops or mangles other characters in a symbol."""
    most_static_lds: ClassVar[int]
    gpu_scope: ClassVar[str]
    """LLVM's name for the scope of a fence or an atomic that covers the whole GPU."""
    barriers_extend_fences: ClassVar[bool]
    """Whether one thread's fence beside a barrier serves its whole workgroup."""
    may_unroll_main_loops: ClassVar[bool]
    has_scalar_base: ClassVar[bool]
    """Whether a global address can be a scalar pointer plus an unsigned 32-bit offset."""
    copies_take_masks: ClassVar[bool]
    can_save_registers: ClassVar[bool]
    harmless_scratch_bytes: ClassVar[int] = 0
    """A kernel that takes more scratch memory is compiled again in leaner forms."""
    can_keep_order: ClassVar[bool]
    has_scalar_branches: ClassVar[bool]
    """Whether a wave can skip code by `in_any_lane`, for a few scalar instructions."""

    def __init__(self, target: Architecture) -> None:
        self.target = target

    # The kernel's shell.

    @abstractmethod
    def target_attribute(self) -> ir.Attribute: ...

    @abstractmethod
    def occupancy_hints(
        self, threads: int, waves_per_eu: int, dynamic_lds: int, holds_loads: bool
    ) -> dict[str, int]:
        """Attributes for the kernel's function."""

    # Arithmetic.

    @abstractmethod
    def multiply(self, unit: MatrixUnit, a: Value, b: Value, d: Value) -> Value:
        """`d + a * b`, by one of the target's matrix units."""

    @abstractmethod
    def opaque(self, x: Value, *, pinned: bool = False) -> Value:
        """Hide a value from LLVM. If it is `pinned`, it is computed here and no later."""

    @abstractmethod
    def and_or(self, word: Value, kept: int, added: int) -> Value:
        """`word & kept | added` in one instruction, which neither vendor makes of two literals."""

    def dot2(self, a: Value, b: Value, total: Value) -> Value:
        """Add the products of two pairs of f16 to an f32."""
        raise NotImplementedError

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        """The columns of a matrix that one thread holds."""
        return [Value.join(column) for column in zip(*(row.elements() for row in rows))]

    def shuffle(self, x: Value, distance: int) -> Value:
        """The 32 bits of `x` from the lane whose number differs from this one's by one bit."""
        numbers = [Value.constant(n, DType.I32).ssa for n in (distance, self.target.wave_size)]
        mode = {"mode": ir.Attribute.parse("#gpu<shuffle_mode xor>")}
        types = [x.ssa.type, register_type(DType.I1)]
        shuffled = ir.Operation.create("gpu.shuffle", types, [x.ssa, *numbers], mode)
        return Value(shuffled.results[0], x.dtype)

    @abstractmethod
    def uniform(self, x: Value) -> Value:
        """Move `x`, which is the same in all lanes, to a scalar register if the target has any."""

    def high_halves(self, words: Value) -> Value:
        """Pack the high halves of four or more 32-bit words, two to a word."""
        raise NotImplementedError

    def in_any_lane(self, condition: Value) -> Value:
        raise NotImplementedError

    # Memory.

    def load_from_buffer(self, address: BufferAddress, dtype: DType, count: int) -> Value:
        raise NotImplementedError

    def copy_from_buffer(self, address: BufferAddress, lds: Pointer) -> None:
        """Start a `copy` whose source is a buffer."""
        raise NotImplementedError

    @abstractmethod
    def copy(self, source: Pointer, lds: Pointer, wanted: Value | None) -> None:
        """Start moving the target's `copy_bytes` for each lane to LDS, past the registers.

        If the target `copies_in_lane_order`, `lds` is where the wave's first lane writes. A lane
        that is not `wanted` writes zeros, which needs `copies_take_masks`.
        """

    @abstractmethod
    def commit_copies(self) -> ir.Value | None:
        """Close a group of copies. The result is a token for `wait_for_copies`."""

    @abstractmethod
    def wait_for_copies(self, token: ir.Value | None, pending: int) -> None:
        """Wait until at most the `pending` newest groups are unfinished."""

    @abstractmethod
    def read_matrices(self, lds: Pointer, *, transposed: bool) -> Value:
        """A read that the lanes of a wave share out. Only 16-bit elements can be transposed."""

    def load_transposed(self, source: Pointer) -> Value:
        """Eight neighbouring lanes each name a row of an 8x8 matrix, and each get a column."""
        raise NotImplementedError

    # Order.

    def barrier(self, *, lds_only: bool) -> None:
        """An LDS-only barrier waits for no global access and invalidates no cache."""
        spaces = {"address_spaces": ir.Attribute.parse("[#gpu.address_space<workgroup>]")}
        mlir.create("gpu.barrier", **(spaces if lds_only else {}))

    @abstractmethod
    def keep_order(self, *, strictly: bool = False) -> None:
        """Keep the instruction scheduler from moving anything past here.

        Unless `strictly`, scalar instructions may pass, barriers among them, and so may a read from
        LDS that joins another with the same base.
        """

    @abstractmethod
    def set_priority(self, level: int) -> None:
        """Set this wave's priority over the others of its SIMD."""

    @abstractmethod
    def pause(self) -> None:
        """Leave the SIMD and the memory to other waves for a moment, between two polls."""

    @abstractmethod
    def pin(self, words: Value) -> Value:
        """Have these 32-bit words computed here, and no later."""

    @abstractmethod
    def end_wave(self) -> None:
        """All of the wave's lanes must come here. Barriers no longer wait for it."""

    def clock(self) -> Value:
        """Read a clock that the whole GPU shares, and whose rate is steady but not known."""
        attributes = intrinsic_attributes("llvm.readsteadycounter", 0)
        ticks = mlir.create("llvm.call_intrinsic", (), register_type(DType.I64), **attributes)
        return Value(ticks, DType.I64)

    # From the target's ops to a binary.

    @abstractmethod
    def to_llvm(self, module: ir.Operation) -> None:
        """Convert the module to the LLVM dialect. Buffers become bare pointers."""

    @abstractmethod
    def assemble(
        self, module: ir.Operation, scratch: Path, *, as_text: bool, saves_registers: bool
    ) -> Binary:
        """Generate code for the module's one kernel. LLVM may abort, so use a worker."""


def i32_attribute(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(register_type(DType.I32), number)


def element_pointer(base: ir.Value, index: ir.Value, dtype: DType) -> ir.Value:
    """An LLVM pointer, `index` elements past `base`."""
    return mlir.create(
        "llvm.getelementptr",
        [base, index],
        base.type,
        rawConstantIndices=ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX]),
        elem_type=ir.TypeAttr.get(register_type(dtype)),
    )
