"""A kernel's stored source, read back to be configured in other ways."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rocfuse import mlir
from rocfuse.checking.reference.application import Application
from rocfuse.dialects import constants, dispatch, state, table
from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops import formula
from rocfuse.dialects.syntax.generic import parse_generic
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.codegen.jobs import Job
from rocfuse.mlir import ir
from rocfuse.passes.infra import kernels
from rocfuse.passes.infra.predecessors import size_of
from rocfuse.support.errors import Error
from rocfuse.tuning.listing import Constant, ListedOp, Listing


@contextmanager
def parsed(source: str) -> Iterator[ir.Operation]:
    """The kernel function, which lasts as long as the block."""
    with mlir.new_context() as context, ir.Location.unknown():
        module = parse_generic(source, context)
        functions = dispatch.kernels_in(module.operation)
        if len(functions) != 1:
            raise Error(f"a kernel's source must be one function, not {len(functions)}")
        yield functions[0]


def job_for(function: ir.Operation, config: str, arch: str, numerics: str) -> Job:
    """A candidate makes no checks: it is timed on random data, which would fail them.

    For the same reason it is passed the lengths of caches, and stores their rows as plain results.
    """
    dispatch.remove_checks(function)
    state.remove_from_kernel(function)
    function.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(config)
    function.attributes[dispatch.ARCH] = ir.StringAttr.get(arch)
    return Job(kernels.source_of(function), arch, kernels.is_fast(numerics))


def summary_of(graph: KernelGraph) -> str:
    """Summarise a kernel, as in `gemm+add 128x384x1536 f16`."""
    ops = dict.fromkeys(member.op.name.partition(".")[2] for member in graph.members)
    return f"{'+'.join(ops) or 'copy'} {size_of(graph)}"


def listing_of(graph: KernelGraph) -> Listing:
    fixed: list[Constant] = []
    steps: list[ListedOp] = []
    numbers = {value: number for number, value in enumerate(graph.arguments)}
    fresh = itertools.count(len(numbers))

    def add_constant(constant: Constant) -> int:
        fixed.append(constant)
        return -len(fixed)

    def number_of(value: ir.Value) -> int:
        if value in numbers:
            return numbers[value]
        if (op := mlir.defining_op(value)) is not None and op.name == constants.EXTENTS:
            return add_step(table.view(op), ())[0]  # no member, if only the compiler reads it
        return add_constant(_constant(value))

    def add_step(op: Op, inputs: Sequence[int | None]) -> list[int]:
        steps.append(ListedOp(Application.of(op), tuple(inputs)))
        return [next(fresh) for _ in op.result_types]

    for member in graph.members:
        op = member.op
        read = op.inputs[:1] if op.definition.is_reshape else op.inputs
        inputs = [None if value is None else number_of(value) for value in read]
        if op.name == formula.NAME:
            numbers[member.results[0]] = formula.Formula(op).evaluate(
                [x for x in inputs if x is not None],
                lambda x, dtype: add_constant(Constant.of(np.array(x, dtype.numpy))),
                lambda step, operands: add_step(step, operands)[0],
            )
        else:
            numbers.update(zip(member.results, add_step(op, inputs)))
    results = tuple(map(number_of, graph.results))
    return Listing(tuple(graph.argument_types), tuple(reversed(fixed)), tuple(steps), results)


def _constant(value: ir.Value) -> Constant:
    """Read a constant, or a `tensor.empty`, which the reference takes for zeros."""
    if (op := constants.constant_op(value)) is not None:
        return Constant.of(constants.read(op, None))
    tensor = mlir.type_of(value)
    return Constant(tensor, np.zeros(1, tensor.dtype.numpy).tobytes())
