"""Extents that come from data: the host reads one integer, and later shapes use its symbol."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rocfuse.dialects.definition import Kind
from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.symbols import TYPICAL_EXTENT, Symbols
from rocfuse.frontends.vocabulary import folding, shape_folding
from rocfuse.frontends.vocabulary.operations import cast, narrow, reshape, where
from rocfuse.frontends.vocabulary.tensors import Tensor, integers, result_of
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import Array, DType, TensorType
from rocfuse.types.extents import symbolic
from rocfuse.types.extents.atoms import LARGEST, Symbol


@dataclass(frozen=True, eq=False)
class ReadBack:
    scalar: Tensor
    extent: int
    what: str

    @property
    def operands(self) -> list[Tensor]:
        return [self.scalar]


class ReadBacks:
    """The read-backs of one function."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._pending: list[ReadBack] = []
        self._counts: Counter[str] = Counter()
        self._extents: dict[int, int] = {}
        """The extent of each value that has been read, by its number."""
        self._numbers: dict[Tensor | None, int] = {None: -1}
        self._computations: dict[Hashable, int] = {}
        self._defined: set[int] = set()
        self._broadcasts: dict[frozenset[int], int] = {}

    def extent(
        self,
        scalar: Tensor,
        name: str,
        what: str,
        least: int = 0,
        most: int | None = None,
        typical: int | None = None,
    ) -> int:
        """The value of an integer tensor of one element. A new symbol is called after `name`.

        Only the upper bound of `most` is enforced. Its typical value is the default for `typical`.
        """
        scalar = _as_scalar(scalar, what)
        if (known := _value_of(scalar)) is not None:
            return known
        if (number := self._number(scalar)) not in self._extents:
            high = max(least, min(LARGEST, LARGEST if most is None else symbolic.bounds(most)[1]))
            if typical is None:
                typical = TYPICAL_EXTENT if most is None else symbolic.typical(most)
            self._extents[number] = self._new(name, least, typical, high)
            self._pending.append(ReadBack(scalar, self._extents[number], what))
        return self._extents[number]

    def one_of(self, extents: Sequence[int], name: str) -> int:
        """A new symbol for the result of a branch or a loop, whose range covers `extents`."""
        lows, highs = zip(*map(symbolic.bounds, extents))
        typical = max(map(symbolic.typical, extents))
        return self._new(name, max(min(lows), 0), typical, min(max(highs), LARGEST))

    def _new(self, name: str, least: int, typical: int, most: int) -> int:
        count = self._counts[name]
        self._counts[name] += 1
        name += f".{count}" if count else ""
        extent = self._symbols.from_data(Symbol(name, least, min(max(typical, least), most), most))
        self._defined.add(extent)
        return extent

    def may_turn_out_one(self, extent: int) -> bool:
        """Whether it is a symbol that data decide in this function, and that may be 1."""
        is_plain = [extent] == list(map(symbolic.of, symbolic.symbols_in(extent)))
        is_read = is_plain and extent in self._defined and self.depends_on_data(extent)
        return is_read and _may_be_one(extent)

    def broadcast(self, a: int, b: int, name: str) -> int:
        """What two extents broadcast to. It is an error, in a run, if they do not."""
        if (pair := frozenset((a, b))) not in self._broadcasts:
            what = f"the extents {a} and {b}"
            x, y = integers(a), integers(b)
            whole = where(x.equals(1), y, x)
            fits = cast(y.equals(1) | y.equals(whole), DType.I64)
            self._pending.append(ReadBack(fits, 1, f"whether {what} broadcast"))
            if _may_be_one(a) and _may_be_one(b):
                self._broadcasts[pair] = extent = self.one_of([a, b], name)
                self._pending.append(ReadBack(whole, extent, f"the broadcast of {what}"))
            else:
                self._broadcasts[pair] = b if _may_be_one(a) else a
        return self._broadcasts[pair]

    def expect(self, scalar: Tensor, extent: int, what: str) -> None:
        """Make it an error for the tensor's one element to differ from `extent`."""
        scalar = _as_scalar(scalar, what)
        if (known := _value_of(scalar)) is None:
            self._pending.append(ReadBack(scalar, extent, what))
        else:
            require_equal([extent], [known], f"needs {extent} for {what}, not {known}")

    def depends_on_data(self, extent: int) -> bool:
        return self._symbols.depends_on_data(extent)

    def take_pending(self) -> list[ReadBack]:
        """Those that were made since the last call, in order."""
        pending, self._pending = self._pending, []
        return pending

    def _number(self, root: Tensor) -> int:
        """Tensors that are computed alike get one number, as exporters repeat themselves."""
        numbers = self._numbers
        for x in bottom_up([root], lambda x: () if x in numbers else x.operands):
            if x in numbers:
                continue
            key: Hashable = x
            if x.known is not None and x.size <= folding.MOST_ELEMENTS:
                key = x.type, x.known.tobytes()
            elif x.step is not None:
                inputs = tuple(numbers[y] for y in x.step.inputs)
                key = x.type, x.step.name, inputs, repr(x.step.attributes), x.number
            numbers[x] = self._computations.setdefault(key, len(self._computations))
        return numbers[root]


def _may_be_one(extent: int) -> bool:
    low, high = symbolic.bounds(extent)
    return low <= 1 <= high


def _as_scalar(x: Tensor, what: str) -> Tensor:
    require(x.size == 1 and not x.dtype.is_float, f"needs one integer for {what}, not {x.type}")
    return reshape(cast(x, DType.I64), ())


def _value_of(scalar: Tensor) -> int | None:
    return None if scalar.elements is None else scalar.elements.item()


def scalars_of(vector: Tensor) -> list[Tensor]:
    """Each element as an i64 by itself. Those that do not depend on data come out known.

    A shape is often a concat of a few extents that are known and one that is not.
    """
    split: dict[Tensor, Array] = {}
    for x in bottom_up([vector], _spread_over):
        if not (operands := [split[y] for y in _spread_over(x)]):
            flat, elements = reshape(x, [x.size]), np.empty(x.size, object)
            elements[:] = [reshape(narrow(flat, 0, n, 1), ()) for n in range(x.size)]
        else:
            elements = _elementwise(x, operands)
        split[x] = elements.reshape(x.shape)
    return [cast(x, DType.I64) for x in split[vector].flat]


def _spread_over(x: Tensor) -> list[Tensor]:
    """The operands whose elements give those of `x` one by one, if there are such."""
    if x.step is None or x.elements is not None or not all(map(_is_short, (x, *x.operands))):
        return []
    if x.step.kind is Kind.POINTWISE or x.step.name == "tensor.concat":
        return x.operands
    is_move = x.step.name in folding.MOVES and all(y.known is not None for y in x.operands[1:])
    return x.operands[:1] if is_move and x.step.name != "hip.pad" else []


def _is_short(x: Tensor) -> bool:
    return not x.dtype.is_float and not x.type.symbols and x.size <= shape_folding.MOST_ELEMENTS


def _elementwise(x: Tensor, operands: list[Array]) -> Array:
    step = x.step
    assert step is not None

    def on_scalars(*inputs: Tensor) -> Tensor:
        types, results = [y.type for y in inputs], [TensorType((), x.dtype)]
        return result_of(replace(step, inputs=list(inputs), types=types, result_types=results))

    if step.kind is Kind.POINTWISE:
        return np.asarray(np.frompyfunc(on_scalars, len(operands), 1)(*operands), object)
    if step.name == "tensor.concat":
        return np.concatenate(operands, step["dim"])
    others = (y.known for y in x.operands[1:])
    return np.asarray(folding.MOVES[step.name](step, *operands, *others), object)
