"""Step five: a depthwise convolution moves into the norm over channels that alone reads it."""

from collections import defaultdict

from rocfuse.dialects.graph import is_weight
from rocfuse.dialects.ops.contractions import has_channel_vectors
from rocfuse.lowering.analysis.channel_rows import channel_rows_of, feeds_rows
from rocfuse.lowering.analysis.kernel_graph import shared_rows
from rocfuse.lowering.families.window.normed_family import saves_time
from rocfuse.passes.fusion.by_cost.state import Draft, State, graph_of, view_of
from rocfuse.passes.fusion.graph import FusionValue


def join_channel_norms(state: State) -> None:
    readers: dict[FusionValue, set[Draft]] = defaultdict(set)
    for draft in state.drafts:
        for value in draft.arguments:
            readers[value].add(draft)
    for conv in filter(_reads_channels_last, state.drafts):
        norms = {draft for value in conv.stored for draft in readers[value]}
        if len(norms) == 1 and _can_take(state, norm := norms.pop(), conv):
            norm.arguments = (norm.arguments - conv.stored) | conv.arguments
            norm.members.update(conv.members)
            norm.code += conv.code
            for value in conv.arguments:
                readers[value] = readers[value] - {conv} | {norm}
            for node in conv.members:
                del state.homes[node][conv]
                state.homes[node][norm] = None
                if state.provider.get(node) is conv:
                    state.provider[node] = norm
            conv.members.clear()
    state.drafts = [draft for draft in state.drafts if draft.members]


def _reads_channels_last(draft: Draft) -> bool:
    """A graph's input keeps its layout, and only constant weights are packed."""
    if draft.core is None or not feeds_rows(op := view_of(draft.core)):
        return False
    is_inner = draft.core.inputs[0].producer is not None
    return is_inner and is_weight(op.inputs[1]) and has_channel_vectors(1, op["group"])


def _can_take(state: State, norm: Draft, conv: Draft) -> bool:
    if norm.core is None or not shared_rows(view_of(norm.core)):
        return False
    if any(view_of(node).definition.product for node in norm.members):
        return False
    if not conv.stored.isdisjoint(state.deadline) or norm.lacks_room(
        len(conv.arguments), conv.code
    ):
        return False
    fused = channel_rows_of(graph_of(conv.members | norm.members, norm.stored))
    return fused is not None and saves_time(fused, state.gpu)
