"""The shell of a kernel: its `gpu.module`, its function, and its launch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.elements.index import ZERO, Index
from rocfuse.elements.value import Value, register_type
from rocfuse.lowering.backends import backend_for
from rocfuse.lowering.emit.counters import POINTER_TYPE, Counters
from rocfuse.lowering.emit.evaluator import Evaluator
from rocfuse.lowering.emit.faults import Faults
from rocfuse.lowering.emit.memory import Lds, LoadPolicy, Memory, buffer_type
from rocfuse.lowering.emit.scalars import Scalars
from rocfuse.lowering.emit.thread import Thread
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import Symbolic, possibly

UNKNOWN_SIZE = "rocfuse.unknown_size"
"""Marks a buffer whose type gives only an upper bound on its size."""
FAULTS = "rocfuse.faults"
"""Marks the pointer to the words in which a kernel records bad data."""


@dataclass(frozen=True)
class Workspace:
    """The buffers that a kernel takes after its inputs and results."""

    partials: TensorType | None = None
    flags: int = 0
    """The number of i32 counters."""
    launches: int = 1
    """How many launches in a row share the buffers. If several, each is passed its number last."""
    has_faults: bool = False
    """Whether a pointer to the words of its checks follows the flags."""
    sets_failed: bool = False
    """Whether that is followed by a pointer to the word that holds back a Program's state."""


@dataclass
class Kernel:
    """The GPU function that a schedule emits code into."""

    module: ir.Operation
    thread: Thread
    evaluator: Evaluator
    partials: Memory | None
    flags: Counters | None
    dynamic_lds_bytes: int = 0
    holds_loads: bool = False
    """Whether several slices of a loop wait in registers at once."""
    launch: Index = ZERO
    """The index of this launch among `Workspace.launches`."""

    def allocate_lds(self, size: int) -> Lds:
        """A kernel may call this only once."""
        lds = Lds(self.thread, self.module, size)
        self.dynamic_lds_bytes = size if lds.is_dynamic else 0
        return lds


def require_lds(size: int, architecture: Architecture) -> None:
    if size > architecture.lds_bytes:
        raise Error(
            f"needs {size} bytes of LDS, but {architecture.name} has {architecture.lds_bytes}"
        )


@contextmanager
def new_kernel(
    name: str,
    inputs: Sequence[TensorType],
    results: Sequence[TensorType],
    workspace: Workspace,
    loads: LoadPolicy,
    architecture: Architecture,
    threads: int,
    waves_per_eu: int,
    fast: bool,
    is_wide: bool,
    lengths: Mapping[str, int],
) -> Iterator[Kernel]:
    """Insert a `gpu.module` with one kernel, which takes inputs, results, scratch, then scalars."""
    tensors = [*inputs, *results, *([workspace.partials] if workspace.partials else [])]
    types = [buffer_type(tensor.dtype, tensor.size) for tensor in tensors]
    has_flags, is_repeated = possibly(workspace.flags != 0), possibly(workspace.launches != 1)
    types += [ir.Type.parse(POINTER_TYPE)] if has_flags else []
    faults = range(len(types), len(types) + workspace.has_faults + workspace.sets_failed)
    types += [ir.Type.parse(POINTER_TYPE) for _ in faults]
    types += [register_type(DType.I32)] if is_repeated else []
    private = len(inputs) + len(results)
    function = new_function(name, types, architecture, threads)
    entry = mlir.body_of(function)
    with ir.InsertionPoint(entry):
        thread = Thread(architecture, threads, Scalars(entry, is_wide, lengths))
        buffers = [
            Memory(thread, memref, tensor.dtype, tensor.size)
            for memref, tensor in zip(entry.arguments, tensors)
        ]
        sources = [loads.applied(x, number) for number, x in enumerate(buffers[: len(inputs)])]
        recorder = Faults(thread, *(entry.arguments[n] for n in faults)) if faults else None
        kernel = Kernel(
            function.parent,
            thread,
            Evaluator(thread, sources, buffers[len(inputs) : private], fast, recorder),
            buffers[private] if workspace.partials else None,
            Counters(thread, entry.arguments[len(tensors)]) if has_flags else None,
        )
        if is_repeated:
            number = Value(entry.arguments[len(types) - 1], DType.I32)
            kernel.launch = thread.bind("launch", workspace.launches, number, is_uniform=True)
        yield kernel
        mlir.create("gpu.return")
        thread.end(entry)
    if not isinstance(thread.grid, Symbolic):
        function.attributes["known_grid_size"] = ir.DenseI32ArrayAttr.get([thread.grid, 1, 1])
    # `noalias` would also promise that no other workgroup writes the buffer.
    marks = [["llvm.noalias"] if n < private else [] for n in range(len(entry.arguments))]
    for mark, tensor in zip(marks, tensors):
        mark += [UNKNOWN_SIZE] if tensor.symbols else []
    for position in faults:
        marks[position].append(FAULTS)
    hints = thread.backend.occupancy_hints(
        threads, waves_per_eu, kernel.dynamic_lds_bytes, kernel.holds_loads
    )
    declare(function, marks, hints)


def new_function(
    name: str, types: Sequence[ir.Type], architecture: Architecture, threads: int
) -> ir.Operation:
    """Insert a `gpu.module` with one empty kernel. Once that is filled, `declare` it."""
    targets = ir.ArrayAttr.get([backend_for(architecture).target_attribute()])
    module = ir.Operation.create(
        "gpu.module",
        attributes={"sym_name": ir.StringAttr.get(name), "targets": targets},
        regions=1,
    )
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "kernel": ir.UnitAttr.get(),
        "known_block_size": ir.DenseI32ArrayAttr.get([threads, 1, 1]),
    }
    with ir.InsertionPoint(module.regions[0].blocks.append()):
        function = ir.Operation.create("gpu.func", attributes=attributes, regions=1)
    function.regions[0].blocks.append(*types)
    return function


def declare(function: ir.Operation, marks: list[list[str]], hints: Mapping[str, int]) -> None:
    """`marks` has the names of each argument's attributes."""
    types = [argument.type for argument in mlir.body_of(function).arguments]
    each = [ir.DictAttr.get(dict.fromkeys(names, ir.UnitAttr.get())) for names in marks]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(each)
    for key, count in hints.items():
        function.attributes[key] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), count)
