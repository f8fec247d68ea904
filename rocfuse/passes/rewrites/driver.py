"""Applies rewrite rules in one sweep, removing duplicates and dead code as it goes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cmp_to_key
from types import ModuleType

from rocfuse.dialects import constants
from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import OpNode
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.support.traversal import bottom_up

Rewrite = Callable[[RewriteGraph, Op], ir.Value | None]


@dataclass(frozen=True)
class RewriteRule:
    """`rewrite` gives a simpler value for the result of an op named in `roots`, or None.

    It builds with `graph.build`, and sees producers that are already in their final form.
    """

    roots: tuple[str, ...]
    rewrite: Rewrite


def rule(*roots: str) -> Callable[[Rewrite], RewriteRule]:
    return lambda rewrite: RewriteRule(roots, rewrite)


def rules_in(*modules: ModuleType) -> list[RewriteRule]:
    """List the rules in the order in which they are defined, which is how they are tried."""
    return [x for module in modules for x in vars(module).values() if isinstance(x, RewriteRule)]


def apply_rules(graph: RewriteGraph, rules: Iterable[RewriteRule]) -> None:
    _Sweep(graph, rules).run()


class _Sweep:
    """Visits each op once, producers first. The ops that a rule builds are visited next."""

    def __init__(self, graph: RewriteGraph, rules: Iterable[RewriteRule]) -> None:
        self.graph = graph
        self.rewrites: dict[str, list[Rewrite]] = defaultdict(list)
        for each in rules:
            for root in each.roots:
                self.rewrites[root].append(each.rewrite)
        self.visited: dict[OpNode, Hashable] = {}
        self.by_key: dict[Hashable, OpNode] = {}

    def run(self) -> None:
        pending = [node for node in reversed(self.graph.remove_dead_code()) if not node.is_empty]
        while pending:
            node = pending.pop()
            if (values := self._visit(node)) is None:
                continue
            for result, value in zip(node.results, values):
                assert result.type == value.type, f"{node.name} was rewritten to another type"
                self.graph.replace(result, value)
            built = bottom_up(self._new(values), lambda new: self._new(new.operation.operands))
            # In the block's order, so that of two equal ops the earlier is the one kept.
            pending += sorted(built, key=cmp_to_key(_compare_places), reverse=True)
            self._erase(node)

    def _visit(self, node: OpNode) -> list[ir.Value] | None:
        """What replaces the op's results, if anything does."""
        op = None if node.is_packed else node.op
        key = _constant_key(node) if op is None else _key(op)
        if key in self.by_key:
            return self.by_key[key].results
        if op is not None and len(node.results) == 1 and op.name in self.rewrites:
            with self.graph.before(node):
                for rewrite in self.rewrites[op.name]:
                    if (value := rewrite(self.graph, op)) is not None:
                        return [value]
        self.visited[node] = key
        if key is not None:
            self.by_key[key] = node
        return None

    def _new(self, values: Iterable[ir.Value]) -> list[OpNode]:
        sources = self.graph.sources(values)
        return [n for n in sources if n not in self.visited and not n.is_empty]

    def _erase(self, root: OpNode) -> None:
        """Erase an op and all that only it used now, so that later rules count users correctly."""
        dead = [root]
        while dead:
            node = dead.pop()
            sources = dict.fromkeys(self.graph.sources(node.operation.operands))
            self.by_key.pop(self.visited.pop(node, None), None)
            self.graph.erase(node)
            dead += (source for source in sources if source.is_dead)


def _compare_places(a: OpNode, b: OpNode) -> int:
    return -1 if a.operation.is_before_in_block(b.operation) else 1


def _key(op: Op) -> Hashable:
    # As text, 0.0 and -0.0 differ.
    return op.name, tuple(op.inputs), repr(op.attributes), tuple(op.result_types)


def _constant_key(node: OpNode) -> Hashable:
    """Key a literal by its attribute, since MLIR shares equal `dense<>` attributes."""
    if not node.is_constant or "value" not in node.operation.attributes:
        return None
    value = node.operation.attributes["value"]
    is_literal = constants.parameter_name(node.operation) is None
    return value if is_literal and isinstance(value, ir.DenseElementsAttr) else None
