"""Matrix instructions as data: their shapes, their types, and which lane holds which element."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from rocfuse.types.datatypes import BYTES, NUMBERS, DType

HALVES = frozenset({DType.F16, DType.BF16})
SINGLES = frozenset({DType.F32})
_OCP = frozenset({DType.F8E4M3FN, DType.F8E5M2})
_ON_FNUZ = frozenset({DType.F8E4M3FNUZ, DType.F8E5M2FNUZ, DType.F8E4M3FN})
"""OCP's E4M3 can pass for FNUZ's. Its E5M2 cannot, since FNUZ has no infinity."""

LaneMap = Callable[[Any, int], tuple[Any, Any]]
"""Maps a lane (a number or an index expression) and a slot in its vector to a row and column."""


@dataclass(frozen=True)
class MatrixUnit:
    """One wave computes `D[m, n] += A[m, k] * B[n, k]`, with D in the operands' `summed` type."""

    instruction: Literal["mfma", "wmma", "mma.sync", "dot2", "dot4", "fma"]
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
    rate: float = 1
    """How fast it multiplies, if the chip's best f16 unit counts as 1."""
    takes_unsigned: bool = False

    @property
    def has_matrix_instruction(self) -> bool:
        """False for a unit that is made of ordinary vector instructions."""
        return self.instruction in ("mfma", "wmma", "mma.sync")

    def reads_as(self, dtype: DType) -> DType:
        """The type that it takes an operand's bits for. If that is another, they need a guard."""
        if self.instruction == "fma":
            return dtype
        if dtype is DType.F8E4M3FN and DType.F8E4M3FNUZ in self.dtypes:
            return DType.F8E4M3FNUZ
        return DType.I8 if dtype.is_unsigned and not self.takes_unsigned else dtype

    def packed(self, count: int) -> "MatrixUnit":
        """`count` instructions as one, with K permuted so that a lane's elements stay in a run."""

        def stretched(layout: LaneMap) -> LaneMap:
            return lambda lane, slot: (layout(lane, 0)[0], layout(lane, 0)[1] * count + slot)

        return replace(
            self,
            k=self.k * count,
            a_slots=self.a_slots * count,
            b_slots=self.b_slots * count,
            a=stretched(self.a),
            b=stretched(self.b),
        )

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


def mfma(size: int, k: int, dtypes: frozenset[DType], rate: float = 1) -> MatrixUnit:
    groups = 64 // size
    slots = k // groups
    run = min(slots, 16)  # a lane's 32 bytes are two runs

    def operand(lane: Any, slot: int) -> tuple[Any, Any]:
        return lane % size, (slot // run * groups + lane // size) * run + slot % run

    def result(lane: Any, slot: int) -> tuple[Any, Any]:
        return (slot // 4 * groups + lane // size) * 4 + slot % 4, lane % size

    sums = size * size // 64
    return MatrixUnit(
        "mfma", size, size, k, dtypes, slots, slots, sums, operand, operand, result, rate=rate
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


def _mma_sync(run: int, dtypes: frozenset[DType], rate: float = 1) -> MatrixUnit:
    """Two m16n8 instructions side by side, so that one ldmatrix feeds either operand.

    A register holds a `run` of elements from one of the four quarters of a matrix.
    """

    def quarters(run: int, down: int, across: int) -> LaneMap:
        return lambda lane, slot: (
            lane // 4 + slot // (run * down) % 2 * 8,
            (lane % 4 + slot // (run * across) % 2 * 4) * run + slot % run,
        )

    a, b, d = quarters(run, 1, 2), quarters(run, 2, 1), quarters(2, 1, 2)
    return MatrixUnit("mma.sync", 16, 16, 8 * run, dtypes, 4 * run, 4 * run, 8, a, b, d, rate=rate)


def _vector_unit(
    instruction: Literal["dot2", "dot4", "fma"], wave_size: int, k: int, dtypes: frozenset[DType]
) -> MatrixUnit:
    """Each lane multiplies one row by four columns, and reads all `k` elements of each."""
    return MatrixUnit(
        instruction, wave_size // 4, 16, k, dtypes, a_slots=k, b_slots=4 * k, d_slots=4,
        a=lambda lane, slot: (lane // 4, slot),
        b=lambda lane, slot: (lane % 4 + slot // k * 4, slot % k),
        d=lambda lane, slot: (lane // 4, lane % 4 + slot * 4),
    )  # fmt: skip


@cache  # a unit is equal only to itself
def fma_unit(wave_size: int) -> MatrixUnit:
    """Plain FMAs in a matrix unit's shape, for the types that a chip has no instruction for."""
    return _vector_unit("fma", wave_size, 4, NUMBERS)


DOT2 = _vector_unit("dot2", 32, 8, frozenset({DType.F16}))
"""RDNA2's `v_dot2c_f32_f16`. Eight elements of a row or a column are one 16-byte read."""
DOT4 = replace(_vector_unit("dot4", 32, 16, BYTES), rate=2)
"""RDNA2's `v_dot4c_i32_i8`."""


def _mfmas(k: int, dtypes: frozenset[DType], rate: float = 1) -> tuple[MatrixUnit, ...]:
    """The two shapes in which a lane holds equally much of an operand."""
    return mfma(16, k, dtypes, rate), mfma(32, k // 2, dtypes, rate)


_CDNA_FLOATS = (*_mfmas(16, HALVES), *_mfmas(4, SINGLES, 1 / 8))
CDNA2_UNITS = (*_CDNA_FLOATS, *_mfmas(16, BYTES))
CDNA3_UNITS = (*_CDNA_FLOATS, *_mfmas(32, BYTES, 2), *_mfmas(32, _ON_FNUZ, 2))
CDNA4_UNITS = (
    *(*_mfmas(32, HALVES), *_CDNA_FLOATS),
    *(*_mfmas(64, BYTES, 2), *_mfmas(32, BYTES)),
    *(*_mfmas(128, _OCP, 2), *_mfmas(32, _OCP)),
)
RDNA2_UNITS = (DOT2, DOT4)
RDNA3_UNITS = (WMMA_GFX11, replace(WMMA_GFX11, dtypes=BYTES, takes_unsigned=True))
RDNA4_UNITS = (WMMA_GFX12, replace(WMMA_GFX12, dtypes=BYTES | _OCP, takes_unsigned=True, rate=2))
AMPERE_UNITS = (_mma_sync(2, HALVES), replace(_mma_sync(4, BYTES, 2), takes_unsigned=True))
HOPPER_UNITS = (*AMPERE_UNITS, _mma_sync(4, _OCP))
