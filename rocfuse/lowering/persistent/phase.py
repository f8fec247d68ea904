"""A lowered kernel's body as a phase: on a tile and arguments from elsewhere, and with a wait."""

from collections.abc import Callable, Container, Iterable, Sequence

from rocfuse import mlir
from rocfuse.elements.value import Value
from rocfuse.lowering.emit.memory import Lds
from rocfuse.lowering.emit.thread import Thread
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType

_LDS = ("memref.get_global", "gpu.dynamic_shared_memory")
_LOADS = ("memref.load", "vector.load", "amdgpu.global_transpose_load")
_STORES = ("memref.store", "vector.store")
_PURE_DIALECTS = ("arith.", "math.", "vector.")
_MOVABLE = (
    *("scf.if", "scf.yield", "memref.view", "memref.extract_aligned_pointer_as_index"),
    *("llvm.inttoptr", "llvm.getelementptr", "llvm.bitcast", "llvm.inline_asm"),
    *("rocdl.readfirstlane", "rocdl.make.buffer.rsrc", "rocdl.raw.ptr.buffer.load"),
    *("rocdl.raw.ptr.buffer.load.async.lds", "rocdl.global.load.async.lds"),
    "nvgpu.device_async_copy",
)
_LANDMARKS = ("gpu.barrier", "scf.for", "scf.while")
"""Nothing moves past these: LDS may be in use there, and registers would be held for too long."""

Wait = Callable[[bool], Value]
"""Emits the wait, given whether the tile has any work. Its result is handed out of the phase."""


class PhaseBody:
    """It takes the ops out of `function`, and puts them at the insertion point."""

    def __init__(self, function: ir.Operation, thread: Thread) -> None:
        self._function, self._thread = function, thread
        self._late: set[ir.Value] = set()
        """What may be used only after the wait."""
        self._varying: set[ir.Value] = set()
        """What may differ among the threads of a workgroup."""

    @property
    def argument_types(self) -> list[ir.Type]:
        return [argument.type for argument in mlir.body_of(self._function).arguments]

    def bind(
        self, arguments: Sequence[ir.Value], early: Container[int], tile: Value, own: Value, lds: Lds
    ) -> None:
        """`early` has the positions of the arguments that need no wait. `own` is the thread's id."""
        for number, (old, new) in enumerate(zip(mlir.body_of(self._function).arguments, arguments)):
            old.replace_all_uses_with(new)
            if number not in early and not isinstance(new.type, ir.IntegerType):
                self._late.add(new)
        if (grid := self._function.attributes.get("known_grid_size")) is not None:
            tile = tile.apply("arith.minui", grid[0] - 1)  # which tells LLVM its range
        index = ir.IndexType.get()
        ids = (mlir.create("arith.index_castui", [x.ssa], index) for x in (tile, own))
        given = dict(zip(("gpu.block_id", "gpu.thread_id"), ids)) | dict.fromkeys(_LDS, lds.bytes)
        self._varying.add(given["gpu.thread_id"])
        for op in mlir.ops_within(self._function):
            if op.name in given:
                op.result.replace_all_uses_with(given[op.name])
                op.erase()
            elif op.name == "memref.view":
                view, space = op.result.type, lds.bytes.type.memory_space
                op.result.set_type(ir.MemRefType.get(view.shape, view.element_type, None, space))

    def emit(self, wait: Wait) -> Value:
        return self._emit(mlir.body_of(self._function), wait)

    def _emit(self, block: ir.Block, wait: Wait) -> Value:
        rest = self._hoist(mlir.ops_in(block)[:-1])
        if len(rest) != 1 or not self._picks_tiles(guard := rest[0]):
            result = wait(True)
            _move(rest)
            return result
        thread, like = self._thread, [Value.constant(0, DType.I32)]
        has_work = thread.as_mask(Value(guard.operands[0], DType.I1))
        inside = mlir.body_of(guard)
        return thread.branch(
            has_work, like, lambda: [self._emit(inside, wait)], lambda: [wait(False)]
        )[0]

    def _hoist(self, ops: Sequence[ir.Operation]) -> list[ir.Operation]:
        """Emit the ops that need not follow the wait, and return the others."""
        rest: list[ir.Operation] = []
        for number, op in enumerate(ops):
            inner = mlir.ops_within(op)
            if any(x.name in _LANDMARKS or _reads_lds(x) for x in inner):
                return [*rest, *ops[number:]]
            used = {value for x in inner for value in x.operands}
            if not self._varying.isdisjoint(used):
                self._varying.update(op.results)
            if self._late.isdisjoint(used) and all(map(_is_movable, inner)):
                _move([op])
            else:
                self._late.update(op.results)
                rest.append(op)
        return rest

    def _picks_tiles(self, op: ir.Operation) -> bool:
        """Whether the op leaves whole workgroups with nothing to do."""
        if op.name != "scf.if" or len(op.regions[1].blocks):
            return False
        return op.operands[0] not in self._late and op.operands[0] not in self._varying


def _move(ops: Iterable[ir.Operation]) -> None:
    for op in ops:
        ir.InsertionPoint.current.insert(op.detach_from_parent())


def _is_lds(memref: ir.Value) -> bool:
    return bool(memref.type.memory_space != mlir.i64(1))


def _reads_lds(op: ir.Operation) -> bool:
    return op.name in _LOADS and _is_lds(op.operands[0])


def _is_movable(op: ir.Operation) -> bool:
    if op.name in _STORES:
        return _is_lds(op.operands[1])
    return op.name in (*_LOADS, *_MOVABLE) or op.name.startswith(_PURE_DIALECTS)
