"""Step three: elementwise kernels that can run at the same time become one."""

from collections.abc import Hashable

from rocfuse.dialects.definition import Kind
from rocfuse.passes.fusion.by_cost.state import LAST, Draft, Rank, State, input_types, view_of
from rocfuse.passes.fusion.graph import FusionNode, FusionValue
from rocfuse.types.extents.symbolic import possibly, typical

_MOST_SIZE_RATIO = 4
"""The smaller of two kernels leaves threads idle in the grid of the larger."""


class SiblingMerger:
    def __init__(self, state: State) -> None:
        self.state = state
        self.readers = state.readers()

    def run(self) -> None:
        """Each kernel is offered to the latest one that shares a value with it, or has its size."""
        state = self.state
        latest: dict[Hashable, Draft] = {}
        for draft in sorted((d for d in state.drafts if d.core is None), key=lambda d: d.rank):
            ties, home = self._ties(draft), draft
            for other in dict.fromkeys(latest[tie] for tie in ties if tie in latest):
                if _fit_together(other, draft) and (rank := self._joint_rank(other, draft)):
                    self._absorb(home := other, draft, rank)
                    break
            latest.update(dict.fromkeys(ties, home))
        state.drafts = [draft for draft in state.drafts if draft.members]

    def _ties(self, draft: Draft) -> list[Hashable]:
        members = sorted(draft.members, key=self.state.number.__getitem__)
        read = [x for node in members for x in node.inputs if x in draft.arguments]
        written = [x for node in members for x in node.outputs if x in draft.stored]
        return [*read, *written, draft.size]

    def _joint_rank(self, early: Draft, late: Draft) -> Rank | None:
        """A place in the launch order for both, if one of them can move to the other."""
        state = self.state
        needed = {*late.arguments, *(node.context for node in late.members)}
        sources = [x.producer for x in needed if x and x.producer]
        sources += (source for node in late.members for source in node.waits_for)
        if all(state.rank_of(source) <= early.rank for source in sources):
            return early.rank
        if all(
            state.deadline.get(value, LAST) > late.rank
            and all(reader.rank >= late.rank for reader in self.readers[value])
            for value in early.stored
        ):
            return late.rank
        return None

    def _absorb(self, early: Draft, late: Draft, rank: Rank) -> None:
        early.rank, early.size = rank, max(early.size, late.size, key=typical)
        early.stored |= late.stored
        self.state.move(late, early)
        for value in late.arguments:
            del self.readers[value][late]
            if value.producer not in early.members:
                self.readers[value][early] = None
                early.arguments.add(value)


def _fit_together(early: Draft, late: Draft) -> bool:
    added = len(late.arguments - early.arguments - early.stored) + len(late.stored)
    if early.lacks_room(added, late.code):
        return False
    if handed_over := late.arguments & early.stored:
        return early.size == late.size and _reads_in_step(late, handed_over)
    share_reads = not early.arguments.isdisjoint(late.arguments)
    # Kernels that reorder their inputs must do so alike, since one tile has to suit both.
    reordering = [{node for node in draft.members if _reorders(node)} for draft in (early, late)]
    if early.size == late.size:
        return reordering[0] == reordering[1] and (share_reads or not reordering[0])
    if possibly(early.size * typical(late.size) != late.size * typical(early.size)):
        return False  # their ratio depends on the symbols
    small, large = sorted((typical(early.size), typical(late.size)))
    return share_reads and not any(reordering) and large <= _MOST_SIZE_RATIO * small


def _reads_in_step(draft: Draft, values: set[FusionValue]) -> bool:
    """Whether `values` can stay in registers, and need not be computed again at other places."""
    derived = set(values)
    for node in sorted(draft.members, key=lambda node: node.index):
        for value, tensor in zip(node.inputs, input_types(node)):
            if value in derived:
                keeps_order = view_of(node).kind is Kind.POINTWISE or node.is_reshape
                if not keeps_order or possibly(tensor.size != draft.size):
                    return False
                derived.update(node.outputs)
    return True


def _reorders(node: FusionNode) -> bool:
    return node.name == "hip.transpose" or view_of(node).kind in (Kind.WINDOW, Kind.REDUCTION)
