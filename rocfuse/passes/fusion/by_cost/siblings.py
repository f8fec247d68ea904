"""Step three: elementwise kernels that can run at the same time become one."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from rocfuse.dialects.definition import Kind
from rocfuse.passes.fusion.by_cost.state import Draft, Rank, State, view_of
from rocfuse.passes.fusion.graph import Node, Value

_LAST: Rank = (2**62, 0)


def merge_siblings(state: State) -> None:
    """Each kernel is offered to the latest one that shares a value with it, or has its size."""
    readers: dict[Value, list[Draft | Node]] = defaultdict(list)
    for draft in state.drafts:
        for value in draft.arguments:
            readers[_storage(state, value)].append(draft)
    for node in state.order:
        for value in (*node.operands, *node.captures) if node.view is None else ():
            readers[_storage(state, value)].append(node)

    latest: dict[Hashable, Draft] = {}
    merged: dict[Draft, Draft] = {}
    for draft in sorted((d for d in state.drafts if d.core is None), key=lambda d: d.rank):
        ties = _ties(state, draft)
        for other in dict.fromkeys(latest[tie] for tie in ties if tie in latest):
            rank = _joint_rank(state, other, draft, readers, merged)
            if rank is not None and _fit_together(other, draft):
                _absorb(state, other, draft, rank)
                merged[draft] = draft = other
                break
        latest.update(dict.fromkeys(ties, draft))
    state.drafts = [draft for draft in state.drafts if draft not in merged]


def _storage(state: State, value: Value) -> Value:
    while value.producer and value.producer.is_reshape and value.producer not in state.provider:
        value = value.producer.inputs[0]
    return value


def _ties(state: State, draft: Draft) -> list[Hashable]:
    members = sorted(draft.members, key=state.number.__getitem__)
    read = [x for node in members for x in node.inputs if x in draft.arguments]
    written = [result for node in members if node in draft.stored for result in node.results]
    return [*read, *written, draft.size]


def _joint_rank(
    state: State,
    early: Draft,
    late: Draft,
    readers: dict[Value, list[Draft | Node]],
    merged: dict[Draft, Draft],
) -> Rank | None:
    """A place in the launch order for both, if one of them can move to the other."""

    def rank(step: Draft | Node) -> Rank:
        if isinstance(step, Draft):
            return merged.get(step, step).rank
        return _LAST if step is state.graph.terminator else (state.number[step], -1)

    def sources() -> Iterator[Draft | Node]:
        for value in late.arguments:
            producer = _storage(state, value).producer
            if producer is not None and not producer.is_source:
                yield state.provider.get(producer, producer)

    if all(source is early or rank(source) < early.rank for source in sources()):
        return early.rank
    users = (step for node in early.stored for x in node.results for step in readers[x])
    if all(step is late or step is early or rank(step) > late.rank for step in users):
        return late.rank
    return None


def _fit_together(early: Draft, late: Draft) -> bool:
    if early.lacks_room(len(late.arguments - early.arguments) + len(late.stored), late.code):
        return False
    handed_over = any(value.producer in early.members for value in late.arguments)
    if handed_over:
        # Unless it is read in step, a value would be computed again at other places.
        return early.size == late.size and _is_pointwise(late, broadcasts=False)
    if early.size == late.size:
        return _is_pointwise(early) == _is_pointwise(late) is True or _share_reads(early, late)
    small, large = sorted((early.size, late.size))
    is_plain = not any(_reorders(node) for node in (*early.members, *late.members))
    return is_plain and large <= 4 * small and not early.arguments.isdisjoint(late.arguments)


def _is_pointwise(draft: Draft, broadcasts: bool = True) -> bool:
    return all(
        (view_of(node).kind is Kind.POINTWISE or node.is_reshape)
        and (broadcasts or view_of(node).result.size == draft.size)
        for node in draft.members
    )


def _reorders(node: Node) -> bool:
    return node.name == "hip.transpose" or view_of(node).kind in (Kind.WINDOW, Kind.REDUCTION)


def _share_reads(early: Draft, late: Draft) -> bool:
    """Kernels that reorder their inputs must do so alike, since one tile has to suit both."""
    reordering = [{node for node in d.members if _reorders(node)} for d in (early, late)]
    return reordering[0] == reordering[1] and not early.arguments.isdisjoint(late.arguments)


def _absorb(state: State, early: Draft, late: Draft, rank: Rank) -> None:
    early.rank, early.size = rank, max(early.size, late.size)
    early.members.update(late.members)
    early.stored.update(late.stored)
    early.code += late.code
    early.arguments = {
        value for value in early.arguments | late.arguments if value.producer not in early.members
    }
    state.provider.update(dict.fromkeys(late.stored, early))
