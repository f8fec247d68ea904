"""Groups as a user wrote them: joining and splitting them, and making a Plan of the outcome."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from rocfuse.dialects.definition import SEQUENTIAL_KINDS, Kind
from rocfuse.lowering.analysis.kernel_graph import shared_rows
from rocfuse.passes.fusion.decisions import Catalogue
from rocfuse.passes.fusion.graph import FusionNode, FusionValue
from rocfuse.passes.fusion.plan import Group, Plan
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up


@dataclass(eq=False)
class Draft:
    ops: set[FusionNode] = field(default_factory=set)
    stored: set[FusionNode] = field(default_factory=set)
    """The ops that it writes if anything outside needs them. An op is in at most one such set."""


_Step = Draft | FusionNode
"""A kernel, or an op that stays in the block."""


def way_back(value: FusionValue) -> list[FusionNode]:
    """The reshapes behind a value, nearest first, and then the op that computes it, if any."""
    way = []
    while (node := value.producer) is not None:
        way.append(node)
        if not node.is_reshape:
            break
        value = node.inputs[0]
    return way


def way_through(
    new: Collection[FusionNode], producer: FusionNode, consumer: FusionNode
) -> list[FusionNode] | None:
    """Like `way_back`, to `producer` or what it reshapes, but also through the ops in `new`."""
    ways, seen = [way_back(value) for value in consumer.inputs], set()
    for way in ways:  # it grows, so the shortest comes first
        if producer in way:
            return way
        if way and way[-1] in new and way[-1] not in seen:
            seen.add(way[-1])
            ways.extend([*way, *way_back(value)] for value in way[-1].inputs)
    return None


def _is_ordered(node: FusionNode) -> bool:
    return node.op is not None and node.op.kind is Kind.ORDERED


def _has_core(node: FusionNode) -> bool:
    """Whether a kernel has to be built around it."""
    op = node.op
    return op is not None and bool(
        op.kind in (Kind.CONTRACTION, *SEQUENTIAL_KINDS) or shared_rows(op)
    )


def _readers(node: FusionNode) -> list[FusionNode]:
    """The ops that read the node's results, looking through reshapes."""

    def users(of: FusionNode) -> list[FusionNode]:
        is_open = of is node or of.is_reshape
        return [user for result in of.outputs for user in result.users] if is_open else []

    found = (x for x in bottom_up([node], users) if x is not node and not x.is_reshape)
    return sorted(found, key=lambda x: x.index)


class Grouping:
    def __init__(self, catalogue: Catalogue, drafts: list[Draft]) -> None:
        self._graph, self._id, self._ops = catalogue.graph, catalogue.id, catalogue.ops
        self._listed = listed = {node for draft in drafts for node in draft.ops}
        rest = (n for n in self._graph.nodes if n.op and not n.is_reshape and n not in listed)
        self._drafts = [*drafts, *(Draft({node}, {node}) for node in rest)]

    def having(self, node: FusionNode) -> list[Draft]:
        return [draft for draft in self._drafts if node in draft.ops]

    def adopt(self, new: Sequence[FusionNode]) -> None:
        """Ops that the file could not list go to their readers, or else stay with their node."""
        waiting = set(new := [node for node in new if node not in self._listed])
        for node in reversed(new):
            readers = _readers(node)
            if self._of_its_node(node, readers) or not self._producers_in_node(node):
                self._move(node, [x for x in readers if x not in waiting], waiting)
        for node in new:
            if node in waiting:
                self._move(node, self._producers_in_node(node)[-1:], waiting)

    def _of_its_node(self, node: FusionNode, others: Sequence[FusionNode]) -> list[FusionNode]:
        place = self._ops[node].place
        return [x for x in others if x in self._ops and self._ops[x].place == place]

    def _producers_in_node(self, node: FusionNode) -> list[FusionNode]:
        producers = (way[-1] for way in map(way_back, node.inputs) if way)
        return self._of_its_node(node, sorted(producers, key=lambda x: x.index))

    def _move(
        self, node: FusionNode, neighbours: Sequence[FusionNode], waiting: set[FusionNode]
    ) -> None:
        """Move an op to its neighbours' groups. The first stores it and the others recompute it."""
        [own] = self.having(node)
        drafts = [draft for x in neighbours for draft in self.having(x) if draft is not own]
        # Few ops can share a kernel with a scan or a sort, and none has to.
        drafts = [draft for draft in drafts if not any(map(_is_ordered, (node, *draft.ops)))]
        if _has_core(node):
            drafts = [draft for draft in drafts if not any(map(_has_core, draft.ops))][:1]
        if drafts:
            self._drafts.remove(own)
            waiting.remove(node)
            drafts[0].stored |= own.stored
        for draft in drafts:
            draft.ops |= own.ops
            ways = [way_back(x) for op in draft.ops.intersection(neighbours) for x in op.inputs]
            draft.ops.update(op for way in ways if node in way for op in way)

    def join(self, way: list[FusionNode], consumer: FusionNode) -> None:
        """Put the producer at the end of `way` wherever `consumer` is."""
        producer = way[-1]
        home = next((draft for draft in self._drafts if producer in draft.stored), None)
        for draft in self.having(consumer):
            if home and producer not in draft.ops:
                self._drafts.remove(draft)
                home.ops |= draft.ops
                home.stored |= draft.stored
                draft = home
            draft.ops.update(way)

    def take_in_reshapes(self) -> None:
        """Put a reshape between two ops of a group in that group, wherever the file has it."""
        for draft in self._drafts:
            for way in [way_back(value) for node in draft.ops for value in node.inputs]:
                if way and way[-1] in draft.stored:
                    draft.ops.update(way)

    def split(self, producer: FusionNode, consumer: FusionNode) -> None:
        for draft in self.having(consumer):
            if producer not in draft.ops:
                continue
            late = _late_part(draft, producer, consumer)
            private = draft.ops - draft.stored - {producer}
            self._drafts.append(Draft(_with_producers(late, private), draft.stored & late))
            draft.ops -= late
            draft.stored -= late
            if not any(producer in other.stored for other in self._drafts):
                draft.stored.add(producer)

    def plan(self) -> Plan:
        """Build the plan, less what nothing needs. Raise Error if the kernels have no order."""
        computing = (draft for draft in self._drafts if not all(n.is_reshape for n in draft.ops))
        homes = {node: draft for draft in computing for node in draft.stored}
        for node in self._graph.nodes:
            if node.op and not node.is_reshape and node not in homes:
                homes[node] = Draft({node}, {node})

        steps_of: dict[FusionNode, dict[_Step, None]] = defaultdict(dict)
        members: dict[Draft, list[FusionNode]] = defaultdict(list)
        waits: dict[_Step, dict[_Step, tuple[FusionNode, FusionNode]]] = defaultdict(dict)
        impure = [node for node in self._graph.nodes if not node.is_pure]
        for node in impure:
            steps_of[node][node] = None
        for earlier, later in pairwise(impure):
            waits[later][earlier] = (earlier, later)
        for node in reversed(self._graph.nodes):
            for step in steps_of[node]:
                if isinstance(step, Draft):
                    members[step].append(node)
                read = node.inputs if isinstance(step, Draft) else (*node.operands, *node.captures)
                for producer in filter(None, (value.producer for value in read)):
                    is_inside = isinstance(step, Draft) and producer in step.ops
                    source = step if is_inside else homes.get(producer, producer)
                    steps_of[producer][source] = None
                    if not is_inside:
                        waits[step][source] = (producer, node)
        self._require_order(waits)

        groups = {draft: Group(nodes[::-1]) for draft, nodes in reversed(members.items())}
        providers = {
            node: groups[homes[node]] if homes.get(node) in steps_of[node] else None
            for group in groups.values()
            for node in group.nodes
        }
        return Plan(list(groups.values()), providers=providers)

    def _require_order(
        self, waits: dict[_Step, dict[_Step, tuple[FusionNode, FusionNode]]]
    ) -> None:
        try:
            TopologicalSorter(waits).prepare()
        except CycleError as error:
            edges = [waits[later][earlier] for earlier, later in pairwise(error.args[1])]
            first = min(range(len(edges)), key=lambda n: edges[n][0].index)
            edges = edges[first:] + edges[:first]
            path = self._id(edges[0][0])
            for (_, consumer), (producer, _) in pairwise([*edges, edges[0]]):
                path += f" -> {self._id(consumer)}"
                if producer is not consumer:
                    path += f" (with {self._id(producer)})"
            raise Error(f"the groups wait for each other in a cycle: {path}") from None


def _with_producers(nodes: set[FusionNode], among: set[FusionNode]) -> set[FusionNode]:
    return set(bottom_up(nodes, lambda n: (x.producer for x in n.inputs if x.producer in among)))


def _late_part(draft: Draft, producer: FusionNode, consumer: FusionNode) -> set[FusionNode]:
    """`consumer`, what follows from it, and what is in the group for their sake alone."""

    def users(node: FusionNode) -> set[FusionNode]:
        return {user for result in node.outputs for user in result.users} & draft.ops

    late = set(bottom_up([consumer], users))
    for node in sorted(draft.ops - late - {producer}, key=lambda node: -node.index):
        if users(node) and users(node) <= late:
            late.add(node)
    return late
