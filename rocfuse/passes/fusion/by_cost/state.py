"""The kernels that the planner is building, and the facts that its steps share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from rocfuse.dialects.definition import Kind, Op
from rocfuse.lowering.analysis.kernel_graph import KernelGraph, Member
from rocfuse.passes.fusion.graph import FusionNode, FusionValue, Graph
from rocfuse.passes.fusion.plan import Reason
from rocfuse.passes.fusion.profile import Profile, profile_of
from rocfuse.support.traversal import bottom_up
from rocfuse.targets import cost
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import typical

MOST_BUFFERS = 48
"""More arguments and results than this would crowd a kernel's scalar registers."""
MOST_CODE = 4096
"""This many instructions for one element keep a kernel well inside the instruction cache."""
MOST_CORE_CODE = 512
"""The limit is lower around a contraction or a reduction, whose code is unrolled more."""
SCATTER_PENALTY = 8
"""How many times its bytes a store costs when neighbouring threads write far apart."""

Rank = tuple[int, int]
"""Kernels and the ops that stay can run in the order of their ranks, so there is no cycle."""
LAST: Rank = (2**62, 0)


@dataclass(eq=False, repr=False)
class Draft:
    rank: Rank
    core: FusionNode | None = None
    """The contraction or the first shared reduction; None in an elementwise kernel."""
    size: int = 0
    """The elements that an elementwise kernel runs over."""
    members: dict[FusionNode, None] = field(default_factory=dict)
    arguments: set[FusionValue] = field(default_factory=set)
    stored: set[FusionValue] = field(default_factory=set)
    in_step: set[FusionNode] = field(default_factory=set)
    """The members of a core's kernel that run over their elements just as the core does."""
    code: float = 0

    @property
    def given_configs(self) -> list[str]:
        """Those written on its ops. Such a config has to suit the whole kernel."""
        given = (view_of(node).perf_config for node in self.members)
        return [str(config) for config in given if config is not None]

    def lacks_room(self, buffers: int, code: float) -> Reason | None:
        if buffers > 0 and len(self.arguments) + len(self.stored) + buffers > MOST_BUFFERS:
            return Reason.TOO_MANY_BUFFERS
        if code and self.code + code > (MOST_CORE_CODE if self.core else MOST_CODE):
            return Reason.TOO_MUCH_CODE
        return None


class State:
    def __init__(self, graph: Graph, gpu: Gpu) -> None:
        self.graph, self.architecture, self.gpu = graph, architecture(gpu.arch), gpu
        self.order = _canonical_order(graph)
        self.number = {node: number for number, node in enumerate(self.order)}
        self.level: dict[FusionNode, int] = {}
        """The number of the latest core, or op that cannot be compiled, that a node depends on."""
        self.deadline: dict[FusionValue, Rank] = {}
        """For a value that ops outside all kernels read, the rank of the first of them."""
        self.drafts: list[Draft] = []
        self.homes: dict[FusionNode, dict[Draft, None]] = defaultdict(dict)
        """The kernels that compute an op."""
        self.provider: dict[FusionNode, Draft] = {}
        """The one of them that stores its results, if any does."""
        self.reasons: dict[tuple[FusionNode, FusionNode], Reason] = {}
        self._profiles: dict[Hashable, Profile] = {}
        self._profile_of: dict[FusionNode, Profile] = {}

    def profile(self, node: FusionNode) -> Profile:
        if node not in self._profile_of:
            op = view_of(node)
            # Shapes change nothing for a pointwise op, and most ops are that.
            shapes = op.result.size == 0 if op.kind is Kind.POINTWISE else (*op.types, op.result)
            dtypes = (*(t.dtype for t in op.types[:1]), op.result.dtype, len(node.inputs))
            key = (op.name, *op.attributes.values(), dtypes, shapes)
            if key not in self._profiles:
                self._profiles[key] = profile_of(op)
            self._profile_of[node] = self._profiles[key]
        return self._profile_of[node]

    def buffers(self, values: Iterable[FusionValue]) -> set[FusionValue]:
        """The `values` that a kernel has to be passed. It makes the others itself."""
        return {value for value in values if not self.is_literal(value)}

    def is_literal(self, value: FusionValue) -> bool:
        return value.producer is not None and value.producer.is_literal

    def add(self, draft: Draft, node: FusionNode, code: float) -> None:
        draft.members[node] = self.homes[node][draft] = None
        draft.code += code
        draft.arguments.difference_update(node.outputs)
        draft.arguments |= self.buffers(x for x in node.inputs if x.producer not in draft.members)

    def move(self, source: Draft, target: Draft) -> None:
        """Give `target` the ops of `source`, which is left empty. Buffers are for the caller."""
        target.members.update(source.members)
        target.code += source.code
        for node in source.members:
            del self.homes[node][source]
            self.homes[node][target] = None
            if self.provider.get(node) is source:
                self.provider[node] = target
        source.members.clear()

    def readers(self) -> dict[FusionValue, dict[Draft, None]]:
        """The kernels that are passed each value, as they are now."""
        found: dict[FusionValue, dict[Draft, None]] = defaultdict(dict)
        for draft in self.drafts:
            for value in draft.arguments:
                found[value][draft] = None
        return found

    def rank_of(self, node: FusionNode) -> Rank:
        """The rank of the kernel that stores the op's results, or the op's own if it is unfused."""
        if node in self.provider:
            return self.provider[node].rank
        return LAST if node is self.graph.terminator else (self.level[node], -1)

    def prefers_own_launch(self, tensor: TensorType, penalty: float) -> bool:
        """Whether a kernel that copies `tensor` beats storing it `penalty` times as slowly."""
        memory = cost.memory_seconds(typical(tensor.bytes), self.gpu)
        return memory * penalty > cost.launch_seconds(self.gpu) + 2 * memory


def view_of(node: FusionNode) -> Op:
    assert node.op is not None
    return node.op


def graph_of(nodes: Iterable[FusionNode], results: Iterable[FusionValue]) -> KernelGraph:
    """What the lowering would see of these ops, were all that they read passed to them."""
    members = sorted(nodes, key=lambda node: node.index)
    inside = {value for node in members for value in node.outputs}
    read = dict.fromkeys(x.handle for node in members for x in node.inputs if x not in inside)
    ops = [Member(node.operation, view_of(node)) for node in members]
    return KernelGraph(ops, list(read), [value.handle for value in results])


def input_types(node: FusionNode) -> Sequence[TensorType]:
    """The types of `node.inputs`."""
    op = view_of(node)
    if len(op.types) == len(node.inputs):
        return op.types
    return [t for n, t in enumerate(op.types) if op.has(n) and not op.is_static_input(n)]


def needs(node: FusionNode) -> list[FusionNode]:
    """The ops that must run before this one. A kernel makes its own destinations."""
    if node.op is None:
        used = (*node.operands, *node.captures)
        return [*node.waits_for, *(x.producer for x in used if x.producer)]
    # The largest input comes last, since an op joins the kernel of its latest one.
    by_size = sorted(zip(node.inputs, input_types(node)), key=lambda pair: typical(pair[1].size))
    read = (node.context, *node.static_inputs, *(value for value, _ in by_size))
    return [*node.waits_for, *(x.producer for x in read if x and x.producer)]


def _canonical_order(graph: Graph) -> list[FusionNode]:
    """Go depth first from the ops that must stay in order, to ignore how the rest were listed."""
    return list(bottom_up((node for node in graph.nodes if not node.is_pure), needs))
