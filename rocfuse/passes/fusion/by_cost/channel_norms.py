"""Step five: a depthwise convolution moves into the norm over channels that alone reads it."""

from collections.abc import Sequence

from rocfuse.dialects.graph import is_weight
from rocfuse.dialects.ops.contractions import has_channel_vectors
from rocfuse.dialects.perf_config import NormedWindowConfig
from rocfuse.lowering.analysis.channel_rows import channel_rows_of, feeds_rows
from rocfuse.lowering.analysis.kernel_graph import shared_rows
from rocfuse.lowering.families.window.normed_family import saves_time
from rocfuse.passes.fusion.by_cost.state import Draft, State, graph_of, view_of
from rocfuse.passes.fusion.graph import FusionValue
from rocfuse.support.traversal import bottom_up


def join_channel_norms(state: State) -> None:
    readers = state.readers()
    for conv in filter(_has_packed_filters, state.drafts):
        norms = {draft for value in conv.stored for draft in readers[value]}
        if len(norms) == 1 and _can_take(state, norm := norms.pop(), conv):
            norm.arguments = (norm.arguments - conv.stored) | conv.arguments
            state.move(conv, norm)
            for value in conv.arguments:
                del readers[value][conv]
                readers[value][norm] = None
    state.drafts = [draft for draft in state.drafts if draft.members]


def _has_packed_filters(draft: Draft) -> bool:
    """Only constant weights are packed."""
    if draft.core is None or not feeds_rows(op := view_of(draft.core)):
        return False
    return is_weight(op.inputs[1]) and has_channel_vectors(1, op["group"])


def _reads_an_input(conv: Draft) -> bool:
    """Whether its image is made from one of the graph's inputs, which keep their layouts."""

    def sources(value: FusionValue) -> Sequence[FusionValue]:
        return value.producer.inputs if value.producer and value.producer in conv.members else ()

    assert conv.core is not None
    return any(x.producer is None for x in bottom_up(conv.core.inputs[:1], sources))


def _can_take(state: State, norm: Draft, conv: Draft) -> bool:
    if norm.core is None or not shared_rows(view_of(norm.core)):
        return False
    if any(view_of(node).definition.product for node in norm.members):
        return False
    given = (*conv.given_configs, *norm.given_configs)
    if not all(NormedWindowConfig.prefix in config for config in given):
        return False
    if not conv.stored.isdisjoint(state.deadline) or norm.lacks_room(
        len(conv.arguments), conv.code
    ):
        return False
    fused = channel_rows_of(graph_of(conv.members | norm.members, norm.stored))
    is_given = _reads_an_input(conv)
    return fused is not None and saves_time(fused, state.gpu, image_keeps_layout=is_given)
