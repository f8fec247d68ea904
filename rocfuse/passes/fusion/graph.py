"""A block's def-use graph in plain Python, read once so that planning never calls the bindings."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from rocfuse import mlir
from rocfuse.dialects import constants, dispatch, table
from rocfuse.dialects.definition import Definition, Op
from rocfuse.mlir import ir

DEFAULT_FUNCTIONS = ("main_graph",)
_SOURCES = (*constants.EMPTY_OPS, *constants.CONSTANT_OPS)


@dataclass(eq=False, repr=False, slots=True)
class FusionValue:
    handle: ir.Value
    type: ir.Type
    producer: FusionNode | None = None
    """This is None for a value from outside the block, such as an argument."""
    users: list[FusionNode] = field(default_factory=list)
    """There is one entry for each live use, so `mul(t, t)` is listed twice."""


@dataclass(eq=False, repr=False, slots=True)
class FusionNode:
    index: int
    """The op's position in the block."""
    operation: ir.Operation
    name: str
    location: ir.Location
    operands: list[FusionValue]
    results: Sequence[FusionValue] = ()
    captures: Sequence[FusionValue] = ()
    """The block's values that its regions use; for a terminator, also those other blocks use."""
    is_pure: bool = False
    """Whether it may be moved or erased. All other ops keep their order."""
    view: Op | None = None
    """Present exactly if the op can be a member of a group."""

    # The operands of an op that has a view, by role.
    context: FusionValue | None = None
    inputs: Sequence[FusionValue] = ()
    static_inputs: Sequence[FusionValue] = ()
    """Read by the compiler, as axes are, and not by the kernel."""
    destinations: Sequence[FusionValue] = ()

    @property
    def is_source(self) -> bool:
        """A constant, a destination, packed weights or a shape: nothing that a GPU computes."""
        if self.view is not None or not self.is_pure:
            return False
        return self.name in _SOURCES or self.name == constants.EXTENTS or self.is_packed

    @property
    def is_packed(self) -> bool:
        return dispatch.PACKED in self.operation.attributes

    @property
    def is_reshape(self) -> bool:
        return self.view is not None and self.view.definition.is_reshape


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
            if node.is_pure and not any(result.users for result in node.results):
                self.dead.append(node)
                continue
            self.nodes.append(node)
            for value in (*node.operands, *node.captures):
                value.users.append(node)
            if node.is_pure and (row := table.TABLE.get(node.name)) and not node.is_packed:
                viewer.attach(node, row)
        self.nodes.reverse()

    @property
    def terminator(self) -> FusionNode:
        return self.nodes[-1]

    def edges(self) -> Iterator[tuple[FusionNode, FusionNode]]:
        """Yield each producer-consumer edge of a computed value where either op could be fused."""
        for consumer in self.nodes[:-1]:
            read = consumer.inputs if consumer.view else (*consumer.operands, *consumer.captures)
            for producer in dict.fromkeys(value.producer for value in read):
                if producer and (producer.view or (consumer.view and not producer.is_source)):
                    yield producer, consumer

    def _value(self, handle: ir.Value) -> FusionValue:
        value = self._values.get(handle)
        if value is None:
            value = self._values[handle] = FusionValue(handle, handle.type)
        return value

    def _read(self, index: int, op: ir.Operation) -> FusionNode:
        node = FusionNode(index, op, op.name, op.location, [self._value(x) for x in op.operands])
        node.results = [FusionValue(handle, handle.type, node) for handle in op.results]
        if len(op.regions):
            used = (x for inner in _nested_in(op) for x in inner.operands)
            node.captures = [self._values[x] for x in used if x in self._values]
        elif node.results:  # an op on memrefs has none, and writes its destination
            node.is_pure = node.name in _SOURCES or node.name in table.TABLE
        for result in node.results:
            self._values[result.handle] = result
        return node


def graphs_in(module: ir.Operation, names: Sequence[str], symbols: bool = True) -> Iterator[Graph]:
    """A graph for each block of the named functions, each read after the last was dealt with."""
    functions = {dispatch.symbol(op): op for op in dispatch.functions_in(module)}
    for name in names:
        if name not in functions and tuple(names) != DEFAULT_FUNCTIONS:
            raise mlir.error_at(module.location, f"there is no function named '{name}'")
    for name, function in functions.items():
        if name in names and not dispatch.is_kernel(function):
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
        given, outs = node.operands, len(node.results)
        if row.has_context:
            given = given[1:-outs]
        has_static_inputs = "!" in "".join(row.inputs)
        view = table.try_view(node.operation) if has_static_inputs else self._like(node, row, given)
        if view is None or (not self._symbols and view.is_symbolic) or _is_only_a_shape(node):
            return
        node.view, node.inputs = view, given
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
        types = [value.type for value in (*node.operands, *node.results)]
        key = (node.name, len(node.results), tuple(present), *attributes, *types)
        if (view := self._seen.get(key)) is None:
            view = self._seen[key] = table.try_view(node.operation)
            return view
        handles = (value.handle for value in given)
        inputs = [None if x is None else next(handles) for x in view.inputs]
        return Op(row, inputs, view.types, view.attributes, view.result_types)


def _is_only_a_shape(node: FusionNode) -> bool:
    """Whether the op gives extents that only the compiler reads. Its users have their views."""
    value = node.results[0]
    return node.name == constants.EXTENTS and all(
        value in user.static_inputs and value not in user.inputs for user in value.users
    )


def _nested_in(op: ir.Operation) -> list[ir.Operation]:
    found = []

    def visit(inner: ir.Operation) -> ir.WalkResult:
        found.append(inner)
        return ir.WalkResult.ADVANCE

    op.walk(visit)
    return found[:-1]


def _capture_for_other_blocks(nodes: Sequence[FusionNode]) -> None:
    """Other blocks run after the terminator, so their uses count as its own."""
    local = Counter(value for node in nodes for value in (*node.operands, *node.captures))
    results = (result for node in nodes for result in node.results)
    escaping = [value for value in results if len(list(value.handle.uses)) > local[value]]
    nodes[-1].captures = [*nodes[-1].captures, *escaping]
