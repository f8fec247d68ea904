"""Step one: each contraction and reduction starts a kernel, which takes in the ops after it.

An op may join the latest core that it depends on, and no other. Every kernel then depends only
on earlier cores, so no cycle can form.
"""

from dataclasses import dataclass, field

from rocfuse.dialects.definition import Kind, Op
from rocfuse.elements.index import Var
from rocfuse.elements.spaces import Rows
from rocfuse.lowering import access, placement
from rocfuse.lowering.defaults import reduction_config
from rocfuse.lowering.kernel_graph import Member, shared_rows
from rocfuse.lowering.placement import Placed, Placement
from rocfuse.passes.fusion.by_cost.state import Draft, State, view_of
from rocfuse.passes.fusion.graph import Node
from rocfuse.passes.fusion.plan import Reason
from rocfuse.targets import cost

_SCATTER_PENALTY = 8
"""How many times its bytes a store costs when neighbouring threads write far apart."""


@dataclass
class _Core:
    draft: Draft
    space: tuple[Var, ...]
    rows: Rows | None
    placement: Placement = field(default_factory=dict)


def grow_epilogues(state: State) -> None:
    cores: dict[int, _Core] = {}
    reducers: dict[object, _Core] = {}
    for number, node in enumerate(state.order):
        read = node.inputs if node.view else (*node.operands, *node.captures)
        level = max((state.level[x.producer] for x in read if x.producer), default=-1)
        state.level[node] = level
        if node.view is None:
            state.level[node] = level if node.is_source else number
            continue
        rows = shared_rows(node.view)
        sibling = reducers.get(node.inputs[0]) if rows else None
        core = sibling if sibling and sibling.draft.rank[0] >= level else cores.get(level)
        if core is not None and _join(state, core, node, rows, is_sibling=core is sibling):
            state.level[node] = core.draft.rank[0]
        elif node.view.kind is Kind.CONTRACTION or rows:
            core = cores[number] = _start(state, node, rows)
            state.level[node] = number
        if rows and core:
            reducers[node.inputs[0]] = core
    for core in cores.values():
        _give_back_views(state, core.draft)


def _member(node: Node) -> Member:
    return Member(view_of(node), [result.handle for result in node.results])


def _start(state: State, node: Node, rows: Rows | None) -> _Core:
    draft, op = Draft((state.number[node], -1), node), view_of(node)
    if rows is None:
        placed = placement.place_product(op)
        core = _Core(draft, placed.domain, None, {node.results[0].handle: placed})
    else:
        core = _Core(draft, (Var("row", rows.count),), rows)
        placement.place_reduction(_member(node), rows, core.space[0], core.placement)
    state.drafts.append(draft)
    _admit(state, draft, node)
    return core


def _admit(state: State, draft: Draft, node: Node) -> None:
    state.add(draft, node, state.profile(node).instructions if draft.core is not node else 0)
    state.provider[node] = draft


def _join(state: State, core: _Core, node: Node, rows: Rows | None, is_sibling: bool) -> bool:
    inside = [x.producer for x in node.inputs if x.producer and x.producer in core.draft.members]
    if not inside and not is_sibling:
        return False
    reason = _obstacle(state, core, node, rows) or _place(state, core, node, rows)
    if reason is not None:
        state.reasons.update({(producer, node): reason for producer in inside})
        return False
    _admit(state, core.draft, node)
    return True


def _obstacle(state: State, core: _Core, node: Node, rows: Rows | None) -> Reason | None:
    draft = core.draft
    if view_of(node).kind is Kind.CONTRACTION or (rows and not core.rows):
        return Reason.TWO_CORES
    if rows and core.rows and not _same_rows(state, rows, core.rows):
        return Reason.OTHER_ROWS
    outside = [x for x in node.inputs if x.producer not in draft.members]
    if any(x.producer and state.level[x.producer] >= draft.rank[0] for x in outside):
        return Reason.CYCLE
    # A member that still has other users will have to be stored.
    kept = [x for x in node.inputs if x.producer in draft.members and len(x.users) > 1]
    draft.stored.update(dict.fromkeys(x.producer for x in kept if x.producer))
    added = len(state.buffers(outside) - draft.arguments)
    return draft.lacks_room(added + len(kept), 0 if rows else state.profile(node).instructions)


def _same_rows(state: State, a: Rows, b: Rows) -> bool:
    configs = (reduction_config(rows, state.architecture) for rows in (a, b))
    return (a.count, a.length) == (b.count, b.length) and len(set(configs)) == 1


def _place(state: State, core: _Core, node: Node, rows: Rows | None) -> Reason | None:
    """Give the op its place in the core's space, if it needs the core's values only there."""
    op = view_of(node)
    known = [(n, core.placement[x]) for n, x in enumerate(op.inputs) if x in core.placement]
    if op.kind is not Kind.POINTWISE and any(number > 0 for number, _ in known):
        return Reason.OTHER_PLACES
    if rows:
        along_rows = placement.along_rows(op, rows, core.space[0])
        if known and not along_rows.coincides(known[0][1].position, known[0][1].mask):
            return Reason.OTHER_PLACES
        placement.place_reduction(_member(node), rows, core.space[0], core.placement)
        return None
    placed = placement.forward(op, core.placement, resizing=True)
    if placed is None:
        return Reason.OTHER_PLACES
    for number, source in known if len(known) > 1 else ():
        wanted = placed.position.broadcast_from(op.types[number].shape)
        if not source.coincides(wanted, placed.mask):
            return Reason.OTHER_PLACES
    if _is_slower_inside(state, core, op, placed):
        return Reason.SLOWER
    core.placement[node.results[0].handle] = placed
    return None


def _is_slower_inside(state: State, core: _Core, op: Op, placed: Placed) -> bool:
    """A core's threads sit where the core needs them, which may suit the op's stores badly."""
    is_replicated = len(placed.domain) > len(core.space) + (core.rows is not None)
    if core.rows is not None and len(placed.domain) == 2:
        is_replicated = placed.domain[1].extent > core.rows.length
    along = placed.domain[-2:] if core.rows is None else placed.domain[-1:]
    if core.rows is not None and not core.rows.run_along_memory:
        along = placed.domain[:1]
    coalesces = op.result.size <= 1 or any(
        access.runs_along(placed.position.offset, v) for v in along
    )
    if coalesces and not is_replicated:
        return False
    memory = cost.memory_seconds(op.result.bytes, state.product)
    return memory * _SCATTER_PENALTY > cost.launch_seconds(state.product) + 2 * memory


def _give_back_views(state: State, draft: Draft) -> None:
    """Views at the end cost their users nothing, and leave this kernel one plain store."""
    in_memory: set[Node] = set()
    for node in reversed(list(draft.members)):
        users = [user for result in node.results for user in result.users]
        if any(user.view is None or user in in_memory for user in users):
            in_memory.add(node)
        is_last = not any(user in draft.members for user in users)
        if (
            view_of(node).kind is Kind.VIEW
            and is_last
            and (node.is_reshape or node not in in_memory)
        ):
            del draft.members[node], state.provider[node]
        else:
            in_memory.discard(node)
    draft.stored = {
        node: None
        for node in draft.members
        if any(user not in draft.members for result in node.results for user in result.users)
    }
