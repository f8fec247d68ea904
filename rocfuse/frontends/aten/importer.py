"""From an ATen graph to a module of the hip dialect."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from rocfuse import mlir
from rocfuse.dialects import dispatch, state
from rocfuse.dialects import symbols as in_ir
from rocfuse.dialects.conditions import add_conditions
from rocfuse.dialects.ops.caches import UPDATE
from rocfuse.dialects.ops.rules import require, require_equal, spell
from rocfuse.dialects.ops.views import inverse
from rocfuse.frontends.aten import strides
from rocfuse.frontends.aten.graph import (
    Graph,
    Input,
    Node,
    Real,
    TooGeneral,
    Value,
    output_name,
    symbols_of,
    with_extents,
)
from rocfuse.frontends.aten.rules import (
    arithmetic,
    contractions,
    convolutions,
    indexing,
    layout,
    norms,
    pools,
    recurrences,
    reductions,
    values,
)
from rocfuse.frontends.aten.rules.operands import Cache
from rocfuse.frontends.symbols import Symbols
from rocfuse.frontends.vocabulary.emission import emit_module
from rocfuse.frontends.vocabulary.operations import cast, expand, transpose
from rocfuse.frontends.vocabulary.tensors import Tensor, constant
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import DType, Shape, TensorType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import least, of, typical
from rocfuse.types.extents.values import substitute

_FAMILIES = (
    arithmetic,
    values,
    layout,
    indexing,
    reductions,
    norms,
    contractions,
    convolutions,
    pools,
    recurrences,
)

RULES = {
    operator: rule
    for family in _FAMILIES
    for operators, rule in family.RULES.items()
    for operator in operators.split()
}

_ROUND = 8

Record = TypeVar("Record", Node, Graph)
T = TypeVar("T")


def refusal(node: Node) -> str | None:
    """Why the node cannot be compiled. Its rule is tried, so there is no second list to keep."""
    try:
        _convert(with_extents(node, typical), lambda value: Tensor(value.type))
    except Error as error:
        return error.message
    return None


def import_graph(graph: Graph) -> ir.Module:
    """Inputs and outputs have the shapes that they have in memory. The weights are zeros.

    Each symbol adds a last input of shape (0, symbol), since the others need not show its value.
    That extent also says what had to be assumed of the symbol. If no assumption will do, this
    raises TooGeneral.
    """
    if not symbols_of(graph):
        return _import(graph, {})
    try:
        module, conditions = _settled(graph, _import)
    except Error as error:
        raise TooGeneral(error.message, _symbols_to_fix(graph)) from None
    add_conditions(dispatch.functions_in(module.operation)[0], conditions)
    with module.context, ir.Location.unknown():
        rounded = {x.name: of(_rounded(x)) for x in in_ir.symbols_of(module.operation)}
        in_ir.substitute_in(module.operation, rounded)
    return module


def _settled(
    record: Record, convert: Callable[[Record, Mapping[str, int]], T]
) -> tuple[T, Sequence[int]]:
    """Convert the record, and pass `convert` what had to be assumed about its symbols.

    The conditions on several symbols come back too, since each call has to check them.
    """
    given, symbols = symbols_of(record), Symbols({})
    for symbol in given:
        symbols.pin(symbol.name, of(symbol))

    def attempt() -> T:
        sizes = {symbol.name: symbols.extent(symbol.name, 0) for symbol in given}
        try:
            return convert(with_extents(record, lambda n: substitute(n, sizes)), sizes)
        except Error as error:
            symbols.assume(error)
            raise

    return symbols.settle(attempt), symbols.conditions


def _symbols_to_fix(graph: Graph) -> list[str]:
    """The fewest symbols that let each node convert alone, or all if no one node is at fault."""
    fixed: dict[str, int] = {}
    for node in graph.nodes:
        if not _is_convertible(node, fixed):
            suspects = {x.name: x.typical for x in symbols_of(node) if x.name not in fixed}
            fixed |= suspects
            for name in suspects:
                if _is_convertible(node, fewer := {k: n for k, n in fixed.items() if k != name}):
                    fixed = fewer
    return sorted(fixed) or [symbol.name for symbol in symbols_of(graph)]


def _is_convertible(node: Node, fixed: Mapping[str, int]) -> bool:
    try:
        _settled(
            with_extents(node, lambda n: substitute(n, fixed)),
            lambda assumed, _: _convert_in_graph(assumed, lambda value: Tensor(value.type)),
        )
    except Error:
        return False
    return True


def _rounded(symbol: Symbol) -> Symbol:
    """Round the typical value up, since only an aligned one gives variants for aligned sizes."""
    above = symbol.typical + -symbol.typical % _ROUND
    is_near = symbol.typical > _ROUND and above <= symbol.most
    return replace(symbol, typical=above) if is_near else symbol


def _import(graph: Graph, sizes: Mapping[str, int]) -> ir.Module:
    inputs, tensors, origins = [], {}, dict[Tensor, str]()
    caches = {n: graph.inputs[x.into] for n, x in enumerate(graph.outputs) if x.into is not None}

    def note(x: Tensor, origin: str) -> Tensor:
        new = bottom_up([x], lambda y: [z for z in y.operands if z not in origins])
        origins.update((y, origin) for y in new if y not in origins)
        return x

    for given in graph.inputs:
        if given.strides is None:
            tensors[given.value] = _weight(given)
            continue
        if given in caches.values():
            memory: Tensor = Cache(given.value.type)
            view = memory
        else:
            memory, view = _strided(given.value.type, given.strides)
        inputs.append((given.name, memory))
        tensors[given.value] = note(view, given.name)
    inputs += [(name, Tensor(TensorType((0, n), DType.UI8))) for name, n in sizes.items()]
    for number, node in enumerate(graph.nodes):
        for value, x in _convert_in_graph(node, tensors.__getitem__).items():
            tensors[value] = note(x, f"{node.operator.partition('.')[0]}_{number}")
    results = [tensors[output.value] for output in graph.outputs]
    if whole := {
        n for n, x in caches.items() if not _is_sole_update(results[n], tensors[x.value], results)
    }:
        plain = (replace(x, into=None) if n in whole else x for n, x in enumerate(graph.outputs))
        return _import(replace(graph, outputs=tuple(plain)), sizes)
    outputs = [
        (name := output_name(n), note(x if n in caches else transpose(x, output.order), name))
        for n, (x, output) in enumerate(zip(results, graph.outputs))
    ]
    with mlir.new_context(), ir.Location.unknown():
        module = emit_module(inputs, outputs, origins, {})
        function = dispatch.functions_in(module.operation)[0]
        state.request(function, {output_name(n): x.name for n, x in caches.items()})
    return module


def _is_sole_update(new: Tensor, old: Tensor, results: Sequence[Tensor]) -> bool:
    """Whether `new` writes rows into `old`, and nothing else reads that."""
    live = bottom_up(results, lambda x: x.operands)
    uses = sum(operand is old for x in live for operand in x.operands) + results.count(old)
    return uses == 1 and new.step is not None and new.step.name == UPDATE and new.operands[0] is old


def _convert_in_graph(node: Node, tensor_of: Callable[[Value], Tensor]) -> dict[Value, Tensor]:
    """The rule is known to take plain numbers, so whatever fails here is due to a symbol."""
    try:
        return _convert(node, tensor_of)
    except Error as error:
        Error.__init__(error, f"{node.operator} {error.message}")
        raise
    except TypeError:
        if not symbols_of(node):
            raise
        raise Error(f"{node.operator} needs a fixed number in place of a symbol") from None


def _convert(node: Node, tensor_of: Callable[[Value], Tensor]) -> dict[Value, Tensor]:
    def resolve(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return [resolve(item) for item in argument]
        if isinstance(argument, Real):
            return values.as_operand(argument, node)
        return tensor_of(argument) if isinstance(argument, Value) else argument

    require(node.operator in RULES, "is not supported")
    rule, arguments = RULES[node.operator], resolve(node.arguments)
    try:
        inspect.signature(rule).bind(node.type, *arguments)
    except TypeError:
        raise Error("has other arguments in this version of PyTorch") from None
    # An empty Tensor is a constant, whatever it is made from.
    results = {x: _empty(x.type) for x in node.results if x and x.type.size == 0}
    wanted = {n: x for n, x in enumerate(node.results) if x and x not in results}
    made = rule(node.type, *arguments) if wanted else []
    made = [made] if isinstance(made, Tensor) else made
    for number, value in wanted.items():
        require(number < len(made), f"is not supported if its result {number} is used")
        shape, expected = made[number].shape, value.type.shape
        require_equal(expected, shape, f"would give {spell(shape)}, not {spell(expected)}")
        results[value] = cast(made[number], value.type.dtype)
    return results


def _empty(type: TensorType) -> Tensor:
    return expand(constant(0, type.dtype), type.shape) if type.symbols else Tensor(type)


def _weight(given: Input) -> Tensor:
    type = given.value.type
    return Tensor(type, name=given.name, weights=np.zeros(type.shape, type.dtype.numpy))


def _strided(type: TensorType, steps: Shape) -> tuple[Tensor, Tensor]:
    """The memory that holds a tensor with nested strides, and the tensor as a view of that."""
    order = strides.memory_order(type.shape, steps)
    stored = tuple(least(n, 1) if step == 0 else n for n, step in zip(type.shape, steps))
    if not strides.is_dense(stored, steps):
        memory = Tensor(TensorType((strides.span(stored, steps),), type.dtype))
        return memory, layout.with_strides(memory, type.shape, steps)
    memory = Tensor(TensorType(tuple(stored[axis] for axis in order), type.dtype))
    return memory, expand(transpose(memory, inverse(order)), type.shape)
