"""An op's syntax, and how its operands are shared out among the groups that the syntax has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rocfuse.dialects.definition import Attribute
from rocfuse.dialects.syntax.directives import (
    HEAD,
    INS,
    OUTS,
    Directive,
    Number,
    Region,
    Results,
    Symbol,
)
from rocfuse.support.errors import Error

Sizes = tuple[int, ...]
"""How many operands each slot holds: the value of `operandSegmentSizes`."""


@dataclass(frozen=True)
class Slot:
    """A declared operand."""

    group: str
    least: int = 1
    most: int | None = 1
    type: str | None = None
    """This is set where the syntax implies the type."""

    def holds(self, size: int) -> bool:
        return self.least <= size and (self.most is None or size <= self.most)


@dataclass(frozen=True, eq=False)
class Form:
    name: str
    slots: tuple[Slot, ...]
    """The operands in the order of the generic form."""
    directives: tuple[Directive, ...]
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    segments: bool = False
    on_memrefs: int | None = None
    """How many destinations it has if neither its results nor its slots tell."""

    @cached_property
    def groups(self) -> dict[str, list[Slot]]:
        groups: dict[str, list[Slot]] = {}
        for slot in self.slots:
            groups.setdefault(slot.group, []).append(slot)
        return groups

    @cached_property
    def named(self) -> frozenset[str]:
        """The attributes that are written outside the dictionary."""
        return frozenset(d.attribute for d in self.directives if isinstance(d, Symbol | Number))

    @cached_property
    def has_region(self) -> bool:
        return any(isinstance(directive, Region) for directive in self.directives)

    @cached_property
    def has_results(self) -> bool:
        return any(isinstance(directive, Results) for directive in self.directives)

    def sizes_of_custom(self, counts: Mapping[str, int], results: int) -> Sizes:
        """Work out sizes from each group's operand count. Raise Error if they do not fit."""
        filled = {}
        for group, slots in self.groups.items():
            count = counts.get(group, 0)
            sizes = _fill(slots, count)
            is_clause = group not in (HEAD, INS, OUTS)
            if sizes is None or (is_clause and count and not all(sizes)):
                raise Error(f"takes {_capacity(group, slots, is_clause)}, but has {count}")
            filled[group] = iter(sizes)
        if results and OUTS in self.groups and results != counts.get(OUTS, 0):
            raise Error(f"needs one result for each destination, but has {results}")
        sizes = tuple(next(filled[slot.group]) for slot in self.slots)
        if not self.segments and sizes != self.sizes_of_generic(sum(sizes), results):
            raise Error("needs one result for each destination, but has none")
        return sizes

    def sizes_of_generic(self, operands: int, results: int) -> Sizes | None:
        """Infer absent `operandSegmentSizes`. Return None unless they fit in exactly one way."""
        outs = self.groups.get(OUTS, [])
        others = self.slots[: len(self.slots) - len(outs)]
        if outs and results:
            destinations = results
        elif _is_fixed(outs):
            destinations = sum(slot.least for slot in outs)
        elif _is_fixed(others):
            destinations = operands - len(others)
        elif self.on_memrefs is not None:
            destinations = self.on_memrefs
        else:
            return None
        first, last = _fill(others, operands - destinations), _fill(outs, destinations)
        return None if first is None or last is None else first + last

    def fits(self, sizes: Sequence[int], operands: int) -> bool:
        """Whether `sizes` can be the op's `operandSegmentSizes`."""
        return (
            len(sizes) == len(self.slots)
            and sum(sizes) == operands
            and all(slot.holds(size) for slot, size in zip(self.slots, sizes))
        )

    def slot_of_each(self, sizes: Sequence[int]) -> list[Slot]:
        """The slot of each operand of the generic form."""
        return [slot for slot, size in zip(self.slots, sizes) for _ in range(size)]


def _is_fixed(slots: Sequence[Slot]) -> bool:
    return all(slot.least == slot.most for slot in slots)


def _fill(slots: Sequence[Slot], count: int) -> Sizes | None:
    """Optional slots are taken from left to right."""
    spare = count - sum(slot.least for slot in slots)
    if spare < 0:
        return None
    sizes = []
    for slot in slots:
        extra = spare if slot.most is None else min(spare, slot.most - slot.least)
        sizes.append(slot.least + extra)
        spare -= extra
    return None if spare else tuple(sizes)


def _capacity(group: str, slots: Sequence[Slot], is_clause: bool) -> str:
    least = len(slots) if is_clause else sum(slot.least for slot in slots)
    if any(slot.most is None for slot in slots):
        number = f"{least} or more"
    else:
        number = f"{least}" if least == len(slots) else f"{least} to {len(slots)}"
    noun = {INS: "input", OUTS: "destination"}.get(group, "operand") + "s" * (number != "1")
    place = {HEAD: " after its name", INS: "", OUTS: ""}.get(group, f" in '{group}'")
    return f"{number} {noun}{place}"
