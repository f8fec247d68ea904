"""Finding the ops of a plan file in a graph that another release's rewrites have made.

An id only counts ops, so one new `add` renames all the later ones. The rest of a line does not
shift: the op's name, its type, and its place, which stands for a node of the model.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

from rocfuse.dialects import control
from rocfuse.dialects.definition import Kind
from rocfuse.dialects.graph import RESHAPES
from rocfuse.explain.plan_format import Description, PlanEntry, PlanText
from rocfuse.explain.records import SourceOp
from rocfuse.passes.fusion.decisions import Catalogue
from rocfuse.support.errors import Error

ANOTHER_GRAPH = "the plan is for another graph"

_NODES_TO_A_LOSS = 10
"""A plan is refused if over one in this many nodes is missing. Rewrites drop only a few."""
_NODES_IN_A_PRODUCT = 16
"""The most that attention takes in: its first product, a softmax, and scales, masks and casts."""
_FILE = re.compile(r".*(?=:\d+:\d+\Z)", re.DOTALL)
_ID = re.compile(r"((?:\w+/)?\w+)\.(0|[1-9][0-9]{0,8})")

_Key = TypeVar("_Key", bound=Hashable)
_Described = dict[str, Description]
"""The description of each op, by id."""


@dataclass(frozen=True)
class Alignment:
    text: PlanText
    """The plan with today's ids, less the ops that are gone, plus views that replace them."""
    new: Sequence[str] = ()
    """The ops that the plan could not have listed."""
    gone: Sequence[str] = ()
    """The ops that are gone, by their ids in the file."""
    void: Sequence[tuple[str, str]] = ()
    """The pairs of `force` and `forbid` that name one of those."""
    unlisted: Sequence[str] = ()
    """The ops whose lines seem to have been deleted."""
    staged: Sequence[str] = ()
    """The ops of the reductions that are now done in other stages, which the planner groups."""


def align(text: PlanText, catalogue: Catalogue, whole: Sequence[Catalogue]) -> Alignment:
    """Align a plan whose fingerprint is not the graph's. Raise Error if it is for another model.

    A node may since have moved to another function of `whole`, such as a loop's body.
    """
    if text.compiler == catalogue.compiler:
        raise Error(
            f"{ANOTHER_GRAPH}: the model, its shapes, the dtype or the "
            "target differs from when the plan was saved"
        )
    ops = list(catalogue.ops.values())
    today, everywhere = _described(ops), [op for x in whole for op in x.ops.values()]
    places = {x.place for x in _described(everywhere).values()}
    elsewhere = places - {x.place for x in today.values()}
    entries = [entry for group in text.groups for entry in group]
    described = {x.id: _comparable(x.description) for x in entries if x.description}
    saved = {id: described[id] for id in sorted(filter(_ID.fullmatch, described), key=_split)}
    saved, today = _as_if_narrowed(saved, today)

    ids, unsure = _match(saved, today, lambda x: x)
    if not catalogue.prefix and (text.source is None or text.source != catalogue.source):
        _require_same_results(saved, today, ids, _results(ops, today))
        _require_same_nodes(saved, today, ids, elsewhere)
        _require_most_known(saved, _described(_computing(everywhere)), ids)
    # A node's ops can take another's place, and a line can end in its reader's remark.
    taken = set(ids.values())
    strays = {id: x for id, x in saved.items() if id not in ids and x.place not in places}
    free = {id: x for id, x in today.items() if id not in taken}
    moved, also_unsure = _match(strays, free, lambda x: (x.name, x.type))
    ids |= {old: new for old, new in moved.items() if old not in also_unsure}
    staged = _in_new_stages(ops, today, set(ids.values()), {x.place for x in saved.values()})
    ids = {old: new for old, new in ids.items() if new not in staged}

    gone = saved.keys() - ids.keys()
    pairs = [pair for pair in (*text.force, *text.forbid) if gone.isdisjoint(pair)]
    paired = [id for pair in pairs for id in pair]
    named = dict.fromkeys([*(entry.id for entry in entries), *paired])
    ids |= _between(ids, saved, named, today)
    ids |= _partners(ids, pairs, ops)
    for id in named:
        if (id not in ids and id not in saved) or (id in unsure and id in paired):
            raise Error(
                f"the plan is from another release, and does not say enough of {id[:100]} to "
                "find it among the ops of this one; save the plan again"
            )
    alignment = _translated(text, ids, saved, _computing(ops), today)
    groups = _cut(alignment.text.groups, ops, alignment.new, staged)
    away = {id for id, x in saved.items() if x.place in elsewhere}
    return replace(
        alignment,
        text=replace(alignment.text, groups=groups),
        gone=[id for id in alignment.gone if id not in away],
        void=[pair for pair in alignment.void if not away.issuperset(pair)],
        staged=[op.id for op in ops if op.id in staged],
    )


def _in_new_stages(
    ops: Sequence[SourceOp], today: _Described, matched: set[str], places: set[str]
) -> set[str]:
    """The ops of each known node that has several reductions, of which the plan lacks one."""
    reductions = {op.id: today[op.id] for op in ops if op.kind == Kind.REDUCTION.value}
    nodes = _by(lambda x: x.place, reductions).items()
    changed = {place for place, ids in nodes if len(ids) > 1 and not matched.issuperset(ids)}
    changed &= places - {""}
    return {op.id for op in ops if today[op.id].place in changed and op.kind != "opaque"}


def _cut(
    groups: Sequence[list[PlanEntry]],
    ops: Sequence[SourceOp],
    new: Collection[str],
    staged: Collection[str],
) -> list[list[PlanEntry]]:
    """Split the groups that lie on both sides of a branch, a loop, or a new scan, sort or stage."""
    depths: dict[str | None, int] = {}
    for op in ops:
        divides = op.name in control.PREFIXES or (op.kind == Kind.ORDERED.value and op.id in new)
        divides |= op.kind == Kind.REDUCTION.value and op.id in staged
        depths[op.id] = divides + max((depths.get(x.source, 0) for x in op.inputs), default=0)
    return [
        [x for x in group if depths[x.id] == depth or (x.is_private and depths[x.id] < depth)]
        for group in groups
        for depth in sorted({depths[x.id] for x in group})
    ]


def _computing(ops: Iterable[SourceOp]) -> list[SourceOp]:
    return [op for op in ops if op.kind not in ("reshape", "opaque")]


def _described(ops: Iterable[SourceOp]) -> _Described:
    return {op.id: _comparable(Description(op.name, op.type, op.place or "")) for op in ops}


def _comparable(description: Description) -> Description:
    """Drop the file name from the location, since a model can be moved or renamed."""
    return replace(description, place=_FILE.sub("", description.place.strip(), count=1))


def _as_if_narrowed(*graphs: _Described) -> list[_Described]:
    """Releases differ in which ops `--narrow` leaves in f32, so that must not tell ops apart."""
    dtypes = [{x.type.rpartition("x")[2] for x in ops.values()} for ops in graphs]
    narrow = min({"f16", "bf16"}.intersection(*dtypes), default="f32")
    return [
        {
            id: x if x.name == "hip.cast" else replace(x, type=x.type.replace("f32", narrow))
            for id, x in ops.items()
        }
        for ops in graphs
    ]


def _split(id: str) -> tuple[str, int]:
    stem, _, number = id.rpartition(".")
    return stem, int(number)


def _by(key: Callable[[Description], _Key], ops: _Described) -> dict[_Key, list[str]]:
    found = defaultdict(list)
    for id, description in ops.items():
        found[key(description)].append(id)
    return found


def _match(
    saved: _Described, today: _Described, key: Callable[[Description], Hashable]
) -> tuple[dict[str, str], set[str]]:
    """Map saved ids to today's. Also return those whose number of matches has changed."""
    ids, unsure, candidates = dict[str, str](), set[str](), _by(key, today)
    for common, olds in _by(key, saved).items():
        news = candidates.get(common, [])
        if news and len(news) != len(olds):
            unsure.update(olds)
        ids.update(zip(olds, olds if set(olds) <= set(news) else news))
    return ids, unsure


def _results(ops: Iterable[SourceOp], today: _Described) -> set[str]:
    """The ops that no op of their own node reads. The model fixes their types."""
    reads = ((x.source, op.id) for op in ops for x in op.inputs if x.source in today)
    return today.keys() - {x for x, reader in reads if x and today[x].place == today[reader].place}


def _require_same_results(
    saved: _Described, today: _Described, ids: dict[str, str], results: set[str]
) -> None:
    if not saved:
        raise Error(f"{ANOTHER_GRAPH}, or from another release, and has no whole line to go by")
    missing = {(x.name, x.place): id for id, x in saved.items() if id not in ids}
    for id in sorted(results - set(ids.values())):
        if (old := missing.get((today[id].name, today[id].place))) and (
            saved[old].type != today[id].type
        ):
            raise Error(f"{ANOTHER_GRAPH}: its {old} is {saved[old].type}, not {today[id].type}")


def _require_same_nodes(
    saved: _Described, today: _Described, ids: dict[str, str], elsewhere: set[str]
) -> None:
    """A node that is now spelled in other ops altogether still gives one of its old types.

    One that only repeats elements may have become a part of its reader, and a matmul that is now
    other ops may have taken in the nodes around it.
    """
    given = {(x.place, type) for x in today.values() if x.place for type in x.type.split(", ")}
    found = ids.keys() | {
        id for id, x in saved.items() if (x.place, x.type) in given or x.place in elsewhere
    }
    nodes = _by(lambda x: x.place, saved)
    lines = [*([id] for id in nodes.pop("", ())), *nodes.values()]
    repeats = (x for x in lines if {saved[id].name for id in x} <= {"hip.expand", *RESHAPES})
    found |= {node[0] for node in repeats}
    lost = [node[0] for node in lines if found.isdisjoint(node)]
    taken, products = set(ids.values()), {x.place for x in saved.values() if x.name == "hip.matmul"}
    grown = products & {x.place for id, x in today.items() if x.place and id not in taken}
    if len(lost) > len(lines) // _NODES_TO_A_LOSS + len(grown) * _NODES_IN_A_PRODUCT:
        first = saved[lost[0]]
        raise Error(
            f"{ANOTHER_GRAPH}: this one lacks {len(lost)} of its {len(lines)} nodes, "
            f"such as that of {lost[0]}, a {first.name} of {first.type}"
        )


def _require_most_known(saved: _Described, today: _Described, ids: dict[str, str]) -> None:
    """Refuse a plan that knows under half of the ops, since it is for another graph."""
    places, taken = {x.place for x in saved.values() if x.place}, set(ids.values())
    unknown = [id for id, x in today.items() if id not in taken and x.place not in places]
    if 2 * len(unknown) > len(today):
        raise Error(f"{ANOTHER_GRAPH}: it knows nothing of {len(unknown)} of {len(today)} ops")


def _between(
    ids: dict[str, str], saved: _Described, named: Collection[str], today: _Described
) -> dict[str, str]:
    """Match ids that lack a whole line, if as many ops lie between two known ones as before."""
    known: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for old, new in ids.items():
        known[_split(new)[0]].append((_split(old)[1], _split(new)[1]))
    old_ends, new_ends = (
        {stem: n + 1 for stem, n in sorted(map(_split, filter(_ID.fullmatch, each)))}
        for each in (named, today)
    )
    found, taken = {}, set(ids.values())
    for stem in old_ends.keys() & new_ends.keys():
        marks = [(-1, -1), *sorted(known[stem]), (old_ends[stem], new_ends[stem])]
        for (old_start, new_start), (old_end, new_end) in pairwise(marks):
            if old_end - old_start == new_end - new_start:
                for step in range(1, old_end - old_start):
                    found[f"{stem}.{old_start + step}"] = f"{stem}.{new_start + step}"
    return {old: new for old, new in found.items() if old not in saved and new not in taken}


def _partners(
    ids: dict[str, str], pairs: Sequence[tuple[str, str]], ops: Sequence[SourceOp]
) -> dict[str, str]:
    """A pair can name an op with no line, such as a reshape, that only one edge leads to."""
    edges = {(x.source, op.id) for op in ops for x in op.inputs if x.source}
    found, taken = {}, set(ids.values())
    for pair in pairs:
        for end in (0, 1):
            if pair[end] not in ids and (known := ids.get(pair[1 - end])):
                stem = pair[end].rpartition(".")[0]
                others = {edge[end] for edge in edges if edge[1 - end] == known} - taken
                if len(fitting := [x for x in others if x.rpartition(".")[0] == stem]) == 1:
                    found[pair[end]] = fitting[0]
    return found


def _put_in_place_of(
    view: SourceOp,
    lines: Sequence[tuple[int, PlanEntry]],
    groups: list[list[PlanEntry]],
    ops: Sequence[SourceOp],
) -> None:
    """List a new view where the ops that it replaces were. `lines` has their groups' numbers.

    Its readers could not store it, and an anchor ahead of it may not take it as an epilogue.
    """
    is_private = all(entry.is_private for _, entry in lines)
    former = [groups[number] for number in sorted({number for number, _ in lines})]
    if len(former) == 1:
        [group] = former
        members = [op for op in ops if any(entry.id == op.id for entry in group)]
        is_read = any(x.source == view.id for op in members for x in op.inputs)
        if is_read or all(op.kind in (Kind.POINTWISE.value, Kind.VIEW.value) for op in members):
            group.append(PlanEntry(view.id, is_private))
            return
    if not is_private:
        recomputed = {x.id: x for group in former for x in group if x.is_private}
        groups.append([*recomputed.values(), PlanEntry(view.id, False)])


def _translated(
    text: PlanText,
    ids: dict[str, str],
    saved: _Described,
    computing: Sequence[SourceOp],
    today: _Described,
) -> Alignment:
    def kept(pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        return [(ids[a], ids[b]) for a, b in pairs if a in ids and b in ids]

    groups = [[PlanEntry(ids[x.id], x.is_private) for x in xs if x.id in ids] for xs in text.groups]
    listed, taken = {entry.id for group in groups for entry in group}, set(ids.values())
    places = {description.place for description in saved.values()}
    rest = [op.id for op in computing if op.id not in listed]
    new = {id: None for id in rest if id not in taken and today[id].place in places}
    gone = defaultdict(list)
    for number, entry in ((n, x) for n, group in enumerate(text.groups) for x in group):
        if entry.id in saved and entry.id not in ids:
            gone[saved[entry.id].place, saved[entry.id].type].append((number, entry))
    for view in (op for op in computing if op.id in new and op.kind == Kind.VIEW.value):
        _put_in_place_of(view, gone[today[view.id].place, today[view.id].type], groups, computing)
    return Alignment(
        replace(text, groups=groups, force=kept(text.force), forbid=kept(text.forbid)),
        list(new),
        [id for id in saved if id not in ids],
        [pair for pair in (*text.force, *text.forbid) if not kept([pair])],
        [id for id in rest if id not in new],
    )
