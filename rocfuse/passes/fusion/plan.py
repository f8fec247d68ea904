"""What a planner decides, and how that is completed so that kernels write every result."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rocfuse import mlir
from rocfuse.dialects.state import STORED
from rocfuse.passes.fusion.graph import FusionNode, FusionValue, Graph


class Reason(enum.Enum):
    """Why a producer is not in its consumer's kernel. The value is the explanation."""

    DISABLED = "fusion is switched off"
    PLAN_FILE = "the plan file has the two ops in different groups"
    FORBIDDEN = "the plan file forbids this fusion"
    UNSUPPORTED = "one of the two ops cannot be compiled"
    IN_PLACE = "a cache is updated in place, and read from there"
    ALIAS = "a reshape only renames a buffer, so it needs no kernel"
    NOT_POINTWISE = "a chain takes in only pointwise ops, transposes and the reshapes between them"
    ILLEGAL = "hip-ep does not fuse the consumer, or not with these types and attributes"
    SEVERAL_USES = "the value has more than one use, and a chain is a line"
    NO_CHAIN = "no chain starts at the producer or reaches it"
    ONLY_COPIES = "the chain would only move data"
    TAKEN = "another chain took the consumer"
    TWO_CORES = (
        "each op's kernel is built around its own contraction, reduction, recurrence or window"
    )
    LATER_CORE = "the consumer also waits for a later kernel or op"
    OTHER_ROWS = "the two reductions run over different rows"
    OTHER_PLACES = "the consumer's elements do not line up with those that each thread holds"
    CYCLE = "the consumer also needs a value that depends on the producer's kernel"
    SLOWER = "fusing the two is modelled to be slower"
    STORED_ANYWAY = "the value has to be stored for another user, and is read from there"
    SHARED_KERNEL = "the slice is copied, so that repeated layers can share one kernel"
    TOO_MANY_BUFFERS = "the kernel would have too many arguments"
    TOO_MANY_COPIES = "the producer would be computed in too many places"
    TOO_MUCH_CODE = "the kernel would have too much code"


@dataclass(frozen=True, eq=False)
class Group:
    """The ops of one kernel: any DAG of ops that have views."""

    nodes: Sequence[FusionNode]


@dataclass(frozen=True)
class Plan:
    groups: Sequence[Group]
    """An op may be in several, each of which computes it anew."""
    unfused: Mapping[tuple[FusionNode, FusionNode], Reason] = field(default_factory=dict)
    """The reason that each (producer, consumer) pair is unfused."""
    providers: Mapping[FusionNode, Group | None] = field(default_factory=dict)
    """The group that stores an op's results for those outside, if not the first that has the op.

    With None no group does: the op also stays in the graph, as a reshape can at no cost.
    """
    copies: Sequence[int] = ()
    """The operands of the terminator that are first copied to buffers of their own."""

    def all_providers(self) -> dict[FusionNode, Group | None]:
        first = {node: group for group in reversed(self.groups) for node in group.nodes}
        return {**first, **self.providers}


def plan_nothing(graph: Graph) -> Plan:
    return Plan((), dict.fromkeys(graph.edges(), Reason.DISABLED))


def complete(graph: Graph, plan: Plan) -> Plan:
    """Give each op that `plan` leaves out a kernel, except reshapes, which stay as aliases."""
    grouped = {node for group in plan.groups for node in group.nodes}
    rest = [n for n in graph.nodes if n.op and n not in grouped and not n.is_reshape]
    plan = replace(plan, groups=[*plan.groups, *(Group([node]) for node in rest)])
    return replace(plan, copies=_results_to_copy(graph, plan))


def _results_to_copy(graph: Graph, plan: Plan) -> list[int]:
    """Find the results that would share a buffer with an input, a weight or an earlier result."""
    if graph.terminator.name != "func.return":
        return []
    providers = plan.all_providers()
    buffer_of: dict[FusionValue, FusionValue] = {}
    for node in graph.nodes:
        if node.is_reshape and not providers.get(node):
            buffer_of[node.outputs[0]] = buffer_of.get(node.inputs[0], node.inputs[0])

    copies, returned = [], set()
    for number, value in enumerate(graph.terminator.operands):
        buffer = buffer_of.get(value, value)
        is_shared = buffer.producer is None or buffer.producer.is_source or buffer in returned
        is_shared |= buffer.producer is not None and buffer.producer.name == STORED
        returned.add(buffer)
        if is_shared and (tensor := mlir.describe(value.type)) and tensor.is_static:
            copies.append(number)
    return copies
