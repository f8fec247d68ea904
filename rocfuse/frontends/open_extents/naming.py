"""Visits a function's ops in order, and gives each result the type that its inputs imply."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rocfuse import mlir
from rocfuse.dialects import builder, constants, host, table
from rocfuse.dialects.conditions import add_conditions
from rocfuse.dialects.interface import set_broadcasting
from rocfuse.dialects.ops.rules import broadcast, require, require_declared
from rocfuse.dialects.symbols import substitute_in, symbols_of
from rocfuse.dialects.syntax.unknown import is_opaque
from rocfuse.frontends.broadcasting import find_broadcasting
from rocfuse.frontends.conditions import relying_on
from rocfuse.frontends.hip import expansions
from rocfuse.frontends.open_extents import indices, views
from rocfuse.frontends.open_extents.facts import Facts, is_unnamed
from rocfuse.frontends.symbols import Ranges, Symbols, unnamed
from rocfuse.frontends.vocabulary.read_backs import ReadBacks
from rocfuse.frontends.vocabulary.tensors import TensorOp, result_of
from rocfuse.mlir import ir
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DYNAMIC, INTEGERS, TensorType
from rocfuse.types.extents.symbolic import of

Shapes = Mapping[str, Sequence[int]]
Foreign = Callable[[ir.Operation, builder.Builder], TensorType]
"""The type that an op of another dialect gives. It raises Unsupported for one that is unknown."""


def name_extents(
    function: ir.Operation,
    inputs: Mapping[str, ir.Value],
    shapes: Shapes,
    ranges: Ranges,
    foreign: Foreign,
    convert: Callable[[ir.Operation], None],
    may_read_back: bool,
) -> None:
    """`function` has one block, and `inputs` are its arguments. An Error leaves it as it was.

    `convert` turns the foreign ops of a function into ops of the table. With `may_read_back`, a
    `hip.readback_dim` of data becomes a read-back.
    """
    numbers = {name: ir.BlockArgument(value).arg_number for name, value in inputs.items()}
    symbols = Symbols(ranges)

    def rewrite(target: ir.Operation, symbols: Symbols) -> None:
        arguments = mlir.body_of(target).arguments
        was_open = list(map(_is_open, mlir.ops_in(mlir.body_of(target))))
        _declare(target, {name: arguments[n] for name, n in numbers.items()}, shapes, symbols)
        _rewrite_body(target, was_open, symbols, foreign, may_read_back)
        symbols.require_all_known()

    @contextmanager
    def copied() -> Iterator[ir.Operation]:
        copy = function.clone(ir.InsertionPoint(function)).operation
        try:
            yield copy
        finally:
            copy.erase()

    def rehearse() -> None:
        with copied() as copy:
            rewrite(copy, symbols)

    @contextmanager
    def converted(trial: Symbols) -> Iterator[ir.Operation]:
        with copied() as copy:
            rewrite(copy, trial)
            convert(copy)
            yield copy

    symbols.settle(rehearse)
    broadcasting = find_broadcasting(symbols, converted)
    with relying_on(symbols.conditions):
        rewrite(function, symbols)
    add_conditions(function, symbols.conditions)
    set_broadcasting(function, broadcasting)


def has_unnamed_extents(function: ir.Operation) -> bool:
    block = mlir.body_of(function)
    results = {x for op in block.operations for x in op.results.types}
    return any(map(is_unnamed, {*block.arguments.types, *results}))


def _is_open(op: ir.Operation) -> bool:
    inner = mlir.ops_within(op) if len(op.regions) else [op]
    return any(is_unnamed(value.type) for x in inner for value in (*x.operands, *x.results))


def _declare(
    function: ir.Operation, inputs: Mapping[str, ir.Value], shapes: Shapes, symbols: Symbols
) -> None:
    types = {name: x for name, value in inputs.items() if (x := mlir.describe(value.type))}
    named = {s.name: s for tensor in types.values() for s in tensor.symbols}
    plain = {of(symbol): symbol for symbol in named.values()}
    for name, tensor in types.items():
        for axis, (extent, given) in enumerate(zip(tensor.shape, shapes.get(name, ()))):
            require(given >= 0, f"the shape given for '{name}' has a negative extent")
            if extent == DYNAMIC:
                symbols.pin(unnamed(name, axis), given)
            elif (symbol := plain.get(extent)) and symbol.least <= given <= symbol.most:
                symbols.pin(symbol.name, given)
    values = {name: symbols.adopt(symbol) for name, symbol in named.items()}
    reads = (op for op in mlir.own_ops(function) if op.name in host.DEFINES_SYMBOLS)
    values |= {
        x.name: symbols.from_data(x) for op in reads for x in symbols_of(op) if x.name not in named
    }
    if values:
        substitute_in(function, values)
    for name, tensor in types.items():
        if not tensor.is_static:
            extents = enumerate(mlir.type_of(inputs[name]).shape)
            shape = (symbols.extent(unnamed(name, n), n) if x == DYNAMIC else x for n, x in extents)
            inputs[name].set_type(mlir.tensor_type(TensorType(tuple(shape), tensor.dtype)))


def _rewrite_body(
    function: ir.Operation,
    was_open: list[bool],
    symbols: Symbols,
    foreign: Foreign,
    may_read_back: bool,
) -> None:
    block = mlir.body_of(function)
    ops = mlir.ops_in(block)[:-1]
    failed: list[tuple[ir.Operation, Error]] = []
    with builder.building_in(block) as build:
        facts = Facts(build, ReadBacks(symbols) if may_read_back else None)
        for op, is_open in zip(ops, was_open):
            try:
                with ir.InsertionPoint(op), op.location:
                    _visit(op, facts, is_open, foreign)
                    facts.emit_read_backs()
            except Error as error:
                if error.where is None and not error.message.startswith(f"'{op.name}'"):
                    table.about(op.name, error, mlir.place(op.location))
                error = symbols.assume(error)
                facts.failures.update(dict.fromkeys(op.results, error))
                if is_open:
                    failed.append((op, error))
        for op in reversed(mlir.ops_in(block)[:-1]):
            if _is_pure(op) and all(next(x.uses, None) is None for x in op.results):
                failed = [(other, error) for other, error in failed if other != op]
                op.erase()
    if failed:
        raise failed[0][1]
    builder.update_signature(function)


def _is_pure(op: ir.Operation) -> bool:
    is_ours = op.name in table.TABLE or op.name in views.RULES or op.name in expansions.RULES
    is_ours &= not is_opaque(op)
    is_constant = op.name in (*constants.CONSTANT_OPS, *constants.EMPTY_OPS)
    return bool(len(op.results)) and (is_ours or is_constant or indices.gives_number(op))


def _visit(op: ir.Operation, facts: Facts, is_open: bool, foreign: Foreign) -> None:
    takes_extents = any(x in facts.numbers or x in facts.elements for x in op.operands)
    if indices.gives_number(op):
        facts.numbers[op.result] = indices.number_of(op, facts)
    elif op.name == "tensor.insert_slice":
        views.insert_slice(op, facts, is_open or any(x in facts.numbers for x in op.operands))
    elif not (is_open or takes_extents):
        return
    elif op.name in views.RULES:
        views.RULES[op.name](op, facts)
    elif op.name in table.TABLE:
        _retype(op, facts)
        if takes_extents:
            _fold(op, facts)
    elif op.name in expansions.RULES:
        for result, destination in zip(op.results, list(op.operands)[-len(op.results) :]):
            result.set_type(mlir.tensor_type(facts.tensor(destination).type))
        expansions.expansion(op)
    else:
        found = foreign(op, facts.build)
        require_declared(mlir.type_of(op.result), found)
        op.result.set_type(mlir.tensor_type(found))


def _retype(op: ir.Operation, facts: Facts) -> None:
    """A destination says no more than the inputs do, and often says it less simply."""
    require(len(op.results), "works on memrefs")
    declared, first = list(map(mlir.type_of, op.results)), len(op.operands) - len(op.results)
    for value in list(op.operands)[:first]:
        if is_unnamed(value.type) or value in facts.failures:
            raise facts.why_unknown(value)
    old = table.destinations(op)
    types = list(map(mlir.type_of, old))
    if op.name == "hip.expand" and op.operands[2] in facts.elements:
        x, shape = mlir.type_of(op.operands[1]), views.extents_in(op.operands[2], facts)
        types = [TensorType(broadcast([x.shape, tuple(shape)]), x.dtype)]
    if op.name == "hip.expand" and not types[0].is_static:
        raise facts.why_unknown(old[0])
    _set_results(op, types)
    found = table.inferred_results(op)
    for tensor, wanted, destination in zip(found, declared, old):
        if not tensor.is_static:
            raise facts.why_unknown(destination)
        require_declared(wanted, tensor)
    _set_results(op, found)
    table.view(op)


def _set_results(op: ir.Operation, types: list[TensorType]) -> None:
    first = len(op.operands) - len(types)
    for number, (result, tensor) in enumerate(zip(op.results, types), first):
        result.set_type(mlir.tensor_type(tensor))
        if op.operands[number].type != result.type:
            op.operands[number] = constants.empty(result.type)


def _fold(op: ir.Operation, facts: Facts) -> None:
    """An op of a shape subgraph."""
    if len(op.results) != 1:
        return
    view = table.view(op)
    inputs = [None if x is None else facts.tensor(x) for x in view.inputs]
    step = TensorOp(view.definition, inputs, view.types, view.attributes, view.result_types)
    folded = result_of(step)
    if folded.elements is not None and folded.dtype in INTEGERS:
        facts.replace(op.result, folded)
    elif folded.elements is not None:
        facts.elements[op.result] = folded.elements
