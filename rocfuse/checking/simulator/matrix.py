"""Matrix instructions: D[i, j] = C[i, j] + sum over k of A[i, k] * B[k, j], across one wave.

The layouts are from AMD's CDNA and RDNA ISA guides and NVIDIA's PTX ISA. They must not be derived
from the lowering's tables, or a wrong table would agree with itself.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rocfuse.checking.simulator.batch import Batch
from rocfuse.checking.simulator.chips import Chip, Family
from rocfuse.checking.simulator.faults import Unsupported, Violation, first_true
from rocfuse.checking.simulator.rounding import BF16, widen
from rocfuse.checking.simulator.semantics import (
    Effect,
    Meaning,
    Rule,
    integer_attribute,
    integers_attribute,
)
from rocfuse.checking.simulator.values import NumpyType, spread, type_of, unsigned
from rocfuse.datatypes import Array
from rocfuse.mlir import ir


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
_CDNA1, _CDNA4 = (Family.CDNA1,), (Family.CDNA4,)
_FROM_CDNA2 = (Family.CDNA2, Family.CDNA3, Family.CDNA4)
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
    _amd(
        "wmma",
        (Family.RDNA3,),
        _HALVES,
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
    Instruction(
        "nvgpu.mma.sync",
        (Family.NVIDIA,),
        _HALVES,
        a=Layout("i2 i1 i0 k2 k1", "k3 i3 k0"),
        b=Layout("j2 j1 j0 k2 k1", "k3 k0"),
        d=Layout("i2 i1 i0 j2 j1", "i3 j0"),
    ),
)


@dataclass(frozen=True)
class _Assemble:
    """Turns an operand into one f32 matrix for each wave: (workgroup, wave, k, i or j).

    The rows of A and the columns of B are put in the order in which D's registers hold them, so
    that the product needs little rearranging.
    """

    layout: Layout
    order: tuple[str, ...]

    @cached_property
    def _axes(self) -> list[int]:
        names = [*self.layout.item.split(), "workgroup", "wave", *self.layout.lane.split()]
        depth = sorted(self.layout.bits_of("k"), reverse=True)
        wanted = ["copy", "workgroup", "wave", *depth, *self.order]
        return [names.index(name) for name in wanted if name in names]

    def __call__(self, value: Array) -> Array:
        items, lane_bits = self.layout.items, len(self.layout.lane.split())
        groups, threads = value.shape[1], max(value.shape[2], 1 << lane_bits)
        if value.shape[2] > 1 and threads % (1 << lane_bits) or 1 < value.shape[2] < threads:
            # A partial wave, which the instruction refuses if it is active.
            threads += -threads % (1 << lane_bits)
            value = value.take(np.arange(threads), axis=2, mode="clip")
        waves = threads >> lane_bits
        split = (2,) * (items.bit_length() - 1) + (groups, waves) + (2,) * lane_bits
        bits = spread(value, (items, groups, threads)).reshape(split).transpose(self._axes)
        if "copy" in self.layout.bits:
            bits = bits[0]
        return widen(bits.reshape(groups, waves, -1, 1 << len(self.order)))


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
            and c.dtype == np.float32
        ):
            return known
    types = ", ".join(str(operand.type) for operand in op.operands)
    size = "x".join(map(str, shape))
    raise Unsupported(f"{chip.name} has no {size} matrix instruction for {types}")


def _require_equal_halves(batch: Batch, name: str, value: Array) -> None:
    halves = unsigned(batch.by_wave(value))
    if (differs := halves[..., :16] != halves[..., 16:]).any():
        differs = differs & batch.by_wave(batch.active)[..., 16:]
        if differs.any():
            _, group, wave, lane = first_true(differs)
            problem = f"operand {name} differs from that of lane {lane}, which it must repeat"
            raise Violation(problem, group, wave * 32 + 16 + lane)


def _multiply(op: ir.Operation, chip: Chip) -> Meaning:
    instruction = _find(op, chip)
    d = instruction.d
    rows, columns = d.bits_of("i"), d.bits_of("j")
    names = ["workgroup", "wave", *rows, *columns]
    axes = [names.index(name) for name in (*d.item.split(), "workgroup", "wave", *d.lane.split())]
    split = (2,) * len(d.bits)
    is_repeated = "copy" in instruction.a.bits

    def multiply(batch: Batch, a: Array, b: Array, raw_a: Array, raw_b: Array, c: Array) -> Array:
        waves = batch.whole_waves()
        if is_repeated:
            _require_equal_halves(batch, "A", raw_a)
            _require_equal_halves(batch, "B", raw_b)
        if batch.counters is not None:
            batch.counters.matrix_instructions += waves
        product = np.matmul(a.swapaxes(2, 3), b)
        outer = product.shape[:2]
        held = product.reshape(outer + split).transpose(axes).reshape(d.items, *outer, -1)
        return batch.from_waves(np.add(held, batch.by_wave(c), order="C"))

    conversions = _Assemble(instruction.a, tuple(rows)), _Assemble(instruction.b, tuple(columns))
    return Effect(multiply, conversions)


RULES: dict[str, Rule] = {instruction.op: _multiply for instruction in INSTRUCTIONS}
