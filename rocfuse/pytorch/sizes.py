"""PyTorch's symbolic sizes as extents. No SymInt is ever compared, since that would add a guard."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from rocfuse.frontends.aten.graph import Real, TooGeneral
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import Shape
from rocfuse.types.extents.atoms import LARGEST, Symbol
from rocfuse.types.extents.symbolic import greatest, least, of, surely

Reader = Callable[[Sequence[Any]], int]
"""Finds a symbol's value in a call's arguments."""

_NUMBERS = torch.SymInt | torch.SymFloat | torch.SymBool
_IS_SIZE = "rocfuse_is_size"
_ROUNDINGS = {"FloorToInt": "FloorDiv", "CeilToInt": "CeilDiv", "TruncToInt": "TruncDiv"}
"""Maps each rounding to the integer division that it equals on a quotient."""
_REAL_FUNCTIONS = {
    "Add": "add", "Mul": "mul", "IntTrueDiv": "div", "FloatTrueDiv": "div", "Pow": "pow",
    "FloatPow": "pow", "OpaqueUnaryFn_sqrt": "sqrt",
}  # fmt: skip


class CannotTakeSymbols(Error):
    """The graph has to be traced again for each set of sizes."""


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
        """Use this only to test whether two offsets are equal, or one is surely 0."""
        return _expression(self.fake.storage_offset())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fake, name)


def is_size(node: fx.Node) -> bool:
    """Whether it is a placeholder whose example follows from the sizes. The caller works it out."""
    return _IS_SIZE in node.meta


def is_symbolic(value: Any) -> bool:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return any(map(is_symbolic, (*value.shape, *value.stride(), value.storage_offset())))
    return isinstance(value, _NUMBERS)


def may_be_negative(value: Any) -> bool:
    """Whether it is an integer argument that is not known to be a size."""
    if not isinstance(value, torch.SymInt) or not value.node.expr.is_Symbol:
        return False
    return bool(value.node.shape_env.var_to_range[value.node.expr].lower < 0)


class Sizes:
    """The symbols of one graph. `arguments` gives their typical values, and their signs.

    Those of PyTorch's symbols that are in `fixed` become the numbers that they are in that call.
    """

    def __init__(
        self, module: fx.GraphModule, arguments: Sequence[Any], fixed: Collection[Any] = ()
    ) -> None:
        self._module = module
        self._sources: dict[Any, tuple[torch.SymInt, Reader]] = {}
        for number, given in enumerate(module.graph.find_nodes(op="placeholder")):
            for size, reader in _sizes_of(given.meta.get("val"), number):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._sources.setdefault(size.node.expr, (size, reader))
        self._values = {symbol: read(arguments) for symbol, (_, read) in self._sources.items()}
        self._fixed = {symbol: self._values[symbol] for symbol in fixed}
        self._ours: dict[Any, Symbol] = {}
        self.readers: dict[Symbol, Reader] = {}
        """A reader for each symbol that the graph needs."""

    def fixing(self, names: Collection[str], arguments: Sequence[Any]) -> "Sizes":
        more = (theirs for theirs, ours in self._ours.items() if ours.name in names)
        return Sizes(self._module, arguments, (*self._fixed, *more))

    def labelled(self, text: str) -> str:
        """Spell each symbol as Dynamo spells its source, such as `L['x'].size()[0]`."""
        labels = {}
        for theirs, ours in self._ours.items():
            sources = self._sources[theirs][0].node.shape_env.var_to_sources.get(theirs)
            label = sources[0].name if sources else theirs
            labels[ours.name] = f"{'-' * (self._values[theirs] < 0)}{label}"
        return re.sub(r"(?<![a-wyz_])s\d+", lambda name: labels.get(name[0], name[0]), text)

    def translated(self) -> fx.GraphModule:
        """A copy whose examples have extents. It first takes each number that it would compute.

        So no tensor has to exist merely because its size is asked for.
        """
        graph, numbers = fx.Graph(), dict[str, fx.Node]()
        output = graph.output(graph.graph_copy(self._module.graph, {}))
        # The data flow numbers the symbols, as versions of PyTorch order arguments variously.
        for node in list(bottom_up([output, *graph.nodes], lambda x: x.all_input_nodes)):
            value = node.meta.get("val")
            if not isinstance(value, _NUMBERS):
                node.meta["val"] = self._example(value)
            elif _is_needed(node) and not self._depends_on_data(value):
                if (text := repr(number := self._number(value))) not in numbers:
                    with graph.inserting_before(None):
                        numbers[text] = graph.placeholder(f"extent_{len(numbers)}")
                    numbers[text].meta |= {"val": number, _IS_SIZE: True}
                node.replace_all_uses_with(numbers[text])
        return fx.GraphModule(self._module, graph)

    def _number(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return self._extent(value.node.expr)
        if isinstance(value, torch.SymFloat):
            return self._real(value.node.expr)
        return bool(self._constant(value.node.expr, "an op takes a bool that is computed from it"))

    def _real(self, expression: Any) -> Real | float:
        kind = type(expression).__name__
        if expression.free_symbols <= self._fixed.keys():
            return float(expression.subs(self._fixed))
        if expression.is_integer:
            return Real("float", (self._extent(expression),))
        if kind == "ToFloat":
            return self._real(*expression.args)
        if kind in _REAL_FUNCTIONS:
            return Real(_REAL_FUNCTIONS[kind], tuple(map(self._real, expression.args)))
        return float(self._constant(expression, f"a float is computed from it by {kind}"))

    def _constant(self, expression: Any, why: str) -> Any:
        """Evaluate the expression, or raise TooGeneral if one of its symbols is not fixed."""
        if varying := sorted(expression.free_symbols - self._fixed.keys(), key=str):
            raise TooGeneral(why, [self._symbol(symbol).name for symbol in varying])
        return expression.subs(self._fixed)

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
        if expression.is_Symbol and expression not in self._fixed:
            return self._signed(expression)
        kind, parts = type(expression).__name__, expression.args
        if kind in _ROUNDINGS and type(parts[0]).__name__ == "IntTrueDiv":
            kind, parts = _ROUNDINGS[kind], parts[0].args
        are_integers = all(part.is_integer for part in parts)
        match kind, are_integers and [self._extent(x, is_stride) for x in parts]:
            case "Add", [*terms]:
                return sum(terms)
            case "Mul", [*factors]:
                return math.prod(factors)
            case "Pow" | "PowByNatural", [base, int(power)] if power >= 0:
                return math.prod([base] * power)
            case "FloorDiv" | "CleanDiv", [number, divisor] if _has_one_sign(divisor):
                return number // divisor
            case "CeilDiv", [number, divisor] if _has_one_sign(divisor):
                return -(-number // divisor)
            case "TruncDiv", [number, divisor] if surely(number >= 0) and surely(divisor >= 0):
                return number // divisor
            case "Mod" | "PythonMod", [number, divisor] if _has_one_sign(divisor):
                return number % divisor
            case "Max", [1, extent] if is_stride:
                return extent  # they differ only for an empty tensor
            case "Max", [*extents]:
                return reduce(greatest, extents)
            case "Min", [*extents]:
                return reduce(least, extents)
            case "Abs", [number]:
                return greatest(number, -number)
        return int(self._constant(expression, f"an integer is computed from it by {kind}"))

    def _signed(self, theirs: Any) -> int:
        ours = self._symbol(theirs)
        if abs(self._values[theirs]) > LARGEST:
            raise TooGeneral(f"it can be above {LARGEST}", [ours.name])
        return -of(ours) if self._values[theirs] < 0 else of(ours)

    def _symbol(self, theirs: Any) -> Symbol:
        """Our symbol stands for the magnitude of PyTorch's."""
        if theirs not in self._ours:
            if theirs not in self._sources:
                raise CannotTakeSymbols(f"no argument gives the size {theirs}")
            (size, read), value = self._sources[theirs], self._values[theirs]
            known = size.node.shape_env.var_to_range[theirs]
            low, high = (
                (max(-known.upper, 1), -known.lower)
                if value < 0
                else (max(known.lower, 0), known.upper)
            )
            ours = Symbol(f"s{len(self._ours)}", int(low), abs(value), int(min(high, LARGEST)))
            self._ours[theirs] = ours
            self.readers[ours] = (lambda arguments: -read(arguments)) if value < 0 else read
        return self._ours[theirs]


def _is_needed(number: fx.Node) -> bool:
    """Python itself can compute a float or a bool that no operator takes."""
    if isinstance(number.meta["val"], torch.SymInt):
        return bool(number.users)
    operators = (user.target for user in number.users)
    return any(isinstance(x, torch._ops.OpOverload) and x._schema.returns for x in operators)


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _has_one_sign(divisor: int) -> bool:
    return surely(divisor >= 0) or surely(divisor < 0)


def _sizes_of(value: Any, number: int) -> Iterator[tuple[Any, Reader]]:
    """Yield the sizes that the argument of this number shows."""

    def reading(method: str, *axis: int) -> Reader:
        return lambda arguments: getattr(arguments[number], method)(*axis)

    if not isinstance(value, Tensor):
        yield value, lambda arguments: arguments[number]
    elif value.layout == torch.strided and not value.is_nested:
        for axis in range(value.dim()):
            yield value.size(axis), reading("size", axis)
            yield value.stride(axis), reading("stride", axis)
        yield value.storage_offset(), reading("storage_offset")
