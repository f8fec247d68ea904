"""Step one: each contraction, reduction and recurrence starts a kernel, and takes in later ops.

An op may join the latest core that it depends on, and no other. Every kernel then depends only
on earlier cores, so no cycle can form.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from rocfuse.dialects.definition import SEQUENTIAL_KINDS, Kind, Op
from rocfuse.dialects.graph import is_weight
from rocfuse.elements.index import Var
from rocfuse.elements.spaces import Rows
from rocfuse.lowering.analysis import access, placement
from rocfuse.lowering.analysis.formulas import paired_distance
from rocfuse.lowering.analysis.kernel_graph import Member, shared_rows
from rocfuse.lowering.analysis.pairs import is_projection
from rocfuse.lowering.analysis.placement import Placed, Placement
from rocfuse.lowering.families.gemm.routing import is_worth_tiling
from rocfuse.lowering.families.reduction.defaults import reduction_config
from rocfuse.passes.fusion.by_cost.state import (
    SCATTER_PENALTY,
    Draft,
    State,
    graph_of,
    needs,
    view_of,
)
from rocfuse.passes.fusion.graph import FusionNode, FusionValue
from rocfuse.passes.fusion.plan import Reason
from rocfuse.targets import cost
from rocfuse.types.datatypes import FP8, INTEGERS
from rocfuse.types.extents.symbolic import typical

_ALWAYS_CORES = (Kind.CONTRACTION, *SEQUENTIAL_KINDS)
_ELEMENTS_PER_WORKGROUP = 1024
"""How much of its core a workgroup is assumed to have."""
_COPY_SECONDS = 70e-9
"""The time for one turn of an epilogue's loop over the copies of an element."""


@dataclass(frozen=True)
class _Walk:
    """How the threads of a core go over its tensors."""

    home: Placed
    """The product, the reduction's input, or the recurrence's sequence."""
    results: list[Placed]


@dataclass(eq=False)
class _Core:
    draft: Draft
    rows: Rows | None
    home: Placed
    may_resize: bool
    """This is false where each thread sums alone, and would sum again for a broadcast or slice."""
    placement: Placement = field(default_factory=dict)
    uses_inside: Counter[FusionValue] = field(default_factory=Counter)
    distance: int | None = None
    """How far apart the columns are that the epilogue pairs, if it does."""


class EpilogueGrower:
    def __init__(self, state: State) -> None:
        self.state = state
        self.cores: dict[int, _Core] = {}
        """The cores by level."""
        self.reducers: dict[Hashable, _Core] = {}
        """The latest kernel that reduces a source, which other reductions of it may join."""
        self.walks: dict[Hashable, _Walk] = {}

    def run(self) -> None:
        state = self.state
        for number, node in enumerate(state.order):
            state.level[node] = max((state.level[x] for x in needs(node)), default=-1)
            if node.op is not None:
                self._visit(node, number)
            elif not node.is_source:
                state.level[node] = number
        for core in self.cores.values():
            self._give_back_views(core.draft, core.distance is not None)

    def _visit(self, node: FusionNode, number: int) -> None:
        state, op = self.state, view_of(node)
        rows = shared_rows(op)
        core = self._join(node, rows)
        if core is None and (rows or op.kind in _ALWAYS_CORES):
            core = self.cores[number] = self._start(node, rows)
        if core is not None:
            self._admit(core, node)
            if rows:
                self.reducers[self._source(node)] = core
        for producer in (x.producer for x in node.inputs):
            if producer in state.provider and (not core or producer not in core.draft.members):
                reason = Reason.TWO_CORES if core else Reason.LATER_CORE
                state.reasons.setdefault((producer, node), reason)

    def _source(self, reduction: FusionNode) -> Hashable:
        """What it reads. Broadcasts read little, so those that are ready together count as one."""
        x = reduction.inputs[0]
        return self.state.level[x.producer] if x.producer and x.producer.name == "hip.expand" else x

    def _start(self, node: FusionNode, rows: Rows | None) -> _Core:
        draft, op = Draft((self.state.number[node], -1), node), view_of(node)
        self.state.drafts.append(draft)
        may_resize = op.definition.product is None or is_worth_tiling(op.definition.product(op))
        may_resize &= op.kind is not Kind.RECURRENCE
        core = _Core(draft, rows, self._walk(node, rows).home, may_resize)
        _follow(core, node, self._walk(node, rows))
        return core

    def _walk(self, node: FusionNode, rows: Rows | None) -> _Walk:
        """Index arithmetic is slow, and models repeat their cores."""
        op = view_of(node)
        key = (op.name, rows, *op.attributes.values(), *op.types, *op.result_types)
        if key in self.walks:
            return self.walks[key]
        if op.kind is Kind.RECURRENCE:
            states = placement.place_states(op)
            return self.walks.setdefault(key, _Walk(states[0], states))
        if rows is None:
            is_ordered = op.kind is Kind.ORDERED
            home = placement.place_ordered(op) if is_ordered else placement.place_product(op)
            return self.walks.setdefault(key, _Walk(home, [home] * len(node.results)))
        row, results = Var("row", rows.count), Placement()
        placement.place_reduction(Member(node.operation, op), rows, row, results)
        walk = _Walk(placement.along_rows(op, rows, row), list(results.values()))
        return self.walks.setdefault(key, walk)

    def _admit(self, core: _Core, node: FusionNode) -> None:
        state, draft = self.state, core.draft
        state.add(draft, node, 0 if node is draft.core else state.profile(node).code)
        state.provider[node], state.level[node] = draft, draft.rank[0]
        core.uses_inside.update(node.inputs)
        draft.stored.update(node.outputs)
        draft.stored -= {x for x in node.inputs if core.uses_inside[x] == len(x.users)}

    # Whether an op may join.

    def _join(self, node: FusionNode, rows: Rows | None) -> _Core | None:
        """The kernel that has a place for the op: that of an input, or else of a sibling."""
        level = self.state.level[node]
        core = self.cores.get(level)
        if core and (inside := [x for x in node.inputs if x.producer in core.draft.members]):
            reason = self._obstacle(core, node, rows) or self._place(core, node, rows)
            if reason is None:
                return core
            self.state.reasons.update({(x.producer, node): reason for x in inside if x.producer})
        sibling = self.reducers.get(self._source(node)) if rows else None
        if sibling is None or sibling.draft.rank[0] < level:
            return None
        reason = self._obstacle(sibling, node, rows) or self._place(sibling, node, rows)
        return None if reason else sibling

    def _obstacle(self, core: _Core, node: FusionNode, rows: Rows | None) -> Reason | None:
        state, draft = self.state, core.draft
        if view_of(node).kind in _ALWAYS_CORES or (rows and not core.rows):
            return Reason.TWO_CORES
        if rows and core.rows and not self._are_alike(rows, core.rows):
            return Reason.OTHER_ROWS
        if any(x not in draft.members and state.level[x] >= draft.rank[0] for x in needs(node)):
            return Reason.CYCLE
        outside = state.buffers(x for x in node.inputs if x.producer not in draft.members)
        freed = draft.stored.intersection(
            x for x in node.inputs if core.uses_inside[x] + node.inputs.count(x) == len(x.users)
        )
        added = len(outside - draft.arguments) + len(node.outputs) - len(freed)
        return draft.lacks_room(added, state.profile(node).code)

    def _are_alike(self, a: Rows, b: Rows) -> bool:
        """The config fixes the order of the sums, so it has to be each reduction's own."""
        if a == b:
            return True
        first, second = (reduction_config(rows, self.state.architecture) for rows in (a, b))
        return (a.count, a.length, first) == (b.count, b.length, second)

    def _place(self, core: _Core, node: FusionNode, rows: Rows | None) -> Reason | None:
        """Give the op its place in the core's space, if it needs the core's values only there."""
        op = view_of(node)
        known = {n: core.placement[x] for n, x in enumerate(op.inputs) if x in core.placement}
        if rows:
            walk = self._walk(node, rows)
            wanted = walk.home.position
            if not all(n == 0 and source.coincides(wanted, ()) for n, source in known.items()):
                return Reason.OTHER_PLACES
            _follow(core, node, walk)
            return None
        joining = _may_pair(core)
        placed = placement.forward(op, core.placement, resizing=core.may_resize, joining=joining)
        if placed is None or placed.origin is None:
            return Reason.OTHER_PLACES
        if _kind_of(core) is Kind.ORDERED and placed.domain != core.home.domain:
            return Reason.OTHER_PLACES  # it stores an element once at most, so a slice may join
        origin, distance = known.pop(placed.origin), core.distance
        if not all(_lines_up(core, op, placed, *pair) for pair in known.items()):
            distance = _distance_of_pairs(core, node, placed) if joining else None
            if distance is None or core.distance not in (None, distance):
                return Reason.OTHER_PLACES
        is_paired = distance is not None
        if not _is_in_step(placed, origin) and self._is_slower_inside(core, op, placed, is_paired):
            return Reason.SLOWER
        core.distance = distance
        core.placement[node.results[0]] = placed
        if _is_in_step(placed, core.home):
            core.draft.in_step.add(node)
        return None

    def _is_slower_inside(self, core: _Core, op: Op, placed: Placed, is_paired: bool) -> bool:
        """A core's threads sit where the core needs them, which may suit the op's stores badly."""
        if core.rows is None:
            # A depthwise convolution's threads can run along its groups too.
            is_depthwise = _kind_of(core) is Kind.CONTRACTION and not core.may_resize
            neighbours = core.home.domain[0 if is_depthwise else -2 :]
        else:
            neighbours = placed.domain[-1:] if core.rows.run_along_memory else placed.domain[:1]
        coalesces = any(access.runs_along(placed.position.offset, var) for var in neighbours)
        penalty = 1.0 if coalesces else SCATTER_PENALTY
        extents = ([typical(v.extent) for v in p.domain] for p in (core.home, placed))
        own, all_points = map(math.prod, extents)
        # Where one thread writes both results of a pair, the other writes none.
        if all_points > own * (1 + is_paired):
            if core.rows is None and all_points > own * self._most_copies:
                return True
            # The copies are written one after another, by no more workgroups than the core has.
            workgroups = max(1, own / _ELEMENTS_PER_WORKGROUP)
            penalty = max(SCATTER_PENALTY, self.state.gpu.compute_units / workgroups)
            penalty *= max(1, all_points / max(op.result.typical.size, 1))
        return self.state.prefers_own_launch(op.result, penalty)

    @property
    def _most_copies(self) -> float:
        """The thread that holds a product's sum writes all its copies, and waits for each."""
        return cost.launch_seconds(self.state.gpu) / _COPY_SECONDS

    def _give_back_views(self, draft: Draft, is_paired: bool) -> None:
        """Views at the end cost their users nothing, and leave this kernel one plain store.

        So does widening or dequantising, which would multiply the bytes that are written and read.
        A reshape is never stored: other users rename the buffer of its input.
        """
        state, in_memory = self.state, set[FusionNode]()
        widening = _widening(draft)
        for node in reversed(list(draft.members)):
            if view_of(node).kind is not Kind.VIEW and node not in widening:
                continue
            if is_paired and sum(x.producer in draft.members for x in node.inputs) > 1:
                continue  # its users would have to choose between the halves of pairs
            [result] = node.outputs
            users = [user for user in result.users if result not in user.destinations]
            if any(result not in user.inputs or user in in_memory for user in users):
                if not node.is_reshape:
                    continue
                in_memory.add(node)
            if not any(user in draft.members for user in users):
                del draft.members[node], state.homes[node][draft]
            elif not node.is_reshape:
                continue
            del state.provider[node]
            # The edge that stays unfused is now the one into the view.
            onward = (state.reasons.get((node, user)) for user in users)
            if reason := next(filter(None, onward), None):
                inside = (x.producer for x in node.inputs if x.producer in draft.members)
                state.reasons.update({(producer, node): reason for producer in inside if producer})
        read = (x for node in draft.members for x in node.inputs)
        draft.arguments = state.buffers(x for x in read if x.producer not in draft.members)
        results = (result for node in draft.members for result in node.outputs)
        draft.stored = {x for x in results if any(user not in draft.members for user in x.users)}


def _follow(core: _Core, node: FusionNode, walk: _Walk) -> None:
    core.placement.update(zip(node.results, walk.results))
    if core.rows and _is_in_step(walk.home, core.home):
        core.draft.in_step.add(node)


def _lines_up(core: _Core, op: Op, placed: Placed, number: int, source: Placed) -> bool:
    """Whether the thread that has the op's `placed` element also holds that of an input."""
    if op.name == "tensor.concat":
        return False
    if source.domain != placed.domain and _kind_of(core) is Kind.RECURRENCE:
        return False  # no final state is known while the sequence is written
    return source.coincides(placed.position.broadcast_from(op.types[number].shape), placed.mask)


def _may_pair(core: _Core) -> bool:
    """A product's columns can be taken in any order if each lies along K, as weights will."""
    assert core.draft.core is not None
    op = view_of(core.draft.core)
    if not core.may_resize or not is_projection(op) or op.perf_config is not None:
        return False
    return bool(op.attributes.get("transB", 1)) or is_weight(op.inputs[1])


def _distance_of_pairs(core: _Core, node: FusionNode, placed: Placed) -> int | None:
    graph = graph_of([*core.draft.members, node], node.outputs)
    return paired_distance(graph, {**core.placement, node.results[0]: placed})


def _kind_of(core: _Core) -> Kind:
    assert core.draft.core is not None
    return view_of(core.draft.core).kind


def _widening(draft: Draft) -> set[FusionNode]:
    """The casts to a wider type, and the zero points and scales that follow those of integers."""
    found: set[FusionNode] = set()
    dequantizing: set[FusionNode] = set()
    for node in draft.members:
        op = view_of(node)
        inside = [x.producer for x in node.inputs if x.producer in draft.members]
        if op.name == "hip.cast" and op.result.dtype.bytes > op.types[0].dtype.bytes:
            (dequantizing if op.types[0].dtype in INTEGERS | FP8 else found).add(node)
        elif op.name in ("hip.sub", "hip.mul") and len(inside) == 1 and inside[0] in dequantizing:
            is_factor = [x.size == 1 or x.typical.size < op.result.typical.size for x in op.types]
            if any(is_factor):
                dequantizing.add(node)
    return found | dequantizing


def _is_in_step(a: Placed, b: Placed) -> bool:
    return a.position.offset == b.position.offset and (a.domain, a.mask) == (b.domain, b.mask)
