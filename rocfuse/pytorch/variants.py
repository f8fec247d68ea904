"""A graph with symbols, and its copies in which the symbols that could not stay open are fixed."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol

from torch import fx

from rocfuse.frontends.aten.graph import TooGeneral
from rocfuse.pytorch.sizes import Sizes
from rocfuse.runtime.shapes.planner import MAX_PLANS
from rocfuse.types.extents.atoms import LARGEST

log = logging.getLogger("rocfuse.torch")

Compiled = Callable[..., Any]
_Fixed = tuple[tuple[str, int], ...]


class General(Protocol):
    def misfits(self, sizes: Mapping[str, int]) -> dict[str, str]:
        """The symbols whose values it cannot take, and what it assumes of each."""

    def at(self, sizes: Mapping[str, int]) -> Compiled: ...


Build = Callable[[fx.GraphModule, Sequence[Any]], General]
"""Compiles a graph, given the arguments of a call. It may raise TooGeneral."""


class GraphVariant:
    """Finds the symbols' values in a call, and remembers what the last few sets of them need."""

    def __init__(self, sizes: Sizes, build: Build, arguments: Sequence[Any]) -> None:
        self._sizes, self._build = sizes, build
        self._general: General | None = None
        self._always_fixed: Sequence[str] = ()
        try:
            self._general = build(sizes.translated(), arguments)
        except TooGeneral as problem:
            self._always_fixed = problem.symbols
            reason = sizes.labelled(f"{' and '.join(problem.symbols)}: {problem}")
            log.warning("rocfuse compiles a graph for each value of %s", reason)
        self._readers = list(sizes.readers.values())
        self._at = lru_cache(MAX_PLANS)(self._choose)
        self._narrower: dict[_Fixed, GraphVariant] = {}
        self._lock = threading.Lock()

    def for_call(self, arguments: Sequence[Any]) -> Compiled:
        chosen = self._at(*[read(arguments) for read in self._readers])
        if not isinstance(chosen, tuple):
            return chosen
        with self._lock:
            if chosen not in self._narrower:
                sizes = self._sizes.fixing(dict(chosen), arguments)
                self._narrower[chosen] = GraphVariant(sizes, self._build, arguments)
        return self._narrower[chosen].for_call(arguments)

    def _choose(self, *values: int) -> Compiled | _Fixed:
        sizes = {symbol.name: value for symbol, value in zip(self._sizes.readers, values)}
        if self._general is None:
            return tuple((name, sizes[name]) for name in self._always_fixed)
        misfits = {name: f"at most {LARGEST}" for name, n in sizes.items() if n > LARGEST}
        if not (misfits := misfits or self._general.misfits(sizes)):
            return self._general.at(sizes)
        fixed = tuple((name, sizes[name]) for name in misfits)
        if fixed not in self._narrower:
            reasons = (f"{name} = {n}, which it took to be {misfits[name]}" for name, n in fixed)
            reason = self._sizes.labelled(", and for ".join(reasons))
            log.warning("rocfuse compiles a graph anew for %s", reason)
        return fixed
