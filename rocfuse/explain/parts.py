"""A Program's launches as a tree of parts, in which repeated layers are folded.

Branches and loops are parts, and so are the scopes in nodes' names, as in `/encoder/layer.3/Add`.
Scopes that differ only in a number make a repeat. So does a sequence of launches that comes several
times in a row, which finds the layers of a model that has no names, or that calls one module again.
"""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Literal

from rocfuse.explain import stages
from rocfuse.explain.records import Explained
from rocfuse.explain.repeats import Run, runs_in
from rocfuse.runtime.format.nesting import Call, calls_around

DEEPEST_SCOPE = 16
"""The rest of a longer name is not split."""
_MANY_SCOPES = 4
_IN_A_FILE = re.compile(r":\d+:\d+$")
_NUMBER = re.compile(r"(?:^|[._])\d+(?=$|[./])")
_DOT_BEFORE_A_WORD = re.compile(r"\.(?=\D)")

_Path = tuple[str, ...]


@dataclass(frozen=True)
class Part:
    kind: Literal["scope", "repeat", "if", "loop", "branch", "launch"]
    label: str
    """What its name adds to that of the part around it."""
    children: tuple["Part", ...] = ()
    """Those of a repeat are its copies."""
    launch: int | None = None
    """For a launch, its position in `Explained.launches`."""

    def launches(self) -> Iterator[int]:
        if self.launch is not None:
            yield self.launch
        for child in self.children:
            yield from child.launches()


@dataclass(frozen=True)
class _Item:
    """A launch, a branch or a loop that is yet to be placed."""

    part: Part
    path: _Path
    """What is left of its name: scopes, and then the node's own name."""
    op: str
    """The name of its main op."""
    likeness: Hashable
    """The same item of another layer has the same."""

    @property
    def family(self) -> str | None:
        """Its outermost scope, without the numbers."""
        return _NUMBER.sub("", self.path[0]) if len(self.path) > 1 else None


_Launch = tuple[_Item, Sequence[Call]]


def parts_of(explained: Explained) -> Part:
    around, launches = calls_around(explained.stages), []
    for position, launch in enumerate(explained.launches):
        op = explained.main_op(launch)
        name, type, path = (op.name, op.type, _path(op.place)) if op else ("copy", "", ())
        path = _shared(path, [_path(explained.ops[id].place) for id in launch.stored_ops])
        likeness = (name, type, *(_NUMBER.sub("", scope) for scope in path[:-1]))
        item = _Item(Part("launch", "", launch=position), path, name, likeness)
        launches.append((item, around[launch.stage]))
    return Part("scope", "", _function(launches, 0))


def _path(place: str | None) -> _Path:
    if not place or _IN_A_FILE.search(place):
        return ()
    if "/" in place:
        return tuple(filter(None, place.split("/", DEEPEST_SCOPE)))
    return tuple(_DOT_BEFORE_A_WORD.split(place, DEEPEST_SCOPE))


def _shared(path: _Path, stored: Sequence[_Path]) -> _Path:
    """A launch that does the work of many scopes at once belongs to the one around them all."""
    if len(scopes := {other[:-1] for other in stored if other}) < _MANY_SCOPES:
        return path
    common = takewhile(lambda names: len(set(names)) == 1, zip(path[:-1], *scopes))
    return (*(names[0] for names in common), *path[-1:])


def _function(launches: Sequence[_Launch], depth: int) -> tuple[Part, ...]:
    """The parts of the model's own function, or of a body that lies `depth` calls deep."""
    items = []
    for control, run in groupby(launches, lambda x: x[1][depth:] and x[1][depth].control):
        if not control:
            items += [item for item, _ in run]
            continue
        bodies = tuple(
            Part("branch", stages.role(call), _function(list(inside), depth + 1))
            for call, inside in groupby(run, lambda x: x[1][depth])
        )
        children = bodies[0].children if control.kind == "loop" else bodies
        part = Part(control.kind, stages.heading(control), children)
        items.append(_Item(part, _path(control.where), control.kind, control.kind))
    # A scope that holds everything tells nothing apart.
    while len(items) > 1 and all(x.path[1:] and x.path[0] == items[0].path[0] for x in items):
        items = _inside(items)
    return _folded(items)


def _folded(items: Sequence[_Item], whole: str = "block") -> tuple[Part, ...]:
    """The parts of one scope, in launch order. A run of all its items is labelled `whole`."""
    parts, is_taken = [], [False] * len(items)
    sizes = Counter(item.family for item in items)
    for run in runs_in([item.likeness for item in items]):
        if not any(is_taken[run.span]) and _is_layers(items[run.span], sizes):
            is_taken[run.span] = [True] * len(items[run.span])
            parts.append(_repeat(items, run, whole))
    families: dict[str, dict[str, list[_Item]]] = defaultdict(lambda: defaultdict(list))
    for item in (item for item, taken in zip(items, is_taken) if not taken):
        if item.family is None:
            parts.append(_leaf(item))
        else:
            families[item.family][item.path[0]].append(item)
    for scopes in families.values():
        parts += _family(scopes)
    return tuple(sorted(parts, key=lambda part: min(part.launches())))


def _family(scopes: Mapping[str, Sequence[_Item]]) -> Sequence[Part]:
    """Scopes that have no op in common are the numbered steps of a sequence, and no repeat."""
    copies = tuple(_scope(name, members) for name, members in scopes.items())
    homes = Counter(op for members in scopes.values() for op in {item.op for item in members})
    if max(homes.values()) == 1:
        return copies
    label = _NUMBER.sub(lambda x: x[0].rstrip(string.digits) + "*", max(scopes, key=len))
    return [Part("repeat", label, copies)]


def _is_layers(items: Sequence[_Item], sizes: Counter[str | None]) -> bool:
    """Names divide a run within one family better. One that takes a family's fringe is chance."""
    taken = Counter(item.family for item in items)
    named = [family for family in taken if family is not None]
    if len(named) == len(taken) == 1:
        return False
    return all(2 * taken[family] > sizes[family] for family in named)


def _repeat(items: Sequence[_Item], run: Run, whole: str) -> Part:
    copies = tuple(
        Part("scope", f"{number} of {run.count}", _folded(items[span]))
        if run.period > 1
        else _leaf(items[span.start])
        for number, span in enumerate(run.copies, start=1)
    )
    if len(items[run.span]) == len(items):
        return Part("repeat", whole, copies)
    families = dict.fromkeys(item.family for item in items[run.span] if item.family)
    return Part("repeat", " + ".join(families) or "block", copies)


def _scope(name: str, items: Sequence[_Item]) -> Part:
    if len(items) == 1:
        return _leaf(items[0])
    first, *others = children = _folded(_inside(items), whole="")
    if others or first.kind not in ("scope", "repeat"):
        return Part("scope", name, children)
    return replace(first, label=f"{name}/{first.label}".removesuffix("/"))


def _inside(items: Sequence[_Item]) -> list[_Item]:
    return [replace(item, path=item.path[1:]) for item in items]


def _leaf(item: _Item) -> Part:
    return replace(item.part, label=item.part.label or "/".join(item.path))
