"""Finding the tuned kernel of an earlier release that a kernel of today's takes the place of.

Two things give a kernel a new key in the tuning database. A variant's guards follow the default
configs, which change between releases: an old variant's successor is the one that a run now picks
at the shapes where the old one was timed. And rewrites change the ops around a kernel's anchor,
which is what a config is mostly about.
"""

import difflib
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.symbols import substitute_in, symbols_of
from rocfuse.dialects.syntax.generic import parse_generic
from rocfuse.lowering.analysis.kernel_graph import KernelGraph, Member
from rocfuse.mlir import ir
from rocfuse.storage.records import TunedKernel
from rocfuse.storage.scopes import Scope
from rocfuse.support.errors import Error
from rocfuse.types.extents.atoms import Symbol

_Point = tuple[tuple[Symbol, int], ...]
"""A value for each symbol."""


@dataclass(frozen=True)
class _Likeness:
    """What is compared of a kernel, once its symbols have been given values."""

    signature: Hashable
    anchor: Hashable
    ops: tuple[str, ...]
    size: str


class Predecessors:
    def __init__(self, kernels: Iterable[TunedKernel]) -> None:
        self._timed_at: dict[_Point, list[TunedKernel]] = defaultdict(list)
        self._likenesses: dict[str, _Likeness | None] = {}
        for kernel in kernels:
            with suppress(Error):  # `rocfuse db check` reports the kernels that cannot be read
                symbols = Scope.parse(kernel.scope).symbols if kernel.scope else ()
                values = kernel.timed_at([x.name for x in symbols]) if symbols else []
                self._timed_at[tuple(zip(symbols, values))].append(kernel)

    def variants(self, function: ir.Operation, scope: Scope, in_use: Collection[str]) -> list[str]:
        """The digests of those with the same ops, timed nearest to the variant's typical values."""
        for own, older in self._candidates(function, scope):
            same = (digest for digest, x in older.items() if x.signature == own.signature)
            if found := [digest for digest in same if digest not in in_use]:
                return found
        return []

    def relative(self, function: ir.Operation, scope: Scope | None) -> list[str]:
        """The digest, if any, of the one with the same anchor whose ops are most like these."""
        for own, older in self._candidates(function, scope):
            ranks = [
                (x.signature == own.signature, _similarity(x, own), digest)
                for digest, x in older.items()
                if x.anchor == own.anchor
            ]
            if ranks:
                return [max(ranks)[-1]]
        return []

    def _candidates(
        self, function: ir.Operation, scope: Scope | None
    ) -> Iterator[tuple[_Likeness, dict[str, _Likeness]]]:
        """At each point where the kernel runs, yield it with the same-sized kernels timed there."""
        for point in self._points(function, scope):
            values = {symbol.name: value for symbol, value in point}
            own = _likeness(function, values)
            # The summary spares us from parsing a whole database.
            sized = (x for x in self._timed_at[point] if f" {own.size}" in x.summary)
            yield own, {x.digest: read for x in sized if (read := self._read(x, values))}

    def _points(self, function: ir.Operation, scope: Scope | None) -> list[_Point]:
        if scope is None:
            # One with symbols and no dispatch has no shapes to be compared at.
            return [()] if () in self._timed_at and not symbols_of(function) else []
        typical = {symbol.name: symbol.typical for symbol in symbols_of(function)}

        def distance(point: _Point) -> float:
            ratios = ((n + 1) / (typical.get(x.name, n) + 1) for x, n in point)
            return sum(abs(math.log(ratio)) for ratio in ratios)

        return [
            point
            for point in sorted(self._timed_at, key=distance)
            if set(scope.symbols) <= dict(point).keys()
            and scope.picks({symbol.name: value for symbol, value in point})
        ]

    def _read(self, kernel: TunedKernel, values: Mapping[str, int]) -> _Likeness | None:
        if kernel.digest not in self._likenesses:
            self._likenesses[kernel.digest] = None
            with suppress(Error), mlir.new_context() as context, ir.Location.unknown():
                module = parse_generic(kernel.source, context)
                for function in dispatch.kernels_in(module.operation):
                    self._likenesses[kernel.digest] = _likeness(function, values)
        return self._likenesses[kernel.digest]


def size_of(graph: KernelGraph) -> str:
    """Spell a size, such as `128x384x1536 f16`. Stored summaries hold it, so it must not change."""
    shape, dtype = graph.result_types[0].shape, graph.result_types[0].dtype
    if (product := graph.product) is not None:
        shape = (*[product.batch] * (product.batch > 1), product.m, product.n, product.k)
        dtype = product.dtype
    return f"{'x'.join(map(str, shape)) or '1'} {dtype}"


def _similarity(one: _Likeness, other: _Likeness) -> float:
    return difflib.SequenceMatcher(None, one.ops, other.ops, autojunk=False).ratio()


def _likeness(function: ir.Operation, values: Mapping[str, int]) -> _Likeness:
    with ir.InsertionPoint(function):
        pinned = function.clone().operation
    try:
        substitute_in(pinned, values)
        graph = KernelGraph.of(pinned)
        ops = tuple(member.op.name for member in graph.members)
        size = size_of(graph) if graph.results else ""
        return _Likeness(graph.signature(), _anchor(graph), ops, size)
    finally:
        pinned.erase()


def _anchor(graph: KernelGraph) -> Hashable:
    """The product or the reductions. A map has neither, and is known by what it moves."""
    if graph.contraction and graph.product:
        op, matrices = graph.contraction.op, range(3 if graph.product.scores else 2)
        declared = op.definition.attributes
        # Scales and fills are floats. What shapes the work, such as strides, is not.
        shaping = {
            name: value
            for name, value in op.identifying_attributes.items()
            if not declared[name].is_extension and not isinstance(value, float)
        }
        producers = {value: member for member in graph.members for value in member.results}
        operands = ((op.types[n], _turns(op.inputs[n], producers)) for n in matrices)
        return op.name, repr(shaping), op.result, *operands
    if graph.reductions:
        return tuple(
            (x.op.name, rows.shape, rows.axes, rows.dtype) for x, rows in graph.reductions.items()
        )
    return graph.kind, frozenset(graph.argument_types), tuple(graph.result_types)


def _turns(value: ir.Value | None, producers: Mapping[ir.Value, Member]) -> Hashable:
    """How a matrix lies in memory: the transposes on the way from its largest source."""
    permutations = []
    while (member := producers.get(value)) is not None:
        if member.op.name == "hip.transpose":
            permutations.append(tuple(member.op["perm"]))
        value = max(member.op.data_inputs(), key=lambda x: mlir.type_of(x).size, default=None)
    return tuple(permutations)
