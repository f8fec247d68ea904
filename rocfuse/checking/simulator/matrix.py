"""Matrix instructions: D[i, j] = C[i, j] + sum over k of A[i, k] * B[k, j], across one wave.

The layouts are from AMD's CDNA and RDNA ISA guides and NVIDIA's PTX ISA. They must not be derived
from the lowering's tables, or a wrong table would agree with itself.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.chips import Chip, Family
from rocfuse.checking.simulator.faults import Unsupported, Violation, first_true
from rocfuse.checking.simulator.moves import reinterpret
from rocfuse.checking.simulator.rounding import BF16, flush_denormals, widen
from rocfuse.checking.simulator.semantics import (
    Effect,
    Meaning,
    Pure,
    Rule,
    integer_attribute,
    integers_attribute,
)
from rocfuse.checking.simulator.values import NumpyType, all_items, type_of, unsigned
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array, DType


@dataclass(frozen=True)
class Layout:
    """Which bit of which matrix index each bit of the lane and item numbers is, highest first.

    With lane "k3 k2 i3 i2 i1 i0" and item "k1 k0", item v of lane l is A[l % 16, l // 16 * 4 + v].
    A lane bit "copy" selects between lanes that must hold the same data.
    """

    lane: str
    item: str

    @cached_property
    def bits(self) -> list[str]:
        return [*self.item.split(), *self.lane.split()]

    @cached_property
    def items(self) -> int:
        return 1 << len(self.item.split())

    def bits_of(self, index: str) -> list[str]:
        return [bit for bit in self.bits if bit[0] == index]

    def transposed(self) -> "Layout":
        """B's layout, on a unit where it mirrors A's."""
        return Layout(self.lane.replace("i", "j"), self.item.replace("i", "j"))


@dataclass(frozen=True)
class Instruction:
    op: str
    families: tuple[Family, ...]
    dtypes: tuple[NumpyType, ...]
    a: Layout
    b: Layout
    d: Layout

    @cached_property
    def shape(self) -> tuple[int, ...]:
        indices = (self.d, "i"), (self.d, "j"), (self.a, "k")
        return tuple(1 << len(layout.bits_of(index)) for layout, index in indices)


def _amd(
    op: str, families: tuple[Family, ...], dtypes: tuple[NumpyType, ...], a: Layout, d: Layout
) -> Instruction:
    return Instruction(f"amdgpu.{op}", families, dtypes, a, a.transposed(), d)


_F32, _F16 = (np.dtype(np.float32),), (np.dtype(np.float16),)
_HALVES = (*_F16, BF16)
_I8 = (np.dtype(np.int8),)
_OCP = _E4M3, _E5M2 = DType.F8E4M3FN.numpy, DType.F8E5M2.numpy
_FNUZ = DType.F8E4M3FNUZ.numpy, DType.F8E5M2FNUZ.numpy
_CDNA1, _CDNA3, _CDNA4 = (Family.CDNA1,), (Family.CDNA3,), (Family.CDNA4,)
_FROM_CDNA2 = (Family.CDNA2, Family.CDNA3, Family.CDNA4)
_UP_TO_CDNA2 = (Family.CDNA1, Family.CDNA2)
_D16 = Layout("i3 i2 j3 j2 j1 j0", "i1 i0")
_D32 = Layout("i2 j4 j3 j2 j1 j0", "i4 i3 i1 i0")

INSTRUCTIONS = (
    _amd("mfma", _CDNA1 + _FROM_CDNA2, _F32, Layout("k1 k0 i3 i2 i1 i0", ""), _D16),
    _amd("mfma", _CDNA1 + _FROM_CDNA2, _F32, Layout("k0 i4 i3 i2 i1 i0", ""), _D32),
    _amd("mfma", _CDNA1, _F16, Layout("k3 k2 i3 i2 i1 i0", "k1 k0"), _D16),
    _amd("mfma", _CDNA1, _F16, Layout("k2 i4 i3 i2 i1 i0", "k1 k0"), _D32),
    _amd("mfma", _FROM_CDNA2, _HALVES, Layout("k3 k2 i3 i2 i1 i0", "k1 k0"), _D16),
    _amd("mfma", _FROM_CDNA2, _HALVES, Layout("k2 i4 i3 i2 i1 i0", "k1 k0"), _D32),
    _amd("mfma", _CDNA4, _HALVES, Layout("k4 k3 i3 i2 i1 i0", "k2 k1 k0"), _D16),
    _amd("mfma", _CDNA4, _HALVES, Layout("k3 i4 i3 i2 i1 i0", "k2 k1 k0"), _D32),
    _amd("mfma", _UP_TO_CDNA2, _I8, Layout("k3 k2 i3 i2 i1 i0", "k1 k0"), _D16),
    _amd("mfma", _UP_TO_CDNA2, _I8, Layout("k2 i4 i3 i2 i1 i0", "k1 k0"), _D32),
    _amd("mfma", _CDNA3, _I8 + _FNUZ, Layout("k4 k3 i3 i2 i1 i0", "k2 k1 k0"), _D16),
    _amd("mfma", _CDNA3, _I8 + _FNUZ, Layout("k3 i4 i3 i2 i1 i0", "k2 k1 k0"), _D32),
    _amd("mfma", _CDNA4, _I8 + _OCP, Layout("k4 k3 i3 i2 i1 i0", "k2 k1 k0"), _D16),
    _amd("mfma", _CDNA4, _I8 + _OCP, Layout("k3 i4 i3 i2 i1 i0", "k2 k1 k0"), _D32),
    _amd("mfma", _CDNA4, _OCP, Layout("k5 k4 i3 i2 i1 i0", "k6 k3 k2 k1 k0"), _D16),
    _amd("mfma", _CDNA4, _OCP, Layout("k4 i4 i3 i2 i1 i0", "k5 k3 k2 k1 k0"), _D32),
    _amd("mfma", _CDNA4, _I8, Layout("k5 k4 i3 i2 i1 i0", "k3 k2 k1 k0"), _D16),
    _amd("mfma", _CDNA4, _I8, Layout("k4 i4 i3 i2 i1 i0", "k3 k2 k1 k0"), _D32),
    _amd(
        "wmma",
        (Family.RDNA3,),
        _HALVES + _I8,
        a=Layout("copy i3 i2 i1 i0", "k3 k2 k1 k0"),
        d=Layout("i0 j3 j2 j1 j0", "i3 i2 i1"),
    ),
    _amd(
        "wmma",
        (Family.RDNA4,),
        _HALVES,
        a=Layout("k2 i3 i2 i1 i0", "k3 k1 k0"),
        d=Layout("i3 j3 j2 j1 j0", "i2 i1 i0"),
    ),
    _amd(
        "wmma",
        (Family.RDNA4,),
        _I8 + _OCP,
        a=Layout("k3 i3 i2 i1 i0", "k2 k1 k0"),
        d=Layout("i3 j3 j2 j1 j0", "i2 i1 i0"),
    ),
    Instruction(
        "nvgpu.mma.sync",
        (Family.NVIDIA,),
        _HALVES,
        a=Layout("i2 i1 i0 k2 k1", "k3 i3 k0"),
        b=Layout("j2 j1 j0 k2 k1", "k3 k0"),
        d=Layout("i2 i1 i0 j2 j1", "i3 j0"),
    ),
)

_MMA_OF_BYTES = Instruction(
    "llvm.nvvm.mma.m16n8k32.row.col",
    (Family.NVIDIA,),
    _I8,
    a=Layout("i2 i1 i0 k3 k2", "k4 i3 k1 k0"),
    b=Layout("j2 j1 j0 k3 k2", "k4 k1 k0"),
    d=Layout("i2 i1 i0 j2 j1", "i3 j0"),
)
_MMA_ELEMENTS: dict[str, tuple[DTypeLike, DTypeLike]] = {
    "s8": (np.int8, np.int8),
    "u8": (np.uint8, np.uint8),
    "s8.u8": (np.int8, np.uint8),
    "u8.s8": (np.uint8, np.int8),
    "f32.e4m3.e4m3.f32": (_E4M3, _E4M3),
    "f32.e5m2.e5m2.f32": (_E5M2, _E5M2),
}
"""The types of A and B, by the end of the intrinsic's name."""


class _Operand(NamedTuple):
    matrices: Array
    """The result is f32, with the axes (workgroup, wave, k, i or j)."""
    unequal_copies: Array | None
    """If any lane's copy differs, this flags them by (workgroup, wave, lane of a half-wave)."""


@dataclass(frozen=True)
class _Assemble:
    """Turns A or B into one matrix for each wave."""

    layout: Layout
    order: tuple[str, ...]
    """The bits of i or j as D's registers hold them, so that the product needs little moving."""
    flushes: bool
    element: DTypeLike
    """What the operand's bits stand for, since a register's type does not say it all."""

    @cached_property
    def _axes(self) -> list[int]:
        names = [*self.layout.item.split(), "workgroup", "wave", *self.layout.lane.split()]
        depth = sorted(self.layout.bits_of("k"), reverse=True)
        wanted = ["copy", "workgroup", "wave", *depth, *self.order]
        return [names.index(name) for name in wanted if name in names]

    def __call__(self, value: Array) -> _Operand:
        items, lane_bits = self.layout.items, len(self.layout.lane.split())
        groups, waves = value.shape[1], math.ceil(value.shape[2] / 2**lane_bits)
        if value.shape[2] % 2**lane_bits:  # the same in all lanes, or with a partial wave
            value = value.take(np.arange(waves << lane_bits), axis=2, mode="clip")
        split = (2,) * (items.bit_length() - 1) + (groups, waves) + (2,) * lane_bits
        bits = all_items(value, items).reshape(split).transpose(self._axes)
        unequal_copies = None
        if "copy" in self.layout.bits:
            bits, copy = bits
            if (differs := unsigned(bits) != unsigned(copy)).any():
                halves = differs.reshape(groups, waves, -1, 1 << len(self.order)).any(axis=2)
                unequal_copies = halves[..., self._positions_of_lanes()]
        if value.itemsize == 1:  # one instruction's integer sums are under 2^24, and so exact
            bits = bits.view(self.element).astype(np.float32)
        matrices = widen(bits).reshape(groups, waves, -1, 1 << len(self.order))
        if self.flushes:
            matrices = flush_denormals(matrices, 2.0**-126 if value.dtype == BF16 else 2.0**-14)
        return _Operand(matrices, unequal_copies)

    def _positions_of_lanes(self) -> Array:
        positions = np.arange(1 << len(self.order)).reshape((2,) * len(self.order))
        by_lane = [self.order.index(bit) for bit in self.layout.lane.split() if bit != "copy"]
        return positions.transpose(by_lane).ravel()


def _find(op: ir.Operation, chip: Chip) -> Instruction:
    if "mmaShape" in op.attributes:
        shape = tuple(integers_attribute(op, "mmaShape"))
    else:
        shape = tuple(integer_attribute(op, name) for name in "mnk")
    modified = (
        integer_attribute(op, "blocks", 1) != 1
        or any(integer_attribute(op, name) for name in ("cbsz", "abid", "subwordOffset"))
        or any(name in op.attributes for name in ("negateA", "negateB", "negateC", "clamp"))
        or any(name in op.attributes for name in ("reducePrecision", "tf32Enabled"))
        or ("blgp" in op.attributes and "none" not in str(op.attributes["blgp"]))
    )
    if modified:
        raise Unsupported("several blocks, broadcasts and other modifiers are not supported")
    a, b, c = map(type_of, op.operands)
    for known in INSTRUCTIONS:
        if (
            (known.op, known.shape) == (op.name, shape)
            and chip.family in known.families
            and (a.count, b.count, c.count) == (known.a.items, known.b.items, known.d.items)
            and a.dtype == b.dtype
            and a.dtype in known.dtypes
            and c.dtype == (np.float32 if a.is_float else np.int32)
        ):
            return known
    types = ", ".join(str(operand.type) for operand in op.operands)
    size = "x".join(map(str, shape))
    raise Unsupported(f"{chip.name} has no {size} matrix instruction for {types}")


def _require_equal_copies(batch: Batch, name: str, unequal: Array) -> None:
    if (unequal := unequal & batch.by_wave(batch.active)[0, ..., 16:]).any():
        group, wave, lane = first_true(unequal)
        problem = f"operand {name} differs from that of lane {lane}, which it must repeat"
        raise Violation(problem, group, wave * 32 + 16 + lane)


def _multiply(op: ir.Operation, chip: Chip) -> Meaning:
    dtype = type_of(op.operands[0]).dtype
    a, b = (np.uint8 if f"unsigned{name}" in op.attributes else dtype for name in "AB")
    return _product(_find(op, chip), chip, a, b)


def _mma_of_bytes(op: ir.Operation, chip: Chip) -> Meaning:
    """Its operands are single registers: four of A, two of B and four of C."""
    if not chip.is_nvidia:
        raise Unsupported(f"{chip.name} has no such instruction")
    elements = _MMA_ELEMENTS[op.attributes["intrin"].value.removeprefix(f"{_MMA_OF_BYTES.op}.")]
    product = _product(_MMA_OF_BYTES, chip, *elements)

    def multiply(batch: Batch, *registers: Array) -> Any:
        *words, c = (np.concatenate(np.broadcast_arrays(*registers[x])) for x in np.s_[:4, 4:6, 6:])
        pairs = zip(filter(None, product.conversions), words)
        a, b = (assemble(reinterpret(x, len(x), _I8[0])) for assemble, x in pairs)
        return product.function(batch, a, b, c)

    return Effect(multiply)


def _product(instruction: Instruction, chip: Chip, left: DTypeLike, right: DTypeLike) -> Effect:
    d = instruction.d
    rows, columns = d.bits_of("i"), d.bits_of("j")
    names = ["workgroup", "wave", *rows, *columns]
    axes = [names.index(name) for name in (*d.item.split(), "workgroup", "wave", *d.lane.split())]
    split = (2,) * len(d.bits)
    # The MI200's 16-bit matrix instructions take denormals for zero, in and out.
    flushes = chip.family is Family.CDNA2 and instruction.dtypes == _HALVES

    def multiply(batch: Batch, a: _Operand, b: _Operand, c: Array) -> Array:
        waves = batch.whole_waves()
        for name, operand in ("A", a), ("B", b):
            if operand.unequal_copies is not None:
                _require_equal_copies(batch, name, operand.unequal_copies)
        if batch.counters is not None:
            batch.counters.matrix_instructions += waves
        product = np.matmul(a.matrices.swapaxes(2, 3), b.matrices).astype(c.dtype, copy=False)
        outer = product.shape[:2]
        held = product.reshape(outer + split).transpose(axes).reshape(d.items, *outer, -1)
        total = batch.from_waves(np.add(held, batch.by_wave(c), order="C"))
        return flush_denormals(total) if flushes else total

    a = _Assemble(instruction.a, tuple(rows), flushes, left)
    b = _Assemble(instruction.b, tuple(columns), flushes, right)
    return Effect(multiply, (a, b))


def _dot2(a: Array, b: Array, c: Array) -> Array:
    """The products are exact in f32. Each sum is rounded, in the order of the guide's formula."""
    products = a * b
    return np.asarray(products[:1] + products[-1:] + c)


def _fdot2(op: ir.Operation, chip: Chip) -> Meaning:
    """A dot product within one lane stands in for a matrix instruction on RDNA2."""
    if chip.family is Family.CDNA2:
        raise Unsupported(f"it flushes subnormals on {chip.name}, which is not modelled")
    if integer_attribute(op, "clamp"):
        raise Unsupported("clamping is not supported")
    return Pure(_dot2, (widen, widen))


def _signed_bytes(words: Array) -> Array:
    return np.concatenate([words << shift >> 24 for shift in (24, 16, 8, 0)])


def _sdot4(op: ir.Operation, chip: Chip) -> Meaning:
    if integer_attribute(op, "clamp"):
        raise Unsupported("clamping is not supported")
    return Pure(
        lambda a, b, c: (a * b).sum(axis=0, dtype=np.int32, keepdims=True) + c,
        (_signed_bytes, _signed_bytes),
    )


RULES: dict[str, Rule] = {"rocdl.fdot2": _fdot2, "rocdl.sdot4": _sdot4}
RULES |= {x.op: _multiply for x in INSTRUCTIONS}
RULES |= {f"{_MMA_OF_BYTES.op}.{types}": _mma_of_bytes for types in _MMA_ELEMENTS}
