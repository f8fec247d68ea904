"""Counters in global memory, by which workgroups learn that the others are done."""

from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.elements.convert import convert
from rocfuse.elements.index import ZERO, Index, Mask, mask_of
from rocfuse.elements.value import Value, register_type
from rocfuse.lowering.backends.backend import element_pointer
from rocfuse.lowering.emit.memory import Memory
from rocfuse.lowering.emit.thread import Thread
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType

POINTER_TYPE = "!llvm.ptr<1>"

# The LLVM dialect's numbers for memory orders and for `atomicrmw add`.
MONOTONIC, _ACQUIRE, _RELEASE = 2, 4, 5
_ADD = 1


@dataclass(frozen=True)
class Counters:
    """Counters are zero before and after a launch, so that a captured graph can be replayed."""

    thread: Thread
    pointer: ir.Value

    def arrive(self, counter: Index, expected: Index, ticket: Memory) -> Index:
        """Return 1 in the last of `expected` workgroups to arrive. It sees what all wrote."""
        thread, is_leader = self.thread, mask_of(self.thread.id * -1)
        all_fence = not thread.backend.barriers_extend_fences
        if all_fence:
            self._fence(_RELEASE)
        thread.barrier(orders_global_memory=True)
        with thread.when(is_leader):
            if not all_fence:
                self._fence(_RELEASE)
            count = thread.number(expected, DType.I32)
            came_last = convert(self.add(counter, count.like(1)).equals(count - 1), DType.I32)
            with thread.when(mask_of(thread.bind("came_last", 2, came_last) - 1)):
                if not all_fence:
                    self._fence(_ACQUIRE)
                self.add(counter, -count)
            ticket.store_vector(came_last, ZERO)
        thread.barrier(orders_global_memory=True)
        is_last = thread.bind("is_last", 2, ticket.load(ZERO))
        if all_fence:
            with thread.when(mask_of(is_last - 1)):
                self._fence(_ACQUIRE)
        return is_last

    def signal(self, raises: Mask, counter: Index) -> None:
        """Once the workgroup's stores can be seen, the threads in `raises` add 1 to a counter."""
        thread, all_fence = self.thread, not self.thread.backend.barriers_extend_fences
        if all_fence:
            self._fence(_RELEASE)
        thread.barrier(orders_global_memory=True)
        with thread.when(raises):
            if not all_fence:
                self._fence(_RELEASE)
            self.add(counter, Value.constant(1, DType.I32))

    def wait(self, polls: Mask, counter: Index, count: Value) -> None:
        """Go on once each thread in `polls` has seen its counter reach `count`."""
        thread, all_fence = self.thread, not self.thread.backend.barriers_extend_fences

        def look(none: list[Value]) -> tuple[Value, list[Value]]:
            address, how = self._address(counter, DType.I32), self._relaxed(DType.I32)
            seen = Value(mlir.create("llvm.load", [address], count.ssa.type, **how), DType.I32)
            thread.backend.pause()
            return seen < count, none

        with thread.when(polls):
            thread.repeat_while(look)
            if not all_fence:
                self._fence(_ACQUIRE)
        thread.barrier(orders_global_memory=True)
        if all_fence:
            self._fence(_ACQUIRE)

    def add(self, counter: Index, amount: Value) -> Value:
        """Give the old count. This orders no other access."""
        old = mlir.create(
            "llvm.atomicrmw",
            [self._address(counter, DType.I32), amount.ssa],
            amount.ssa.type,
            bin_op=mlir.i64(_ADD),
            ordering=mlir.i64(MONOTONIC),
            syncscope=self._whole_gpu,
        )
        return Value(old, DType.I32)

    def load_word(self, word: Index) -> Value:
        """Load flags `2 * word` and the next as one atomic number. This orders no other access."""
        address, result = self._address(word, DType.UI64), register_type(DType.UI64)
        loaded = mlir.create("llvm.load", [address], result, **self._relaxed(DType.UI64))
        return Value(loaded, DType.UI64)

    def store_word(self, word: Index, value: Value) -> None:
        operands = [value.ssa, self._address(word, DType.UI64)]
        mlir.create("llvm.store", operands, **self._relaxed(DType.UI64))

    def _relaxed(self, dtype: DType) -> dict[str, ir.Attribute]:
        order, alignment = mlir.i64(MONOTONIC), mlir.i64(dtype.bytes)
        return {"ordering": order, "syncscope": self._whole_gpu, "alignment": alignment}

    @property
    def _whole_gpu(self) -> ir.Attribute:
        return ir.StringAttr.get(self.thread.backend.gpu_scope)

    def _fence(self, order: int) -> None:
        mlir.create("llvm.fence", ordering=mlir.i64(order), syncscope=self._whole_gpu)

    def _address(self, index: Index, dtype: DType) -> ir.Value:
        return element_pointer(self.pointer, self.thread.number(index).ssa, dtype)
