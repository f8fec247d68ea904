"""Applies rewrite rules in one sweep, removing duplicates and dead code as it goes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import constants, dispatch
from rocfuse.dialects.definition import Op
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import EMPTY, Graph
from rocfuse.traversal import bottom_up

Rewrite = Callable[[Graph, Op], ir.Value | None]


@dataclass(frozen=True)
class Rule:
    """`rewrite` gives a simpler value for the result of an op named in `roots`, or None.

    It builds with `graph.build`, and sees producers that are already in their final form.
    """

    roots: tuple[str, ...]
    rewrite: Rewrite


def rule(*roots: str) -> Callable[[Rewrite], Rule]:
    return lambda rewrite: Rule(roots, rewrite)


def apply_rules(graph: Graph, rules: Iterable[Rule]) -> None:
    graph.remove_dead_code()
    _Sweep(graph, rules).run()


class _Sweep:
    """Visits each op once, producers first. The ops that a rule builds are visited next."""

    def __init__(self, graph: Graph, rules: Iterable[Rule]) -> None:
        self.graph = graph
        self.rewrites: dict[str, list[Rewrite]] = defaultdict(list)
        for each in rules:
            for root in each.roots:
                self.rewrites[root].append(each.rewrite)
        self.visited: dict[ir.Operation, Hashable] = {}
        self.by_key: dict[Hashable, ir.Operation] = {}

    def run(self) -> None:
        pending = self.graph.operations()[::-1]
        while pending:
            operation = pending.pop()
            if operation.name == EMPTY or (values := self._visit(operation)) is None:
                continue
            for result, value in zip(operation.results, values):
                assert result.type == value.type, f"{operation.name} was rewritten to another type"
                result.replace_all_uses_with(value)
            pending += reversed(list(bottom_up(self._new(values), lambda o: self._new(o.operands))))
            self._erase(operation)

    def _visit(self, operation: ir.Operation) -> list[ir.Value] | None:
        """What replaces the op's results, if anything does."""
        op = None if dispatch.PACKED in operation.attributes else self.graph.view(operation)
        key = _constant_key(operation) if op is None else _key(op)
        if key in self.by_key:
            return list(self.by_key[key].results)
        if op is not None and len(op.result_types) == 1 and op.name in self.rewrites:
            with ir.InsertionPoint(operation), operation.location:
                for rewrite in self.rewrites[op.name]:
                    if (value := rewrite(self.graph, op)) is not None:
                        return [value]
        self.visited[operation] = key
        if key is not None:
            self.by_key[key] = operation
        return None

    def _new(self, values: Iterable[ir.Value]) -> list[ir.Operation]:
        producers = filter(None, map(mlir.defining_op, values))
        return [o for o in producers if o not in self.visited and o.name != EMPTY]

    def _erase(self, root: ir.Operation) -> None:
        """At once, and with all that only it used, so that later rules count users rightly."""
        dead = [root]
        while dead:
            operation = dead.pop()
            producers = set(filter(None, map(mlir.defining_op, operation.operands)))
            self.by_key.pop(self.visited.pop(operation, None), None)
            self.graph.erase(operation)
            dead += filter(self.graph.is_dead, producers)


def _key(op: Op) -> Hashable:
    # As text, 0.0 and -0.0 differ.
    return op.name, tuple(op.inputs), repr(op.attributes), tuple(op.result_types)


def _constant_key(operation: ir.Operation) -> Hashable:
    """MLIR has already made equal `dense<>` attributes one."""
    if operation.name not in constants.CONSTANT_OPS or "value" not in operation.attributes:
        return None
    value = operation.attributes["value"]
    is_literal = constants.parameter_name(operation) is None
    return value if is_literal and isinstance(value, ir.DenseElementsAttr) else None
