"""The host program as it is saved: buffers, launches and read-backs, for any values of symbols."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Literal

from rocfuse.runtime.format.schema import ADDED
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import Symbolic

Formula = int | str
"""A number, or an expression over the template's symbols in the form of `types/extents/text.py`."""


def formula(extent: int) -> Formula:
    """Spell an extent without the symbols' ranges, which a variant narrows."""
    return str(extent) if isinstance(extent, Symbolic) else extent


@dataclass(frozen=True)
class TypeForm:
    shape: tuple[Formula, ...]
    dtype: DType
    room: Formula | None = field(default=None, metadata=ADDED)
    """If its shape depends on the length of a cache: the most elements that it has at any."""

    @staticmethod
    def of(tensor: TensorType) -> "TypeForm":
        return TypeForm(tuple(map(formula, tensor.shape)), tensor.dtype)

    @property
    def reserved(self) -> "TypeForm":
        """The type to make room for."""
        return self if self.room is None else TypeForm((self.room,), self.dtype)


@dataclass(frozen=True)
class LaunchForm:
    """Its kernel takes inputs, outputs, partials, flags, faults, failed, a number, scalars."""

    kernel: str
    grid: Formula
    block: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    partials: tuple[str, ...]
    flags: Formula
    """The number of counters. If it is a plain 0, the kernel takes no pointer to them."""
    repeats: Formula
    """How many launches in a row it stands for. If that is a plain 1, it takes no number."""
    scalars: tuple[Formula, ...]
    bytes_read: Formula
    bytes_written: Formula
    dynamic_lds_bytes: int
    cooperative: bool
    faults: str | None = field(default=None, metadata=ADDED)
    failed: str | None = field(default=None, metadata=ADDED)
    """The word of state that it sets if it records a fault."""

    @property
    def words(self) -> tuple[str, ...]:
        """The buffers in which it records bad data."""
        return tuple(name for name in (self.faults, self.failed) if name is not None)

    @property
    def argument_count(self) -> int:
        listed = (*self.inputs, *self.outputs, *self.partials, *self.words, *self.scalars)
        return len(listed) + (self.flags != 0) + (self.repeats != 1)


@dataclass(frozen=True)
class LaunchVariant:
    guard: tuple[Formula, ...]
    """The variant applies where all of these are >= 0."""
    launches: tuple[LaunchForm, ...]


@dataclass(frozen=True)
class Dispatch:
    """Launches nothing if all its results are empty, and otherwise the first variant to apply."""

    results: tuple[str, ...]
    variants: tuple[LaunchVariant, ...]

    def launches(self) -> Iterator[LaunchForm]:
        for variant in self.variants:
            yield from variant.launches

    def buffers(self) -> Iterator[str]:
        """The tensors that it may touch, some of them more than once."""
        for form in self.launches():
            yield from (*form.inputs, *form.outputs, *form.partials, *filter(None, [form.failed]))
        yield from self.results

    def formulas(self) -> Iterator[Formula]:
        for variant in self.variants:
            yield from variant.guard
        for x in self.launches():
            yield from (x.grid, x.flags, x.repeats, *x.scalars, x.bytes_read, x.bytes_written)


@dataclass(frozen=True)
class ReadBack:
    """The one i64 in `buffer` must equal `extent`. A symbol that has no value yet gets it so."""

    buffer: str
    extent: Formula
    what: str
    where: str
    """The node's name, or its place in a file."""


@dataclass(frozen=True)
class Port:
    """A buffer as it goes into or comes out of a body. It may have another shape of that size."""

    buffer: str
    shape: tuple[Formula, ...]


@dataclass(frozen=True)
class Body:
    """A branch or a loop body. Its arguments are other names for its caller's operands."""

    name: str
    stages: int
    """How many of the template's stages it has, with those of the bodies inside it."""
    extents: tuple[tuple[Formula, Formula], ...]
    """Each is an extent in the caller's symbols, and the same in the body's."""
    operands: tuple[Port, ...]
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]

    def caller_formulas(self) -> Iterator[Formula]:
        yield from (outer for outer, _ in self.extents)
        yield from (n for port in self.operands for n in port.shape)


@dataclass(frozen=True)
class Control:
    """`rocfuse.if` or `rocfuse.loop`, whose docs say what they do."""

    kind: Literal["if", "loop"]
    count: Formula
    """The condition, or the most trips."""
    bodies: tuple[Body, ...]
    results: tuple[Port, ...]
    where: str
    carried: int = 0
    conditional: bool = False

    def formulas(self) -> Iterator[Formula]:
        yield self.count
        ports = list(self.results)
        for body in self.bodies:
            yield from (x for pair in body.extents for x in pair)
            ports += (*body.operands, *body.arguments, *body.results)
        yield from (n for port in ports for n in port.shape)


@dataclass(frozen=True)
class Stage:
    """Launches that run as one graph, then any read-backs, and then any branches and loops."""

    dispatches: int
    """How many of the template's dispatches it has. They follow those of the stage before."""
    reads: tuple[ReadBack, ...] = ()
    controls: tuple[Control, ...] = ()
    """The stages of their bodies come next in the template, in order."""
    conditions: tuple[Formula, ...] = field(default=(), metadata=ADDED)
    """A function's first stage lists what must be >= 0, once the symbols in it have values."""


@dataclass(frozen=True)
class Template:
    symbols: tuple[Symbol, ...]
    types: Mapping[str, TypeForm]
    """The types of the inputs, the outputs, and every other buffer that launches may write."""
    flags: str
    """Launches run one after another and leave their flags zero, so they share this buffer."""
    dispatches: tuple[Dispatch, ...]
    above: Mapping[str, tuple[str, ...]] = field(default_factory=dict, metadata=ADDED)
    """The workspace, from the bottom up. Each buffer starts where the last of those listed ends."""
    stages: tuple[Stage, ...] = field(default=(), metadata=ADDED)

    @property
    def ranges(self) -> list[range]:
        """The numbers of each stage's dispatches."""
        ends = accumulate((stage.dispatches for stage in self.stages), initial=0)
        return [range(start, stop) for start, stop in pairwise(ends)]

    @property
    def typical(self) -> dict[str, int]:
        return {symbol.name: symbol.typical for symbol in self.symbols}

    @property
    def controls(self) -> list[Control]:
        return [control for stage in self.stages for control in stage.controls]

    @property
    def linked(self) -> set[str]:
        """The buffers that no launch writes, since they stand for others."""
        ports = (
            p for x in self.controls for body in x.bodies for p in (*x.results, *body.arguments)
        )
        return {port.buffer for port in ports}

    def launches(self) -> Iterator[LaunchForm]:
        for dispatch in self.dispatches:
            yield from dispatch.launches()

    def formulas(self) -> Iterator[Formula]:
        for tensor in self.types.values():
            yield from tensor.shape
            yield from () if tensor.room is None else [tensor.room]
        for dispatch in self.dispatches:
            yield from dispatch.formulas()
        for stage in self.stages:
            yield from (read.extent for read in stage.reads)
            yield from stage.conditions
        for control in self.controls:
            yield from control.formulas()
