"""hip-ep's planner: each kernel is a line of single-use ops, behind a contraction if there is one.

hip-ep finds its chains by rewriting greedily from the bottom of the block. Here every op's next
step is found once, and then the heads walk those steps in the order in which they win ties.
"""

from rocfuse.dialects.definition import Kind
from rocfuse.passes.fusion import hip_ep_legality as legality
from rocfuse.passes.fusion.graph import FusionNode, Graph
from rocfuse.passes.fusion.plan import Group, Plan, Reason


def plan_chains(graph: Graph) -> Plan:
    """The groups come in the order in which hip-ep makes its kernels."""
    chains = _Chains(graph)
    unfused = {edge: reason for edge in graph.edges() if (reason := chains.why_apart(*edge))}
    return Plan(chains.groups(), unfused)


class _Chains:
    def __init__(self, graph: Graph) -> None:
        self._nodes = [node for node in graph.nodes if node.view]
        self._fusible = {n for n in self._nodes if n.view and legality.is_fusible(n.view)}
        self._step: dict[FusionNode, FusionNode] = {}
        self._head_of: dict[FusionNode, FusionNode] = {}
        self._chains: dict[FusionNode, list[FusionNode]] = {}
        self._turn: dict[FusionNode, int] = {}
        """For a head, the place in the block at which a sweep from the bottom outlines it."""
        self._find_steps()
        for head in self._heads():
            self._grow(head)
        self._only_copies = {
            head
            for head, chain in self._chains.items()
            if all(node.view and legality.only_moves_data(node.view) for node in chain)
        }

    def groups(self) -> list[Group]:
        heads = sorted(self._chains, key=lambda head: -self._turn[head])
        return [Group(self._chains[head]) for head in heads if head not in self._only_copies]

    def why_apart(self, producer: FusionNode, consumer: FusionNode) -> Reason | None:
        head = self._head_of.get(producer)
        if head and head is self._head_of.get(consumer):
            return Reason.ONLY_COPIES if head in self._only_copies else None
        if not producer.view or not consumer.view:
            return Reason.UNSUPPORTED
        if consumer.is_reshape:
            return Reason.ALIAS
        if consumer not in self._fusible:
            is_step = consumer.view.kind is Kind.POINTWISE or consumer.name == legality.TRANSPOSE
            return Reason.ILLEGAL if is_step else Reason.NOT_POINTWISE
        if producer.is_reshape:
            return Reason.ALIAS
        if not head:
            return Reason.NO_CHAIN
        return Reason.TAKEN if producer in self._step else Reason.SEVERAL_USES

    def _find_steps(self) -> None:
        """Find each op's successor in a chain. A chain enters a reshape only if it can go on."""
        for node in reversed(self._nodes):
            result = node.results[0]
            if len(result.users) != 1:
                continue
            [user] = result.users
            goes_on = user.name in legality.RESHAPES and user in self._step
            if (user in self._fusible or goes_on) and result in user.inputs:
                self._step[node] = user

    def _heads(self) -> list[FusionNode]:
        """Where chains meet, an anchor wins over a pointwise op, and then the later head."""
        anchors, others = [], []
        reached: set[FusionNode] = set()
        for node in self._nodes:
            if node.name in legality.ANCHORS:
                anchors.append(node)
            elif node not in reached:
                if node not in self._fusible or node.name == legality.TRANSPOSE:
                    continue
                others.append(node)
            if node in self._step:
                reached.add(self._step[node])
        return [*reversed(anchors), *reversed(others)]

    def _grow(self, head: FusionNode) -> None:
        chain = [head]
        while (step := self._step.get(chain[-1])) and step not in self._head_of:
            chain.append(step)
        while chain[-1].is_reshape:
            chain.pop()
        self._chains[head] = chain
        self._head_of.update(dict.fromkeys(chain, head))
        # A prefix has to wait until the chain that took its tail has been outlined.
        self._turn[head] = min(head.index, self._turn[self._head_of[step]]) if step else head.index
