"""Groups as a user wrote them: joining and splitting them, and making a Plan of the outcome."""

from collections import defaultdict
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from rocfuse.errors import Error
from rocfuse.passes.fusion.decisions import Catalogue
from rocfuse.passes.fusion.graph import Node, Value
from rocfuse.passes.fusion.plan import Group, Plan
from rocfuse.traversal import bottom_up


@dataclass(eq=False)
class Draft:
    ops: set[Node] = field(default_factory=set)
    stored: set[Node] = field(default_factory=set)
    """Those that it writes if anything outside needs them. An op is in one such set at most."""


_Step = Draft | Node
"""A kernel, or an op that stays in the block."""


def way_back(value: Value) -> list[Node]:
    """The reshapes behind a value, nearest first, and then the op that computes it, if any."""
    way = []
    while (node := value.producer) is not None:
        way.append(node)
        if not node.is_reshape:
            break
        value = node.inputs[0]
    return way


class Grouping:
    def __init__(self, catalogue: Catalogue, drafts: list[Draft]) -> None:
        self._graph, self._id = catalogue.graph, catalogue.id
        listed = {node for draft in drafts for node in draft.ops}
        rest = (n for n in self._graph.nodes if n.view and not n.is_reshape and n not in listed)
        self._drafts = [*drafts, *(Draft({node}, {node}) for node in rest)]

    def having(self, node: Node) -> list[Draft]:
        return [draft for draft in self._drafts if node in draft.ops]

    def join(self, way: list[Node], consumer: Node) -> None:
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
        """One between two ops of a group is part of the group, wherever the file has it."""
        for draft in self._drafts:
            for way in [way_back(value) for node in draft.ops for value in node.inputs]:
                if way and way[-1] in draft.stored:
                    draft.ops.update(way)

    def split(self, producer: Node, consumer: Node) -> None:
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
        """Without what nothing needs. Raises Error if the kernels cannot be put in an order."""
        computing = (draft for draft in self._drafts if not all(n.is_reshape for n in draft.ops))
        homes = {node: draft for draft in computing for node in draft.stored}
        for node in self._graph.nodes:
            if node.view and not node.is_reshape and node not in homes:
                homes[node] = Draft({node}, {node})

        steps_of: dict[Node, dict[_Step, None]] = defaultdict(dict)
        members: dict[Draft, list[Node]] = defaultdict(list)
        waits: dict[_Step, dict[_Step, tuple[Node, Node]]] = defaultdict(dict)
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

    def _require_order(self, waits: dict[_Step, dict[_Step, tuple[Node, Node]]]) -> None:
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


def _with_producers(nodes: set[Node], among: set[Node]) -> set[Node]:
    return set(bottom_up(nodes, lambda n: (x.producer for x in n.inputs if x.producer in among)))


def _late_part(draft: Draft, producer: Node, consumer: Node) -> set[Node]:
    """`consumer`, what follows from it, and what is in the group for their sake alone."""

    def users(node: Node) -> set[Node]:
        return {user for result in node.results for user in result.users} & draft.ops

    late = set(bottom_up([consumer], users))
    for node in sorted(draft.ops - late - {producer}, key=lambda node: -node.index):
        if users(node) and users(node) <= late:
            late.add(node)
    return late
