"""hip-ep's planner: each kernel is a line of single-use ops, behind a contraction if there is one.

hip-ep finds its chains by rewriting greedily from the bottom of the block. Here every op's next
step is found once, and then the heads walk those steps in the order in which they win ties.
"""

from rocfuse.dialects.definition import Kind, Op, Trait
from rocfuse.passes.fusion.graph import FusionNode, Graph
from rocfuse.passes.fusion.plan import Group, Plan, Reason
from rocfuse.types.datatypes import DType

_FLOATS = (DType.F16, DType.BF16, DType.F32)
_WIDE_INTEGERS = (DType.I32, DType.I64)
_TYPES = (*_FLOATS, *_WIDE_INTEGERS, DType.I1, DType.I8, DType.I16)


def plan_chains(graph: Graph) -> Plan:
    """The groups come in the order in which hip-ep makes its kernels."""
    chains = _Chains(graph)
    unfused = {edge: reason for edge in graph.edges() if (reason := chains.why_apart(*edge))}
    return Plan(chains.groups(), unfused)


def _is_step(op: Op) -> bool:
    return op.kind is Kind.POINTWISE or op.name == "hip.transpose"


def _is_fusible(op: Op) -> bool:
    """Whether hip-ep would make it a step of a chain. rocfuse can compile more than that."""
    if not _is_step(op) or Trait.CHAINED not in op.traits:
        return False
    result = op.result
    if result.rank == 0 or any(tensor.dtype not in _TYPES for tensor in (result, *op.types)):
        return False
    match op.name:
        case "hip.div":
            return result.dtype in _FLOATS or result.dtype in _WIDE_INTEGERS
        case "hip.mod":
            return result.dtype in _WIDE_INTEGERS and op["fmod"] == 0
        case "hip.where":
            return op.types[0].dtype is DType.I1
        case "hip.sign":
            return result.dtype is not DType.I1
        case "hip.bias_gelu" | "hip.fast_gelu":
            return op.types[0] == result
    return True


def _only_moves_data(op: Op) -> bool:
    return op.types[0] == op.result if op.name == "hip.cast" else op.kind is Kind.VIEW


class _Chains:
    def __init__(self, graph: Graph) -> None:
        self._nodes = [node for node in graph.nodes if node.op]
        self._chained = {n for n in self._nodes if n.op and Trait.CHAINED in n.op.traits}
        self._fusible = {n for n in self._nodes if n.op and _is_fusible(n.op)}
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
            if all(node.op and _only_moves_data(node.op) for node in chain)
        }

    def groups(self) -> list[Group]:
        heads = sorted(self._chains, key=lambda head: -self._turn[head])
        return [Group(self._chains[head]) for head in heads if head not in self._only_copies]

    def why_apart(self, producer: FusionNode, consumer: FusionNode) -> Reason | None:
        head = self._head_of.get(producer)
        if head and head is self._head_of.get(consumer):
            return Reason.ONLY_COPIES if head in self._only_copies else None
        if not producer.op or not consumer.op:
            return Reason.UNSUPPORTED
        if consumer.is_reshape:
            return Reason.ALIAS
        if consumer not in self._fusible:
            return Reason.ILLEGAL if _is_step(consumer.op) else Reason.NOT_POINTWISE
        if producer.is_reshape:
            return Reason.ALIAS
        if not head:
            return Reason.NO_CHAIN
        return Reason.TAKEN if producer in self._step else Reason.SEVERAL_USES

    def _find_steps(self) -> None:
        """Find each op's successor in a chain. A chain enters a reshape only if it can go on."""
        for node in reversed(self._nodes):
            result = node.outputs[0]
            if len(result.users) != 1:
                continue
            [user] = result.users
            goes_on = user.is_reshape and user in self._chained and user in self._step
            if (user in self._fusible or goes_on) and result in user.inputs:
                self._step[node] = user

    def _heads(self) -> list[FusionNode]:
        """Where chains meet, an anchor wins over a pointwise op, and then the later head."""
        anchors, others = [], []
        reached: set[FusionNode] = set()
        for node in self._nodes:
            if node in self._chained and node.op and node.op.kind is Kind.CONTRACTION:
                anchors.append(node)
            elif node not in reached:
                if node not in self._fusible or node.name == "hip.transpose":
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
