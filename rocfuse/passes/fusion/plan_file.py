"""Replaying a plan file: from its ids to a Plan that is known to be legal."""

import difflib
import os
import reprlib
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from rocfuse.explain import plan_format
from rocfuse.explain.plan_format import PlanEntry, PlanText
from rocfuse.passes.fusion.conventions import Convention
from rocfuse.passes.fusion.decisions import Catalogue, kernel_stores
from rocfuse.passes.fusion.graph import FusionNode
from rocfuse.passes.fusion.group_legality import require_legal
from rocfuse.passes.fusion.kernel import FusedKernel
from rocfuse.passes.fusion.plan import Plan, Reason, complete
from rocfuse.passes.fusion.plan_alignment import Alignment, align
from rocfuse.passes.fusion.plan_edits import Draft, Grouping, way_through
from rocfuse.passes.fusion.schedule import Schedule
from rocfuse.passes.fusion.whole_graph import whole_fingerprint
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import architecture

_MOST_OPS_IN_A_MESSAGE = 6


def replay(
    path: str | os.PathLike[str],
    catalogue: Catalogue,
    whole: Sequence[Catalogue],
    usual: Plan,
    convention: Convention,
) -> Plan:
    """`usual` is the planner's own plan, whose reasons stand wherever the file agrees with it.

    The file is for all of `whole`: a function, and its branches and loop bodies.
    """
    written = plan_format.read(path)
    text = _part_for(catalogue, whole, written)
    try:
        if text.fingerprint == whole_fingerprint([x.fingerprint for x in whole]):
            return _Replay(catalogue, convention).run(text, usual)
        if catalogue.prefix and not text.groups:  # that release computed this body in its caller
            text = _part_for(next(x for x in whole if not x.prefix), whole, written)
        alignment = align(text, catalogue, whole)
        try:
            replay = _Replay(catalogue, convention, alignment.new, alignment.staged)
            outcome = replay.run(alignment.text, usual)
        except Error as error:
            raise Error(f"{error.message} (the ids are this release's, not the file's)") from None
    except Error as error:
        raise Error(error.message, str(path)) from None
    warnings.warn(f"{path}: {_account(alignment)}", stacklevel=1)
    return outcome


def _part_for(catalogue: Catalogue, whole: Sequence[Catalogue], text: PlanText) -> PlanText:
    """A group or a pair belongs to the function that has its first op."""
    others = tuple(x.prefix for x in whole if x.prefix and x is not catalogue)

    def is_own(id: str) -> bool:
        return id.startswith(catalogue.prefix) and not id.startswith(others)

    return replace(
        text,
        groups=[group for group in text.groups if is_own(group[0].id if group else "")],
        force=[pair for pair in text.force if is_own(pair[0])],
        forbid=[pair for pair in text.forbid if is_own(pair[0])],
    )


def _account(alignment: Alignment) -> str:
    changes = {
        "New ops, which join their neighbours": alignment.new,
        "Ops that it does not list, which get kernels of their own": alignment.unlisted,
        "Its ops that are gone": alignment.gone,
        "Its pairs that are gone with them": [f"[{a}, {b}]" for a, b in alignment.void],
    }
    opening = "the plan is from another release, and was matched to this graph by its lines."
    listed = (f"{what}: {_abridged(ids)}." for what, ids in changes.items() if ids)
    return " ".join([opening, *listed])


def _abridged(ids: Sequence[str]) -> str:
    shown = ids[:_MOST_OPS_IN_A_MESSAGE]
    return ", ".join(shown) + (", ..." if len(ids) > len(shown) else "")


class _Replay:
    def __init__(
        self,
        catalogue: Catalogue,
        convention: Convention,
        new: Sequence[str] = (),
        staged: Sequence[str] = (),
    ) -> None:
        self._catalogue, self._convention = catalogue, convention
        self._graph, self._id = catalogue.graph, catalogue.id
        self._nodes = {op.id: node for node, op in catalogue.ops.items()}
        self._new = [self._nodes[id] for id in new]
        self._staged = {self._nodes[id] for id in staged}
        self._forbidden: set[tuple[FusionNode, FusionNode]] = set()

    def run(self, text: PlanText, usual: Plan) -> Plan:
        plan = complete(self._graph, self._edited(text, usual).plan())
        kernels = Schedule(self._graph, plan, self._convention).kernels
        usual_kernels = Schedule(self._graph, usual, self._convention).kernels
        known = {(*kernel.members, *kernel.outputs) for kernel in usual_kernels}
        for kernel in kernels:
            if len(kernel.members) > 1 and (*kernel.members, *kernel.outputs) not in known:
                self._check(kernel)
        return replace(plan, unfused=self._reasons(kernels, usual_kernels, usual))

    def _edited(self, text: PlanText, usual: Plan) -> Grouping:
        grouping = Grouping(self._catalogue, self._drafts(text.groups) + self._stages(usual))
        grouping.adopt(self._new)
        forced = [self._edge(*pair) for pair in text.force]
        for way, consumer in forced:
            if not grouping.having(consumer):
                name = self._id(consumer)
                raise Error(f"{name} is a reshape and has no group: force the op that reads it")
            grouping.join(way, consumer)
        grouping.take_in_reshapes()
        for way, consumer in (self._edge(*pair) for pair in text.forbid):
            grouping.split(way[-1], consumer)
            self._forbidden.update(pairwise([*reversed(way), consumer]))
        for way, consumer in forced:
            if any(way[-1] not in draft.ops for draft in grouping.having(consumer)):
                pair = f"{self._id(way[-1])} and {self._id(consumer)}"
                raise Error(f"'force' joins {pair}, but 'forbid' parts them")
        return grouping

    def _stages(self, usual: Plan) -> list[Draft]:
        """The planner's groups for the staged ops. The first that has an op stores it if needed."""
        drafts, homeless, providers = [], set(self._staged), usual.all_providers()
        for group in usual.groups:
            if ops := self._staged.intersection(group.nodes):
                stored = {x for x in ops & homeless if providers[x] in (group, None)}
                homeless -= stored
                drafts.append(Draft(ops, {x for x in stored if not x.is_reshape}))
        return drafts

    def _drafts(self, groups: Sequence[Sequence[PlanEntry]]) -> list[Draft]:
        drafts, stored = [], set()
        for entries in groups:
            drafts.append(draft := Draft())
            for entry in entries:
                node = self._node(entry.id)
                draft.ops.add(node)
                if entry.is_private:
                    continue
                if node in stored:
                    raise Error(
                        f"{entry.id} is listed twice; write ({entry.id}) in a group that is to "
                        "compute it again"
                    )
                stored.add(node)
                draft.stored.add(node)
        return drafts

    def _node(self, id: str) -> FusionNode:
        if id not in self._nodes:
            near = difflib.get_close_matches(id[:100], self._nodes, n=1)
            hint = f"; the nearest is {near[0]}" if near else ""
            raise Error(f"the graph has no op {reprlib.repr(id)}{hint}")
        return self._compilable(self._nodes[id])

    def _compilable(self, node: FusionNode) -> FusionNode:
        if node.op is None:
            raise Error(f"{self._id(node)} is an op that cannot be compiled, so it has no group")
        return node

    def _edge(self, producer_id: str, consumer_id: str) -> tuple[list[FusionNode], FusionNode]:
        """The way from the consumer back to the op that computes its input, and the consumer."""
        producer, consumer = self._node(producer_id), self._node(consumer_id)
        way = way_through(self._new, producer, consumer)
        if way is None:
            raise Error(f"{consumer_id} does not read {producer_id}; a pair starts with a producer")
        if way[-1].is_reshape or way[-1].is_source:
            raise Error(f"{producer_id} only reshapes an input or a weight, which takes no kernel")
        self._compilable(way[-1])
        return way, consumer

    def _check(self, kernel: FusedKernel) -> None:
        try:
            require_legal(kernel, architecture(self._convention.arch), self._id)
        except Error as error:
            group, results = self._listed(kernel.members), self._listed([*kernel_stores(kernel)])
            message = f"the group [{group}], which stores [{results}], cannot be one kernel"
            raise Error(f"{message}: {error.message}") from None

    def _listed(self, nodes: Sequence[FusionNode]) -> str:
        return _abridged([self._id(node) for node in nodes])

    def _reasons(
        self, kernels: list[FusedKernel], usual_kernels: list[FusedKernel], usual: Plan
    ) -> dict[tuple[FusionNode, FusionNode], Reason]:
        changed = {tuple(k.members) for k in kernels} ^ {tuple(k.members) for k in usual_kernels}
        moved = {node for members in changed for node in members}
        homes = defaultdict(list)
        for kernel in kernels:
            for member in kernel.members:
                homes[member].append(kernel)

        def why_apart(producer: FusionNode, consumer: FusionNode) -> Reason | None:
            if homes[consumer] and all(producer in kernel.body for kernel in homes[consumer]):
                return None
            if (producer, consumer) in self._forbidden:
                return Reason.FORBIDDEN
            if not producer.op or not consumer.op:
                return Reason.UNSUPPORTED
            return Reason.PLAN_FILE if homes[consumer] else Reason.ALIAS

        reasons = {
            edge: why_apart(*edge)
            if edge in self._forbidden or not moved.isdisjoint(edge)
            else usual.unfused.get(edge)
            for edge in self._graph.edges()
        }
        return {edge: reason for edge, reason in reasons.items() if reason}
