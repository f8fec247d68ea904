"""The five steps, and the Plan that they come to."""

from rocfuse.dialects.state import STORED
from rocfuse.passes.fusion.by_cost.channel_norms import join_channel_norms
from rocfuse.passes.fusion.by_cost.epilogues import EpilogueGrower
from rocfuse.passes.fusion.by_cost.producers import ProducerPlacer
from rocfuse.passes.fusion.by_cost.prologues import recompute_rows
from rocfuse.passes.fusion.by_cost.siblings import SiblingMerger
from rocfuse.passes.fusion.by_cost.state import State
from rocfuse.passes.fusion.graph import FusionNode, Graph
from rocfuse.passes.fusion.plan import Group, Plan, Reason
from rocfuse.targets.products import Gpu


def plan_by_cost(graph: Graph, gpu: Gpu) -> Plan:
    state = State(graph, gpu)
    EpilogueGrower(state).run()
    ProducerPlacer(state).run()
    SiblingMerger(state).run()
    recompute_rows(state)
    join_channel_norms(state)

    drafts = sorted(state.drafts, key=lambda draft: draft.rank)
    groups = {d: Group(sorted(d.members, key=lambda node: node.index)) for d in drafts}
    providers = {
        node: groups[state.provider[node]] if node in state.provider else None
        for node, homes in state.homes.items()
        if homes
    }
    unfused = {edge: reason for edge in graph.edges() if (reason := _why_apart(state, *edge))}
    return Plan(list(groups.values()), unfused, providers)


def _why_apart(state: State, producer: FusionNode, consumer: FusionNode) -> Reason | None:
    if STORED in (producer.name, consumer.name):
        return Reason.IN_PLACE
    if producer.op is None or consumer.op is None:
        return Reason.UNSUPPORTED
    homes = state.homes[consumer]
    if all(producer in draft.members for draft in homes):
        return Reason.ALIAS if consumer.is_reshape and not homes else None
    return state.reasons[producer, consumer]
