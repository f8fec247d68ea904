"""Matrix instructions as data: their shapes, their types, and which lane holds which element."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from rocfuse.types.datatypes import NUMBERS, DType

HALVES = frozenset({DType.F16, DType.BF16})
SINGLES = frozenset({DType.F32})

LaneMap = Callable[[Any, int], tuple[Any, Any]]
"""Maps a lane (a number or an index expression) and a slot in its vector to a row and column."""


@dataclass(frozen=True)
class MatrixUnit:
    """One wave computes `D[m, n] += A[m, k] * B[n, k]`, with D in f32 or wider."""

    instruction: Literal["mfma", "wmma", "mma.sync", "dot2", "fma"]
    m: int
    n: int
    k: int
    dtypes: frozenset[DType]
    a_slots: int
    b_slots: int
    d_slots: int
    a: LaneMap
    """Maps a lane and a slot to (m, k)."""
    b: LaneMap
    """Maps a lane and a slot to (n, k)."""
    d: LaneMap
    """Maps a lane and a slot to (m, n)."""
    is_swapped: bool = False
    """Whether the instruction is given B as its first operand and A as its second."""

    @property
    def has_matrix_instruction(self) -> bool:
        """False for a unit that is made of ordinary vector instructions."""
        return self.instruction in ("mfma", "wmma", "mma.sync")

    def swapped(self) -> "MatrixUnit":
        """The same instruction with its operands exchanged, which transposes its result."""
        return replace(
            self,
            m=self.n,
            n=self.m,
            a_slots=self.b_slots,
            b_slots=self.a_slots,
            a=self.b,
            b=self.a,
            d=lambda lane, slot: self.d(lane, slot)[::-1],
            is_swapped=not self.is_swapped,
        )


def mfma(size: int, k: int, dtypes: frozenset[DType]) -> MatrixUnit:
    groups = 64 // size
    slots = k // groups

    def operand(lane: Any, slot: int) -> tuple[Any, Any]:
        return lane % size, lane // size * slots + slot

    def result(lane: Any, slot: int) -> tuple[Any, Any]:
        return (slot // 4 * groups + lane // size) * 4 + slot % 4, lane % size

    return MatrixUnit(
        "mfma", size, size, k, dtypes, slots, slots, size * size // 64, operand, operand, result
    )


def _gfx11_operand(lane: Any, slot: int) -> tuple[Any, Any]:
    # Both halves of the wave hold the whole operand.
    return lane % 16, slot


def _gfx12_operand(lane: Any, slot: int) -> tuple[Any, Any]:
    return lane % 16, lane // 16 * 8 + slot


WMMA_GFX11 = MatrixUnit(
    "wmma", 16, 16, 16, HALVES, a_slots=16, b_slots=16, d_slots=8,
    a=_gfx11_operand,
    b=_gfx11_operand,
    d=lambda lane, slot: (slot * 2 + lane // 16, lane % 16),
)  # fmt: skip

WMMA_GFX12 = MatrixUnit(
    "wmma", 16, 16, 16, HALVES, a_slots=8, b_slots=8, d_slots=8,
    a=_gfx12_operand,
    b=_gfx12_operand,
    d=lambda lane, slot: (lane // 16 * 8 + slot, lane % 16),
)  # fmt: skip

# Two m16n8k16 instructions side by side, so that one ldmatrix feeds either operand.
MMA_SYNC = MatrixUnit(
    "mma.sync", 16, 16, 16, HALVES, a_slots=8, b_slots=8, d_slots=8,
    a=lambda lane, slot: (lane // 4 + slot // 2 % 2 * 8, lane % 4 * 2 + slot % 2 + slot // 4 * 8),
    b=lambda lane, slot: (lane // 4 + slot // 4 * 8, lane % 4 * 2 + slot % 2 + slot // 2 % 2 * 8),
    d=lambda lane, slot: (lane // 4 + slot // 2 % 2 * 8, lane % 4 * 2 + slot % 2 + slot // 4 * 8),
)  # fmt: skip


def _vector_unit(
    instruction: Literal["dot2", "fma"], wave_size: int, k: int, dtypes: frozenset[DType]
) -> MatrixUnit:
    """Each lane multiplies one row by four columns, and reads all `k` elements of each."""
    return MatrixUnit(
        instruction, wave_size // 4, 16, k, dtypes, a_slots=k, b_slots=4 * k, d_slots=4,
        a=lambda lane, slot: (lane // 4, slot),
        b=lambda lane, slot: (lane % 4 + slot // k * 4, slot % k),
        d=lambda lane, slot: (lane // 4, lane % 4 + slot * 4),
    )  # fmt: skip


def fma_unit(wave_size: int) -> MatrixUnit:
    """Plain FMAs in a matrix unit's shape, for the types that a chip has no instruction for."""
    return _vector_unit("fma", wave_size, 4, NUMBERS)


DOT2 = _vector_unit("dot2", 32, 8, frozenset({DType.F16}))
"""RDNA2's `v_dot2c_f32_f16`. Eight elements of a row or a column are one 16-byte read."""

CDNA2_UNITS = (
    mfma(16, 16, HALVES),
    mfma(32, 8, HALVES),
    mfma(16, 4, SINGLES),
    mfma(32, 2, SINGLES),
)
CDNA4_UNITS = (mfma(16, 32, HALVES), mfma(32, 16, HALVES), *CDNA2_UNITS)
