"""A block's nodes with all their edges, read once so that planning never calls the bindings."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from rocfuse import mlir
from rocfuse.dialects import constants, dispatch, table
from rocfuse.dialects.definition import Definition, Op
from rocfuse.dialects.graph import OpNode
from rocfuse.dialects.symbols import symbol_sources
from rocfuse.dialects.unknown_attributes import SPELLING
from rocfuse.mlir import ir

DEFAULT_FUNCTIONS = (dispatch.ENTRY,)


@dataclass(eq=False, repr=False, slots=True)
class FusionValue:
    handle: ir.Value
    type: ir.Type
    producer: FusionNode | None = None
    """This is None for a value from outside the block, such as an argument."""
    users: list[FusionNode] = field(default_factory=list)
    """There is one entry for each live use, so `mul(t, t)` is listed twice."""


class FusionNode(OpNode):
    op: Op | None = None
    """It is present exactly if the op can be a member of a group."""
    captures: Sequence[FusionValue] = ()
    """The block's values that its regions use; for a terminator, also those other blocks use."""
    waits_for: Sequence[FusionNode] = ()
    """The ops, such as read-backs, that give the symbols in it their values."""

    # The operands of an op that has a view, by role.
    context: FusionValue | None = None
    inputs: Sequence[FusionValue] = ()
    static_inputs: Sequence[FusionValue] = ()
    """These are read by the compiler, as axes are, and not by the kernel."""
    destinations: Sequence[FusionValue] = ()

    def __init__(self, operation: ir.Operation, index: int, operands: list[FusionValue]) -> None:
        super().__init__(operation)
        self.index, self.location, self.operands = index, operation.location, operands
        self.outputs = [FusionValue(handle, handle.type, self) for handle in self.results]
        has_row = self.name in table.TABLE and SPELLING not in operation.attributes
        is_known = self.is_constant or self.is_empty or has_row
        # An op on memrefs has no results, and writes its destination.
        self.is_pure = is_known and bool(self.results) and not len(operation.regions)
        """Whether it may be moved or erased. All other ops keep their order."""

    @property
    def is_source(self) -> bool:
        """Whether it is a constant, a destination, packed weights or a shape."""
        if self.op is not None or not self.is_pure:
            return False
        return self.is_constant or self.is_empty or self.name == constants.EXTENTS or self.is_packed


class Graph:
    """One block of a function. It describes the IR as it was, until a plan is applied to it."""

    def __init__(
        self, function: ir.Operation, operations: Sequence[ir.Operation], symbols: bool = True
    ) -> None:
        """Without `symbols`, an op with a symbolic extent is one that cannot be compiled."""
        self.function = function
        self._values: dict[ir.Value, FusionValue] = {}
        everything = [self._read(index, op) for index, op in enumerate(operations)]
        if len(function.regions[0].blocks) > 1:
            _capture_for_other_blocks(everything)

        self.nodes: list[FusionNode] = []
        """The live ops in order, ending with the terminator."""
        self.dead: list[FusionNode] = []
        viewer = _Viewer(symbols)
        for node in reversed(everything):
            if node.is_pure and not any(result.users for result in node.outputs):
                self.dead.append(node)
                continue
            self.nodes.append(node)
            for value in (*node.operands, *node.captures):
                value.users.append(node)
            if node.is_pure and (row := table.TABLE.get(node.name)) and not node.is_packed:
                viewer.attach(node, row)
        self.nodes.reverse()
        for node, sources in zip(self.nodes, symbol_sources([x.operation for x in self.nodes])):
            node.waits_for = [self.nodes[number] for number in sources]

    @property
    def terminator(self) -> FusionNode:
        return self.nodes[-1]

    def edges(self) -> Iterator[tuple[FusionNode, FusionNode]]:
        """Yield each producer-consumer edge of a computed value where either op could be fused."""
        for consumer in self.nodes[:-1]:
            read = consumer.inputs if consumer.op else (*consumer.operands, *consumer.captures)
            for producer in dict.fromkeys(value.producer for value in read):
                if producer and (producer.op or (consumer.op and not producer.is_source)):
                    yield producer, consumer

    def _value(self, handle: ir.Value) -> FusionValue:
        value = self._values.get(handle)
        if value is None:
            value = self._values[handle] = FusionValue(handle, handle.type)
        return value

    def _read(self, index: int, op: ir.Operation) -> FusionNode:
        node = FusionNode(op, index, [self._value(x) for x in op.operands])
        if len(op.regions):
            nested = mlir.ops_within(op, ir.WalkOrder.POST_ORDER)[:-1]
            used = (x for inner in nested for x in inner.operands)
            node.captures = [self._values[x] for x in used if x in self._values]
        self._values.update(zip(node.results, node.outputs))
        return node


def graphs_in(module: ir.Operation, names: Sequence[str], symbols: bool = True) -> Iterator[Graph]:
    """A graph for each block of the named functions, each read after the last was dealt with."""
    for function in dispatch.chosen_functions(module, names) if names else ():
        for block in function.regions[0].blocks:
            yield Graph(function, mlir.ops_in(block), symbols)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A graph is many small objects that all live on. Scanning them takes a quarter of a pass."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Viewer:
    """Gives nodes their views. Models repeat themselves, so like ops are checked only once."""

    def __init__(self, symbols: bool) -> None:
        self._symbols = symbols
        self._seen: dict[Hashable, Op | None] = {}

    def attach(self, node: FusionNode, row: Definition) -> None:
        given, outs = node.operands, len(node.outputs)
        if row.has_context:
            given = given[1:-outs]
        has_static_inputs = "!" in "".join(row.inputs)
        view = table.try_view(node.operation) if has_static_inputs else self._like(node, row, given)
        if view is None or (not self._symbols and view.is_symbolic) or _is_only_a_shape(node):
            return
        node.op, node.inputs = view, given
        if row.has_context:
            node.context, node.destinations = node.operands[0], node.operands[-outs:]
        if has_static_inputs:
            is_static = [view.is_static_input(n) for n in range(len(view.inputs)) if view.has(n)]
            node.inputs = [x for x, static in zip(given, is_static) if not static]
            node.static_inputs = [x for x, static in zip(given, is_static) if static]

    def _like(self, node: FusionNode, row: Definition, given: Sequence[FusionValue]) -> Op | None:
        """The view of an op that is decided by its types and attributes alone."""
        present = node.operation.attributes
        attributes = [present.get(name) for name in (*row.attributes, table.SEGMENTS)]
        types = [value.type for value in (*node.operands, *node.outputs)]
        key = (node.name, len(node.outputs), tuple(present), *attributes, *types)
        if (view := self._seen.get(key)) is None:
            view = self._seen[key] = table.try_view(node.operation)
            return view
        handles = (value.handle for value in given)
        inputs = [None if x is None else next(handles) for x in view.inputs]
        config = present.get(dispatch.PERF_CONFIG)
        return Op(row, inputs, view.types, view.attributes, view.result_types, config)


def _is_only_a_shape(node: FusionNode) -> bool:
    """Whether the op gives extents that only the compiler reads. Its users have their views."""
    value = node.outputs[0]
    return node.name == constants.EXTENTS and all(
        value in user.static_inputs and value not in user.inputs for user in value.users
    )


def _capture_for_other_blocks(nodes: Sequence[FusionNode]) -> None:
    """Other blocks run after the terminator, so their uses count as its own."""
    local = Counter(value for node in nodes for value in (*node.operands, *node.captures))
    results = (result for node in nodes for result in node.outputs)
    escaping = [value for value in results if len(list(value.handle.uses)) > local[value]]
    nodes[-1].captures = [*nodes[-1].captures, *escaping]
