"""Finding the tuned variant of an earlier release that a variant of today's takes the place of.

A variant's guards are part of its key in the tuning database, and they follow the default configs,
which change between releases. An old variant's successor is the one that a run now picks at the
shapes where the old one was timed.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.symbols import substitute_in, symbols_of
from rocfuse.dialects.syntax.generic import parse_generic
from rocfuse.errors import Error
from rocfuse.extents.atoms import Symbol
from rocfuse.lowering.kernel_graph import KernelGraph
from rocfuse.mlir import ir
from rocfuse.storage.records import TunedKernel
from rocfuse.storage.scopes import Scope

_Point = tuple[tuple[Symbol, int], ...]
"""A value for each symbol."""


class Predecessors:
    def __init__(self, kernels: Iterable[TunedKernel]) -> None:
        self._timed_at: dict[_Point, list[TunedKernel]] = defaultdict(list)
        self._signatures: dict[str, Hashable] = {}
        for kernel in kernels:
            with suppress(Error):  # `rocfuse db check` reports the kernels that cannot be read
                symbols = Scope.parse(kernel.scope).symbols
                values = kernel.timed_at([symbol.name for symbol in symbols])
                self._timed_at[tuple(zip(symbols, values))].append(kernel)

    def of(self, function: ir.Operation, scope: Scope) -> list[str]:
        """The digests of those that were timed nearest to the variant's typical values."""
        typical = {symbol.name: symbol.typical for symbol in symbols_of(function)}

        def distance(point: _Point) -> float:
            ratios = ((n + 1) / (typical.get(x.name, n) + 1) for x, n in point)
            return sum(abs(math.log(ratio)) for ratio in ratios)

        for point in sorted(self._timed_at, key=distance):
            values = {symbol.name: value for symbol, value in point}
            if set(scope.symbols) <= dict(point).keys() and scope.picks(values):
                signature = _pinned_signature(function, values)
                older = self._timed_at[point]
                if found := [x.digest for x in older if self._signature(x, values) == signature]:
                    return found
        return []

    def _signature(self, kernel: TunedKernel, values: Mapping[str, int]) -> Hashable:
        if kernel.digest not in self._signatures:
            self._signatures[kernel.digest] = None
            with suppress(Error), mlir.new_context() as context, ir.Location.unknown():
                module = parse_generic(kernel.source, context)
                for function in dispatch.kernels_in(module.operation):
                    self._signatures[kernel.digest] = _pinned_signature(function, values)
        return self._signatures[kernel.digest]


def _pinned_signature(function: ir.Operation, values: Mapping[str, int]) -> Hashable:
    with ir.InsertionPoint(function):
        pinned = function.clone().operation
    try:
        substitute_in(pinned, values)
        return KernelGraph.of(pinned).signature()
    finally:
        pinned.erase()
