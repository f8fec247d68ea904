"""The def-use view of a block. Rewriting, fusion and lowering all build on its nodes."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import islice

from rocfuse import mlir
from rocfuse.dialects import constants, dispatch, table
from rocfuse.dialects.definition import Op
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.arrays import compact
from rocfuse.types.datatypes import Array

RESHAPES = frozenset(name for name, row in table.TABLE.items() if row.is_reshape)


def is_weight(value: ir.Value) -> bool:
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
    with suppress(Error):  # a resource that was elided; only compiling needs its data
        return constants.inline_value(value)
    return None


def has_one_use(value: ir.Value) -> bool:
    return len(list(islice(value.uses, 2))) == 1


class OpNode:
    """An op's identity, and what has been found out about it.

    An `ir.Operation` will not do as a key: its hash changes with its operands and types.
    """

    def __init__(self, operation: ir.Operation) -> None:
        self.operation = operation
        self.name: str = operation.name
        self.results: list[ir.Value] = list(operation.results)
        self.is_constant = self.name in constants.CONSTANT_OPS
        self.is_empty = self.name in constants.EMPTY_OPS
        self.is_static: bool | None = True if self.is_constant else None

    @cached_property
    def op(self) -> Op | None:
        """This is None if the op cannot be compiled."""
        return table.try_view(self.operation)

    def forget_view(self) -> None:
        vars(self).pop("op", None)

    @cached_property
    def number(self) -> float | None:
        array = fixed_contents(self.results[0]) if self.is_constant else None
        if array is None or array.size == 0:
            return None
        bits = compact(array).view(f"u{array.itemsize}").reshape(-1)
        is_uniform = bits[0] == bits[-1] and (bits == bits[0]).all()
        return constants.first_element(array) if is_uniform else None

    @cached_property
    def is_literal(self) -> bool:
        """Whether a kernel can make its result itself, so that it need not be passed."""
        is_splat = self.is_constant and constants.literal(self.results[0]) is not None
        return is_splat or self.is_empty

    @property
    def is_dead(self) -> bool:
        if any(next(result.uses, None) is not None for result in self.results):
            return False
        return self.is_constant or self.is_empty or self.op is not None

    @property
    def is_packed(self) -> bool:
        return dispatch.PACKED in self.operation.attributes

    @property
    def is_reshape(self) -> bool:
        return self.op is not None and self.op.definition.is_reshape


class OpGraph:
    """The ops at the top level of a block, each read when it is first asked for."""

    def __init__(self, block: ir.Block) -> None:
        self.block = block
        self._nodes: dict[ir.Value, OpNode | None] = {}

    def nodes(self) -> list[OpNode]:
        """The nodes in block order."""
        return list(map(self._node_for, mlir.ops_in(self.block)))

    def node(self, value: ir.Value) -> OpNode | None:
        """The op that gives `value`; None for an argument."""
        if value not in self._nodes:
            operation = mlir.defining_op(value)
            self._nodes[value] = None if operation is None else self._node_for(operation)
        return self._nodes[value]

    def sources(self, values: Iterable[ir.Value]) -> list[OpNode]:
        return list(filter(None, map(self.node, values)))

    def users(self, value: ir.Value) -> list[OpNode]:
        """List one node for each use, including uses inside regions."""
        return [self._node_for(use.owner.operation) for use in value.uses]

    def _node_for(self, operation: ir.Operation) -> OpNode:
        results = operation.results
        node = self._nodes.get(results[0]) if len(results) else None
        if node is None:
            node = OpNode(operation)
            self._nodes.update(dict.fromkeys(node.results, node))
        return node

    def producer(self, value: ir.Value | None, *names: str) -> Op | None:
        """The op whose only result is `value`, if it has one of `names`."""
        node = None if value is None else self.node(value)
        return node.op if node and node.name in names and len(node.results) == 1 else None

    def definition(self, value: ir.Value) -> Op | None:
        """The op whose only result is `value`, whatever its name."""
        node = self.node(value)
        return node.op if node and len(node.results) == 1 else None

    def number(self, value: ir.Value | None) -> float | None:
        """The number that fills `value`, a constant that is no parameter or a broadcast of one."""
        if expand := self.producer(value, "hip.expand"):
            value = expand.inputs[0]
        node = None if value is None else self.node(value)
        return node.number if node else None

    def is_constant(self, value: ir.Value) -> bool:
        node = self.node(value)
        return node is not None and node.is_constant

    def is_static(self, value: ir.Value) -> bool:
        """Whether `value` is computed from constants and extents alone."""
        root = self.node(value)
        pending = [root] if root and root.is_static is None else []
        while pending:
            node = pending[-1]
            sources = list(map(self.node, node.op.data_inputs())) if node.op else [None]
            if any(source is None or source.is_static is False for source in sources):
                pending.pop().is_static = False
            elif unknown := [source for source in sources if source and source.is_static is None]:
                pending += unknown
            else:
                pending.pop().is_static = True
        return bool(root and root.is_static)
