"""PyTorch's symbolic sizes as extents. No SymInt is ever compared, since that would add a guard."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from rocfuse.datatypes import Shape
from rocfuse.errors import Error
from rocfuse.extents.atoms import LARGEST, Symbol
from rocfuse.extents.symbolic import greatest, least, of, surely

Reader = Callable[[Sequence[Any]], int]
"""Finds a symbol's value in a call's arguments."""

_NUMBERS = torch.SymInt | torch.SymFloat | torch.SymBool
_IS_SIZE = "rocfuse_is_size"


@dataclass(frozen=True)
class Traced:
    """Stands in for a fake tensor, with extents in the place of its SymInts."""

    fake: Tensor
    shape: Shape
    steps: Shape

    def stride(self) -> Shape:
        return self.steps

    def numel(self) -> int:
        return math.prod(self.shape)

    def storage_offset(self) -> Any:
        """Good only for telling whether two are the same, or one is surely 0."""
        return _expression(self.fake.storage_offset())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fake, name)


def is_size(node: fx.Node) -> bool:
    """Whether it is a placeholder whose example is an extent, and which the caller works out."""
    return _IS_SIZE in node.meta


def is_symbolic(value: Any) -> bool:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return any(map(is_symbolic, (*value.shape, *value.stride(), value.storage_offset())))
    return isinstance(value, _NUMBERS)


class Sizes:
    """The symbols of one graph. Their typical values are those in `arguments`."""

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        self._module, self._arguments = module, arguments
        self._sources: dict[Any, tuple[torch.SymInt, Reader]] = {}
        for number, given in enumerate(module.graph.find_nodes(op="placeholder")):
            for size, reader in _sizes_of(given.meta.get("val"), number):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._sources.setdefault(size.node.expr, (size, reader))
        self._extents: dict[Any, int] = {}
        self.readers: dict[Symbol, Reader] = {}
        """For each symbol that the graph needs."""

    def translated(self) -> fx.GraphModule:
        """A copy whose examples have extents. It first takes each integer that it would compute.

        So no tensor has to exist merely because its size is asked for.
        """
        graph, sizes = fx.Graph(), dict[int, fx.Node]()
        graph.output(graph.graph_copy(self._module.graph, {}))
        for node in list(graph.nodes):
            value = node.meta.get("val")
            if not isinstance(value, _NUMBERS):
                node.meta["val"] = self._example(value)
            elif not node.users or self._depends_on_data(value):
                continue
            elif isinstance(value, torch.SymInt):
                if (extent := self._extent(value.node.expr)) not in sizes:
                    with graph.inserting_before(None):
                        sizes[extent] = graph.placeholder(f"extent_{len(sizes)}")
                    sizes[extent].meta |= {"val": extent, _IS_SIZE: True}
                node.replace_all_uses_with(sizes[extent])
            elif any(isinstance(x.meta.get("val"), Tensor | list | tuple) for x in node.users):
                raise Error(f"an op takes {value.node.expr}, which varies and is no integer")
        return fx.GraphModule(self._module, graph)

    def _example(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._example(item) for item in value]
        is_dense = isinstance(value, Tensor) and not value.is_nested
        if not is_dense or not is_symbolic(value) or self._depends_on_data(value):
            return value
        shape = tuple(self._extent(_expression(n)) for n in value.shape)
        steps = tuple(self._extent(_expression(n), is_stride=True) for n in value.stride())
        return Traced(value, shape, steps)

    def _depends_on_data(self, value: Any) -> bool:
        return any(symbol not in self._sources for symbol in free_unbacked_symbols(value))

    def _extent(self, expression: Any, is_stride: bool = False) -> int:
        if isinstance(expression, int) or expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return self._symbol(expression)
        if expression.is_Atom or not expression.is_integer:
            raise Error(f"a size is computed from {expression}, which is no integer")
        match type(expression).__name__, [self._extent(x, is_stride) for x in expression.args]:
            case "Add", terms:
                return sum(terms)
            case "Mul", factors:
                return math.prod(factors)
            case "Pow" | "PowByNatural", [base, int(power)] if power >= 0:
                return math.prod([base] * power)
            case "FloorDiv" | "CleanDiv", [number, divisor] if _has_one_sign(divisor):
                return number // divisor
            case "Mod" | "PythonMod", [number, divisor] if _has_one_sign(divisor):
                return number % divisor
            case "Max", [1, extent] if is_stride:
                return extent  # they differ only for an empty tensor
            case "Max", extents:
                return reduce(greatest, extents)
            case "Min", extents:
                return reduce(least, extents)
        raise Error(f"the size {expression} has no form as an extent")

    def _symbol(self, symbol: Any) -> int:
        if symbol not in self._sources:
            raise Error(f"no argument gives the size {symbol}")
        if symbol not in self._extents:
            size, reader = self._sources[symbol]
            known, value = size.node.shape_env.var_to_range[symbol], reader(self._arguments)
            low, high = int(max(known.lower, 0)), int(min(known.upper, LARGEST))
            if not low <= value <= high:
                raise Error(f"the integer {value} is outside 0 to {LARGEST}")
            ours = Symbol(f"s{len(self.readers)}", low, value, high)
            self.readers[ours], self._extents[symbol] = reader, of(ours)
        return self._extents[symbol]


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _has_one_sign(divisor: int) -> bool:
    return surely(divisor >= 0) or surely(divisor < 0)


def _sizes_of(value: Any, number: int) -> Iterator[tuple[Any, Reader]]:
    """Those that the argument of this number shows."""

    def reading(method: str, *axis: int) -> Reader:
        return lambda arguments: getattr(arguments[number], method)(*axis)

    if not isinstance(value, Tensor):
        yield value, lambda arguments: arguments[number]
    elif value.layout == torch.strided and not value.is_nested:
        for axis in range(value.dim()):
            yield value.size(axis), reading("size", axis)
            yield value.stride(axis), reading("stride", axis)
        yield value.storage_offset(), reading("storage_offset")
