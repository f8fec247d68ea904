"""Loads and stores, each as wide as its offsets allow."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from rocfuse import mlir
from rocfuse.elements.convert import convert
from rocfuse.elements.index import Index, Mask, Var, constant, mask_of, never_holds
from rocfuse.elements.value import Value, register_type, select
from rocfuse.lowering.analysis.index_width import NARROW_BYTES
from rocfuse.lowering.backends.backend import BufferAddress, Pointer
from rocfuse.lowering.emit import buffers, lanes
from rocfuse.lowering.emit.thread import Thread
from rocfuse.mlir import ir
from rocfuse.targets.architectures import REGISTER_BYTES, VECTOR_BYTES
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import bounds, possibly, surely, symbols_in, terms_of

_GLOBAL, _LDS = 1, 3
_LARGEST_BUFFER = 2**44
_IMMEDIATE_BYTES = 4096
"""The constant offset that a global access can hold on every AMD target."""
SCALAR = lanes.lane_variable(1)
BufferLoads = Literal["never", "if masked", "always"]


def _stored(dtype: DType) -> DType:
    return DType.I8 if dtype.is_bool else dtype


def _memref_type(dtype: DType, size: int, space: int | ir.Attribute) -> ir.Type:
    space = mlir.i64(space) if isinstance(space, int) else space
    return ir.MemRefType.get([size], register_type(_stored(dtype)), memory_space=space)


def buffer_type(dtype: DType, size: int) -> ir.Type:
    """A bare pointer needs a static type, so a symbolic size is given as the most it can be."""
    return _memref_type(dtype, min(bounds(size)[1], _LARGEST_BUFFER), _GLOBAL)


def _index_constant(number: int) -> ir.Value:
    index = ir.IndexType.get()
    return mlir.create("arith.constant", (), index, value=ir.IntegerAttr.get(index, number))


@dataclass(frozen=True, eq=False)
class Memory:
    """A flat array in global memory or LDS. Offsets count elements and may use a lane variable."""

    thread: Thread
    memref: ir.Value
    dtype: DType
    size: int
    read_only: bool = False
    buffer_loads: BufferLoads = "never"
    is_nontemporal: bool = False
    skips_lanes: bool = False

    def load(self, offset: Index, lane: Var = SCALAR, mask: Mask = ()) -> Value:
        """Load, giving zero where `mask` fails. The result is a scalar if all lanes agree."""
        shared, own = lanes.split_mask(mask, lane)
        if not lanes.varies(lane, offset, *own):
            return self._load_element(offset, shared)

        def one_by_one() -> Value:
            return Value.join([self._load_element(*place) for place in _each(offset, lane, mask)])

        run = lanes.run_of(offset, lane)
        if run is None and (strands := lanes.strands_of(offset, lane)):
            return self._load_interleaved(offset, lane, mask, strands)
        if run is None or run.stride not in (0, 1):
            return one_by_one()

        def together(wanted: Mask = ()) -> Value:
            if run.stride == 0:
                return self._load_element(run.start, wanted).spread(lane.extent)
            return self.load_vector(run.start, lane.extent, wanted)

        zero = Value.constant(0, self.dtype, lane.extent)
        whole = mask_of(*lanes.for_all_lanes(mask, lane), *run.unbroken)
        is_all_or_none = not (own or run.unbroken or never_holds(whole))
        if is_all_or_none and self._takes_buffer(run.start, lane.extent, whole):
            return together(whole)
        self._prepare(run.start)
        otherwise = one_by_one if own or run.unbroken else lambda: zero
        return self.thread.branch(whole, [zero], lambda: [together()], lambda: [otherwise()])[0]

    def _load_interleaved(
        self, offset: Index, lane: Var, mask: Mask, strands: list[Index]
    ) -> Value:
        count, parts = len(strands), []
        short = lanes.lane_variable(lane.extent // count)
        for own in ({lane: strand} for strand in strands):
            wanted = mask_of(*(condition.substitute(own) for condition in mask))
            parts.append(self.load(offset.substitute(own), short, wanted).spread(short.extent))
        order = [n % count * short.extent + n // count for n in range(lane.extent)]
        return Value.join(parts).pick(order)

    def load_words(self, start: Index, count: int, mask: Mask) -> Value:
        """Load bytes as `count` words, since LLVM gives each byte of a vector its own register."""
        size, zero = count * REGISTER_BYTES, Value.constant(0, DType.UI32, count)

        def words(wanted: Mask = ()) -> Value:
            return self.load_vector(start, size, wanted).regrouped(DType.UI32)

        if not never_holds(mask) and self._takes_buffer(start, size, mask):
            return words(mask)
        self._prepare(start)
        return self.thread.branch(mask, [zero], lambda: [words()], lambda: [zero])[0]

    def store(self, value: Value, offset: Index, lane: Var = SCALAR, mask: Mask = ()) -> None:
        value = convert(value, self.dtype).spread(lane.extent)
        shared, own = lanes.split_mask(mask, lane)

        def one_by_one() -> None:
            for element, (place, wanted) in zip(value.elements(), _each(offset, lane, own)):
                with self.thread.when(wanted):
                    self.store_vector(element, place)

        with self.thread.when(shared):
            run = lanes.run_of(offset, lane)
            if run is None or possibly(run.stride != 1):
                one_by_one()
            else:
                whole = mask_of(*lanes.for_all_lanes(own, lane), *run.unbroken)
                self.thread.either(whole, lambda: self.store_vector(value, run.start), one_by_one)

    def load_vector(self, start: Index, count: int, mask: Mask = ()) -> Value:
        """Only a buffer load can take a mask."""
        if count == 1:
            return self._load_element(start, mask)
        self._note(start, count)
        parts, stored = [], _stored(self.dtype)
        for place, width in self._pieces(start, count):
            if mask or self._takes_buffer(start, count, ()):
                parts.append(self._load_from_buffer(place, width, mask))
                continue
            operands, result = [self.memref, self.address(place)], register_type(stored, width)
            hints = {"nontemporal": ir.BoolAttr.get(True)} if self.is_nontemporal else {}
            alignment = self._alignment(place, width)
            loaded = mlir.create("vector.load", operands, result, alignment=alignment, **hints)
            parts.append(Value(loaded, stored, width))
        return convert(Value.join(parts), self.dtype)

    def load_transposed(self, start: Index) -> Value:
        """Eight neighbouring lanes each name a row of an 8x8 matrix, and each get a column."""
        self._note(start, VECTOR_BYTES // self.dtype.bytes)
        return self.thread.backend.load_transposed(self.pointer(start))

    def copy(self, start: Index, mask: Mask, lds: "Memory", cell: Index) -> None:
        """Start a load straight to LDS, which writes zeros where `mask` fails."""
        thread, backend, target = self.thread, self.thread.backend, self.thread.architecture
        count, first = target.copy_bytes // self.dtype.bytes, cell
        self._note(start, count)
        if target.copies_in_lane_order:
            first_lane = thread.uniform_wave() * target.wave_size
            first = cell.substitute(dict.fromkeys(thread.id.variables, first_lane))
        if self._takes_buffer(start, count, mask):
            backend.copy_from_buffer(self._buffer_address(start, mask), lds.pointer(first))
        elif backend.copies_take_masks and mask:
            backend.copy(self.pointer(start), lds.pointer(first), thread.holds(mask))
        else:
            thread.either(
                mask,
                lambda: backend.copy(self.pointer(start), lds.pointer(first), None),
                lambda: lds.store_vector(Value.constant(0, self.dtype, count), cell),
            )

    def store_vector(self, value: Value, start: Index) -> None:
        self._note(start, value.lanes)
        value = convert(value, _stored(self.dtype))
        if value.lanes == 1:
            mlir.create("memref.store", [value.ssa, self.memref, self.address(start)])
            return
        for place, width in self._pieces(start, value.lanes):
            part = value.slice((place - start).constant, width)
            operands = [part.ssa, self.memref, self.address(place)]
            mlir.create("vector.store", operands, alignment=self._alignment(place, width))

    def pointer(self, offset: Index) -> Pointer:
        return Pointer(self.memref, self.address(offset), _stored(self.dtype))

    def address(self, offset: Index) -> ir.Value:
        """The constant is added last, at full width, so that it can become an immediate."""
        immediate = terms_of(offset.constant).get((), 0)
        if offset == constant(immediate):
            return _index_constant(immediate)
        if self._takes_narrow(offset):
            # The register is unsigned, so it holds whatever could leave it below zero.
            immediate %= _IMMEDIATE_BYTES // self.dtype.bytes
            immediate = immediate if surely(offset.low >= immediate) else 0
            base = self._narrow_index(offset - immediate)
        else:
            varying = offset - immediate
            base = self.thread.once((varying, "address"), lambda: self._as_index(varying))
        if immediate == 0:
            return base
        return mlir.create("arith.addi", [base, _index_constant(immediate)], base.type)

    def _note(self, start: Index, count: int) -> None:
        """Every access must come here, or a phase that depends on it could run too early."""
        self.thread.reach.note_access(self.memref, start, count)

    def _takes_buffer(self, start: Index, count: int, mask: Mask) -> bool:
        """An address that all lanes share is left alone, since the scalar unit can load that."""
        is_allowed = self.buffer_loads == "always" or (self.buffer_loads == "if masked" and mask)
        return (
            bool(is_allowed)
            and not self.thread.is_uniform(start)
            and buffers.can_reach(self.thread, start, _stored(self.dtype), count)
        )

    def _load_from_buffer(self, start: Index, count: int, mask: Mask) -> Value:
        load, stored = self.thread.backend.load_from_buffer, _stored(self.dtype)
        address = self._buffer_address(start, mask)
        if self.skips_lanes and stored.bits == 16 and count > 2:
            # LLVM trims the unused lanes, and then aborts if it is left with three halves.
            return load(address, DType.I32, count // 2).regrouped(stored)
        return load(address, stored, count)

    def _buffer_address(self, start: Index, mask: Mask) -> BufferAddress:
        dtype = _stored(self.dtype)
        return buffers.address_of(self.thread, self.memref, start, dtype, mask, self.is_nontemporal)

    def _prepare(self, offset: Index) -> None:
        """Sum an offset ahead of a branch, where it can be shared and hoisted."""
        if self._takes_narrow(offset):
            # LLVM finds the scalar base only if the widening stays in the block of the access.
            self.thread.number(offset, DType.I32)
        else:
            self.address(offset)

    def _address_or_zero(self, offset: Index, wanted: Value) -> ir.Value:
        if self._takes_narrow(offset):
            return self._narrow_index(offset, wanted)
        choices = [wanted.ssa, self.address(offset), _index_constant(0)]
        return mlir.create("arith.select", choices, ir.IndexType.get())

    @cached_property
    def _has_scalar_base(self) -> bool:
        is_global: bool = self.memref.type.memory_space == mlir.i64(_GLOBAL)
        return is_global and self.thread.backend.has_scalar_base

    def _takes_narrow(self, offset: Index) -> bool:
        """Whether the access can be AMD's scalar base plus a 32-bit register of bytes."""
        if not self._has_scalar_base:
            return False
        reach = NARROW_BYTES // self.dtype.bytes
        return surely(offset.high < reach) or self.thread.scalars.is_small(self.size <= reach)

    def _narrow_index(self, offset: Index, wanted: Value | None = None) -> ir.Value:
        """The index is right for any `offset` in the buffer, however far its bounds overshoot."""
        number = self.thread.number(offset, DType.I32)
        if wanted is not None:
            # Hidden from the optimiser, which would drop the `&` before the back end could use it.
            number = self.thread.backend.opaque(select(wanted, number, 0))
        if self.dtype.bytes > 1:
            # No bit changes, but LLVM learns that the offset in bytes fits in the register too.
            number &= NARROW_BYTES // self.dtype.bytes - 1
        return mlir.create("arith.index_castui", [number.ssa], ir.IndexType.get())

    def _as_index(self, offset: Index) -> ir.Value:
        cast = "arith.index_cast" if possibly(offset.low < 0) else "arith.index_castui"
        return mlir.create(cast, [self.thread.number(offset).ssa], ir.IndexType.get())

    def _load_element(self, offset: Index, mask: Mask) -> Value:
        key = (self, offset, mask)
        known: Value | None = self.thread.recall(key)
        if known is not None:
            return known
        if never_holds(mask):
            return Value.constant(0, self.dtype)
        self._note(offset, 1)
        if self._takes_buffer(offset, 1, mask):
            address = self._buffer_address(offset, mask)
            loaded = self.thread.backend.load_from_buffer(address, _stored(self.dtype), 1)
            element = convert(loaded, self.dtype)
        else:
            element = self._load_through_pointer(offset, mask)
        if self.read_only:
            self.thread.remember(key, element)
        return element

    def _load_through_pointer(self, offset: Index, mask: Mask) -> Value:
        if mask and symbols_in(self.size) and possibly(self.size < 1):  # there may be no element 0
            zeros = [Value.constant(0, self.dtype)]
            return self.thread.branch(
                mask, zeros, lambda: [self._load_element(offset, ())], lambda: zeros
            )[0]
        # Reading element 0 instead needs no branch, so that a gather's loads overlap.
        wanted = self.thread.holds(mask) if mask else None
        address = self.address(offset) if wanted is None else self._address_or_zero(offset, wanted)
        stored = _stored(self.dtype)
        loaded = mlir.create("memref.load", [self.memref, address], register_type(stored))
        element = convert(Value(loaded, stored), self.dtype)
        return element if wanted is None else select(wanted, element, 0)

    def _pieces(self, start: Index, count: int) -> list[tuple[Index, int]]:
        width = min(count, VECTOR_BYTES // self.dtype.bytes)
        return [(start + first, width) for first in range(0, count, width)]

    def _alignment(self, start: Index, width: int) -> ir.Attribute:
        return mlir.i64(math.gcd(start.alignment, width) * self.dtype.bytes)


def _each(offset: Index, lane: Var, mask: Mask) -> list[tuple[Index, Mask]]:
    return [
        (lanes.at_lane(offset, lane, number), lanes.mask_at_lane(mask, lane, number))
        for number in range(lane.extent)
    ]


@dataclass(frozen=True)
class LoadPolicy:
    """How a kernel reads its arguments, on a target that has the choice."""

    buffer_loads: BufferLoads = "if masked"
    nontemporal: frozenset[int] = frozenset()
    """The arguments that are not worth keeping in the cache."""
    skips_lanes: bool = False
    """Whether it may use only some of the elements of a vector."""

    @staticmethod
    def of(switch: int, nontemporal: frozenset[int] = frozenset()) -> "LoadPolicy":
        """The policy that a config's `useBufferOps` asks for."""
        return LoadPolicy("always" if switch else "never", nontemporal)

    def applied(self, argument: Memory, number: int) -> Memory:
        thread = argument.thread
        return replace(
            argument,
            read_only=True,
            buffer_loads=self.buffer_loads if thread.architecture.has_buffer_loads else "never",
            is_nontemporal=number in self.nontemporal,
            skips_lanes=self.skips_lanes,
        )


class Lds:
    """A workgroup's shared memory: one block of bytes, which views may divide or reuse."""

    def __init__(self, thread: Thread, module: ir.Operation, size: int) -> None:
        self.thread = thread
        self.is_dynamic = size > thread.backend.most_static_lds
        self.size = size
        if self.is_dynamic:
            space = ir.Attribute.parse("#gpu.address_space<workgroup>")
            block = _memref_type(DType.I8, ir.ShapedType.get_dynamic_size(), space)
            self.bytes = mlir.create("gpu.dynamic_shared_memory", (), block)
            return
        block = _memref_type(DType.I8, size, _LDS)
        with ir.InsertionPoint.at_block_begin(mlir.body_of(module)):
            mlir.create(
                "memref.global",
                sym_name=ir.StringAttr.get("rocfuse_lds"),
                sym_visibility=ir.StringAttr.get("private"),
                type=ir.TypeAttr.get(block),
                initial_value=ir.UnitAttr.get(),
                alignment=mlir.i64(128),
            )
        name = {"name": ir.FlatSymbolRefAttr.get("rocfuse_lds")}
        self.bytes = ir.Operation.create("memref.get_global", [block], [], name).result

    def view(self, start_byte: int, dtype: DType, size: int) -> Memory:
        array = _memref_type(dtype, size, self.bytes.type.memory_space)
        memref = mlir.create("memref.view", [self.bytes, _index_constant(start_byte)], array)
        return Memory(self.thread, memref, dtype, size)
