"""The kernels that the planner is building, and the facts that its three steps share."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from rocfuse.dialects import constants
from rocfuse.dialects.definition import Kind, Op
from rocfuse.passes.fusion.graph import EMPTY, Graph, Node, Value
from rocfuse.passes.fusion.plan import Reason
from rocfuse.passes.fusion.profile import Profile, profile_of
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.products import Product
from rocfuse.traversal import bottom_up

MOST_BUFFERS = 48
"""Arguments and results of one kernel. More would crowd the scalar registers."""
MOST_CODE = 4096
"""Instructions for one element, which keeps a kernel well inside the instruction cache."""
MOST_CORE_CODE = 512
"""The same around a contraction or a reduction, whose code is unrolled more."""

Rank = tuple[int, int]
"""Kernels can be launched in the order of their ranks."""


@dataclass(eq=False, repr=False)
class Draft:
    rank: Rank
    core: Node | None = None
    """The contraction or the first shared reduction; None in an elementwise kernel."""
    size: int = 0
    """The elements that an elementwise kernel runs over."""
    members: dict[Node, None] = field(default_factory=dict)
    arguments: set[Value] = field(default_factory=set)
    stored: dict[Node, None] = field(default_factory=dict)
    """The members that this kernel provides to the rest of the graph."""
    code: float = 0

    def lacks_room(self, buffers: int, code: float) -> Reason | None:
        if buffers > 0 and len(self.arguments) + len(self.stored) + buffers > MOST_BUFFERS:
            return Reason.TOO_MANY_BUFFERS
        if code and self.code + code > (MOST_CORE_CODE if self.core else MOST_CODE):
            return Reason.TOO_MUCH_CODE
        return None


def view_of(node: Node) -> Op:
    assert node.view is not None
    return node.view


class State:
    def __init__(self, graph: Graph, architecture: Architecture, product: Product) -> None:
        self.graph, self.architecture, self.product = graph, architecture, product
        self.order = _canonical_order(graph)
        self.number = {node: number for number, node in enumerate(self.order)}
        self.level: dict[Node, int] = {}
        """The number of the latest core, or op that cannot be compiled, that a node depends on."""
        self.drafts: list[Draft] = []
        self.provider: dict[Node, Draft] = {}
        self.reasons: dict[tuple[Node, Node], Reason] = {}
        self._profiles: dict[Hashable, Profile] = {}
        self._profile_of: dict[Node, Profile] = {}
        self._literals: dict[Value, bool] = {}

    def profile(self, node: Node) -> Profile:
        if node not in self._profile_of:
            op = view_of(node)
            # Shapes change nothing for a pointwise op, and most ops are that.
            shapes = bool(op.result.size) if op.kind is Kind.POINTWISE else (*op.types, op.result)
            dtypes = (op.types[0].dtype, op.result.dtype, len(node.inputs))
            key = (op.name, *op.attributes.values(), dtypes, shapes)
            if key not in self._profiles:
                self._profiles[key] = profile_of(op)
            self._profile_of[node] = self._profiles[key]
        return self._profile_of[node]

    def buffers(self, values: Iterable[Value]) -> set[Value]:
        """Those of `values` that a kernel has to be passed; it makes the others itself."""
        return {value for value in values if not self._is_literal(value)}

    def _is_literal(self, value: Value) -> bool:
        if value.producer is None or value.producer.view is not None:
            return False
        if value not in self._literals:
            is_empty = value.producer.name == EMPTY
            self._literals[value] = is_empty or constants.literal(value.handle) is not None
        return self._literals[value]

    def add(self, draft: Draft, node: Node, code: float) -> None:
        draft.members[node] = None
        draft.code += code
        draft.arguments.difference_update(node.results)
        draft.arguments |= self.buffers(x for x in node.inputs if x.producer not in draft.members)


def _canonical_order(graph: Graph) -> list[Node]:
    """Depth first from the ops that must stay in order, so it ignores how the rest were listed."""

    def producers(node: Node) -> list[Node]:
        read = node.inputs if node.view else (*node.operands, *node.captures)
        return [value.producer for value in read if value.producer is not None]

    pinned = [node for node in graph.nodes if not node.is_pure]
    return list(bottom_up([*pinned, *graph.nodes], producers))
