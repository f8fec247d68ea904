"""A lowered kernel's body as a phase: on a tile and arguments from elsewhere, and with a wait.

What makes one launch faster than many is the work that moves in front of the wait: loading
weights, and converting them, while the phase before is still running.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.elements.value import Value, register_type
from rocfuse.lowering.emit.memory import Lds
from rocfuse.lowering.emit.thread import Thread
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType

_LDS = ("memref.get_global", "gpu.dynamic_shared_memory")
_LOADS = ("memref.load", "vector.load", "amdgpu.global_transpose_load", "rocdl.raw.ptr.buffer.load")
_STORES = ("memref.store", "vector.store")
_COPIES = (
    "nvgpu.device_async_copy",
    "rocdl.global.load.async.lds",
    "rocdl.raw.ptr.buffer.load.async.lds",
)
_PURE_DIALECTS = ("arith.", "math.", "vector.")
_PURE = (
    *("scf.if", "scf.yield", "memref.view", "memref.extract_aligned_pointer_as_index"),
    *("llvm.inttoptr", "llvm.getelementptr", "llvm.bitcast", "llvm.inline_asm"),
    *("rocdl.readfirstlane", "rocdl.make.buffer.rsrc"),
)
_LANDMARKS = ("gpu.barrier", "scf.for", "scf.while")
"""No write to LDS moves past these, and a load only if there are registers to spare."""


Wait = Callable[[bool], None]
"""Emits the wait for earlier phases, given whether the tile has any work."""


@dataclass(frozen=True)
class Member:
    """A kernel that becomes a phase. Its arguments are known by their positions."""

    target_ir: str
    threads: int
    settled: Container[int]
    passed: dict[int, list[int]]
    """For some arguments, the numbers of the passed buffers that they may be."""
    spare_registers: int


class PhaseBody:
    """It takes the ops out of the member's `function`, and puts them at the insertion point."""

    def __init__(self, function: ir.Operation, member: Member, thread: Thread) -> None:
        self._function, self._member, self._thread = function, member, thread
        self._spare = member.spare_registers
        self._late: set[ir.Value] = set()
        """The buffers that may not be touched before the wait."""
        self._varying: set[ir.Value] = set()
        """What may differ among the threads of a workgroup."""
        self._loaded: set[ir.Value] = set()
        """What has been loaded early, or computed from that."""
        self._computed: list[ir.Value] = []

    @property
    def argument_types(self) -> list[ir.Type]:
        return [argument.type for argument in mlir.body_of(self._function).arguments]

    def bind(self, arguments: Sequence[ir.Value], tile: Value, lds: Lds) -> None:
        for number, (old, new) in enumerate(zip(mlir.body_of(self._function).arguments, arguments)):
            old.replace_all_uses_with(new)
            if number not in self._member.settled and not isinstance(new.type, ir.IntegerType):
                self._late.add(new)
        # Neither of these changes a value. They tell LLVM the ranges that the kernel had declared.
        own = self._thread.number(self._thread.id).apply("arith.remui", self._member.threads)
        if (grid := self._function.attributes.get("known_grid_size")) is not None:
            tile = tile.apply("arith.minui", grid[0] - 1)
        ids = (mlir.create("arith.index_castui", [x.ssa], ir.IndexType.get()) for x in (tile, own))
        given = dict(zip(("gpu.block_id", "gpu.thread_id"), ids)) | dict.fromkeys(_LDS, lds.bytes)
        self._varying.add(given["gpu.thread_id"])
        for op in mlir.ops_within(self._function):
            if op.name in given:
                op.result.replace_all_uses_with(given[op.name])
                op.erase()
            elif op.name == "memref.view":
                view, space = op.result.type, lds.bytes.type.memory_space
                op.result.set_type(ir.MemRefType.get(view.shape, view.element_type, None, space))

    def emit(self, wait: Wait) -> None:
        self._emit(mlir.body_of(self._function), wait)

    def _emit(self, block: ir.Block, wait: Wait) -> None:
        thread, rest = self._thread, self._hoist(mlir.ops_in(block)[:-1])
        if len(rest) == 1 and self._picks_tiles(guard := rest[0]):
            has_work = thread.as_mask(Value(guard.operands[0], DType.I1))
            inside = mlir.body_of(guard)
            thread.either(has_work, lambda: self._emit(inside, wait), lambda: wait(False))
            return
        self._pin(rest)
        wait(True)
        _move(rest)

    def _hoist(self, ops: Sequence[ir.Operation]) -> list[ir.Operation]:
        """Emit the ops that need not follow the wait, and return the others."""
        blocked, is_past_a_landmark = set(self._late), False
        movable: list[tuple[ir.Operation, set[ir.Value], bool]] = []
        for op in ops:
            inner = mlir.ops_within(op)
            used = {value for x in inner for value in x.operands}
            is_past_a_landmark |= any(x.name in _LANDMARKS or _reads_lds(x) for x in inner)
            loads = any(x.name in _LOADS for x in inner)
            can_move = blocked.isdisjoint(used) and all(map(_is_movable, inner))
            if can_move and is_past_a_landmark:
                can_move = not any(map(_writes, inner)) and (not loads or self._afford(op.results))
            if not self._varying.isdisjoint(used):
                self._varying.update(op.results)
            if not can_move:
                blocked.update(op.results)
                continue
            if has_data := loads or not self._loaded.isdisjoint(used):
                self._loaded.update(op.results)
                self._computed += [] if loads else op.results
            movable.append((op, used, has_data or not is_past_a_landmark))
        needed, moved = set[ir.Value](), []
        for op, used, is_wanted in reversed(movable):
            if is_wanted or not needed.isdisjoint(op.results):
                needed |= used
                moved.append(op)
        _move(reversed(moved))
        gone = set(map(id, moved))
        return [op for op in ops if id(op) not in gone]

    def _pin(self, rest: Sequence[ir.Operation]) -> None:
        """LLVM would sink what has been computed early down to its first use."""
        uses = [(x, n) for op in rest for x in mlir.ops_within(op) for n in range(len(x.operands))]
        wanted = {x.operands[n] for x, n in uses}
        pinned = {}
        for value in self._computed:
            if value in wanted and (count := _words_in(value)) > 1 and self._afford([value]):
                words = mlir.create("vector.bitcast", [value], register_type(DType.I32, count))
                held = self._thread.backend.pin(Value(words, DType.I32, count))
                pinned[value] = mlir.create("vector.bitcast", [held.ssa], value.type)
        for op, number in uses:
            if op.operands[number] in pinned:
                op.operands[number] = pinned[op.operands[number]]

    def _afford(self, values: Iterable[ir.Value]) -> bool:
        cost = sum(max(1, _words_in(value)) for value in values)
        if is_affordable := cost <= self._spare:
            self._spare -= cost
        return is_affordable

    def _picks_tiles(self, op: ir.Operation) -> bool:
        """Whether the op, which is all that is left, gives whole workgroups nothing to do."""
        is_guard = op.name == "scf.if" and not len(op.regions[1].blocks)
        return is_guard and op.operands[0] not in self._varying


def _move(ops: Iterable[ir.Operation]) -> None:
    for op in ops:
        ir.InsertionPoint.current.insert(op.detach_from_parent())


def _words_in(value: ir.Value) -> int:
    """The registers that a flat vector fills exactly, or else 0."""
    if not isinstance(vector := value.type, ir.VectorType) or vector.rank != 1:
        return 0
    words, rest = divmod(vector.shape[0] * vector.element_type.width, DType.I32.bits)
    return 0 if rest or vector.element_type.width == 1 else int(words)


def _is_lds(memory: ir.Value) -> bool:
    return isinstance(memory.type, ir.MemRefType) and memory.type.memory_space != mlir.i64(1)


def _reads_lds(op: ir.Operation) -> bool:
    return op.name in _LOADS and _is_lds(op.operands[0])


def _writes(op: ir.Operation) -> bool:
    return op.name in (*_STORES, *_COPIES)


def _is_movable(op: ir.Operation) -> bool:
    if op.name in _STORES:
        return _is_lds(op.operands[1])
    if op.name in _LOADS:
        return not _reads_lds(op)
    return op.name in (*_COPIES, *_PURE) or op.name.startswith(_PURE_DIALECTS)
