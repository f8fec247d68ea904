"""A function's body as a dataflow graph, and the base of the passes that rewrite one."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from rocfuse import mlir
from rocfuse.datatypes import Array
from rocfuse.dialects import constants, dispatch, table
from rocfuse.dialects.builder import Builder
from rocfuse.dialects.definition import Op
from rocfuse.mlir import ir
from rocfuse.passes.base import Pass

EMPTY = "tensor.empty"
RESHAPES = frozenset(name for name, row in table.TABLE.items() if row.is_reshape)


def is_constant(value: ir.Value) -> bool:
    """Whether `value` is a constant, or is packed: made from constants when weights are loaded."""
    operation = mlir.defining_op(value)
    return operation is not None and (
        operation.name in constants.CONSTANT_OPS or dispatch.PACKED in operation.attributes
    )


def fixed_contents(value: ir.Value | None) -> Array | None:
    """A constant's contents, unless it is a parameter and so may be bound anew."""
    operation = constants.constant_op(value)
    if operation is None or constants.parameter_name(operation) is not None:
        return None
    return constants.inline_value(value)


def without_repeats(array: Array) -> Array:
    """The elements that are really stored: one, for a splat."""
    return array if any(array.strides) or not array.size else array[(slice(1),) * array.ndim]


def is_unused(operation: ir.Operation) -> bool:
    return all(next(result.uses, None) is None for result in operation.results)


def sole_user(value: ir.Value) -> ir.Operation | None:
    uses = list(islice(value.uses, 2))
    return uses[0].owner.operation if len(uses) == 1 else None


class Graph:
    """The ops at the top level of a function. Views are made on demand, and kept.

    A view holds its op's operands, so look only at ops whose operands will not be replaced.
    """

    def __init__(self, block: ir.Block, context: ir.Value) -> None:
        self.block = block
        self.build = Builder(context)
        self._views: dict[ir.Operation, Op | None] = {}
        self._numbers: dict[ir.Operation, float | None] = {}
        self._static: dict[ir.Operation, bool] = {}

    def operations(self) -> list[ir.Operation]:
        return mlir.ops_in(self.block)

    def view(self, operation: ir.Operation) -> Op | None:
        if operation not in self._views:
            self._views[operation] = table.try_view(operation)
        return self._views[operation]

    def producer(self, value: ir.Value | None, *names: str) -> Op | None:
        """The op whose only result is `value`, if it has one of `names` or none are given."""
        operation = None if value is None else mlir.defining_op(value)
        if operation is None or (names and operation.name not in names):
            return None
        op = self.view(operation)
        return op if op is not None and len(op.result_types) == 1 else None

    def number(self, value: ir.Value | None) -> float | None:
        """The number that fills `value`, a constant that is no parameter or a broadcast of one."""
        if expand := self.producer(value, "hip.expand"):
            value = expand.inputs[0]
        operation = constants.constant_op(value)
        if operation is None:
            return None
        if operation not in self._numbers:
            self._numbers[operation] = _filling(fixed_contents(value))
        return self._numbers[operation]

    def is_static(self, value: ir.Value) -> bool:
        """Whether `value` is computed from constants alone."""
        root = mlir.defining_op(value)
        pending = [] if root is None else [root]
        while pending:
            operation = pending[-1]
            if operation not in self._static:
                op = self.view(operation)
                sources = [mlir.defining_op(x) for x in op.data_inputs()] if op else []
                if op is None or any(s is None or self._static.get(s) is False for s in sources):
                    self._static[operation] = operation.name in constants.CONSTANT_OPS
                elif unknown := [source for source in sources if source not in self._static]:
                    pending.append(unknown[-1])
                    continue
                else:
                    self._static[operation] = True
            pending.pop()
        return self._static.get(root, False)

    @contextmanager
    def before(self, operation: ir.Operation) -> Iterator[Builder]:
        """Build in front of `operation`, at its location."""
        with ir.InsertionPoint(operation), operation.location:
            yield self.build

    def rebuilt(self, op: Op, inputs: Sequence[ir.Value | None], **changes: Any) -> ir.Value:
        """A `hip` op like `op`, on other inputs."""
        return self.build.op(op.name, *inputs, **{**op.attributes, **changes})

    def is_dead(self, operation: ir.Operation) -> bool:
        return is_unused(operation) and (
            operation.name in (EMPTY, *constants.CONSTANT_OPS) or self.view(operation) is not None
        )

    def erase(self, operation: ir.Operation) -> None:
        # A later op may be given the same address, so nothing may remember this one.
        for memo in (self._views, self._numbers, self._static):
            memo.pop(operation, None)
        operation.erase()

    def remove_dead_code(self) -> None:
        for operation in reversed(self.operations()):
            if self.is_dead(operation):
                self.erase(operation)

    def named(self, names: Collection[str]) -> Iterator[tuple[ir.Operation, Op]]:
        """The ops that have one of `names` and a view."""
        for operation in self.operations():
            if operation.name in names and (op := self.view(operation)):
                yield operation, op


def _filling(array: Array | None) -> float | None:
    if array is None or array.size == 0:
        return None
    bits = without_repeats(array).view(f"u{array.itemsize}").reshape(-1)
    is_uniform = bits[0] == bits[-1] and (bits == bits[0]).all()
    return constants.first_element(array) if is_uniform else None


@dataclass(frozen=True)
class GraphPass(Pass):
    """A pass that rewrites each of some functions by itself."""

    functions: tuple[str, ...] = field(default=("main_graph",), kw_only=True)

    def rewrite(self, module: ir.Operation) -> None:
        for function in dispatch.functions_in(module):
            if dispatch.symbol(function) in self.functions and len(function.regions[0].blocks):
                block = mlir.body_of(function)
                contexts = (x for x in block.arguments if str(x.type) == table.CONTEXT_TYPE)
                if (context := next(contexts, None)) is not None:
                    self.rewrite_graph(Graph(block, context))

    @abstractmethod
    def rewrite_graph(self, graph: Graph) -> None: ...
