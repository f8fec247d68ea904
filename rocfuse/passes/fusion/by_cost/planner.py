"""The three steps, and the Plan that they come to."""

from rocfuse.passes.fusion.by_cost.epilogues import grow_epilogues
from rocfuse.passes.fusion.by_cost.producers import ProducerPlacer
from rocfuse.passes.fusion.by_cost.siblings import merge_siblings
from rocfuse.passes.fusion.by_cost.state import Draft, State
from rocfuse.passes.fusion.graph import Graph, Node
from rocfuse.passes.fusion.plan import Group, Plan, Reason
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import Product


def plan_by_cost(graph: Graph, product: Product) -> Plan:
    state = State(graph, architecture(product.arch), product)
    grow_epilogues(state)
    ProducerPlacer(state).run()
    merge_siblings(state)

    drafts = sorted(state.drafts, key=lambda draft: draft.rank)
    groups = {d: Group(sorted(d.members, key=lambda node: node.index)) for d in drafts}
    homes: dict[Node, list[Draft]] = {}
    for draft in drafts:
        for node in draft.members:
            homes.setdefault(node, []).append(draft)
    providers = {n: groups[state.provider[n]] if n in state.provider else None for n in homes}
    unfused = {
        (producer, consumer): _reason(state, producer, consumer)
        for producer, consumer in graph.edges()
        if consumer not in homes or any(producer not in d.members for d in homes[consumer])
    }
    return Plan(list(groups.values()), unfused, providers)


def _reason(state: State, producer: Node, consumer: Node) -> Reason:
    if producer.view is None or consumer.view is None:
        return Reason.UNSUPPORTED
    if consumer not in state.provider and consumer.is_reshape:
        return Reason.ALIAS
    if (reason := state.reasons.get((producer, consumer))) is not None:
        return reason
    source, sink = state.provider.get(producer), state.provider.get(consumer)
    if source and sink and source.core and sink.core:
        return Reason.TWO_CORES
    if source and source.core and state.level[consumer] > source.rank[0]:
        return Reason.LATER_CORE
    return Reason.INDEX_MAP if sink is None else Reason.STORED_ANYWAY
