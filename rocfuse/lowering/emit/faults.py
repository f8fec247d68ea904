"""Recording the values that fail a kernel's checks. `runtime/faults.py` reads them."""

from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.elements.convert import convert
from rocfuse.elements.index import constant
from rocfuse.elements.value import Value, select
from rocfuse.lowering.backends.backend import element_pointer
from rocfuse.lowering.emit.counters import MONOTONIC
from rocfuse.lowering.emit.thread import Thread
from rocfuse.mlir import ir
from rocfuse.runtime.faults import ZERO
from rocfuse.types.datatypes import DType


@dataclass(frozen=True)
class Faults:
    thread: Thread
    pointer: ir.Value
    failed: ir.Value | None = None
    """Points to a word that any fault sets to 1."""

    def record(self, check: int, fails: Value, value: Value) -> None:
        """The store waits for the end of the block: a branch here would keep loads apart."""
        pending = self.thread.at_end((self.pointer, check), lambda: _Pending(self, check))
        values = convert(value, DType.I64).spread(max(fails.lanes, value.lanes))
        for failed, element in zip(fails.spread(values.lanes).elements(), values.elements()):
            pending.add(failed, element)


@dataclass
class _Pending:
    """Whether one check has failed in one block, and on what value."""

    faults: Faults
    check: int
    found: tuple[Value, Value] | None = None

    def add(self, fails: Value, value: Value) -> None:
        if self.found is not None:
            fails, value = fails | self.found[0], select(fails, value, self.found[1])
        self.found = fails, value

    def __call__(self) -> None:
        assert self.found is not None
        thread, (fails, value) = self.faults.thread, self.found
        with thread.when(thread.as_mask(fails)):
            self._write(select(value.equals(0), ZERO, value), self.faults.pointer, self.check)
            if self.faults.failed is not None:
                self._write(Value.constant(1, DType.I64), self.faults.failed, 0)

    def _write(self, word: Value, pointer: ir.Value, number: int) -> None:
        index = self.faults.thread.number(constant(number)).ssa
        address = element_pointer(pointer, index, DType.I64)
        # With no scope it reaches the host. Of several threads' values, any one will do.
        order, alignment = mlir.i64(MONOTONIC), mlir.i64(DType.I64.bytes)
        mlir.create("llvm.store", [word.ssa, address], ordering=order, alignment=alignment)
