"""Functions while they are imported: the model's own, and each branch or loop body in it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from rocfuse.dialects.constants import EXTENTS
from rocfuse.frontends.symbols import Symbols
from rocfuse.frontends.vocabulary import shape_folding
from rocfuse.frontends.vocabulary.operations import cast
from rocfuse.frontends.vocabulary.read_backs import ReadBack, ReadBacks
from rocfuse.frontends.vocabulary.selection import Selected
from rocfuse.frontends.vocabulary.tensors import Tensor, TensorOp, integers, result_of
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import of, surely, symbols_in
from rocfuse.types.extents.values import substitute
from rocfuse.types.limits import DEEPEST_CONTROL_FLOW


@dataclass(frozen=True, eq=False)
class ControlOp:
    """An op of `dialects.control`."""

    name: str
    bodies: Sequence[Function]
    results: Sequence[Tensor]
    settings: Mapping[str, int]

    @property
    def operands(self) -> list[Tensor]:
        return [x for body in self.bodies for x in body.operands]


Item = Tensor | ReadBack | ControlOp
Origins = Mapping[Item, str] | Mapping[Tensor, str]
"""The name of the node that made each item, in the model's order."""


@dataclass(frozen=True, eq=False)
class Function:
    """A branch or a loop body. Its extents are in symbols of its own."""

    own: Sequence[Tensor]
    """The arguments that it takes even if it does not read them."""
    results: Sequence[Tensor]
    origins: Origins
    inherited: Mapping[Symbol, int]
    """What those of the caller's symbols that it depends on have become."""
    conditions: Sequence[int]

    @property
    def arguments(self) -> list[Tensor]:
        used = (x for x in live_tensors(self.results, self.origins) if x.passed is not None)
        return list(dict.fromkeys([*self.own, *used]))

    @property
    def operands(self) -> list[Tensor]:
        return [x.passed for x in self.arguments if x.passed is not None]

    @property
    def assumes(self) -> bool:
        """Whether it is valid for only some values of the caller's symbols."""
        are_same = all(extent == of(symbol) for symbol, extent in self.inherited.items())
        return bool(self.conditions) or not are_same

    def inside(self, extent: int) -> int:
        """An extent of the caller's, in the function's symbols."""
        return substitute(extent, {symbol.name: x for symbol, x in self.inherited.items()})

    def outside(self, extent: int) -> int | None:
        """One of its extents in the caller's symbols, if they can express it."""
        pairs = [
            (own, x) for x, n in self.inherited.items() for own in symbols_in(n) if n == of(own)
        ]
        outer = {own.name: of(x) for own, x in sorted(pairs, key=lambda pair: pair[0] == pair[1])}
        if not all(symbol.name in outer for symbol in symbols_in(extent)):
            return None
        found = substitute(extent, outer)
        return found if surely(found >= 0) else None


def live_tensors(results: Iterable[Tensor], origins: Origins) -> Iterator[Tensor]:
    """All that the results and the host depend on, each after its operands."""
    read = (y for x in origins if not isinstance(x, Tensor) for y in x.operands)
    return bottom_up([*results, *read], lambda x: x.operands)


def recomputed(roots: Iterable[Tensor], given: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """What takes the place of each tensor behind `roots`, once `given` take the place of some."""
    new: dict[Tensor, Tensor] = {}
    steps: dict[TensorOp, TensorOp] = {}
    for x in bottom_up(roots, lambda x: () if x in given else x.operands):
        if x in given or x.step is None:
            new[x] = given.get(x, x)
            continue
        inputs = [y and new[y] for y in x.step.inputs]
        step = steps.setdefault(x.step, replace(x.step, inputs=inputs))
        new[x] = result_of(step) if len(step.result_types) == 1 else replace(x, step=step)
    return new


class Scope:
    """One function while its nodes are converted."""

    def __init__(self, symbols: Symbols, depth: int = 0) -> None:
        if depth > DEEPEST_CONTROL_FLOW:
            raise Error(f"nests branches and loops more than {DEEPEST_CONTROL_FLOW} deep")
        self.symbols, self.depth = symbols, depth
        self.read_backs = ReadBacks(symbols)
        self.origins: dict[Item, str] = {}
        self.selections: dict[Tensor, Selected] = {}
        """For the coordinates of selected elements, how they were found."""
        self._captured: dict[Tensor, Tensor] = {}
        self._inherited: dict[Symbol, int] = {}
        self._bodies = count(1)

    def nested_symbols(self) -> Symbols:
        """The symbols for one more branch or loop body."""
        return self.symbols.nested(next(self._bodies))

    def record(self, made: Iterable[Item], label: str) -> None:
        """Note that the node `label` has made these, after any read-backs that it has asked for."""
        items: list[Item] = [*self.read_backs.take_pending(), *made]
        for x in bottom_up(items, lambda x: () if x in self.origins else x.operands):
            if not isinstance(x, Tensor) or x.step is not None:
                self.origins.setdefault(x, label)

    def inline(self, function: Function) -> list[Tensor]:
        """The results of a function that assumes nothing and waits for nothing, computed here."""
        new = recomputed(function.results, dict(zip(function.arguments, function.operands)))
        for x, label in function.origins.items():
            if isinstance(x, Tensor) and x in new:
                self.record([new[x]], label)
        return [new[x] for x in function.results]

    def function(self, own: Sequence[Tensor], results: Sequence[Tensor]) -> Function:
        return Function(own, results, self.origins, self._inherited, self.symbols.conditions)

    def argument(self, passed: Tensor, open_extents: Mapping[int, Symbol]) -> Tensor:
        """What stands for a tensor of the caller's. Some axes may get symbols of their own."""
        own = {axis: self.symbols.from_data(x) for axis, x in open_extents.items()}
        shape = (
            own[axis] if axis in own else self._inherit(n) for axis, n in enumerate(passed.shape)
        )
        return Tensor(TensorType(tuple(shape), passed.dtype), passed=passed)

    def capture(self, x: Tensor) -> Tensor:
        """The same for a tensor that never changes, which is an argument only if it must be.

        Constants and weights are shared, and shapes are computed again so that they still fold.
        """
        if x not in self._captured:
            sources = list(bottom_up([x], lambda y: y.operands if _is_small(y) else ()))
            if all(map(_is_free, sources)):
                given = {y: self._extents(y) for y in sources if y.step and y.step.name == EXTENTS}
                self._captured[x] = recomputed([x], given)[x]
            else:
                self._captured[x] = self.argument(x, {})
        return self._captured[x]

    def _extents(self, x: Tensor) -> Tensor:
        assert x.expressions is not None
        inner = np.array([self._inherit(n) for n in x.expressions.flat], object)
        return cast(integers(inner.reshape(x.shape)), x.dtype)

    def _inherit(self, extent: int) -> int:
        values = {symbol: self.symbols.adopt(symbol) for symbol in symbols_in(extent)}
        self._inherited |= values
        return substitute(extent, {symbol.name: x for symbol, x in values.items()})


def _is_small(x: Tensor) -> bool:
    return not x.type.symbols and x.size <= shape_folding.MOST_ELEMENTS


def _is_free(x: Tensor) -> bool:
    """Whether a function can have it without being given it, if it can have its operands so."""
    if x.step is None:
        return x.known is not None or x.weights is not None
    values = (x if isinstance(x, tuple) else [x] for x in x.step.attributes.values())
    is_plain = x.step.name == EXTENTS or not any(symbols_in(*x) for x in values)
    return _is_small(x) and is_plain
